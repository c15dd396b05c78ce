"""The mask that a tensor carries, and the operation that made a symbolic tensor."""

from typing import Any

import keras
from keras.src.backend.common import masking

from keras_pe.backend import Tensor


def get_mask(x: Any) -> Tensor | None:
    return masking.get_keras_mask(x)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """A new tensor object with the value of `x`, carrying `mask`."""
    x = x.view_as(x) if hasattr(x, "view_as") else keras.ops.copy(x)
    return set_mask(x, mask)


def set_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Attaches `mask` to `x` itself, so `x` must not be one that others hold."""
    if mask is not None:
        masking.set_keras_mask(x, mask)
    return x


def clear_mask(x: Tensor) -> Tensor:
    masking.set_keras_mask(x, None)
    return x


def origin(x: keras.KerasTensor) -> tuple[keras.Operation | None, list[keras.KerasTensor]]:
    """The operation whose output `x` is, and the symbolic tensors that it was called with."""
    operation, call_index, _ = getattr(x, "_keras_history", (None, 0, 0))
    if operation is None:
        return None, []
    return operation, operation._inbound_nodes[call_index].input_tensors


def is_in_graph(layer: keras.Layer) -> bool:
    """Whether `layer` was called on symbolic tensors, as part of a functional model."""
    return bool(layer._inbound_nodes)
