from collections.abc import Sequence
from typing import Any

import keras

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.grid_scheme import GridScheme


@register
class GridPositionEmbedding(GridScheme):
    """A learned vector for each cell of an image or video grid.

    `transfer_weights` fits a trained table to another resolution.

    Args:
        grid_shape: Sizes of the axes, such as `(rows, columns)` or `(frames, rows, columns)`.
        initializer: Initializer of the `(cells, width)` table.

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
            shape=(self.fixed_length, input_shape[-1]),
            initializer=self.initializer,
        )

    @property
    def table_shape(self) -> tuple[int, ...]:
        return tuple(self.grid_shape)

    def encode(self, positions: Tensor, width: int) -> Tensor:
        return self._read(self.position_embeddings, positions)

    def get_config(self) -> dict[str, Any]:
        own = {"initializer": keras.initializers.serialize(self.initializer)}
        return {**super().get_config(), **own}
