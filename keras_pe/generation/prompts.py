"""Users' token ids as unpadded rows."""

from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.layers.base import check_dense
from keras_pe.layers.masks import boolean_mask
from keras_pe.layers.ranges import Guard


class Rows(list[np.ndarray]):
    """Rows of token ids from which the padding has been taken out."""


def token_rows(name: str, token_ids: Any, pad: int | None, mask: Any = None) -> Rows:
    """The real tokens of each row of an array or a list of lists."""
    if isinstance(token_ids, Rows):
        return token_ids
    check_dense(token_ids)
    rows = _arrays(name, token_ids)
    if any(row.size and row.dtype.kind not in "iu" for row in rows):
        raise ValueError(f"`{name}` must hold integers. Received dtype {rows[0].dtype}.")
    if mask is None:
        return Rows(row.astype("int64")[row != pad] for row in rows)
    masks = _arrays("padding_mask", mask)
    if [len(row) for row in masks] != [len(row) for row in rows]:
        raise ValueError(f"`padding_mask` must have the shape of `{name}`.")
    if masks:
        boolean_mask("padding_mask", np.concatenate(masks)[None].astype("float32"), Guard())
    return Rows(row.astype("int64")[real != 0] for row, real in zip(rows, masks, strict=True))


def _arrays(name: str, values: Any) -> list[np.ndarray]:
    def host(value: Any) -> Any:
        return backend.known(value) if ops.is_tensor(value) else value

    values = host(values)
    rows = [np.asarray(host(row)) for row in values] if np.iterable(values) else None
    if rows is None or any(row.ndim != 1 for row in rows):
        allowed = "a (batch, length) array or a list of lists, such as [[5, 7, 3]]"
        arguments.refuse(name, values, allowed)
    return rows
