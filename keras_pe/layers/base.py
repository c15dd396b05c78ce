"""The base class of every keras_pe layer."""

from typing import Any

import keras

from keras_pe import backend

register = keras.saving.register_keras_serializable(package="keras_pe")


def check_dense(value: Any) -> None:
    if backend.is_ragged(value):
        raise ValueError(
            "Ragged tensors are not supported. Pad the sequences to one length first, with "
            "`ragged.to_tensor()` or `keras.utils.pad_sequences(rows, padding='post')`, and mask "
            "the padding with `mask_zero=True` or `padding_mask`."
        )


class BaseLayer(keras.layers.Layer):
    """A layer that keeps masks, refuses ragged input and casts its own arguments.

    Keras would cast every float argument to the compute dtype, which under mixed precision
    rounds float positions and biases before `call` sees them.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            check_dense(value)
        return super().__call__(*args, **kwargs)
