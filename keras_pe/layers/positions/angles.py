"""Sines and cosines of `position * frequency`, exact at any position without float64."""

from functools import lru_cache

import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.positions.timestamps import fraction_of

_DIGIT = 2048  # Three digits cover int32. A digit times a 12-bit fraction is exact in float32.
_FEW = 256


def geometric_frequencies(count: int, width: float, max_wavelength: float) -> np.ndarray:
    """`max_wavelength ** (-2i / width)` for `i` below `count`, in radians per position."""
    return max_wavelength ** (-2.0 * np.arange(count) / width)


def sin_cos(
    positions: Tensor, frequencies: np.ndarray, dtype: str, time_unit: float | None = None
) -> tuple[Tensor, Tensor]:
    """Two tensors of shape `(*positions.shape, frequencies)`, in float32 or float64.

    NumPy positions give constants, computed once. With a `time_unit`, they are split timestamps.
    """
    dtype = backend.at_least_float32(dtype)
    if time_unit is not None:
        digits = [d for part in (2, 1, 0) for d in _digits(positions[..., part], 2)]
        angles = _reduced_angles(digits, fraction_of(positions), frequencies / time_unit)
        return ops.cast(ops.sin(angles), dtype), ops.cast(ops.cos(angles), dtype)
    if isinstance(positions, np.ndarray):
        tables = _tables(positions.astype("float64").tobytes(), frequencies.tobytes(), dtype)
        shape = (*positions.shape, len(frequencies))
        sin, cos = (ops.convert_to_tensor(table.reshape(shape), dtype) for table in tables)
        return sin, cos
    if not backend.is_float(positions) and backend.on_cpu(positions):
        visible = backend.concrete_value(positions)
        if visible is not None and visible.size <= _FEW:  # NumPy is quicker than many tiny steps.
            return sin_cos(visible, frequencies, dtype)
    if dtype == "float64":
        angles = _column(positions, dtype) * ops.convert_to_tensor(frequencies, dtype)
    elif backend.is_float(positions):
        whole = ops.floor(positions)
        digits = _digits(ops.cast(whole, "int32"), 3)
        angles = _reduced_angles(digits, positions - whole, frequencies)
    else:
        angles = _reduced_angles(_digits(positions, 3), None, frequencies)
    return ops.sin(angles), ops.cos(angles)


@lru_cache(maxsize=8)
def _tables(positions: bytes, frequencies: bytes, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    # `torch.compile` fails on the read-only array that plain bytes would give.
    angles = np.outer(np.frombuffer(bytearray(positions)), np.frombuffer(bytearray(frequencies)))
    return np.sin(angles).astype(dtype), np.cos(angles).astype(dtype)


def _digits(whole: Tensor, count: int) -> list[Tensor]:
    """The lowest first. The last one keeps the sign, and all that is left."""
    if count == 1:
        return [whole]
    higher = ops.floor_divide(whole, _DIGIT)
    return [whole - higher * _DIGIT, *_digits(higher, count - 1)]


def _reduced_angles(
    digits: list[Tensor], fraction: Tensor | None, frequencies: np.ndarray
) -> Tensor:
    """The angles with whole turns taken out before float32 can round them.

    The turns per unit of each digit are reduced on the host
    and split into a coarse part, whose product with the digit is exact and so can be reduced
    again, and a remainder too small for its rounding to matter.
    """
    turns_per_position = frequencies / (2 * np.pi)
    turns: Tensor = 0.0
    if fraction is not None:
        turns = _column(fraction, "float32") * _constant(turns_per_position)
    for place, whole in enumerate(digits):
        digit = _column(whole, "float32")
        unit = (turns_per_position * _DIGIT**place) % 1.0
        coarse = np.round(unit * 4096) / 4096
        product = digit * _constant(coarse)
        turns = turns + (product - ops.floor(product)) + digit * _constant(unit - coarse)
    return (turns - ops.floor(turns + 0.5)) * (2 * np.pi)


def _column(values: Tensor, dtype: str) -> Tensor:
    return ops.expand_dims(ops.cast(values, dtype), -1)


def _constant(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(values.astype("float32"))
