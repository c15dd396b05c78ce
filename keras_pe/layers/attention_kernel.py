"""Scaled dot-product attention on `(batch, heads, length, head_dim)` tensors."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention_pattern import Pattern
from keras_pe.layers.dropout import drop
from keras_pe.layers.masks import both

_HIDDEN = float(np.finfo("float32").min)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pattern: Pattern,
    score_bias: Callable[[Tensor, Tensor, int], Tensor] | None = None,
    dropout: tuple[float, keras.random.SeedGenerator] | None = None,
    return_weights: bool = False,
    note: Callable[[str, Tensor], Tensor] = lambda _, value: value,
) -> tuple[Tensor, Tensor | None]:
    """Returns the attended values and, if asked, the weights before dropout.

    Keys and values may have fewer heads than queries. A query that sees no key gives zeros.
    `dropout` is a rate and a seed generator.
    """
    dtype, zero = backend.dtype_of(queries), ops.cast(0, queries.dtype)
    if pattern.keys.mask is not None:
        # A weight of zero would not stop NaN or infinity in the padding.
        real = pattern.keys.mask[:, None, :, None]
        keys, values = ops.where(real, keys, zero), ops.where(real, values, zero)

    unbiased = score_bias is None and pattern.bias is None
    if backend.has_fused_attention() and unbiased and dropout is None and not return_weights:
        if pattern.is_plain:
            return backend.fused_attention(queries, keys, values, None, pattern.causal), None
        visible = pattern.visible()
        attended = backend.fused_attention(queries, keys, values, visible, False)
        return ops.where(ops.any(visible, axis=-1, keepdims=True), attended, zero), None

    heads, head_dim = int(queries.shape[1]), int(queries.shape[3])
    scores = _grouped_product(queries * head_dim**-0.5, keys, "bhqd,bhkd->bhqk")
    scores, visible = note("scores", ops.cast(scores, backend.wide(dtype))), pattern.visible()
    if score_bias is not None:
        bias = score_bias(pattern.queries.positions, pattern.keys.positions, heads)
        scores = scores + ops.cast(bias, scores.dtype)
    if pattern.bias is not None:
        bias = ops.cast(pattern.bias, scores.dtype)
        scores, visible = scores + bias, both(visible, ops.logical_not(bias <= _HIDDEN))
    if visible is not None:
        scores = ops.where(visible, scores, ops.cast(_HIDDEN, scores.dtype))
    weights = ops.cast(backend.softmax(note("masked scores", scores)), dtype)
    kept = weights if dropout is None else drop(weights, *dropout)
    attended = _grouped_product(kept, values, "bhqk,bhkd->bhqd")
    if visible is not None:
        sees_any = ops.any(visible, axis=-1, keepdims=True)
        attended = ops.where(sees_any, attended, zero)
        weights = ops.where(sees_any, weights, zero) if return_weights else weights
    return attended, note("weights", weights) if return_weights else None


def _grouped_product(left: Tensor, right: Tensor, equation: str) -> Tensor:
    """A product in which consecutive heads of `left` share one head of `right`, uncopied."""
    heads, shared = int(left.shape[1]), int(right.shape[1])
    if heads == shared:
        return ops.einsum(equation, left, right)
    batch, _, length, inner = ops.shape(left)
    stacked = ops.reshape(left, (batch, shared, heads // shared * length, inner))
    product = ops.einsum(equation, stacked, right)
    return ops.reshape(product, (batch, heads, length, ops.shape(product)[3]))
