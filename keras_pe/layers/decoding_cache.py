"""The key/value store of the generation loop."""

from collections.abc import Callable
from dataclasses import dataclass, field

from keras import ops

from keras_pe import backend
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
    #: Booleans `(batch, new_tokens, slots)`; or for a prompt, which is causal, its padding mask.
    visible: Tensor
    #: Joins stored keys or values, None at first, with new ones.
    join: Callable[[Tensor | None, Tensor], Tensor]
    #: Keys and values of self-attention and of cross-attention, in the order of the blocks.
    own_pairs: list[Pair] = field(default_factory=list)
    source_pairs: list[Pair] = field(default_factory=list)
    used: int | None = None  #: If it is known, the slots from here on are not read.
    _own_calls: int = 0
    _source_calls: int = 0

    def pattern(self, window: int | None) -> Pattern:
        positions, visible = self.key_positions, self.visible
        if len(visible.shape) == 2:
            slots = ops.expand_dims(backend.indices(ops.shape(visible)[1]), 0)
            tokens = Tokens(slots, visible, order=positions, positions=positions)
            return Pattern(tokens, tokens, causal=True, window=window)
        if self.used is not None:
            positions, visible = positions[:, : self.used], visible[:, :, : self.used]
        queries, keys = (Tokens(order=p, positions=p) for p in (self.positions, positions))
        return Pattern(queries, keys, window=window, allowed=visible)

    def own(self) -> "_Entry":
        self._own_calls += 1
        return _Entry(self.own_pairs, self._own_calls - 1, self.join, self.used)

    def source(self) -> "_Entry":
        self._source_calls += 1
        return _Entry(self.source_pairs, self._source_calls - 1, None)


@dataclass
class _Entry:
    """One attention layer's pair. Without `join` it is written once and then only read."""

    pairs: list[Pair]
    index: int
    join: Callable[[Tensor | None, Tensor], Tensor] | None
    used: int | None = None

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
        if self.used is None:
            return keys, values
        return keys[:, :, : self.used], values[:, :, : self.used]
