"""Changing a trained model: LoRA, rotary scaling and longer position tables."""

from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.layers.attention.layer import Attention
from keras_pe.layers.positions.grid_position_embedding import GridPositionEmbedding
from keras_pe.layers.positions.position_embedding import PositionEmbedding
from keras_pe.layers.positions.rotary_embedding import RotaryEmbedding
from keras_pe.layers.sublayers import walk

PROJECTIONS = ("query", "key", "value", "output")


def enable_lora(
    model: keras.layers.Layer,
    rank: int,
    lora_alpha: float | None = None,
    targets: tuple[str, ...] = ("query", "value"),
) -> None:
    """Freezes `model` and adds trainable low-rank updates to the attention of its blocks.

    Compile the model afterwards. To go on training another layer, such as a new head, set its
    `trainable` to True. Saving merges the updates into the kernels.

    Args:
        model: Any built model or layer that holds keras_pe blocks.
        rank: Rank of the updates.
        lora_alpha: The updates are scaled by `lora_alpha / rank`. Default: `rank`.
        targets: Some of `"query"`, `"key"`, `"value"` and `"output"`.

    Example:

    >>> model = pe.models.CausalLM(100, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> pe.layers.enable_lora(model, rank=2)
    >>> len(model.trainable_weights)
    4
    """
    rank = arguments.integer("rank", rank)
    if lora_alpha is not None:
        arguments.positive("lora_alpha", lora_alpha)
    if isinstance(targets, str) or not targets:
        arguments.refuse("targets", targets, f"a tuple of some of {PROJECTIONS}")
    names = [arguments.choice("targets", target, PROJECTIONS) for target in dict.fromkeys(targets)]
    denses = [
        getattr(attention, f"{name}_dense")
        for attention in _find(model, Attention, "built TransformerEncoder or TransformerDecoder")
        for name in names
    ]
    if any(dense.lora_enabled for dense in denses):
        raise ValueError("LoRA is already enabled on this model.")
    # Variables are frozen one by one: a layer that is not trainable would hide its updates too.
    for variable in model.weights:
        variable.trainable = False
    for dense in denses:
        dense.enable_lora(rank, lora_alpha=lora_alpha)
    _forget_compiled(model)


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
    for rotary in _find(model, RotaryEmbedding, "RotaryEmbedding"):
        rotary.rescale(**scaling)
    _forget_compiled(model)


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
    return {
        id(layer.position_embeddings): getattr(layer, "grid_shape", None)
        or (layer.sequence_length,)
        for layer in walk(model).values()
        if isinstance(layer, PositionEmbedding | GridPositionEmbedding) and layer.built
    }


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


def _find(model: keras.layers.Layer, kind: type, description: str) -> list[Any]:
    found = [layer for layer in walk(model).values() if isinstance(layer, kind)]
    if not found:
        raise ValueError(f"`model` ({model.name}) holds no {description}.")
    return found


def _forget_compiled(model: keras.layers.Layer) -> None:
    for layer in walk(model).values():
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
