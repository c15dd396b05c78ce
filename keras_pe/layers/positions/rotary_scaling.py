"""Frequency scaling, which lets a rotary model read past its trained length."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pe import arguments
from keras_pe.layers.positions.angles import geometric_frequencies

ROPE_TYPES = ("linear", "ntk", "yarn", "llama3", "dynamic", "longrope", "dynamic_ntk")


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
    short_factor: Any = None
    long_factor: Any = None
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        arguments.choice("rope_type", self.rope_type, ROPE_TYPES)
        arguments.positive("scaling_factor", self.scaling_factor)
        arguments.integer("original_max_position_embeddings", self.original_max_position_embeddings)
        arguments.flag("truncate", self.truncate)
        for low, high in (("beta_slow", "beta_fast"), ("low_freq_factor", "high_freq_factor")):
            floor = arguments.positive(low, getattr(self, low))
            if arguments.positive(high, getattr(self, high)) <= floor:
                arguments.refuse(high, getattr(self, high), f"above `{low}`, which is {floor}")
        arguments.optional_positive("attention_factor", self.attention_factor)
        for name in ("short_factor", "long_factor"):
            factors = getattr(self, name)
            if factors is not None or self.rope_type == "longrope":
                if not np.iterable(factors):
                    arguments.refuse(name, factors, "a list with a number for each pair")
                object.__setattr__(self, name, tuple(arguments.positive(name, x) for x in factors))

    @property
    def follows_length(self) -> bool:
        """Whether the frequencies change once a sequence is longer than the trained length."""
        return self.rope_type in ("longrope", "dynamic_ntk")

    @property
    def amplitude(self) -> float:
        """YaRN and LongRoPE sharpen attention by lengthening queries and keys."""
        if self.attention_factor is not None:
            return self.attention_factor
        growth = math.log(max(self.scaling_factor, 1))
        if self.rope_type == "longrope" and growth:
            return math.sqrt(1 + growth / math.log(self.original_max_position_embeddings))
        return 1 + 0.1 * growth if self.rope_type == "yarn" else 1.0

    def per_pair(self, name: str, pairs: int) -> np.ndarray:
        if len(factors := getattr(self, name)) != pairs:
            arguments.refuse(name, factors, f"a list with a number for each of the {pairs} pairs")
        return np.array(factors)

    def frequencies(self, width: int, base: float, denominator: int | None = None) -> np.ndarray:
        """Radians per position for each of the `width // 2` pairs, in float64.

        For the scalings that follow the length, these hold within the trained length.
        """
        factor = self.scaling_factor
        stretch = factor ** (width / max(width - 2, 1))
        if self.rope_type == "ntk":
            base = base * stretch
        plain = geometric_frequencies(width // 2, denominator or width, base)
        if self.rope_type == "linear":
            return plain / factor
        if self.rope_type == "dynamic":
            return plain / stretch
        if self.rope_type in ("ntk", "dynamic_ntk"):
            return plain
        if self.rope_type == "longrope":
            return plain / self.per_pair("short_factor", width // 2)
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
