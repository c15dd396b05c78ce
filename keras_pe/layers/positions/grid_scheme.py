"""What the schemes over image and video grids share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.checks import lookup
from keras_pe.layers.positions.scheme import PositionScheme

#: The coordinates of a class or register token, for a scheme that has `num_extra_tokens`.
NO_CELL = -1.0


class GridScheme(PositionScheme):
    """A scheme whose positions are the cells of a grid, numbered in row-major order.

    Called as a layer, it takes the grid flattened to one axis or with its axes apart. `positions`
    may also be coordinates, `(batch, length, axes)`.

    Args:
        grid_shape: Sizes of the axes, such as `(rows, columns)` or `(frames, rows, columns)`.
        resize: Whether inputs with their axes apart may have any sizes. Their cells then get the
            coordinates that their centres have in `grid_shape`.
        num_extra_tokens: How many class or register tokens stand before the cells of a flattened
            input. They get no position. Among coordinates, -1 marks them.
    """

    def __init__(
        self,
        grid_shape: Sequence[int],
        *,
        resize: bool = False,
        num_extra_tokens: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.grid_shape = arguments.sizes("grid_shape", grid_shape)
        self.resize = arguments.flag("resize", resize)
        self.num_extra_tokens = arguments.integer("num_extra_tokens", num_extra_tokens, 0)
        self.fixed_length: int = self.num_extra_tokens + math.prod(self.grid_shape)
        self.num_axes = len(self.grid_shape)

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        axes, is_whole = self.num_axes, positions is None and isinstance(start_index, int)
        is_whole = is_whole and start_index == 0
        sizes = tuple(inputs.shape[1 : axes + 1])
        # Comparing a size that an export leaves open would fix it.
        fits = (not self.resize or backend.is_static(*sizes)) and sizes == tuple(self.grid_shape)
        if len(inputs.shape) <= axes + 1 or not (fits or (self.resize and is_whole)):
            if is_whole:
                self.check_whole(inputs.shape)
            return self._call_flat(inputs, start_index, positions)
        if is_whole and not fits:
            coordinates = cell_coordinates(inputs, self.grid_shape)
            positions = flatten_cells(ops.expand_dims(coordinates, 0), axes)
        flat = flatten_cells(inputs, axes)
        outputs = self._call_flat(flat, start_index + self.num_extra_tokens, positions)
        return ops.reshape(outputs, ops.shape(inputs))

    def _call_flat(self, inputs: Tensor, start_index: Tensor, positions: Tensor | None) -> Tensor:
        arguments.shape("inputs", inputs.shape, batch=None, cells=None, width=None)
        return super().call(inputs, start_index, positions)

    def check_whole(self, shape: Shape) -> None:
        differs = isinstance(shape[1], int) and shape[1] != self.fixed_length
        if differs and not backend.is_inferring_shapes():
            raise ValueError(
                f"`grid_shape` is {self.grid_shape}, so the inputs must have those axes after the "
                f"batch, or one axis of {self.fixed_length} cells, unless `positions` says which "
                f"cells they are. Received shape {tuple(shape)}. For other sizes, see `resize` "
                "and `FlattenGrid`."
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
        """Joins `encode(coordinate, pairs)` of all axes. A token with no cell gets zeros."""
        numbered = len(positions.shape) == 2
        points = np.indices(self.grid_shape).reshape(self.num_axes, -1).T if numbered else positions
        shares = [encode(points[..., i], pairs) for i, pairs in enumerate(self._shares(features))]
        joined = ops.concatenate(shares, axis=-1)
        return self._read(joined, positions) if numbered else self._cells_only(joined, positions)

    def _read(self, table: Tensor, numbers: Tensor) -> Tensor:
        """The rows of a table with one row per cell, for the numbers of tokens."""
        if self.num_extra_tokens:
            table = ops.pad(table, ((self.num_extra_tokens, 0), (0, 0)))
        return lookup(
            lambda rows: backend.take(table, rows, axis=0),
            numbers,
            self.fixed_length,
            "position",
            "the number of cells in `grid_shape`",
        )

    def _cells_only(self, vectors: Tensor, coordinates: Tensor) -> Tensor:
        if not self.num_extra_tokens:
            return vectors
        return backend.zero_unless(coordinates[..., :1] != NO_CELL, vectors)

    def get_config(self) -> dict[str, Any]:
        own = {"resize": self.resize, "num_extra_tokens": self.num_extra_tokens}
        return {**super().get_config(), "grid_shape": tuple(self.grid_shape), **own}


def flatten_cells(x: Tensor, axes: int) -> Tensor:
    """Joins the `axes` axes after the batch."""
    sizes = ops.shape(x)
    return backend.reshape(x, (sizes[0], math.prod(sizes[1 : axes + 1]), *sizes[axes + 1 :]))


def cell_coordinates(x: Tensor, grid_shape: Sequence[int] | None) -> Tensor:
    """For `(batch, *sizes, ...)`, the centres of its cells in `grid_shape`, `(*sizes, axes)`."""
    axes = len(x.shape) - 2 if grid_shape is None else len(grid_shape)
    lines = []
    for axis in range(axes):
        line = ops.cast(backend.arange(ops.shape(x)[axis + 1]), "float32")
        if grid_shape is not None:
            step = grid_shape[axis] / ops.cast(backend.size(x, axis + 1), "float32")
            line = (line + 0.5) * step - 0.5
        lines.append(backend.reshape(line, [-1 if i == axis else 1 for i in range(axes)]))
    return ops.stack([ops.broadcast_to(line, ops.shape(x)[1 : axes + 1]) for line in lines], -1)
