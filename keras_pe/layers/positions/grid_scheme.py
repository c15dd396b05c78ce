"""What the schemes over image and video grids share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.ranges import lookup


class GridScheme(PositionScheme):
    """A scheme whose positions are the cells of a grid, numbered in row-major order.

    Called as a layer, it takes the grid flattened to one axis or with its axes apart.
    """

    def __init__(self, grid_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(grid_shape, Sequence) or not grid_shape:
            arguments.refuse("grid_shape", grid_shape, "a tuple of sizes, such as (14, 14)")
        self.grid_shape = tuple(arguments.integer("grid_shape", size) for size in grid_shape)
        self.fixed_length: int = math.prod(self.grid_shape)

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        axes = len(self.grid_shape)
        if tuple(inputs.shape[1 : axes + 1]) == self.grid_shape and len(inputs.shape) > axes + 1:
            flat = ops.reshape(inputs, (-1, self.fixed_length, *inputs.shape[axes + 1 :]))
            return ops.reshape(self._call_flat(flat, start_index, positions), ops.shape(inputs))
        if positions is None and isinstance(start_index, int) and start_index == 0:
            self.check_whole(inputs.shape)
        return self._call_flat(inputs, start_index, positions)

    def _call_flat(self, inputs: Tensor, start_index: Tensor, positions: Tensor | None) -> Tensor:
        arguments.shape("inputs", inputs.shape, batch=None, cells=None, width=None)
        return super().call(inputs, start_index, positions)

    def check_whole(self, shape: Shape) -> None:
        differs = isinstance(shape[1], int) and shape[1] != self.fixed_length
        if differs and not backend.is_inferring_shapes():
            raise ValueError(
                f"`grid_shape` is {self.grid_shape}, so the inputs must have those axes after the "
                f"batch, or one axis of {self.fixed_length} cells, unless `positions` says which "
                f"cells they are. Received shape {tuple(shape)}."
            )

    def _axes(self, features: int) -> list[tuple[np.ndarray, int]]:
        """For each axis, the coordinate of every cell and its share of the pairs of features."""
        axes = len(self.grid_shape)
        if features is None or features % 2 or features < 2 * axes:
            raise ValueError(
                f"A grid of {axes} axes needs an even number of features, at least {2 * axes}. "
                f"Received: {features}"
            )
        shares = np.array_split(range(features // 2), axes)
        coordinates = np.indices(self.grid_shape).reshape(axes, -1)
        return [(along, len(share)) for along, share in zip(coordinates, shares, strict=True)]

    def _read(self, table: Tensor, positions: Tensor) -> Tensor:
        """The rows at `positions` of a table with one row per cell."""
        return lookup(
            lambda cells: backend.take(table, cells, axis=0),
            positions,
            self.fixed_length,
            "position",
            "the number of cells in `grid_shape`",
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid_shape": tuple(self.grid_shape)}
