"""Muon for the kernels of Transformer blocks."""

import math
import re
from typing import Any

import keras
from keras import ops

from keras_pe.backend import Tensor
from keras_pe.layers.base import register


@register
class BlockMuon(keras.optimizers.Muon):
    """`keras.optimizers.Muon`, extended to attention kernels.

    Those have a head axis, so Keras would leave them to Adam. Here they are updated as the
    matrices that they are. Embeddings, biases and norms stay with Adam. The arguments are Keras's,
    which decays the attention kernels by `adam_weight_decay`.

    Example:

    >>> model = pe.models.CausalLM(50, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> model.compile(pe.training.BlockMuon(0.005))
    """

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        if index not in self._matrix_shapes:
            super().update_step(gradient, variable, learning_rate)
            return
        average = gradient + self.momentum * self.momentums[index]
        self.assign(self.momentums[index], average)
        direction = gradient + self.momentum * average if self.nesterov else average
        matrix = ops.reshape(direction, self._matrix_shapes[index])
        update = self.lr_adjust(self.zeropower_via_newtonschulz5(matrix, self.ns_steps))
        self.assign_sub(variable, ops.reshape(update * learning_rate, variable.shape))

    def build(self, var_list: list[keras.Variable]) -> None:
        super().build(var_list)
        self._matrix_shapes = {}
        for index, variable in enumerate(var_list):
            found = re.search(r"\b(query|key|value|attention_output)/kernel$", variable.path)
            excluded = any(re.search(name, variable.path) for name in self.exclude_layers)
            if found and len(variable.shape) == 3 and not excluded:
                inputs = 2 if found[1] == "attention_output" else 1
                self._matrix_shapes[index] = (math.prod(variable.shape[:inputs]), -1)
