"""The one attention layer: self and cross, training and cached decoding."""

from functools import partial
from typing import Any, Protocol

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Shape, Tensor, swap_heads
from keras_pe.layers import probe
from keras_pe.layers.attention.kernel import attend
from keras_pe.layers.attention.mask import Pattern
from keras_pe.layers.base import BaseLayer
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.sublayers import fresh_initializer, project


class Cache(Protocol):
    """Keys and values of one attention call, as `(batch, heads, slots, head_dim)`."""

    hides_padding: bool  #: Whether it returns zeros for the keys and values of padding.

    def read(self) -> tuple[Tensor, Tensor] | None:
        """The keys and values, if this call is to use them as they are."""

    def write(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores those of the new tokens and returns all."""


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

    def call(
        self,
        inputs: Tensor,
        source: Tensor,
        pattern: Pattern,
        scheme: PositionScheme | None = None,
        cache: Cache | None = None,
        return_weights: bool = False,
        training: bool | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        note = partial(probe.note, self)
        note("padding mask", pattern.keys.mask)
        queries = note("queries", project(self.query_dense, inputs))  # (batch, length, heads, dim)
        stored = None if cache is None else cache.read()
        keys = values = queries  # Unused, if the cache has them already.
        if stored is None:
            if pattern.keys.mask is not None and not (cache and cache.hides_padding):
                # A weight of zero would not stop NaN or infinity in the padding.
                source = backend.keep(ops.expand_dims(pattern.keys.mask, -1), source)
            keys = note("keys", project(self.key_dense, source))
            values = note("values", project(self.value_dense, source))
        if scheme is not None and scheme.has_hook("transform"):
            turned = scheme.transform(queries, keys, pattern.queries.positions)
            queries, keys = (ops.cast(tensor, inputs.dtype) for tensor in turned)
        if stored is None:
            stored = swap_heads(keys), swap_heads(values)
            stored = stored if cache is None else cache.write(*stored)
        attended, weights = attend(
            note("query heads", swap_heads(queries)),
            note("key heads", stored[0]),
            note("value heads", stored[1]),
            pattern,
            scheme if scheme is not None and scheme.has_hook("score_bias") else None,
            (self.dropout, self.seed_generator) if training and self.seed_generator else None,
            return_weights or probe.active(),
            note,
        )
        joined = note("joined heads", swap_heads(note("weights x values", attended)))
        return note("output projection", project(self.output_dense, joined, input_axes=2)), weights
