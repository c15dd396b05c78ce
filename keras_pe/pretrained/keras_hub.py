"""Opening `.keras` files that were saved with KerasHub's layers."""

import os
from typing import Any

import keras

from keras_pe import layers

_REPLACED = (
    "AlibiBias",
    "PositionEmbedding",
    "RotaryEmbedding",
    "SinePositionEncoding",
    "TokenAndPositionEmbedding",
    "TransformerDecoder",
    "TransformerEncoder",
)


def load_keras_hub_model(
    filepath: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None, **kwargs: Any
) -> keras.Model:
    """Loads a `.keras` model, with keras_pe's layers in place of KerasHub's.

    KerasHub need not be installed. The arguments are those of `keras.saving.load_model`.
    """
    classes = {name: getattr(layers, name) for name in _REPLACED}
    classes["ReversibleEmbedding"] = keras.layers.ReversibleEmbedding
    ours = {f"{p}>{name}": cls for p in ("keras_hub", "keras_nlp") for name, cls in classes.items()}
    # Registered classes outrank `custom_objects`, and an imported KerasHub has registered its own.
    registry = keras.saving.get_custom_objects()
    theirs = {name: registry.pop(name) for name in ours if name in registry}
    try:
        return keras.saving.load_model(filepath, {**ours, **(custom_objects or {})}, **kwargs)
    finally:
        registry.update(theirs)
