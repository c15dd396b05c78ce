"""Dropout whose mask is cheap to draw."""

from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.base import register


@register
class Dropout(keras.layers.Dropout):
    """`keras.layers.Dropout`, with the mask hashed from the step's seed where that is faster."""

    def call(self, inputs: Tensor, training: Any = False) -> Tensor:
        if not (training and self.rate):
            return inputs
        return drop(inputs, self.rate, self.seed_generator)


def drop(x: Tensor, rate: float, generator: keras.random.SeedGenerator) -> Tensor:
    """Zeroes a share `rate` of `x` and scales up the rest."""
    return ops.where(
        backend.keep_mask(x, rate, generator), x * (1 / (1 - rate)), ops.cast(0, x.dtype)
    )
