"""Frequency scaling, which lets a rotary model read past its trained length."""

import math
from dataclasses import dataclass

import numpy as np

from keras_pe import arguments
from keras_pe.layers.positions.angles import geometric_frequencies

ROPE_TYPES = ("linear", "ntk", "yarn", "llama3", "dynamic")


@dataclass(frozen=True)
class RotaryScaling:
    """The scaling arguments of `RotaryEmbedding`."""

    rope_type: str = "linear"
    scaling_factor: float = 1.0
    original_max_position_embeddings: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        arguments.choice("rope_type", self.rope_type, ROPE_TYPES)
        arguments.positive("scaling_factor", self.scaling_factor)
        arguments.integer("original_max_position_embeddings", self.original_max_position_embeddings)
        arguments.flag("truncate", self.truncate)
        for low, high in (("beta_slow", "beta_fast"), ("low_freq_factor", "high_freq_factor")):
            floor = arguments.positive(low, getattr(self, low))
            if arguments.positive(high, getattr(self, high)) <= floor:
                arguments.refuse(high, getattr(self, high), f"above `{low}`, which is {floor}")

    @property
    def amplitude(self) -> float:
        """YaRN sharpens attention by lengthening queries and keys."""
        return 1 + 0.1 * math.log(max(self.scaling_factor, 1)) if self.rope_type == "yarn" else 1.0

    def frequencies(self, width: int, base: float, denominator: int | None = None) -> np.ndarray:
        """Radians per position for each of the `width // 2` pairs, in float64."""
        factor = self.scaling_factor
        stretch = factor ** (width / max(width - 2, 1))
        if self.rope_type == "ntk":
            base = base * stretch
        plain = geometric_frequencies(width // 2, denominator or width, base)
        if self.rope_type == "linear":
            return plain / factor
        if self.rope_type == "dynamic":
            return plain / stretch
        if self.rope_type == "ntk":
            return plain
        if self.rope_type == "yarn":
            slowed = self._yarn_ramp(width, base)
        else:
            turns = self.original_max_position_embeddings * plain / (2 * np.pi)
            slowed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1.0, 0.0])
        return plain * (1 - slowed + slowed / factor)

    def _yarn_ramp(self, width: int, base: float) -> np.ndarray:
        def pair_that_turns(times: float) -> float:
            wavelength = self.original_max_position_embeddings / times
            return width / 2 * math.log(wavelength / (2 * math.pi), base)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return np.clip((np.arange(width // 2) - first) / max(last - first, 1e-3), 0, 1)
