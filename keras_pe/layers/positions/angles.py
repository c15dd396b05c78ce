"""Sines and cosines of `position * frequency`, exact at any position without float64."""

from functools import lru_cache

import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor

_DIGIT = 2048  # Three digits cover int32. A digit times a 12-bit fraction is exact in float32.
_FEW = 256


def geometric_frequencies(count: int, width: float, max_wavelength: float) -> np.ndarray:
    """`max_wavelength ** (-2i / width)` for `i` below `count`, in radians per position."""
    return max_wavelength ** (-2.0 * np.arange(count) / width)


def sin_cos(positions: Tensor, frequencies: np.ndarray, dtype: str) -> tuple[Tensor, Tensor]:
    """Two tensors of shape `(*positions.shape, frequencies)`, in float32 or float64.

    NumPy positions give constants, computed once.
    """
    dtype = backend.at_least_float32(dtype)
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
    else:
        angles = _reduced_angles(positions, frequencies)
    return ops.sin(angles), ops.cos(angles)


@lru_cache(maxsize=8)
def _tables(positions: bytes, frequencies: bytes, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    # `torch.compile` fails on the read-only array that plain bytes would give.
    angles = np.outer(np.frombuffer(bytearray(positions)), np.frombuffer(bytearray(frequencies)))
    return np.sin(angles).astype(dtype), np.cos(angles).astype(dtype)


def _reduced_angles(positions: Tensor, frequencies: np.ndarray) -> Tensor:
    """The angles with whole turns taken out before float32 can round them.

    A position is split into digits. The turns per unit of each digit are reduced on the host
    and split into a coarse part, whose product with the digit is exact and so can be reduced
    again, and a remainder too small for its rounding to matter.
    """
    turns_per_position = frequencies / (2 * np.pi)
    turns: Tensor = 0.0
    if backend.is_float(positions):
        whole = ops.floor(positions)
        fraction = _column(positions - whole, "float32")
        turns, positions = fraction * _constant(turns_per_position), ops.cast(whole, "int32")
    for place in range(3):
        higher = ops.floor_divide(positions, _DIGIT)
        digit = positions - higher * _DIGIT if place < 2 else positions
        digit, positions = _column(digit, "float32"), higher
        unit = (turns_per_position * _DIGIT**place) % 1.0
        coarse = np.round(unit * 4096) / 4096
        product = digit * _constant(coarse)
        turns = turns + (product - ops.floor(product)) + digit * _constant(unit - coarse)
    return (turns - ops.floor(turns + 0.5)) * (2 * np.pi)


def _column(values: Tensor, dtype: str) -> Tensor:
    return ops.expand_dims(ops.cast(values, dtype), -1)


def _constant(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(values.astype("float32"))
