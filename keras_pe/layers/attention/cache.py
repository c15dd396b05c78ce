"""The key/value store of the generation loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention.mask import Pattern, Tokens

Pair = tuple[Tensor, Tensor]


@dataclass
class DecodingCache:
    """What one decoding step knows. A step passes it to each `TransformerDecoder.decode`.

    Attributes:
        positions: `(batch, new_tokens)`. Give these to the position embedding.
    """

    positions: Tensor
    key_positions: Tensor  #: `(batch, slots)`.
    prompt_mask: Tensor | None = None  #: The padding mask of a prompt, whose pattern is causal.
    visible: Tensor | None = None  #: For later steps, booleans `(batch, new_tokens, slots)`.
    #: Keys and values of self-attention and of cross-attention, in the order of the blocks.
    own_pairs: list[Pair] = field(default_factory=list)
    source_pairs: list[Pair] = field(default_factory=list)
    #: From a stored pair and the new tokens' pair to the pair to store and the pair to attend to.
    join: Callable[[Pair, Pair], tuple[Pair, Pair]] | None = None
    _own_calls: int = 0
    _source_calls: int = 0
    _patterns: dict[int | None, Pattern] = field(default_factory=dict)
    _source_pattern: Pattern | None = None

    def pattern(self, window: int | None) -> Pattern:
        """The pattern of self-attention. Blocks share it, and so the masks that it makes."""
        if window not in self._patterns:
            positions, real = self.key_positions, self.prompt_mask
            if real is None:
                queries, keys = (Tokens(order=p, positions=p) for p in (self.positions, positions))
                pattern = Pattern(
                    queries, keys, window=window, allowed=self.visible, reflexive=True
                )
            else:
                slots = ops.expand_dims(backend.indices(ops.shape(real)[1]), 0)
                tokens = Tokens(slots, real, order=positions, positions=positions)
                pattern = Pattern(tokens, tokens, causal=True, window=window)
            self._patterns[window] = pattern
        return self._patterns[window]

    def source_pattern(self, mask: Tensor | None) -> Pattern:
        """The pattern of cross-attention, shared by blocks that are given the same mask."""
        mask = None if mask is None else ops.cast(mask, "bool")
        if self._source_pattern is None or self._source_pattern.keys.mask is not mask:
            self._source_pattern = Pattern(Tokens(), Tokens(mask=mask))
        return self._source_pattern

    def own(self) -> "_Entry":
        self._own_calls += 1
        return _Entry(self.own_pairs, self._own_calls - 1, self.join)

    def source(self) -> "_Entry":
        self._source_calls += 1
        return _Entry(self.source_pairs, self._source_calls - 1, None)


@dataclass
class _Entry:
    """One attention layer's pair. Without `join` it is written once and then only read."""

    pairs: list[Pair]
    index: int
    join: Callable[[Pair, Pair], tuple[Pair, Pair]] | None
    hides_padding = False

    def read(self) -> Pair | None:
        return (
            self.pairs[self.index] if self.join is None and self.index < len(self.pairs) else None
        )

    def write(self, keys: Tensor, values: Tensor) -> Pair:
        if self.join is None or self.index == len(self.pairs):
            self.pairs.append((keys, values))
            return keys, values
        self.pairs[self.index], joined = self.join(self.pairs[self.index], (keys, values))
        return joined
