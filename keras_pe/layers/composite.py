"""Layers and models that make their own sub-layers, and keep their state by every route."""

import json
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_pe import backend
from keras_pe.keras_compat import callers
from keras_pe.keras_compat.layers import AfterBuild, WeightGroup, sublayers
from keras_pe.layers import state
from keras_pe.layers.base import BaseLayer
from keras_pe.layers.lora import load_unmerged, save_unmerged
from keras_pe.layers.sublayers import forget_compiled, is_seed

#: The config entries that hold a record of `state`. Only format 1 wrote the second.
STATE_KEYS = ("sublayer_state", "quantized_sublayers")
_WHOLE_MODEL = "keras_pe_state"


class KeepsState:
    """A mixin that carries what `state` describes through configs and files."""

    @property
    def dtype_policy(self: Any) -> keras.DTypePolicy:
        return keras.Layer.dtype_policy.fget(self)

    @dtype_policy.setter
    def dtype_policy(self: Any, value: Any) -> None:
        state.assign_policy(self, value)
        forget_compiled(self)

    def _state_config(self: Any) -> dict[str, Any]:
        record = state.describe(self)
        return {STATE_KEYS[0]: record} if record else {}

    def _apply_state(self: Any, config: dict[str, Any]) -> None:
        record, format_1 = map(config.get, STATE_KEYS)
        if format_1:
            state.restore_format_1(self, format_1)
        if record:
            state.restore(self, record)
        elif not self.trainable:
            self.trainable = False  # Keras did not tell the sub-layers that were made since.

    # A subclassed model makes its layers anew in `__init__`, and so never reads their configs.
    # One layer in a `.keras` file therefore also stores the record of the whole model.

    def save_own_variables(self: Any, store: Any) -> None:
        super().save_own_variables(store)
        if (model := callers.claim_model_being_saved()) is not None:
            seeds = [backend.to_numpy(v.value).tolist() for v in model.variables if is_seed(v)]
            text = json.dumps({"layers": state.describe(model), "seeds": seeds})
            store[_WHOLE_MODEL] = np.frombuffer(bytearray(text.encode()), "uint8")

    def load_own_variables(self: Any, store: Any) -> None:
        values = {key: store[key] for key in store.keys()}  # noqa: SIM118
        saved = values.pop(_WHOLE_MODEL, None)
        if saved is not None and (model := callers.model_being_loaded()) is not None:
            _restore_model(model, **json.loads(np.asarray(saved).tobytes()))
        super().load_own_variables(values)

    @property
    def _unmerged_lora(self: Any) -> WeightGroup | None:
        """Its name makes Keras load it after the sub-layers, which zero their own adapters."""
        if not any(layer.lora_enabled for layer in sublayers(self)):
            return None
        group = WeightGroup(partial(save_unmerged, self), partial(load_unmerged, self))
        return vars(self).setdefault("__unmerged_lora", group)  # Keras tells groups apart by id.


def _restore_model(model: keras.Layer, layers: state.Record, seeds: list[list[int]]) -> None:
    trained = list(map(id, model.trainable_variables))
    state.restore(model, layers)
    if getattr(model, "compiled", False) and trained != list(map(id, model.trainable_variables)):
        model.compile_from_config(model.get_compile_config())  # For an optimizer that fits.
    for variable, seed in zip(filter(is_seed, model.variables), seeds, strict=False):
        variable.assign(np.array(seed).astype(variable.dtype))


class CompositeLayer(KeepsState, AfterBuild, BaseLayer):
    """A layer whose config records the state of its sub-layers."""

    def __init__(self, **kwargs: Any) -> None:
        pending = {key: kwargs.pop(key) for key in STATE_KEYS if key in kwargs}
        super().__init__(**kwargs)
        self._pending_state = json.dumps(pending)  # As text, so that Keras does not track it.

    def _after_build(self) -> None:
        pending, self._pending_state = json.loads(self._pending_state), "{}"
        self._apply_state(pending)

    def get_config(self) -> dict[str, Any]:
        state_config = self._state_config() if self.built else json.loads(self._pending_state)
        return {**super().get_config(), **state_config}
