import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.checks import ValueChecks
from keras_pe.layers.positions.grid_scheme import GridScheme


@register
class GridPositionEmbedding(GridScheme):
    """A learned vector for each cell of an image or video grid.

    Between the centres of cells it is interpolated linearly along each axis. `transfer_weights`
    makes a table for another resolution.

    Args:
        grid_shape: Sizes of the axes, such as `(rows, columns)` or `(frames, rows, columns)`.
        initializer: Initializer of the `(cells, width)` table.
        **kwargs: `resize` and `num_extra_tokens`, as in `GridScheme`.

    Call arguments:
        inputs: `(batch, *grid_shape, width)` or `(batch, cells, width)`.
        start_index: Row-major number of the first cell.
        positions: Row-major numbers of the cells, or coordinates `(batch, length, axes)`.
            Overrides `start_index`.

    Returns:
        The position vectors, in the shape of `inputs`.

    Example:

    >>> tuple(pe.layers.GridPositionEmbedding((2, 4, 4))(np.zeros((1, 32, 8))).shape)
    (1, 32, 8)
    """

    def __init__(
        self, grid_shape: Sequence[int], initializer: Any = "glorot_uniform", **kwargs: Any
    ) -> None:
        super().__init__(grid_shape, **kwargs)
        self.initializer = arguments.keras_object(
            "initializer", initializer, keras.initializers.get, "glorot_uniform"
        )

    def build(self, input_shape: Shape) -> None:
        self.position_embeddings = self.add_weight(
            name="embeddings",
            shape=(math.prod(self.grid_shape), input_shape[-1]),
            initializer=self.initializer,
        )

    @property
    def table_shape(self) -> tuple[int, ...]:
        return tuple(self.grid_shape)

    def encode(self, positions: Tensor, width: int) -> Tensor:
        if len(positions.shape) == 2:
            return self._read(self.position_embeddings, positions)
        points, checks = ops.cast(positions, self.variable_dtype), ValueChecks()
        points = self._cells_only(points, positions)
        corners: list[tuple[Tensor, Tensor]] = [(0, 1.0)]  # The row and the weight of each.
        for axis, size in enumerate(self.grid_shape):
            checks.require(
                (points[..., axis] >= -0.5) & (points[..., axis] <= size - 0.5),
                lambda: f"A coordinate is outside the cells of `grid_shape`, {self.grid_shape}.",
            )
            along = ops.clip(points[..., axis], 0, size - 1)
            lower = ops.clip(ops.cast(along, "int32"), 0, max(size - 2, 0))
            share = ops.expand_dims(along - ops.cast(lower, along.dtype), -1)
            sides = [(lower, 1 - share), (lower + 1, share)][:size]
            corners = [(row * size + i, w * part) for row, w in corners for i, part in sides]
        vectors = sum(backend.take(self.position_embeddings, row, axis=0) * w for row, w in corners)
        return checks.apply(self._cells_only(vectors, positions))

    def get_config(self) -> dict[str, Any]:
        own = {"initializer": keras.initializers.serialize(self.initializer)}
        return {**super().get_config(), **own}
