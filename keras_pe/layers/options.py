"""Constructor arguments as a dataclass, so that each is listed, checked and saved in one place."""

import inspect
from dataclasses import fields
from typing import Any, Self

import keras

from keras_pe import arguments

#: The Keras module that resolves and serializes an option, by the last word of its name.
_KERAS_KINDS = {
    "activation": (keras.activations, "relu"),
    "initializer": (keras.initializers, "glorot_uniform"),
    "regularizer": (keras.regularizers, "l2"),
    "constraint": (keras.constraints, "non_neg"),
}


class Options:
    """Base class of those dataclasses."""

    def __post_init__(self) -> None:
        for name in self.names():
            if kind := _KERAS_KINDS.get(name.rpartition("_")[2]):
                self.check(name, arguments.keras_object, kind[0].get, kind[1])

    def check(self, names: str, check: Any, *settings: Any) -> None:
        """Applies a function of `arguments` to each option in a list separated by spaces."""
        for name in names.split():
            setattr(self, name, check(name, getattr(self, name), *settings))

    @classmethod
    def names(cls: Any) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def take_from(cls, kwargs: dict[str, Any], *args: Any) -> Self:
        """Takes the options out of `kwargs`, and leaves the other arguments there."""
        return cls(*args, **{name: kwargs.pop(name) for name in cls.names() if name in kwargs})

    @classmethod
    def signature(cls) -> inspect.Signature:
        """For the constructor that takes these options, so that `help` shows them by name."""
        rest = inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)
        return inspect.Signature([*inspect.signature(cls.__init__).parameters.values(), rest])

    def get_config(self) -> dict[str, Any]:
        """Without `position`, which the owner turns into a layer and serializes itself."""
        config = {name: getattr(self, name) for name in self.names() if name != "position"}
        for name, value in config.items():
            if (kind := _KERAS_KINDS.get(name.rpartition("_")[2])) and value is not None:
                config[name] = kind[0].serialize(value)
        return config
