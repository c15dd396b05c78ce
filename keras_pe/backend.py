"""Everything that differs between TensorFlow, JAX and PyTorch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_pe.distribution import dropout_offset

Tensor: TypeAlias = Any
Shape: TypeAlias = Sequence[Any]

NAME = keras.backend.backend()
#: Whether `compile_function` builds a graph per input shape, so that shapes are worth rounding.
COMPILES = NAME != "torch"
_GOLDEN = 0x9E3779B1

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


def shape(x: Tensor) -> Shape:
    return x.shape if NAME == "torch" else ops.shape(x)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`ops.take` for indices that are in range, which on torch is slow and does not export."""
    if NAME != "torch":
        return ops.take(x, indices, axis=axis)
    x, indices = (v if torch.is_tensor(v) else ops.convert_to_tensor(v) for v in (x, indices))
    axis %= x.dim()
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(shape)


def running_max(x: Tensor) -> Tensor:
    """The maximum so far along axis 1."""
    length = ops.shape(x)[1]
    if is_static(length) and NAME != "tensorflow" and not _is_tracing():
        return jax.lax.cummax(x, axis=1) if NAME == "jax" else x.cummax(1).values
    slots = indices(length)
    for power in range(length.bit_length() if is_static(length) else 30):
        x = ops.maximum(x, take(x, ops.maximum(slots - 2**power, 0), axis=1))
    return x


def swap_heads(x: Tensor) -> Tensor:
    """Between `(batch, length, heads, head_dim)` and `(batch, heads, length, head_dim)`."""
    if NAME == "torch":
        return x.transpose(1, 2)
    if NAME == "tensorflow" and 1 in x.shape[1:3]:
        # tf2onnx turns such a transpose into a reshape, and gets its sizes wrong.
        single = 1 if x.shape[1] == 1 else 2
        return tf.expand_dims(tf.squeeze(x, single), 3 - single)
    return ops.transpose(x, (0, 2, 1, 3))


def _is_tracing() -> bool:
    """Whether torch is recording a graph for ONNX, which lacks some of its operations."""
    return NAME == "torch" and torch.jit.is_tracing()


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ kernel + bias` over the last axis of `x`, as one flat matrix product."""
    if NAME == "torch":
        return torch.nn.functional.linear(x, kernel.T, bias)
    if NAME == "jax" and not is_static(*x.shape):  # ONNX export cannot undo the flattening.
        return x @ kernel if bias is None else x @ kernel + bias
    y = ops.reshape(x, (-1, kernel.shape[0])) @ kernel
    return ops.reshape(y if bias is None else y + bias, (*ops.shape(x)[:-1], kernel.shape[1]))


def is_ragged(x: Any) -> bool:
    if NAME == "torch" and isinstance(x, torch.Tensor):
        return x.is_nested
    return not isinstance(x, np.ndarray) and bool(
        getattr(x, "ragged", False) or getattr(x, "ragged_rank", None)
    )


def keep(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where `condition` holds, else zero."""
    if NAME == "torch":
        return torch.where(condition, x, 0)
    return ops.where(condition, x, ops.cast(0, x.dtype))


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
    return NAME == "torch" and not _is_tracing()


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


def on_cpu(x: Tensor) -> bool:
    if NAME == "torch":
        return x.device.type == "cpu"
    if NAME == "jax":
        return jax.default_backend() == "cpu"
    return not (tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("TPU"))


def random_words(shapes: Sequence[Shape], generator: keras.random.SeedGenerator) -> list[Tensor]:
    """A tensor of random 32-bit integers for each shape, from one step of `generator`.

    XLA's own generators compile and run slowly on a CPU, so there the bits come from
    MurmurHash3's finaliser.
    """
    if NAME == "torch":
        counts = [math.prod(shape) for shape in shapes]
        words = keras.random.randint((sum(counts),), -(2**31), 2**31 - 1, "int32", generator)
        return [part.view(shape) for part, shape in zip(words.split(counts), shapes, strict=True)]
    if NAME == "jax":
        unsigned, shift = jax.numpy.uint32, jax.numpy.right_shift
    else:
        unsigned, shift = (lambda x: tf.cast(x, tf.uint32)), tf.bitwise.right_shift

    def mix(bits: Tensor) -> Tensor:
        for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ shift(bits, unsigned(distance))) * unsigned(np.uint32(factor))
        return bits ^ shift(bits, unsigned(16))

    seed = unsigned(generator.next())
    key, words = mix(seed[0]) + seed[1], []
    for shape in shapes:
        key = mix(key)
        counter = unsigned(ops.reshape(indices(math.prod(shape)), shape))
        if NAME == "tensorflow" and len(shape) > 1:  # Its first axis is the batch.
            counter += unsigned(dropout_offset(math.prod(shape)))
        # The key also sets the stride, so that one draw is not another one shifted.
        words.append(mix(counter * (key | unsigned(1)) + key))
    # Without the barrier XLA hashes a word again for each entry that it is broadcast to.
    return jax.lax.optimization_barrier(words) if NAME == "jax" else words


def exceeds(words: Tensor, share: float) -> Tensor:
    """Hashes `random_words` once more. True, except for about `share` of them."""
    if NAME == "torch":
        return words * (_GOLDEN - 2**32) >= int(share * 2**32) - 2**31
    return words * np.uint32(_GOLDEN) >= np.uint32(int(share * 2**32))


def map_recomputed(
    function: Callable[..., Tensor],
    stacked: Sequence[Tensor],
    shared: Sequence[Tensor],
    variables: Sequence[keras.Variable],
) -> Tensor:
    """Stacks `function(*row, *shared)` for each row of `stacked`, one row at a time.

    The backward pass computes each row again, so nothing is stored per row. Gradients reach the
    first tensor of `stacked`, whose shape the result has, `shared` and `variables`.
    """
    if NAME == "jax":
        return jax.lax.map(jax.checkpoint(lambda row: function(*row, *shared)), tuple(stacked))
    if NAME == "tensorflow":
        return _map_in_tensorflow(function, stacked, shared, variables)
    from torch.utils.checkpoint import checkpoint

    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return torch.stack([function(*row, *shared) for row in zip(*stacked, strict=True)])


def _map_in_tensorflow(
    function: Callable[..., Tensor],
    stacked: Sequence[Tensor],
    shared: Sequence[Tensor],
    variables: Sequence[keras.Variable],
) -> Tensor:
    # A loop's own gradient stores every iteration, so the backward pass is a second loop.
    first, others = stacked[0], stacked[1:]
    count, split = first.shape[0], len(shared)

    def apply(index: Tensor, row: Tensor, common: Sequence[Tensor]) -> Tensor:
        with keras.StatelessScope(list(zip(variables, common[split:], strict=True))):
            return function(row, *(x[index] for x in others), *common[:split])

    def repeat(body: Callable[..., Any], *state: Any) -> Any:
        def step(index: Tensor, rows: Tensor, *rest: Tensor) -> Any:
            row, *rest = body(index, *rest)
            # LiteRT has no tensor arrays.
            return index + 1, tf.where(tf.equal(places, index), row, rows), *rest

        places = tf.reshape(tf.range(count), (count,) + (1,) * (len(first.shape) - 1))
        start = (0, tf.zeros_like(first), *state)
        return tf.while_loop(lambda i, *_: i < count, step, start, parallel_iterations=1)[1:]

    @tf.custom_gradient
    def mapped(first: Tensor, *common: Tensor) -> Any:
        def backward(upstream: Tensor) -> Any:
            def row_gradients(index: Tensor, *sums: Tensor) -> Any:
                sources = [first[index], *map(tf.identity, common)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    output = apply(index, sources[0], sources[1:])
                found = tape.gradient(output, sources, upstream[index], "zero")
                totals = (
                    tf.reshape(a + b, tf.shape(a)) for a, b in zip(sums, found[1:], strict=True)
                )
                return found[0], *totals

            return repeat(row_gradients, *map(tf.zeros_like, common))

        fixed = [tf.stop_gradient(x) for x in (first, *common)]
        return repeat(lambda i: [apply(i, fixed[0][i], fixed[1:])])[0], backward

    return mapped(first, *shared, *(tf.convert_to_tensor(v.value) for v in variables))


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
