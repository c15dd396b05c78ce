"""The state of a whole model, stored in a `.keras` file by the first of our layers in it.

A subclassed model makes its layers anew in `__init__`, and so never reads their configs.
"""

import json
from typing import Any

import keras
import numpy as np

from keras_pe import backend
from keras_pe.backend import Mixin
from keras_pe.keras_compat import callers
from keras_pe.keras_compat.layers import sublayers
from keras_pe.keras_compat.quantization import prepare_saving
from keras_pe.layers import state
from keras_pe.layers.sublayers import is_seed

_KEY = "keras_pe_state"


class StoresWholeModel(Mixin):
    """A mixin for layers. The record also holds the seeds, so that dropout goes on as it would."""

    def save_own_variables(self: Any, store: Any) -> None:
        super().save_own_variables(store)
        for layer in sublayers(self):
            prepare_saving(layer)
        if (model := callers.claim_model_being_saved()) is not None:
            seeds = [backend.to_numpy(v.value).tolist() for v in model.variables if is_seed(v)]
            text = json.dumps({"layers": state.describe(model), "seeds": seeds})
            store[_KEY] = np.frombuffer(bytearray(text.encode()), "uint8")

    def load_own_variables(self: Any, store: Any) -> None:
        values = {key: store[key] for key in store.keys()}  # noqa: SIM118
        saved = values.pop(_KEY, None)
        if saved is not None and (model := callers.model_being_loaded()) is not None:
            _restore_model(model, **json.loads(np.asarray(saved).tobytes()))
            callers.retry_failed_layers()  # Those before this one were not yet quantized.
        super().load_own_variables(values)


def _restore_model(model: keras.Layer, layers: state.Record, seeds: list[list[int]]) -> None:
    trained = list(map(id, model.trainable_variables))
    state.restore(model, layers)
    if getattr(model, "compiled", False) and trained != list(map(id, model.trainable_variables)):
        model.compile_from_config(model.get_compile_config())  # For an optimizer that fits.
    for variable, seed in zip(filter(is_seed, model.variables), seeds, strict=False):
        variable.assign(np.array(seed).astype(variable.dtype))
