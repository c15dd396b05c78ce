"""The random bits of dropout."""

import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_pe.backend.distribution import dropout_offset
from keras_pe.backend.operations import indices
from keras_pe.backend.tensors import NAME, Shape, Tensor

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf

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
        key = mix(key + np.uint32(_GOLDEN))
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
