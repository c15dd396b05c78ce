"""`keras.models.clone_model` for the reference models."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import keras

from keras_pe.keras_compat.callers import running_clone
from keras_pe.layers.sublayers import attributes_of

_ATTRIBUTES = "__attributes_after_init"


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
            vars(self)[_ATTRIBUTES] = frozenset(attributes_of(self))

    constructor.takes_graph = True  # type: ignore[attr-defined]
    return constructor


def cloneable_subclass(kind: Any) -> None:
    """Makes the constructor of a user's subclass `cloneable`, whatever its arguments."""
    init = vars(kind).get("__init__")
    is_ours = kind.__module__.startswith("keras_pe.")
    if init is not None and not is_ours and not hasattr(init, "takes_graph"):
        kind.__init__ = cloneable(init)
        del kind.__init__.__wrapped__  # Keras fails where it finds two different signatures.


def copy_attributes(
    original: keras.Model, clone: keras.Model, clone_layer: Callable[[keras.Layer], keras.Layer]
) -> None:
    """Gives `clone` what the constructor of a subclass gave `original`, with new weights."""

    def copied(value: Any) -> Any:
        if isinstance(value, keras.Variable):
            options = {"dtype": value.dtype, "trainable": value.trainable, "name": value.name}
            weight = clone.add_weight(shape=value.shape, initializer="zeros", **options)
            weight.assign(value)
            return weight
        if not isinstance(value, keras.Layer):
            return value
        layer = clone_layer(value)
        if not layer.built and (shapes := value.get_build_config()):
            layer.build_from_config(shapes)
        return layer

    names, present = vars(original)[_ATTRIBUTES], attributes_of(clone)
    for name, value in attributes_of(original).items():
        if name in names and name not in present:
            setattr(clone, name, keras.tree.map_structure(copied, value))
    vars(clone)[_ATTRIBUTES] = names
