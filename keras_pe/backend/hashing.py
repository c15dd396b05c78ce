"""Random words from MurmurHash3's finaliser. XLA's own generators are slow on a CPU."""

from collections.abc import Callable

import numpy as np

from keras_pe.backend.tensors import Tensor


def hash_counters(
    seed: Tensor, counters: list[Tensor], shift_right: Callable[[Tensor, Tensor], Tensor]
) -> list[Tensor]:
    """An odd word for each entry of `counters`. All tensors are uint32, and `seed` has two."""

    def mixed(bits: Tensor) -> Tensor:
        for distance, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = (bits ^ shift_right(bits, np.uint32(distance))) * np.uint32(factor)
        return bits ^ shift_right(bits, np.uint32(16))

    key, words, one = mixed(seed[0]) + seed[1], [], np.uint32(1)
    for counter in counters:
        key = mixed(key + np.uint32(0x9E3779B1))
        # The key also sets the stride, so that one draw is not another one shifted.
        words.append(mixed(counter * (key | one) + key) | one)
    return words
