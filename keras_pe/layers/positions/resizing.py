"""Fitting a trained model to another length: rotary scaling and resized position tables."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.layers.sublayers import forget_compiled, layers_in


def set_rotary_scaling(model: keras.layers.Layer, **scaling: Any) -> None:
    """Changes the scaling of every `RotaryEmbedding` in `model`, leaving the weights alone.

    Args:
        model: The outermost model, whose compiled functions are then traced again.
        **scaling: Scaling arguments of `RotaryEmbedding`.

    Example:

    >>> model = pe.models.CausalLM(100, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> pe.layers.set_rotary_scaling(
    ...     model, rope_type="yarn", scaling_factor=4, original_max_position_embeddings=64
    ... )
    """
    rotaries = [layer for layer in layers_in(model) if hasattr(layer, "rescale")]
    if not rotaries:
        raise ValueError(f"`model` ({model.name}) holds no RotaryEmbedding.")
    for rotary in rotaries:
        rotary.rescale(**scaling)
    forget_compiled(model)


def transfer_weights(
    source: keras.layers.Layer, target: keras.layers.Layer, method: str = "interpolate"
) -> None:
    """Copies all weights into a twin whose learned position tables have other sizes.

    Args:
        source: A trained model or layer.
        target: The same, built with another `sequence_length`, `max_length` or `grid_shape`.
        method: `"interpolate"` stretches each table linearly along each axis, first row to first
            and last to last. `"grow"` keeps the trained rows in place, and leaves the new rows as
            `target` initialized them.

    Example:

    >>> short, long = pe.layers.PositionEmbedding(4), pe.layers.PositionEmbedding(7)
    >>> for layer in (short, long):
    ...     layer.build((None, None, 8))
    >>> pe.layers.transfer_weights(short, long, method="grow")
    """
    arguments.choice("method", method, ("interpolate", "grow"))
    if not source.weights or len(source.weights) != len(target.weights):
        raise ValueError(
            "`source` and `target` must be built, with the same layers. "
            f"They have {len(source.weights)} and {len(target.weights)} weights."
        )
    grids, values = _table_shapes(source) | _table_shapes(target), []
    for old, new in zip(source.weights, target.weights, strict=True):
        value = ops.convert_to_numpy(old)
        if id(old) in grids and id(new) in grids and len(grids[id(old)]) == len(grids[id(new)]):
            fresh = ops.convert_to_numpy(new).reshape(*grids[id(new)], -1)
            value = _resized(value.reshape(*grids[id(old)], -1), fresh, method)
            value = value.reshape(-1, value.shape[-1])
        if value.shape != tuple(new.shape):
            raise ValueError(
                f"Only position tables may differ in size, but {old.path} is {tuple(old.shape)} "
                f"and {new.path} is {tuple(new.shape)}."
            )
        values.append(value)
    target.set_weights(values)


def _table_shapes(model: keras.layers.Layer) -> dict[int, tuple[int, ...]]:
    tables = [layer for layer in layers_in(model) if hasattr(layer, "table_shape") and layer.built]
    return {id(layer.position_embeddings): layer.table_shape for layer in tables}


def _resized(table: np.ndarray, fresh: np.ndarray, method: str) -> np.ndarray:
    if table.shape[-1] != fresh.shape[-1]:
        return table
    if method == "grow":
        kept = tuple(slice(min(sizes)) for sizes in zip(table.shape, fresh.shape, strict=True))
        fresh[kept] = table[kept]
        return fresh
    for axis, (old, new) in enumerate(zip(table.shape[:-1], fresh.shape[:-1], strict=True)):
        places, known = np.linspace(0, old - 1, new), np.arange(old)
        table = np.apply_along_axis(partial(np.interp, places, known), axis, table.astype(float))
    return table
