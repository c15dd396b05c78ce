"""Operations for which `keras.ops` is slow on some backend, or does not export."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe.backend.inference import once_per_call
from keras_pe.backend.memory import is_plain_on_cpu, large_empty
from keras_pe.backend.tensors import (
    NAME,
    Shape,
    Tensor,
    dtype_of,
    is_static,
    is_tracing_for_onnx,
    shape,
    size,
    wide,
)

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch


def indices(count: Any) -> Tensor:
    """The int32 numbers from 0 to `count - 1`. ONNX export from JAX fails on `ops.arange`."""
    return jax.lax.iota("int32", count) if NAME == "jax" else ops.arange(count, dtype="int32")


def cast(x: Tensor | keras.Variable, dtype: Any) -> Tensor:
    """To the `dtype` of a tensor. On torch the checks of `ops.cast` outlast a small product."""
    if NAME != "torch":
        return ops.cast(x, dtype)
    x = x.value if isinstance(x, keras.Variable) else x
    return x if x.dtype == dtype else x.to(dtype)


def reshape(x: Tensor, sizes: Shape) -> Tensor:
    """`ops.reshape`, without its checks on torch."""
    return x.reshape(sizes) if NAME == "torch" else ops.reshape(x, sizes)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`ops.take` for indices that are in range, which on torch is slow and does not export."""
    if NAME != "torch":
        return ops.take(x, indices, axis=axis)
    x, indices = (v if torch.is_tensor(v) else ops.convert_to_tensor(v) for v in (x, indices))
    axis %= x.dim()
    sizes = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(sizes)


def where(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    """`ops.where` for operands of one dtype. A Python number takes the other's."""
    return torch.where(condition, x, y) if NAME == "torch" else ops.where(condition, x, y)


def keep(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where `condition` holds, else zero, even for NaN and infinity."""
    if NAME != "torch":
        return ops.where(condition, x, ops.cast(0, x.dtype))
    if is_plain_on_cpu(x, condition):
        # There `where` is not vectorized, and takes longer than these checks.
        if condition.all():
            return x
        if x.detach().sum().isfinite():
            return x * condition.to(x.dtype)
    return torch.where(condition, x, 0)


def masked(scores: Tensor, visible: Tensor, hidden: float, finite: bool) -> Tensor:
    """`scores`, with `hidden` where they are not `visible`. That value swallows any finite one."""
    if NAME == "torch" and finite:  # Adding is vectorized, and its gradient costs nothing.
        return scores + torch.where(visible, 0.0, hidden)
    return ops.where(visible, scores, ops.cast(hidden, scores.dtype))


def alias(x: Tensor) -> Tensor:
    """A new tensor object with the value of `x`, and on torch with its memory."""
    return x.view_as(x) if NAME == "torch" else ops.copy(x)


def swap_heads(x: Tensor) -> Tensor:
    """Between `(batch, length, heads, head_dim)` and `(batch, heads, length, head_dim)`."""
    if NAME == "torch":
        return x.transpose(1, 2)
    if NAME == "tensorflow" and 1 in x.shape[1:3]:
        # tf2onnx turns such a transpose into a reshape, and gets its sizes wrong.
        single = 1 if x.shape[1] == 1 else 2
        return tf.expand_dims(tf.squeeze(x, single), 3 - single)
    return ops.transpose(x, (0, 2, 1, 3))


def running_max(x: Tensor) -> Tensor:
    """The maximum so far along axis 1."""
    length = ops.shape(x)[1]
    if is_static(length) and NAME != "tensorflow" and not is_tracing_for_onnx():
        return jax.lax.cummax(x, axis=1) if NAME == "jax" else x.cummax(1).values
    slots = indices(length)
    for power in range(length.bit_length() if is_static(length) else 30):
        x = ops.maximum(x, take(x, ops.maximum(slots - 2**power, 0), axis=1))
    return x


def spliced(buffer: Tensor, start: int | Tensor, update: Tensor, axis: int) -> Tensor:
    """`buffer` with `update` written along `axis`, by operations that every export format has."""
    offsets = indices(ops.shape(buffer)[axis]) - start
    rows = ops.clip(offsets, 0, size(update, axis) - 1)
    inside = ops.reshape(ops.equal(rows, offsets), (-1,) + (1,) * (len(buffer.shape) - axis - 1))
    return ops.where(inside, ops.take(update, rows, axis=axis), buffer)


def overwrite(buffer: Tensor, start: int | Tensor, update: Tensor, axis: int) -> Tensor:
    """As `spliced`, but in place where possible, so the old `buffer` is used up.

    On torch a buffer that is too short grows, and holds anything after the update.
    """
    if NAME == "torch":
        end, sizes = start + update.shape[axis], list(buffer.shape)
        if end > sizes[axis]:
            sizes[axis] = end + max(end, 15 * update.shape[axis])
            old, buffer = buffer, buffer.new_empty(sizes)
            buffer.narrow(axis, 0, old.shape[axis]).copy_(old)
        buffer.narrow(axis, start, update.shape[axis]).copy_(update)
        return buffer
    if None in tuple(buffer.shape):
        return spliced(buffer, start, update, axis)
    starts = [start if i == axis else np.int32(0) for i in range(len(buffer.shape))]
    return ops.slice_update(buffer, starts, update)


def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None, activation: Any = None) -> Tensor:
    """`activation(x @ kernel + bias)` over the last axis of `x`, as one flat matrix product."""
    if NAME == "jax" and not is_static(*x.shape):  # ONNX export cannot undo the flattening.
        return _activated(activation, x @ kernel if bias is None else x @ kernel + bias)
    flat = reshape(x, (-1, kernel.shape[0]))
    if NAME != "torch":
        y = flat @ kernel if bias is None else flat @ kernel + bias
    elif (y := large_empty((flat.shape[0], kernel.shape[1]), flat, kernel, bias)) is not None:
        y = y.addmm_(flat, kernel, beta=0) if bias is None else y.copy_(bias).addmm_(flat, kernel)
    else:
        y = flat @ kernel if bias is None else torch.addmm(bias, flat, kernel)
    if NAME == "torch" and activation is keras.activations.relu:
        y, activation = y.relu_(), None
    return _activated(activation, reshape(y, (*shape(x)[:-1], kernel.shape[1])))


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """The product of each row of `left` with each row of `right`, as matrices or rank-4 stacks."""
    if NAME == "torch":
        right = cast(right, left.dtype)
        return left @ right.transpose(2, 3) if left.dim() == 4 else linear(left, right.T)
    stack = "bh" if len(left.shape) == 4 else ""
    if NAME == "tensorflow" and left.shape[-2] == 1 and is_static(*left.shape, *right.shape):
        # With a single row on the left, its XLA copies all of `right` to transpose it.
        column = tf.matmul(right, tf.reshape(left, (*left.shape[:-2], -1, 1)))
        return tf.reshape(column, (*left.shape[:-1], right.shape[-2]))
    return ops.einsum(f"{stack}qd,{stack}kd->{stack}qk", left, right)


def layer_norm(x: Tensor, layer: keras.layers.LayerNormalization) -> Tensor:
    """Layer normalization over the last axis, computed in float32 at least."""
    if NAME != "torch":
        # Centring first makes fewer operations than Keras's formula, and a quicker gradient.
        y = ops.cast(x, wide(dtype_of(x)))
        y = y - ops.mean(y, axis=-1, keepdims=True)
        y = y * ops.rsqrt(ops.mean(y * y, axis=-1, keepdims=True) + layer.epsilon)
        y = y * ops.cast(layer.gamma, y.dtype)
        return ops.cast(y if layer.beta is None else y + ops.cast(layer.beta, y.dtype), x.dtype)
    # Keras's version reads the width from `x`, which ONNX export cannot follow.
    dtype, *arguments = _norm_arguments(layer, x.dtype)
    return cast(torch.layer_norm(cast(x, dtype), *arguments), x.dtype)


@once_per_call
def _norm_arguments(layer: keras.layers.LayerNormalization, dtype: Any) -> tuple[Any, ...]:
    dtype = torch.promote_types(dtype, torch.float32)
    scale, shift = (v if v is None else cast(v, dtype) for v in (layer.gamma, layer.beta))
    return dtype, layer.gamma.shape, scale, shift, layer.epsilon


def _activated(activation: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
    if activation is None or activation is keras.activations.linear:
        return x
    if NAME == "tensorflow" and activation is keras.activations.gelu:
        return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))  # ONNX lacks the `erfc` of TensorFlow's.
    return activation(x)


def softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis, without Keras's warning about an axis of size one."""
    if NAME == "jax":
        # JAX's own derivative goes through `exp` and the division, and takes twice as long.
        function = jax.custom_jvp(lambda scores: jax.nn.softmax(scores))
        function.defjvps(lambda t, y, _: y * (t - (y * t).sum(-1, keepdims=True)))
        return function(x)
    if NAME == "tensorflow":
        return tf.nn.softmax(x)
    return torch.softmax(x, -1) if NAME == "torch" else ops.softmax(x)


def has_fused_attention(dtype: str) -> bool:
    """Whether `fused_attention` is available and faster than plain products."""
    if NAME == "jax":
        return dtype in ("float16", "bfloat16") and jax.default_backend() == "gpu"
    return NAME == "torch" and not is_tracing_for_onnx()


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, causal: bool
) -> Tensor:
    """The backend's own attention kernel, on `(batch, heads, length, head_dim)` tensors."""
    if NAME == "torch":
        grouped = queries.shape[1] != keys.shape[1]
        return torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=visible, is_causal=causal, enable_gqa=grouped
        )
    if visible is not None:
        # cuDNN broadcasts neither length, and gives NaN for a query that sees no key.
        visible = visible | ~ops.any(visible, axis=-1, keepdims=True)
        visible = ops.broadcast_to(visible, (*visible.shape[:2], queries.shape[2], keys.shape[2]))
    tensors = (ops.swapaxes(x, 1, 2) for x in (queries, keys, values))
    return ops.swapaxes(ops.dot_product_attention(*tensors, mask=visible, is_causal=causal), 1, 2)
