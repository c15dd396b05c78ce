"""Positions as data: from `start_index`, `positions`, padding and segments to numbers."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.layers.checks import check_float32_positions, exact_in_32_bits


def resolve_positions(
    length: Any,
    start_index: int | Tensor = 0,
    positions: Tensor | None = None,
    padding_mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
) -> Tensor:
    """The position of every token, with shape `(batch or 1, length)`.

    Args:
        length: Number of tokens in a row.
        start_index: Position of the first token: a number, a scalar, or one number per row.
        positions: `(length,)`, `(batch, length)` or `(batch, length, axes)`. Overrides all else.
        padding_mask: `(batch, length)`. Padding takes up no position: it repeats that of the
            last real token, or of the first where none came before.
        segment_ids: `(batch, length)`. The count restarts wherever the id changes.

    Returns:
        A tensor, or a NumPy array where the positions are known without reading any tensor.

    Example:

    >>> resolve_positions(4, segment_ids=np.array([[1, 1, 2, 2]])).shape[1]
    4
    """
    if positions is not None:
        return _explicit(positions, length)
    start = _start(start_index)
    if padding_mask is None and segment_ids is None:
        if isinstance(length, int) and isinstance(start, int | float):
            return np.arange(length, dtype="int32")[None] + start
        counted = ops.expand_dims(backend.arange(length), 0)
    else:
        counted = _count(padding_mask, segment_ids)
    return counted if isinstance(start, int) and start == 0 else ops.add(counted, start)


def segment_runs(segment_ids: Tensor) -> Tensor:
    """Numbers the runs of equal ids in each row from 0."""
    return ops.cumsum(ops.cast(_starts_run(segment_ids), "int32"), axis=1)


def highest_positions(positions: Tensor, runs: Tensor | None) -> Tensor:
    """For each token, the highest position in its row, or in its run of `segment_runs`."""
    positions = ops.convert_to_tensor(positions)
    if runs is None:
        return ops.broadcast_to(ops.max(positions, axis=1, keepdims=True), ops.shape(positions))
    positions = ops.broadcast_to(positions, ops.shape(runs))
    batch, length = ops.shape(runs)
    groups = ops.reshape(runs + ops.expand_dims(backend.arange(batch), 1) * length, (-1,))
    highest = ops.segment_max(ops.reshape(positions, (-1,)), groups, batch * length)
    return ops.reshape(backend.take(highest, groups, axis=0), (batch, length))


def _starts_run(segment_ids: Tensor) -> Tensor:
    slots = backend.arange(ops.shape(segment_ids)[1])
    return ops.not_equal(segment_ids, backend.take(segment_ids, ops.maximum(slots - 1, 0), axis=1))


def _count(padding_mask: Tensor | None, segment_ids: Tensor | None) -> Tensor:
    if padding_mask is None:
        real = ops.ones_like(segment_ids, dtype="int32")
    else:
        real = ops.cast(ops.cast(padding_mask, "bool"), "int32")
    seen = ops.cumsum(real, axis=1)
    if segment_ids is not None:
        # Counts never fall, so the largest at the start of any run so far is the latest.
        before = (seen - real) * ops.cast(_starts_run(segment_ids), "int32")
        seen = seen - backend.running_max(before)
    return ops.maximum(seen - 1, 0)


def _start(start_index: Any) -> Any:
    if isinstance(start_index, int | np.integer):
        return arguments.integer("start_index", start_index, -(2**30), 2**30)
    if isinstance(start_index, float):
        return arguments.number("start_index", start_index)
    if start_index is None or isinstance(start_index, str):
        arguments.refuse("start_index", start_index, "an integer or an integer tensor")
    return ops.reshape(_exact("start_index", start_index), (-1, 1))


def _explicit(positions: Tensor, length: Any) -> Tensor:
    positions = _exact("positions", positions)
    if len(positions.shape) == 1:
        positions = ops.expand_dims(positions, 0)
    axes = {"axes": None} if len(positions.shape) == 3 else {}
    arguments.shape("positions", positions.shape, batch=None, length=length, **axes)
    return positions


def _exact(name: str, values: Tensor) -> Tensor:
    """`values` as int32 or floats. Those that were rounded on the way here are refused."""
    if not ops.is_tensor(values) and not any(map(ops.is_tensor, keras.tree.flatten(values))):
        values = exact_in_32_bits(name, np.asarray(values))
    values = ops.convert_to_tensor(values)
    dtype = backend.dtype_of(values)
    if dtype in ("float16", "bfloat16", "bool"):
        raise ValueError(
            f"`{name}` must be integers or float32. Received dtype {dtype}, which cannot tell "
            "large positions apart. Under mixed precision Keras casts the float arguments of "
            "your own layers, so pass integers."
        )
    if dtype == "float32":
        return check_float32_positions(name, values)
    if dtype == "float64":
        return values
    if dtype != "int32" and (visible := backend.concrete_value(values)) is not None:
        exact_in_32_bits(name, visible)
    return ops.cast(values, "int32")
