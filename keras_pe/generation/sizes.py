"""How far a batch is padded: little enough to be quick, and to few enough sizes to compile."""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

#: Padded tokens times weights that take a CPU about as long as compiling for one more size.
_WORTH_COMPILING = 2 * 10**11
_SHORTEST = 16


class Size(NamedTuple):
    """Of a batch."""

    rows: int
    prompt: int
    source: int  #: 0 unless the sources are token ids that may be padded.
    steps: int


class Waste:
    """The tokens that were computed in vain for want of a compiled function, for each of those."""

    def __init__(self, weights: int) -> None:
        self._weights = weights
        self._totals: Counter[Hashable] = Counter()

    def add(self, function: Hashable, tokens: int) -> None:
        self._totals[function] += tokens * self._weights

    def outweighs(self, function: Hashable) -> bool:
        """Whether they have cost as much as compiling it."""
        return self._totals[function] > _WORTH_COMPILING


class Sizes:
    """The sizes that one loop has been compiled for.

    Sizes that round up to the same powers of two form a class. The first batch of a class is hardly
    padded, so that work of one size runs at full speed. If a later one does not fit, the powers of
    two are compiled, which all of the class fit. A size that keeps coming back gets a loop of its
    own once its padding has cost as much as compiling.
    """

    def __init__(self, weights: int, beams: int) -> None:
        self._waste, self._beams = Waste(weights), beams
        self._compiled: dict[Size, list[Size]] = {}

    def fit(self, needed: Size) -> Size:
        tight, loose = rounded(needed, 4), rounded(needed, 1)
        known = self._compiled.setdefault(loose, [])
        fitting = [size for size in known if all(a >= b for a, b in zip(size, tight, strict=True))]
        size = min(fitting, key=self._tokens, default=loose if known else tight)
        self._waste.add(tight, self._tokens(size) - self._tokens(tight))
        if self._waste.outweighs(tight):
            size = tight
        if size not in known:
            known.append(size)
        return size

    def _tokens(self, size: Size) -> int:
        return size.rows * (size.prompt + size.source + size.steps * self._beams)


def rounded(size: Size, digits: int) -> Size:
    """Each number, rounded up to so many binary digits followed by zeros."""

    def up(number: int, least: int) -> int:
        unit = 1 << max(number.bit_length() - digits, 0)
        return max(-(-number // unit) * unit, least)

    # A lone start token needs no pass of its own.
    prompt = 1 if size.prompt == 1 else up(size.prompt, _SHORTEST)
    source = size.source and up(size.source, _SHORTEST)
    return Size(up(size.rows, 1), prompt, source, up(size.steps, _SHORTEST))
