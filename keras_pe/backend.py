"""Everything that differs between TensorFlow, JAX and PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Shape: TypeAlias = Sequence[Any]

NAME = keras.backend.backend()
#: Whether `compile_function` builds a graph per input shape, so that shapes are worth rounding.
COMPILES = NAME != "torch"

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def is_float(x: Tensor) -> bool:
    return "float" in dtype_of(x)


def wide(dtype: str) -> str:
    """The dtype for steps that half precision would spoil."""
    return "float64" if dtype == "float64" else "float32"


def known(x: Any) -> np.ndarray | None:
    """The value of `x`, or None while a graph is being traced."""
    if isinstance(x, int | float | np.ndarray | np.generic):
        return np.asarray(x)
    if isinstance(x, keras.KerasTensor):
        return None
    if NAME == "torch":
        tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return None if tracing or x.is_meta else to_numpy(x)
    if NAME == "jax" and isinstance(x, jax.core.Tracer):
        return None
    if NAME == "tensorflow" and not tf.executing_eagerly():
        return None
    return to_numpy(x)


def is_inferring_shapes() -> bool:
    """Whether Keras is running `call` on torch with made-up sizes for the unknown ones."""
    return NAME == "torch" and ops.convert_to_tensor(0).is_meta


def to_numpy(x: Tensor) -> np.ndarray:
    return x.numpy(force=True) if NAME == "torch" else ops.convert_to_numpy(x)


def size(x: Tensor, axis: int) -> int | Tensor:
    """The size of an axis: a Python integer where it is static, else an int32 scalar."""
    dimension = ops.shape(x)[axis]
    return dimension if isinstance(dimension, int) else ops.cast(dimension, "int32")


def is_ragged(x: Any) -> bool:
    return bool(
        getattr(x, "ragged", False)
        or getattr(x, "ragged_rank", None)
        or getattr(x, "is_nested", False)
    )


def softmax(x: Tensor) -> Tensor:
    """Softmax over the last axis, without Keras's warning about an axis of size one."""
    if NAME == "jax":
        return jax.nn.softmax(x)
    if NAME == "tensorflow":
        return tf.nn.softmax(x)
    return torch.softmax(x, -1) if NAME == "torch" else ops.softmax(x)


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, causal: bool
) -> Tensor:
    """The backend's own attention kernel, on `(batch, heads, length, head_dim)` tensors."""
    return torch.nn.functional.scaled_dot_product_attention(
        queries,
        keys,
        values,
        attn_mask=visible,
        is_causal=causal,
        enable_gqa=queries.shape[1] != keys.shape[1],
    )


def has_fused_attention() -> bool:
    """Whether `fused_attention` is available and faster than plain products."""
    return NAME == "torch" and not torch.jit.is_tracing()


def keep_mask(like: Tensor, rate: float, generator: keras.random.SeedGenerator) -> Tensor:
    """Booleans in the shape of `like`, each False with probability `rate`.

    XLA's own generators take longer on a CPU than the products that dropout follows, so there the
    bits come from MurmurHash3's finaliser, which fuses into one loop.
    """
    shape = ops.shape(like)
    if NAME not in ("jax", "tensorflow"):
        return keras.random.uniform(shape, dtype="float32", seed=generator) >= rate
    seed = generator.next()
    if NAME == "jax":
        unsigned, shift = jax.numpy.uint32, jax.numpy.right_shift
        counter = jax.lax.iota("uint32", math.prod(shape))
    else:
        unsigned, shift = (lambda x: tf.cast(x, tf.uint32)), tf.bitwise.right_shift
        counter = unsigned(tf.range(tf.size(like)))

    def mix(bits: Tensor) -> Tensor:
        for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ shift(bits, unsigned(distance))) * unsigned(np.uint32(factor))
        return bits ^ shift(bits, unsigned(16))

    key = mix(mix(unsigned(seed[0])) + unsigned(seed[1]))
    # The key also sets the stride, so that one mask is not another one shifted.
    bits = mix(ops.reshape(counter, shape) * (mix(~key) | unsigned(1)) + key)
    return ops.cast(shift(bits, unsigned(8)), "int32") >= round(rate * 2**24)


def spliced(buffer: Tensor, start: int | Tensor, update: Tensor, axis: int) -> Tensor:
    """`buffer` with `update` written along `axis`, by operations that every export format has."""
    offsets = ops.arange(ops.shape(buffer)[axis], dtype="int32") - start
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
    starts = [start if i == axis else 0 for i in range(len(buffer.shape))]
    return ops.slice_update(buffer, starts, update)


def compile_function(function: Callable[..., Any], variables: Sequence[Any]) -> Callable[..., Any]:
    """Compiles an inference function that reads `variables` afresh on every call."""
    if NAME == "tensorflow":
        return tf.function(function, jit_compile=True, autograph=False)
    if NAME == "jax":

        @jax.jit
        def stateless(values: list[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(state_mapping=list(zip(variables, values, strict=True))):
                return function(*arguments)

        return lambda *arguments: stateless([v.value for v in variables], *arguments)
    return torch.no_grad()(function) if NAME == "torch" else function
