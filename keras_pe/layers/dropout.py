"""Dropout whose mask is cheap to draw."""

from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor


class Dropout(keras.layers.Dropout):
    """`keras.layers.Dropout`, with the mask hashed from the step's seed where that is faster."""

    def call(self, inputs: Tensor, training: Any = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        return drop(inputs, self.rate, self.seed_generator.next())


def drop(x: Tensor, rate: float, seed: Tensor) -> Tensor:
    """Zeroes a share `rate` of `x` and scales up the rest. The same seed gives the same mask."""
    return ops.where(backend.keep_mask(x, rate, seed), x * (1 / (1 - rate)), ops.cast(0, x.dtype))
