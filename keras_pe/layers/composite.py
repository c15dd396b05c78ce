"""Layers and models that make their own sub-layers, and keep their state by every route."""

import json
from functools import partial
from typing import Any

import keras

from keras_pe.keras_compat.layers import AfterBuild, WeightGroup, turn_off_remat
from keras_pe.layers import state
from keras_pe.layers.base import BaseLayer
from keras_pe.layers.lora import adapted_parts, load_unmerged, save_unmerged
from keras_pe.layers.sublayers import forget_compiled, layers_in, set_trainable

#: The config entries that hold a record of `state`. Only format 1 wrote the second.
STATE_KEYS = ("sublayer_state", "quantized_sublayers")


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
            set_trainable(self, False)  # Keras did not tell the sub-layers made since.

    @property
    def _unmerged_lora(self: Any) -> WeightGroup | None:
        """Its name makes Keras load it after the sub-layers, which zero their own adapters."""
        if not adapted_parts(self):
            return None
        group = WeightGroup(partial(save_unmerged, self), partial(load_unmerged, self))
        return vars(self).setdefault("__unmerged_lora", group)  # Keras tells groups apart by id.


class CompositeLayer(KeepsState, AfterBuild, BaseLayer):
    """A layer whose config records the state of its sub-layers."""

    def __init__(self, **kwargs: Any) -> None:
        pending = {key: kwargs.pop(key) for key in STATE_KEYS if key in kwargs}
        super().__init__(**kwargs)
        self._pending_state = json.dumps(pending)  # As text, so that Keras does not track it.

    def _after_build(self) -> None:
        pending, self._pending_state = json.loads(self._pending_state), "{}"
        self._apply_state(pending)
        for layer in layers_in(self):
            # This layer is recomputed whole, and Keras's way fails in mixed precision on torch.
            if isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense):
                turn_off_remat(layer)

    def get_config(self) -> dict[str, Any]:
        state_config = self._state_config() if self.built else json.loads(self._pending_state)
        return {**super().get_config(), **state_config}
