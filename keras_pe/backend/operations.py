"""Operations for which `keras.ops` is slow on some backend, or does not export."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe.backend.tensors import NAME, Shape, Tensor, is_static, is_tracing_for_onnx, size

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch


def indices(count: Any) -> Tensor:
    """The int32 numbers from 0 to `count - 1`. ONNX export from JAX fails on `ops.arange`."""
    return jax.lax.iota("int32", count) if NAME == "jax" else ops.arange(count, dtype="int32")


def cast(x: Tensor | keras.Variable, like: Tensor) -> Tensor:
    """`x` in the dtype of `like`. On torch the checks of `ops.cast` outlast a small product."""
    if NAME != "torch":
        return ops.cast(x, like.dtype)
    return (x.value if isinstance(x, keras.Variable) else x).to(like.dtype)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    """`ops.reshape`, without its checks on torch."""
    return x.reshape(shape) if NAME == "torch" else ops.reshape(x, shape)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`ops.take` for indices that are in range, which on torch is slow and does not export."""
    if NAME != "torch":
        return ops.take(x, indices, axis=axis)
    x, indices = (v if torch.is_tensor(v) else ops.convert_to_tensor(v) for v in (x, indices))
    axis %= x.dim()
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


def keep(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where `condition` holds, else zero."""
    if NAME == "torch":
        return torch.where(condition, x, 0)
    return ops.where(condition, x, ops.cast(0, x.dtype))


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


def overwrite(buffer: Tensor, start: Tensor, update: Tensor, axis: int) -> Tensor:
    """As `spliced`, but in place where possible, so the old `buffer` is used up."""
    if NAME == "torch":
        buffer.narrow(axis, int(start), update.shape[axis]).copy_(update)
        return buffer
    if None in tuple(buffer.shape):
        return spliced(buffer, start, update, axis)
    starts = [start if i == axis else np.int32(0) for i in range(len(buffer.shape))]
    return ops.slice_update(buffer, starts, update)


def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ kernel + bias` over the last axis of `x`, as one flat matrix product."""
    if NAME == "torch":
        return torch.nn.functional.linear(x, kernel.T, bias)
    if NAME == "jax" and not is_static(*x.shape):  # ONNX export cannot undo the flattening.
        return x @ kernel if bias is None else x @ kernel + bias
    y = ops.reshape(x, (-1, kernel.shape[0])) @ kernel
    return ops.reshape(y if bias is None else y + bias, (*ops.shape(x)[:-1], kernel.shape[1]))


def layer_norm(x: Tensor, gamma: Any, beta: Any, epsilon: float) -> Tensor:
    """Layer normalization over the last axis, computed in float32 at least."""
    if NAME != "torch":
        return ops.layer_normalization(x, gamma, beta, epsilon=epsilon)
    # Keras's version reads the width from `x`, which ONNX export cannot follow.
    dtype = torch.promote_types(x.dtype, torch.float32)
    scale, shift = (v if v is None else v.value.to(dtype) for v in (gamma, beta))
    normalized = torch.nn.functional.layer_norm(x.to(dtype), gamma.shape, scale, shift, epsilon)
    return normalized.to(x.dtype)


def activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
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
