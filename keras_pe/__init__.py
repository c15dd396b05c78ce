"""Position encodings and Transformer blocks for Keras 3."""

import importlib
from typing import Any

from keras_pe.installation import MissingPackageError, require_backend

__version__ = "0.1.0"
__all__ = ["generation", "inspect", "layers", "load_keras_hub_model", "models", "trace", "training"]

try:
    require_backend()
except MissingPackageError:
    # Raised again on first use, so that the command line can print it without a traceback.
    pass
else:
    # Importing registers the classes with Keras, which lets saved models load.
    from keras_pe import generation, layers, models, training
    from keras_pe.pretrained.keras_hub import load_keras_hub_model


def __getattr__(name: str) -> Any:
    if name in (*__all__, "text"):
        require_backend()
    if name in ("inspect", "text"):
        return importlib.import_module(f"keras_pe.{name}")
    if name == "trace":
        return importlib.import_module("keras_pe.inspect").trace
    raise AttributeError(f"module 'keras_pe' has no attribute {name!r}")
