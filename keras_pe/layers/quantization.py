"""Carrying `model.quantize` through a config, for layers that make their own sub-layers."""

from typing import Any

import keras

from keras_pe.layers.base import BaseLayer
from keras_pe.layers.sublayers import walk

KEY = "quantized_sublayers"


class CompositeLayer(BaseLayer):
    """A layer whose config records which of its sub-layers are quantized."""

    def __init__(self, **kwargs: Any) -> None:
        quantized = kwargs.pop(KEY, None)
        super().__init__(**kwargs)
        self._quantized_sublayers = quantized

    def _restore_quantization(self) -> None:
        """To be called at the end of `build`."""
        restore(self, self._quantized_sublayers)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **describe(self)}


def describe(owner: keras.layers.Layer) -> dict[str, Any]:
    """The config entry that records the quantized sub-layers of `owner`. Empty if none is."""
    entries = {
        path: {
            "mode": layer.quantization_mode,
            "config": keras.saving.serialize_keras_object(layer.quantization_config),
        }
        for path, layer in walk(owner).items()
        if layer is not owner and layer.quantization_mode
    }
    return {KEY: entries} if entries else {}


def restore(owner: keras.layers.Layer, entries: dict[str, Any] | None) -> None:
    """Quantizes freshly built sub-layers as recorded, so that the saved weights fit them."""
    layers = walk(owner) if entries else {}
    for path, entry in (entries or {}).items():
        if layers[path].quantization_mode is None:
            config = keras.saving.deserialize_keras_object(entry["config"])
            layers[path].quantize(entry["mode"], config=config)
