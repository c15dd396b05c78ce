"""Opening `.keras` files that were saved with KerasHub's layers."""

import os
from typing import Any

import keras

from keras_pe import layers

_REPLACED = (
    "AlibiBias",
    "CachedMultiHeadAttention",
    "MaskedLMHead",
    "ReversibleEmbedding",
    "RMSNormalization",
    "PositionEmbedding",
    "RotaryEmbedding",
    "SinePositionEncoding",
    "TokenAndPositionEmbedding",
    "TransformerDecoder",
    "TransformerEncoder",
)


class _TrainedFNetEncoder:
    """KerasHub's layer mixes padding in, and its weights were trained that way."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> layers.FNetEncoder:
        return layers.FNetEncoder.from_config({**config, "mix_padding": True})


def load_keras_hub_model(
    filepath: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None, **kwargs: Any
) -> keras.Model:
    """Loads a `.keras` model, with keras_pe's layers in place of KerasHub's.

    KerasHub need not be installed. The arguments are those of `keras.saving.load_model`.
    """
    classes = {name: getattr(layers, name) for name in _REPLACED}
    classes["FNetEncoder"] = _TrainedFNetEncoder
    ours = {f"{p}>{name}": cls for p in ("keras_hub", "keras_nlp") for name, cls in classes.items()}
    # Registered classes outrank `custom_objects`, and an imported KerasHub has registered its own.
    registry = keras.saving.get_custom_objects()
    theirs = {name: registry.pop(name) for name in ours if name in registry}
    try:
        return keras.saving.load_model(filepath, {**ours, **(custom_objects or {})}, **kwargs)
    finally:
        registry.update(theirs)
