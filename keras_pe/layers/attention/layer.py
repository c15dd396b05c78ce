"""The one attention layer: self and cross, training and cached decoding."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Shape, Tensor, swap_heads
from keras_pe.layers import probe
from keras_pe.layers.attention.kernel import attend
from keras_pe.layers.attention.mask import AttentionMask
from keras_pe.layers.base import BaseLayer
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.sublayers import fresh_initializer, project


class Cache(Protocol):
    """The keys and values of one layer, each `(batch, heads, slots, head_dim)`."""

    hides_padding: bool  #: Whether it returns zeros for the keys and values of padding.

    def fetch(self) -> tuple[Tensor, Tensor] | None:
        """The keys and values, if they are complete without an update."""

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores those of the new tokens, and returns all."""


@dataclass
class Context:
    """What the queries of one call attend to."""

    mask: AttentionMask
    scheme: PositionScheme | None = None
    source: Tensor | None = None  #: `(batch, source_length, width)`. None is self-attention.
    cache: Cache | None = None
    return_weights: bool = False


class Attention(BaseLayer):
    """Multi-head attention whose weights are laid out as in `keras.layers.MultiHeadAttention`."""

    def __init__(
        self,
        num_heads: int,
        num_key_value_heads: int,
        dropout: float,
        use_bias: bool,
        kernel_initializer: Any,
        bias_initializer: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = num_heads
        self.num_key_value_heads = num_key_value_heads
        self.dropout = dropout
        self.use_bias = use_bias
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer
        self.seed_generator = keras.random.SeedGenerator() if dropout else None

    def build(self, inputs_shape: Shape, source_shape: Shape) -> None:
        width, source_width = inputs_shape[-1], source_shape[-1]
        self.head_dim = width // self.num_heads
        heads, shared = (self.num_heads, self.head_dim), (self.num_key_value_heads, self.head_dim)
        # Weight files are keyed by these attribute names.
        self.query_dense = self._projection("query", "abc,cde->abde", (width,), heads)
        self.key_dense = self._projection("key", "abc,cde->abde", (source_width,), shared)
        self.value_dense = self._projection("value", "abc,cde->abde", (source_width,), shared)
        self.output_dense = self._projection("attention_output", "abcd,cde->abe", heads, (width,))

    def _projection(self, name: str, equation: str, inner: Shape, outer: Shape) -> Any:
        layer = keras.layers.EinsumDense(
            equation,
            output_shape=(None, *outer),
            bias_axes=equation[-len(outer) :] if self.use_bias else None,
            kernel_initializer=fresh_initializer(self.kernel_initializer, name),
            bias_initializer=fresh_initializer(self.bias_initializer, name),
            dtype=self.dtype_policy,
            name=name,
        )
        layer.supports_masking = True  # Or Keras warns when LoRA or quantization calls it.
        layer.build((None, None, *inner))
        return layer

    def lora_targets(self) -> dict[str, keras.Layer]:
        return {
            name: getattr(self, f"{name}_dense") for name in ("query", "key", "value", "output")
        }

    def call(
        self, inputs: Tensor, context: Context, training: bool | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Attends from `inputs`, `(batch, length, width)`, and returns outputs of that shape.

        The second result is the weights, `(batch, heads, queries, keys)`, if they were asked for.
        """
        mask, scheme, cache = context.mask, context.scheme, context.cache
        note = partial(probe.note, self)
        note("padding mask", mask.keys.mask)
        queries = note("queries", project(self.query_dense, inputs))  # (batch, length, heads, dim)
        pair = None if cache is None else cache.fetch()
        keys = values = queries  # Unused, if the cache has them already.
        if pair is None:
            source = inputs if context.source is None else context.source
            if mask.keys.mask is not None and not (cache and cache.hides_padding):
                # A weight of zero would not stop NaN or infinity in the padding.
                source = backend.zero_unless(ops.expand_dims(mask.keys.mask, -1), source)
            keys = note("keys", project(self.key_dense, source))
            values = note("values", project(self.value_dense, source))
        if scheme is not None and scheme.has_hook("transform"):
            turned = scheme.transform(queries, keys, mask.queries.positions)
            queries, keys = (ops.cast(tensor, inputs.dtype) for tensor in turned)
        if pair is None:
            pair = swap_heads(keys), swap_heads(values)
            pair = pair if cache is None else cache.update(*pair)
        attended, weights = attend(
            note("query heads", swap_heads(queries)),
            note("key heads", pair[0]),
            note("value heads", pair[1]),
            mask,
            scheme if scheme is not None and scheme.acts_on_pairs else None,
            (self.dropout, self.seed_generator) if training and self.seed_generator else None,
            context.return_weights or probe.active(),
            note,
        )
        joined = note("joined heads", swap_heads(note("weights x values", attended)))
        return note("output projection", project(self.output_dense, joined, input_axes=2)), weights
