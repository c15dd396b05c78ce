"""Keras's two norms, over the last axis, in a form that every export format takes."""

from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.base import register
from keras_pe.layers.blocks.options import BlockOptions


@register
class LayerNormalization(keras.layers.LayerNormalization):
    def call(self, inputs: Tensor) -> Tensor:
        return backend.layer_norm(inputs, self)


@register
class RMSNormalization(keras.layers.RMSNormalization):
    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """The scale is read in float32 under mixed precision too, as a layer norm's is."""
        return super().add_weight(*args, **{**kwargs, "autocast": False})

    def call(self, x: Tensor) -> Tensor:
        precise = ops.cast(x, backend.at_least_float32(backend.dtype_of(x)))
        return ops.cast(backend.rms_norm(precise, self.scale, self.epsilon), x.dtype)


def make_norm(options: BlockOptions, **kwargs: Any) -> keras.layers.Layer:
    if options.normalization == "rms":
        layer = RMSNormalization(epsilon=options.layer_norm_epsilon, **kwargs)
    else:
        layer = LayerNormalization(
            epsilon=options.layer_norm_epsilon, center=options.use_bias, **kwargs
        )
    layer.supports_masking = True
    return layer
