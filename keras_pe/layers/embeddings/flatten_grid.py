import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import BaseLayer, register
from keras_pe.layers.positions.grid_scheme import NO_CELL, cell_coordinates, flatten_cells


@register
class FlattenGrid(BaseLayer):
    """Turns a grid of patches, of any size, into a sequence with learned tokens in front.

    Args:
        num_extra_tokens: How many class or register tokens to put first.
        grid_shape: The returned positions are scaled to a grid of these sizes. By default they
            count cells.

    Call arguments:
        inputs: `(batch, *sizes, width)`.
        return_positions: Whether to return the tokens' coordinates too, for a grid scheme with
            the same `num_extra_tokens`.

    Returns:
        `(batch, num_extra_tokens + cells, width)`, and if asked `(batch, tokens, axes)`.

    Example:

    >>> pe.layers.FlattenGrid(num_extra_tokens=1)(keras.Input((4, 6, 16))).shape
    (None, 25, 16)
    """

    def __init__(
        self, num_extra_tokens: int = 0, grid_shape: Sequence[int] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.num_extra_tokens = arguments.integer("num_extra_tokens", num_extra_tokens, 0)
        self.grid_shape = None if grid_shape is None else arguments.sizes("grid_shape", grid_shape)

    def build(self, input_shape: Shape) -> None:
        axes = len(self.grid_shape or input_shape[1:-1] or (None,))
        sizes = dict.fromkeys(f"axis_{i}" for i in range(axes))
        arguments.shape("inputs", input_shape, batch=None, **sizes, width=None)
        if self.num_extra_tokens:
            shape = self.num_extra_tokens, input_shape[-1]
            initializer = keras.initializers.RandomNormal(stddev=0.02)
            self.tokens = self.add_weight(shape, initializer, name="tokens")

    def call(self, inputs: Tensor, return_positions: bool = False, mask: Any = None) -> Any:
        x = self._flat(ops.cast(inputs, self.compute_dtype), getattr(self, "tokens", None))
        if not return_positions:
            return x
        coordinates = cell_coordinates(inputs, self.grid_shape)
        shape = (*ops.shape(inputs)[:-1], len(inputs.shape) - 2)
        return x, self._flat(ops.broadcast_to(coordinates, shape), NO_CELL)

    def _flat(self, x: Tensor, first: Any) -> Tensor:
        x = flatten_cells(x, len(x.shape) - 2)
        if not self.num_extra_tokens:
            return x
        like = ops.concatenate([ops.zeros_like(x[:, :1])] * self.num_extra_tokens, axis=1)
        return ops.concatenate([like + ops.cast(first, x.dtype), x], axis=1)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if mask is None:
            return None
        if isinstance(mask, keras.KerasTensor):
            return keras.KerasTensor(self.compute_output_shape(inputs.shape)[:2], "bool")
        return self._flat(ops.expand_dims(ops.cast(mask, "int32"), -1), 1)[..., 0] > 0

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes = input_shape[1:-1]
        count = None if None in sizes else self.num_extra_tokens + math.prod(sizes)
        return input_shape[0], count, input_shape[-1]

    def compute_output_spec(self, inputs: Tensor, return_positions: bool = False, **_: Any) -> Any:
        tokens = keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)
        positions = keras.KerasTensor((*tokens.shape[:2], len(inputs.shape) - 2), "float32")
        return (tokens, positions) if return_positions else tokens

    def get_config(self) -> dict[str, Any]:
        own = {"num_extra_tokens": self.num_extra_tokens, "grid_shape": self.grid_shape}
        return {**super().get_config(), **own}
