"""Keeping one layer one, where several others hold it, through every way of copying a model."""

from collections.abc import Callable
from typing import Any

import keras

from keras_pe.backend import Mixin
from keras_pe.keras_compat.callers import copies_so_far
from keras_pe.keras_compat.layers import keeps_automatic_config
from keras_pe.keras_compat.masks import is_in_graph

_ID = "shared_object_id"


def serialize_shared(layer: keras.Layer | None) -> dict[str, Any] | None:
    """The config of a layer, for the config of one that holds it."""
    return None if layer is None else {**keras.saving.serialize_keras_object(layer), _ID: id(layer)}


def deserialize_shared(value: Any) -> Any:
    """The layer that `serialize_shared` described. Any other value is returned as it is."""
    if not isinstance(value, dict):
        return value
    return _made_once(value.get(_ID), lambda: keras.saving.deserialize_keras_object(value))


def _made_once(original: int | None, make: Callable[[], keras.Layer]) -> keras.Layer:
    copies = copies_so_far()
    if original is None:
        return make()
    if original not in copies:
        copies[original] = make()
    return copies[original]


class Shareable(Mixin):
    """A mixin for a layer that another may hold while a functional model also calls it directly."""

    is_held = False

    @keeps_automatic_config
    def get_config(self: Any) -> dict[str, Any]:
        mark = {_ID: id(self)} if self.is_held and is_in_graph(self) else {}
        return {**super().get_config(), **mark}

    @classmethod
    def from_config(cls: Any, config: dict[str, Any]) -> Any:
        make, rest = super().from_config, {k: v for k, v in config.items() if k != _ID}
        return _made_once(config.get(_ID), lambda: make(rest))
