import math
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.checks import ValueChecks
from keras_pe.layers.positions.angles import geometric_frequencies, sin_cos
from keras_pe.layers.positions.rotary_embedding import PAIRINGS, rotate
from keras_pe.layers.positions.scheme import PositionScheme, spread

#: Queries and keys are scaled up and down by at most `2 ** this`, which leaves room for their size.
_MOST_BITS = {"float16": 8}
_USUAL_BITS = 60


@register
class XPosEmbedding(PositionScheme):
    """xPos (Sun et al., 2022): rotary positions whose scores also decay with distance.

    Pair `i` of `d / 2` is scaled by `((2i / d + gamma) / (1 + gamma)) ** (distance / scale_base)`.
    That would grow for later keys, so the attention must be causal. The decay is split
    between queries and keys, whose range limits positions to 33,994 by default, or
    4,532 in float16.

    Args:
        max_wavelength: As in `RotaryEmbedding`.
        scale_base: The distance over which a pair decays by its factor.
        gamma: The fastest decay is by `gamma / (1 + gamma)`.
        pairing: As in `RotaryEmbedding`.

    Example:

    >>> decoder = pe.layers.TransformerDecoder(16, 2, position="xpos")
    >>> tuple(decoder(np.ones((1, 5, 8))).shape)
    (1, 5, 8)
    """

    needs_causal_mask = True

    def __init__(
        self,
        max_wavelength: float = 10000,
        scale_base: float = 512,
        gamma: float = 0.4,
        pairing: str = "half",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_wavelength = arguments.positive("max_wavelength", max_wavelength)
        self.scale_base = arguments.positive("scale_base", scale_base)
        self.gamma = arguments.positive("gamma", gamma)
        self.pairing = arguments.choice("pairing", pairing, PAIRINGS)

    @property
    def position_limit(self) -> int:
        return self._limit(self.compute_dtype)

    def _limit(self, dtype: str) -> int:
        bits = _MOST_BITS.get(dtype, _USUAL_BITS)
        return int(2 * bits * self.scale_base / math.log2(1 + 1 / self.gamma))

    def build(self, queries_shape: Shape) -> None:
        if queries_shape[-1] % 2:
            raise ValueError(f"xPos needs an even head size. Received: {queries_shape[-1]}")

    def transform(self, queries: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        width, limit, checks = (
            int(queries.shape[-1]),
            self._limit(backend.dtype_of(queries)),
            ValueChecks(),
        )
        checks.require(
            (positions >= 0) & (positions < limit),
            lambda: f"xPos takes positions from 0 to {limit - 1} here, or it would overflow.",
        )
        frequencies = geometric_frequencies(width // 2, width, self.max_wavelength)
        sin, cos = sin_cos(positions, frequencies, backend.dtype_of(queries))
        rates = np.log((np.arange(0, width, 2) / width + self.gamma) / (1 + self.gamma))
        # Only differences matter, so the middle of the range is scaled by one.
        centred = ops.expand_dims(ops.cast(positions, sin.dtype) - limit // 2, -1)
        decay = ops.exp(centred * ops.convert_to_tensor(rates / self.scale_base, sin.dtype))
        scales = (checks.apply(scale) for scale in (decay, 1 / decay))
        turned = [
            rotate(x, spread(sin * scale, 1, 4), spread(cos * scale, 1, 4), self.pairing)
            for x, scale in zip((queries, keys), scales, strict=True)
        ]
        return turned[0], turned[1]

    def get_config(self) -> dict[str, Any]:
        names = "max_wavelength", "scale_base", "gamma", "pairing"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
