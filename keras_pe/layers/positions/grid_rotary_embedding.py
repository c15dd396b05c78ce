from collections.abc import Sequence
from functools import partial
from typing import Any

from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.angles import geometric_frequencies, sin_cos
from keras_pe.layers.positions.grid_scheme import GridScheme
from keras_pe.layers.positions.rotary_embedding import PAIRINGS, rotate
from keras_pe.layers.positions.scheme import spread


@register
class GridRotaryEmbedding(GridScheme):
    """Axial rotary positions: each axis of a grid turns its own share of the feature pairs.

    Attention scores then depend on the offset between two cells along each axis.

    Args:
        grid_shape: Sizes of the axes, such as `(rows, columns)` or `(frames, rows, columns)`.
        max_wavelength: The base of the frequencies. Grid axes are short, so the default is low.
        pairing: As in `RotaryEmbedding`.
        **kwargs: `resize` and `num_extra_tokens`, as in `GridScheme`.

    Call arguments:
        inputs: `(batch, *grid_shape, features)` or `(batch, cells, features)`, with or without
            an axis of heads before the features.
        start_index: Row-major number of the first cell.
        positions: Row-major numbers of the cells, or coordinates `(batch, length, axes)`.
            Overrides `start_index`.

    Returns:
        The rotated inputs.

    Example:

    >>> rotary = pe.layers.GridRotaryEmbedding((4, 6))
    >>> encoder = pe.layers.TransformerEncoder(32, num_heads=2, position=rotary)
    >>> tuple(encoder(np.ones((1, 24, 16))).shape)
    (1, 24, 16)
    """

    def __init__(
        self,
        grid_shape: Sequence[int],
        max_wavelength: float = 100,
        pairing: str = "half",
        **kwargs: Any,
    ) -> None:
        super().__init__(grid_shape, **kwargs)
        self.max_wavelength = arguments.positive("max_wavelength", max_wavelength)
        self.pairing = arguments.choice("pairing", pairing, PAIRINGS)

    def build(self, input_shape: Shape) -> None:
        self._shares(input_shape[-1])

    def transform(self, queries: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(queries, positions), self._rotate(keys, positions)

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        shape = tuple(inputs.shape)
        is_open = self.resize and positions is None and len(shape) == self.num_axes + 2 == 4
        could_be_cells = is_open and backend.is_static(shape[1]) and shape[1] == self.fixed_length
        if could_be_cells and shape[1:3] != tuple(self.grid_shape):
            raise ValueError(
                f"With `resize`, the shape {shape} could be a grid, or cells and heads. Give a "
                "grid an axis of heads, or pass `positions` for cells."
            )
        return super().call(inputs, start_index, positions)

    def _call_flat(self, inputs: Tensor, start_index: Tensor, positions: Tensor | None) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        return self._rotate(x, self.positions_along(x, 1, start_index, positions))

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        def along_axis(is_cosine: bool, coordinate: Tensor, pairs: int) -> Tensor:
            frequencies = geometric_frequencies(pairs, 2 * pairs, self.max_wavelength)
            sin, cos = sin_cos(coordinate, frequencies, backend.dtype_of(x))
            # Less one, so that the zeros of a token with no cell leave it as it is.
            return cos - 1 if is_cosine else sin

        sin, cos = (
            self._per_axis(partial(along_axis, is_cosine), positions, int(x.shape[-1]))
            for is_cosine in (False, True)
        )
        sin, cos = (spread(table, 1, len(x.shape)) for table in (sin, cos + 1))
        return rotate(x, sin, cos, self.pairing)

    def get_config(self) -> dict[str, Any]:
        own = {"max_wavelength": self.max_wavelength, "pairing": self.pairing}
        return {**super().get_config(), **own}
