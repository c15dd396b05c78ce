from collections.abc import Sequence
from typing import Any

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.grid_scheme import GridScheme
from keras_pe.layers.positions.sine_position_encoding import LAYOUTS, sinusoids


@register
class GridSinePositionEncoding(GridScheme):
    """Sine encoding for images and video: each axis is encoded in its own share of the width.

    Args:
        grid_shape: Sizes of the axes, such as `(rows, columns)` or `(frames, rows, columns)`.
        max_wavelength: As in `SinePositionEncoding`.
        layout: As in `SinePositionEncoding`, within each axis's share.
        **kwargs: `resize` and `num_extra_tokens`, as in `GridScheme`.

    Call arguments:
        inputs: `(batch, *grid_shape, width)` or `(batch, cells, width)`.
        start_index: Row-major number of the first cell.
        positions: Row-major numbers of the cells, or coordinates `(batch, length, axes)`.
            Overrides `start_index`.

    Returns:
        The encoding, in the shape of `inputs`.

    Example:

    >>> tuple(pe.layers.GridSinePositionEncoding((4, 6))(np.zeros((1, 4, 6, 16))).shape)
    (1, 4, 6, 16)
    """

    def __init__(
        self,
        grid_shape: Sequence[int],
        max_wavelength: float = 10000,
        layout: str = "interleaved",
        **kwargs: Any,
    ) -> None:
        super().__init__(grid_shape, **kwargs)
        self.max_wavelength = arguments.positive("max_wavelength", max_wavelength)
        self.layout = arguments.choice("layout", layout, LAYOUTS)

    def build(self, input_shape: Shape) -> None:
        self._shares(input_shape[-1])

    def encode(self, positions: Tensor, width: int) -> Tensor:
        def along_axis(coordinate: Tensor, pairs: int) -> Tensor:
            settings = self.max_wavelength, self.layout, self.compute_dtype
            return sinusoids(coordinate, 2 * pairs, *settings)

        return self._per_axis(along_axis, positions, width)

    def get_config(self) -> dict[str, Any]:
        own = {"max_wavelength": self.max_wavelength, "layout": self.layout}
        return {**super().get_config(), **own}
