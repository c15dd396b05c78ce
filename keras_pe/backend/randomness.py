"""The random bits of dropout."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe.backend.distribution import dropout_offset
from keras_pe.backend.operations import indices
from keras_pe.backend.tensors import NAME, Shape, Tensor, torch_is_tracing

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch

_GOLDEN = 0x9E3779B1


def random_words(shapes: Sequence[Shape], generator: keras.random.SeedGenerator) -> list[Tensor]:
    """A tensor of random 32-bit integers for each shape, from one step of `generator`.

    XLA's own generators compile and run slowly on a CPU, so there the bits come from
    MurmurHash3's finaliser.
    """
    if NAME == "torch":
        counts = [math.prod(shape) for shape in shapes]
        words = keras.random.randint((sum(counts),), -(2**31), 2**31 - 1, "int32", generator)
        return [part.view(shape) for part, shape in zip(words.split(counts), shapes, strict=True)]
    counters = [_unsigned(ops.reshape(indices(math.prod(shape)), shape)) for shape in shapes]
    seed = _unsigned(generator.next())
    if NAME == "jax":
        # Without the barrier XLA hashes a word again for each entry that it is broadcast to.
        return jax.lax.optimization_barrier(_hashed(seed, counters))
    for i, shape in enumerate(shapes):
        if len(shape) > 1:  # Its first axis is the batch.
            counters[i] += _unsigned(dropout_offset(math.prod(shape)))
    words = _hashing_graph(len(shapes))(seed, counters)
    return [tf.ensure_shape(x, like.shape) for x, like in zip(words, counters, strict=True)]


@cache
def _hashing_graph(count: int) -> Callable[..., list[Tensor]]:
    """Traced once. Tracing it for each dropout would take longer than the rest of a block."""
    signature = [tf.TensorSpec((2,), tf.uint32), [tf.TensorSpec(None, tf.uint32)] * count]
    return tf.function(_hashed, input_signature=signature, autograph=False)


def _hashed(seed: Tensor, counters: list[Tensor]) -> list[Tensor]:
    key, words = _mixed(seed[0]) + seed[1], []
    for counter in counters:
        key = _mixed(key + np.uint32(_GOLDEN))
        # The key also sets the stride, so that one draw is not another one shifted.
        words.append(_mixed(counter * (key | _unsigned(1)) + key))
    return words


def _mixed(bits: Tensor) -> Tensor:
    shift = jax.numpy.right_shift if NAME == "jax" else tf.bitwise.right_shift
    for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ shift(bits, _unsigned(distance))) * _unsigned(np.uint32(factor))
    return bits ^ shift(bits, _unsigned(16))


def _unsigned(x: Any) -> Tensor:
    return jax.numpy.uint32(x) if NAME == "jax" else tf.cast(x, tf.uint32)


def dropout_factors(rows: Tensor, columns: Tensor, rate: float, dtype: Any) -> Tensor:
    """Hashes each pair of `random_words` once more: 0 for a share `rate`, else `1 / (1 - rate)`."""
    words, threshold, scale = rows ^ columns, int(rate * 2**32), 1 / (1 - rate)
    if NAME != "torch":
        return ops.cast(words * np.uint32(_GOLDEN) >= np.uint32(threshold), dtype) * scale
    # In place throughout. Integer 1 times the bits of a float is that float.
    kept = words.mul_(_GOLDEN - 2**32).ge_(threshold - 2**31)
    if dtype != torch.float32 or torch_is_tracing():
        return kept.to(dtype).mul_(scale)
    return kept.mul_(int(np.float32(scale).view("int32"))).view(dtype)
