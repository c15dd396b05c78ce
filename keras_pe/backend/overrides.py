"""How `jax.py`, `tensorflow.py` and `torch.py` replace a portable function."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from keras_pe.backend.tensors import NAME

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The portable functions by name, for an override that handles only some inputs.
PORTABLE: dict[str, Callable[..., Any]] = {}


def overridable(function: _Function) -> _Function:
    """Returns the running backend's function of the same name if it has one, else `function`."""
    PORTABLE[function.__name__] = function
    if NAME not in ("jax", "tensorflow", "torch"):
        return function
    return getattr(import_module(f"keras_pe.backend.{NAME}"), function.__name__, function)
