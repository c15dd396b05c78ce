"""What the schemes over image and video grids share."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.checks import lookup
from keras_pe.layers.positions.scheme import PositionScheme


class GridScheme(PositionScheme):
    """A scheme whose positions are the cells of a grid, numbered in row-major order.

    Called as a layer, it takes the grid flattened to one axis or with its axes apart. `positions`
    may also be coordinates, `(batch, length, axes)`.
    """

    def __init__(self, grid_shape: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(grid_shape, Sequence) or not grid_shape:
            arguments.refuse("grid_shape", grid_shape, "a tuple of sizes, such as (14, 14)")
        self.grid_shape = tuple(arguments.integer("grid_shape", size) for size in grid_shape)
        self.fixed_length: int = math.prod(self.grid_shape)
        self.num_axes = len(self.grid_shape)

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

    def _shares(self, features: int) -> list[int]:
        """How many pairs of features each axis gets."""
        axes = self.num_axes
        if features is None or features % 2 or features < 2 * axes:
            raise ValueError(
                f"A grid of {axes} axes needs an even number of features, at least {2 * axes}. "
                f"Received: {features}"
            )
        return [len(share) for share in np.array_split(range(features // 2), axes)]

    def _per_axis(
        self, encode: Callable[[Tensor, int], Tensor], positions: Tensor, features: int
    ) -> Tensor:
        """Joins `encode(coordinate, pairs)` of all axes, along the last axis."""
        numbered = len(positions.shape) == 2
        points = np.indices(self.grid_shape).reshape(self.num_axes, -1).T if numbered else positions
        shares = [encode(points[..., i], pairs) for i, pairs in enumerate(self._shares(features))]
        joined = ops.concatenate(shares, axis=-1)
        return self._read(joined, positions) if numbered else joined

    def _read(self, table: Tensor, positions: Tensor) -> Tensor:
        """The rows at `positions` of a table with one row per cell."""
        if len(positions.shape) == 3:
            cells = 0
            for axis, size in enumerate(self.grid_shape):
                read = partial(ops.cast, dtype="float32")
                along = lookup(read, positions[..., axis], size, "coordinate", "its axis's size")
                cells = cells * size + along
            positions = cells
        return lookup(
            lambda cells: backend.take(table, cells, axis=0),
            positions,
            self.fixed_length,
            "position",
            "the number of cells in `grid_shape`",
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "grid_shape": tuple(self.grid_shape)}
