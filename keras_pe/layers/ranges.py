"""Checks on values: a `ValueError` where the value is known, NaN inside a compiled graph."""

from collections.abc import Callable

import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor


def poison(x: Tensor, failed: Tensor | None) -> Tensor:
    """`x` with NaN where `failed`, whose axes are the leading axes of `x`."""
    if failed is None:
        return x
    for _ in range(len(x.shape) - len(failed.shape)):
        failed = ops.expand_dims(failed, -1)
    return ops.where(failed, ops.cast(np.nan, x.dtype), x)


class Guard:
    """Collects the checks of one call, and spoils the batch rows that could not raise."""

    def __init__(self) -> None:
        self._failed: Tensor | None = None

    def require(self, holds: bool | Tensor, message: Callable[[], str]) -> None:
        """`holds` is a Python bool, a scalar, or a tensor whose first axis is the batch."""
        visible = backend.known(holds)
        if visible is None:
            failed = ops.logical_not(holds)
            if len(failed.shape) > 1:
                failed = ops.any(failed, axis=tuple(range(1, len(failed.shape))))
            self._failed = failed if self._failed is None else self._failed | failed
        elif not visible.all() and not backend.is_inferring_shapes():
            raise ValueError(message())

    def apply(self, x: Tensor) -> Tensor:
        return poison(x, self._failed)


def check_indices(values: np.ndarray, limit: int, what: str, limit_name: str) -> None:
    wrong = values[~((values >= 0) & (values < limit) & (values == np.floor(values)))]
    if wrong.size and not backend.is_inferring_shapes():
        raise ValueError(
            f"A {what} must be a whole number from 0 to {limit - 1}, since {limit_name} is "
            f"{limit}. Received: {wrong.max() if wrong.max() >= limit else wrong.min()}"
        )


def lookup(
    read: Callable[[Tensor], Tensor], indices: Tensor, limit: int, what: str, limit_name: str
) -> Tensor:
    """`read(indices)` for a table of `limit` rows, which never wraps or clamps an index."""
    visible = backend.known(indices)
    if visible is not None:
        check_indices(visible, limit, what, limit_name)
        return read(ops.cast(indices, "int32"))
    safe = ops.clip(ops.cast(indices, "int32"), 0, limit - 1)
    return poison(read(safe), ops.not_equal(ops.cast(safe, indices.dtype), indices))
