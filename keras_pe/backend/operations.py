"""Tensor operations that some backend does faster, or exports, in a way of its own."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe.backend.overrides import overridable
from keras_pe.backend.tensors import Shape, Tensor, at_least_float32, dtype_of, is_static


def size(x: Tensor, axis: int) -> int | Tensor:
    """The size of an axis: a Python integer where it is static, else an int32 scalar."""
    dimension = ops.shape(x)[axis]
    return dimension if isinstance(dimension, int) else size_as_tensor(dimension, x)


def smaller(first: int | Tensor, second: int | Tensor) -> int | Tensor:
    """The smaller of two sizes, which is static if both are."""
    return (
        ops.minimum(first, second)
        if any(map(ops.is_tensor, (first, second)))
        else min(first, second)
    )


@overridable
def size_as_tensor(dimension: Any, like: Tensor) -> Tensor:
    return ops.cast(dimension, "int32")


@overridable
def arange(count: Any) -> Tensor:
    """The int32 numbers from 0 to `count - 1`."""
    return ops.arange(count, dtype="int32")


@overridable
def constant(values: np.ndarray, like: Tensor) -> Tensor:
    """`values` as a tensor on the device of `like`."""
    return ops.convert_to_tensor(values)


@overridable
def cast(x: Tensor | keras.Variable, dtype: Any) -> Tensor:
    """`dtype` is the backend's own, as a tensor has it."""
    return ops.cast(x, dtype)


@overridable
def reshape(x: Tensor, sizes: Shape) -> Tensor:
    return ops.reshape(x, sizes)


@overridable
def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """The indices must be in range."""
    return ops.take(x, indices, axis=axis)


@overridable
def take_per_row(x: Tensor, indices: Tensor) -> Tensor:
    """Takes along the last axis of `indices`, whose other axes are the first ones of `x`."""
    axis = len(indices.shape) - 1
    for _ in x.shape[axis + 1 :]:
        indices = ops.expand_dims(indices, -1)
    return ops.take_along_axis(x, indices, axis=axis)


@overridable
def where(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    """For operands of one dtype. A Python number takes the other's."""
    return ops.where(condition, x, y)


@overridable
def zero_unless(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where `condition` holds, else zero, even for NaN and infinity."""
    return ops.where(condition, x, ops.cast(0, x.dtype))


@overridable
def masked_fill(scores: Tensor, visible: Tensor, lowest: float, finite: bool) -> Tensor:
    """`scores`, with `lowest` where they are not `visible`. `finite` promises no infinity."""
    return ops.where(visible, scores, ops.cast(lowest, scores.dtype))


@overridable
def for_pairs(x: Tensor) -> Tensor:
    """A number for each token, in a dtype fit for a result with an entry for each pair of tokens.

    Without XLA, TensorFlow runs int32 operations on the host, and int64 ones on the GPU.
    """
    return x


@overridable
def swap_heads(x: Tensor) -> Tensor:
    """Between `(batch, length, heads, head_dim)` and `(batch, heads, length, head_dim)`."""
    return ops.transpose(x, (0, 2, 1, 3))


@overridable
def segment_sum(values: Tensor, segments: Tensor, count: int) -> Tensor:
    """For two vectors. The segment ids must be in range."""
    return ops.segment_sum(values, segments, count)


def running_max(x: Tensor) -> Tensor:
    """The maximum so far along axis 1, by operations that every export format has."""
    length = ops.shape(x)[1]
    slots = arange(length)
    for power in range(length.bit_length() if is_static(length) else 30):
        x = ops.maximum(x, take(x, ops.maximum(slots - 2**power, 0), axis=1))
    return x


@overridable
def with_slice(x: Tensor, start: int | Tensor, update: Tensor, axis: int) -> Tensor:
    """A copy of `x` with `update` written along `axis`, in a form that every export takes."""
    offsets = arange(ops.shape(x)[axis]) - start
    rows = ops.clip(offsets, 0, size(update, axis) - 1)
    inside = ops.reshape(ops.equal(rows, offsets), (-1,) + (1,) * (len(x.shape) - axis - 1))
    return ops.where(inside, ops.take(update, rows, axis=axis), x)


@overridable
def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None, activation: Any = None) -> Tensor:
    """`activation(x @ kernel + bias)` over the last axis of `x`, as one flat matrix product."""
    y = reshape(x, (-1, kernel.shape[0])) @ kernel
    y = reshape(y if bias is None else y + bias, (*ops.shape(x)[:-1], kernel.shape[1]))
    return y if activation is None else activate(activation, y)


@overridable
def activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`activation(x)`."""
    return activation(x)


@overridable
def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """The product of each row of `left` with each row of `right`, as matrices or rank-4 stacks."""
    stack = "bh" if len(left.shape) == 4 else ""
    return ops.einsum(f"{stack}qd,{stack}kd->{stack}qk", left, right)


@overridable
def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix as int8, and the float32 factor that each row was multiplied by first."""
    return keras.quantizers.abs_max_quantize(ops.cast(x, "float32"), axis=-1)


@overridable
def int8_product(rows: Tensor, codes: Tensor, transposed: bool) -> Tensor:
    """Of two int8 matrices, as float32 or on torch int32. The second may be `transposed`."""
    return ops.cast(ops.matmul(rows, ops.transpose(codes) if transposed else codes), "float32")


@overridable
def rotate_halves(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    """Turns features `i` and `i + width / 2` by angle `i`. The result has the dtype of `sin`."""
    x, pairs = ops.cast(x, sin.dtype), int(sin.shape[-1])
    a, b = x[..., :pairs], x[..., pairs:]
    return ops.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


@overridable
def rms_norm(x: Tensor, scale: Any, epsilon: float) -> Tensor:
    """`x` over its root mean square along the last axis, times `scale`."""
    inverse = ops.rsqrt(ops.mean(x * x, axis=-1, keepdims=True) + epsilon)
    return x * inverse * ops.cast(scale, x.dtype)


@overridable
def layer_norm(x: Tensor, layer: keras.layers.LayerNormalization) -> Tensor:
    """Layer normalization over the last axis, computed in float32 at least."""
    y = ops.cast(x, at_least_float32(dtype_of(x)))
    y = rms_norm(y - ops.mean(y, axis=-1, keepdims=True), layer.gamma, layer.epsilon)
    return ops.cast(y if layer.beta is None else y + ops.cast(layer.beta, y.dtype), x.dtype)


@overridable
def softmax(x: Tensor) -> Tensor:
    """Over the last axis. The overrides lack Keras's warning about an axis of size one."""
    return ops.softmax(x)


@overridable
def log_sum_exp(x: Tensor) -> Tensor:
    """Over the last axis."""
    return ops.logsumexp(x, axis=-1)


@overridable
def exp_in_place(x: Tensor, shift: Tensor) -> Tensor:
    """`exp(x - shift)`, which spends `x` and has no gradient."""
    return ops.exp(x - shift)


@overridable
def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """`total + left.T @ right`, which spends `total` and has no gradient."""
    return total + ops.einsum("rm,rn->mn", left, right)


def max_or_nan(x: Tensor) -> Tensor:
    """The maximum over the last axis, or NaN if there is one, which XLA's maximum may skip."""
    total = ops.sum(x, axis=-1)
    return ops.where(ops.isnan(total), total, ops.max(x, axis=-1))


@overridable
def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest values in falling order, and their int32 indices.

    With `k=1` it is the first of equal values, on every backend.
    """
    if k > 1:
        return ops.top_k(x, k)
    places = ops.expand_dims(ops.cast(ops.argmax(x, axis=-1), "int32"), -1)
    return ops.max(x, axis=-1, keepdims=True), places


@overridable
def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """The loss of each integer label, which must be in range."""
    chosen = ops.take_along_axis(logits, ops.expand_dims(labels, -1), axis=-1)[..., 0]
    if smoothing:
        chosen = chosen + smoothing * (ops.mean(logits, axis=-1) - chosen)
    return ops.logsumexp(logits, axis=-1) - chosen
