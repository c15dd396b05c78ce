"""`keras.models.clone_model` for the reference models."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import keras

from keras_pe.keras_compat.callers import running_clone


def is_graph(args: tuple[Any, ...]) -> bool:
    """Whether a constructor was given symbolic inputs and outputs, as `clone_model` does."""
    return len(args) == 2 and isinstance(keras.tree.flatten(args)[0], keras.KerasTensor)


def cloneable(init: Callable[..., None]) -> Callable[..., None]:
    """Keras clones a model into its own class only if the constructor takes `*args, **kwargs`."""

    @wraps(init)
    def constructor(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_graph(args):
            self._init_as_clone(running_clone(), *args, **kwargs)
        else:
            init(self, *args, **kwargs)

    return constructor
