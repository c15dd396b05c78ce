"""A layer's own parts, and flags that Keras only sets for a whole tree of layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.backend.common import AutocastScope
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils.python_utils import default

from keras_pe.backend import Mixin

#: Marks a `get_config` that leaves Keras's automatic config on for subclasses.
keeps_automatic_config = default


class AfterBuild(Mixin):
    """Calls `_after_build` once the outermost `build`, a subclass's too, has returned."""

    def _post_build(self: Any) -> None:
        super()._post_build()
        self._after_build()


class WeightGroup(KerasSaveable):
    """As an attribute of a layer, one more group in its weight files.

    Keras visits attributes in the order of their names, with the private ones last.
    """

    def __init__(self, save: Callable[[Any], None], load: Callable[[Any], None]) -> None:
        self.save_own_variables, self.load_own_variables = save, load

    def _obj_type(self) -> str:
        return "Layer"


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._layers)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those made as trainable, even if frozen since, and not those of sub-layers."""
    return list(layer._trainable_variables)


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Sets the flag of `layer` alone, and not those of its weights and sub-layers."""
    layer._trainable = trainable


def set_own_policy(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Sets the policy of `layer` alone, and never quantizes it."""
    layer._dtype_policy = policy
    for node in layer._inbound_nodes:
        for output in node.outputs:
            if "float" in output.dtype:
                output._dtype = policy.compute_dtype


def replace_sublayers(layer: keras.Layer, **attributes: Any) -> None:
    """Gives an unbuilt layer new sub-layers, under these names, in place of all its old ones."""
    for old in sublayers(layer):
        layer._tracker.untrack(old)
    for name, value in attributes.items():
        setattr(layer, name, value)


def remat_mode(layer: keras.Layer) -> str | None:
    """The mode of the `keras.RematScope` in which `layer` was made."""
    return layer._remat_mode and layer._remat_mode.mode


def turn_off_remat(layer: keras.Layer) -> None:
    """As if `layer` had been made outside any `keras.RematScope`."""
    layer._remat_mode = None


def without_autocast() -> AbstractContextManager[Any]:
    """In this scope a weight is read in its own dtype, whichever layer is running."""
    return AutocastScope(None)


def run_graph(model: keras.Model, inputs: Any, call: Callable[..., Any]) -> Any:
    """Runs a functional model's graph, with `call(operation, ...)` for `operation(...)`."""
    return model._run_through_graph(inputs, call_fn=call)
