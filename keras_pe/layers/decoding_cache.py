"""The key/value store of the generation loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

from keras_pe.backend import Tensor
from keras_pe.layers.attention_pattern import Pattern, Tokens

Pair = tuple[Tensor, Tensor]


@dataclass
class DecodingCache:
    """What one decoding step knows. A step passes it to each `TransformerDecoder.decode`.

    Attributes:
        positions: `(batch, new_tokens)`. Give these to the position embedding.
    """

    positions: Tensor
    key_positions: Tensor  #: `(batch, slots)`.
    visible: Tensor  #: Booleans `(batch, new_tokens, slots)`.
    #: Joins stored keys or values, None at first, with new ones.
    join: Callable[[Tensor | None, Tensor], Tensor]
    #: Keys and values of self-attention and of cross-attention, in the order of the blocks.
    own_pairs: list[Pair] = field(default_factory=list)
    source_pairs: list[Pair] = field(default_factory=list)
    _own_calls: int = 0
    _source_calls: int = 0

    def pattern(self, window: int | None) -> Pattern:
        queries, keys = (Tokens(order=p, positions=p) for p in (self.positions, self.key_positions))
        return Pattern(queries, keys, window=window, allowed=self.visible)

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
    join: Callable[[Tensor | None, Tensor], Tensor] | None

    def read(self) -> Pair | None:
        return (
            self.pairs[self.index] if self.join is None and self.index < len(self.pairs) else None
        )

    def write(self, keys: Tensor, values: Tensor) -> Pair:
        if self.index == len(self.pairs):
            self.pairs.append((None, None))
        if self.join is not None:
            old_keys, old_values = self.pairs[self.index]
            keys, values = self.join(old_keys, keys), self.join(old_values, values)
        self.pairs[self.index] = (keys, values)
        return keys, values
