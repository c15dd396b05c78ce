"""Keras's own train and test steps, with as little work between them as the backend allows."""

from typing import Any

import keras
import numpy as np

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.text.trainer.batches import Batch
from keras_pe.text.trainer.devices import Devices

if backend.NAME == "jax":
    import jax


class Steps:
    """Runs a compiled model on one batch at a time."""

    def __init__(self, model: keras.Model, devices: Devices) -> None:
        self._model, self._devices = model, devices
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)

    def train(self, batch: Batch, rate: float) -> Tensor:
        """Starts a step. Turning the result into a float waits for the loss."""
        self._model.optimizer.learning_rate = rate
        return self._run(batch, training=True)

    def evaluate(self, batch: Batch) -> float:
        self.sync()
        return float(self._run(batch, training=False))

    def sync(self) -> None:
        """Must be called between a step and any use of the model's or optimizer's variables."""

    def _run(self, batch: Batch, training: bool) -> Tensor:
        run = self._model.train_on_batch if training else self._model.test_on_batch
        return run(batch.inputs, batch.labels, return_dict=True)["loss"]


class _JaxSteps(Steps):
    """Hands the state from step to step, as `fit` does, and leaves the variables alone."""

    def __init__(self, model: keras.Model, devices: Devices) -> None:
        super().__init__(model, devices)
        model.make_train_function()
        slots = model.optimizer.variables
        self._variables = (model.trainable_variables, model.non_trainable_variables, slots)
        self._rate_slot = [slot is model.optimizer.learning_rate for slot in slots].index(True)
        self._no_metrics = [np.zeros(v.shape, v.dtype) for v in model.metrics_variables]
        self._state: list[list[Tensor]] = []

    def train(self, batch: Batch, rate: float) -> Tensor:
        state = self._state or [[v.value for v in group] for group in self._variables]
        state[2][self._rate_slot] = np.float32(rate)
        data = (batch.inputs, batch.labels)
        if distribution := keras.distribution.distribution():
            layout = distribution.get_data_layout(batch.labels.shape).backend_layout
            data = jax.make_array_from_process_local_data(layout, data)
        logs, state = self._model.train_function((*state, self._no_metrics), iter([data]))
        self._state = list(state[:3])
        return logs["loss"]

    def sync(self) -> None:
        for group, values in zip(self._variables, self._state, strict=False):
            for variable, value in zip(group, values, strict=True):
                variable.assign(value)
        self._state = []


class _MirroredSteps(Steps):
    """Splits each batch, where `train_on_batch` would give every replica the whole of it."""

    def _run(self, batch: Batch, training: bool) -> Tensor:
        model, size = self._model, len(batch.labels) // self._devices.count

        def part(context: Any) -> Any:
            first = context.replica_id_in_sync_group * size
            return keras.tree.map_structure(
                lambda rows: keras.ops.convert_to_tensor(rows[first : first + size]),
                (batch.inputs, batch.labels),
            )

        data = model.distribute_strategy.experimental_distribute_values_from_function(part)
        model.make_train_function()
        model.make_test_function()
        model.reset_metrics()
        (model.train_function if training else model.test_function)(iter([data]))
        return model.get_metrics_result()["loss"]


def steps_for(model: keras.Model, devices: Devices) -> Steps:
    if backend.NAME == "jax":
        return _JaxSteps(model, devices)
    is_mirrored = backend.NAME == "tensorflow" and devices.count > 1
    return (_MirroredSteps if is_mirrored else Steps)(model, devices)
