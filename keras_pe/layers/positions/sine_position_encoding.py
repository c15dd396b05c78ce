from typing import Any

from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.angles import geometric_frequencies, sin_cos
from keras_pe.layers.positions.scheme import PositionScheme, sequence_axis

LAYOUTS = ("interleaved", "concatenated")


@register
class SinePositionEncoding(PositionScheme):
    """The sinusoidal encoding of "Attention Is All You Need". It has no weights.

    `PE[pos, 2i] = sin(pos / max_wavelength ** (2i / width))`, and `PE[pos, 2i + 1]` is the cosine
    of the same angle. Values are exact to float32 at any position, then cast.

    Args:
        max_wavelength: The base of the geometric series of wavelengths.
        layout: `"interleaved"`, or `"concatenated"` for all sines and then all cosines.
        time_unit: Makes `positions` timestamps, of which this difference counts as one position.

    Call arguments:
        inputs: `(batch, length, width)`. Only its shape and mask are used.
        start_index: Position of the first token, an integer or a tensor.
        positions: `(length,)` or `(batch, length)`. Overrides `start_index`.

    Returns:
        The encoding, in the shape of `inputs`.

    Example:

    >>> token_ids = keras.Input((None,), dtype="int32")
    >>> embeddings = keras.layers.Embedding(100, 16, mask_zero=True)(token_ids)
    >>> (embeddings + pe.layers.SinePositionEncoding()(embeddings)).shape
    (None, None, 16)
    """

    def __init__(
        self,
        max_wavelength: float = 10000,
        layout: str = "interleaved",
        time_unit: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_wavelength = arguments.positive("max_wavelength", max_wavelength)
        self.layout = arguments.choice("layout", layout, LAYOUTS)
        self.time_unit = arguments.optional_positive("time_unit", time_unit)
        self.takes_timestamps = time_unit is not None

    def build(self, input_shape: Shape) -> None:
        sequence_axis("seq_axis", self.seq_axis, input_shape)

    def encode(self, positions: Tensor, width: int) -> Tensor:
        settings = self.max_wavelength, self.layout, self.compute_dtype, self.time_unit
        return sinusoids(positions, width, *settings)

    def get_config(self) -> dict[str, Any]:
        own = {"max_wavelength": self.max_wavelength, "layout": self.layout}
        return {**super().get_config(), **own, "time_unit": self.time_unit}


def sinusoids(
    positions: Tensor,
    width: int,
    max_wavelength: float,
    layout: str,
    dtype: str,
    time_unit: float | None = None,
) -> Tensor:
    pairs = (width + 1) // 2
    frequencies = geometric_frequencies(pairs, width, max_wavelength)
    sin, cos = sin_cos(positions, frequencies, dtype, time_unit)
    stacked = ops.stack([sin, cos], axis=-1 if layout == "interleaved" else -2)
    encoding = ops.reshape(stacked, (*ops.shape(sin)[:-1], 2 * pairs))
    return encoding[..., :width] if width % 2 else encoding
