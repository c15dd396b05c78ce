"""Users' prompts and sources as rows, which the scheduler can sort and batch."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pe import arguments
from keras_pe.arguments import exact_in_32_bits

_ANY_RANK = range(32)


class Rows(list[np.ndarray]):
    """Rows of token ids from which the padding has been taken out."""

    #: For each row, the positions of its tokens, if the caller gave them.
    positions: list[np.ndarray] | None = None


@dataclass
class ArraySources:
    """Sources that reach the encoder in the shape in which they were given."""

    #: For each row, its inputs as a flat list and its mask, without the batch axis.
    rows: list[tuple[list[np.ndarray], np.ndarray | None]]
    like: Any = None  #: Has the structure of the inputs.

    def __len__(self) -> int:
        return len(self.rows)

    def shape(self, row: int) -> tuple[Any, ...]:
        return tuple(np.shape(x) for x in self.rows[row][0])

    def batch(self, rows: np.ndarray) -> tuple[Any, ...]:
        """The two arguments of `encode`."""
        arrays, mask = self.flat_batch(rows)
        return _map_leaves(lambda _: arrays.pop(0), self.like), mask

    def flat_batch(self, rows: np.ndarray) -> tuple[list[np.ndarray], Any]:
        inputs, masks = zip(*(self.rows[row] for row in rows), strict=True)
        mask = None if masks[0] is None else np.stack(masks)
        return list(map(np.stack, zip(*inputs, strict=True))), mask


def token_rows(
    name: str,
    token_ids: Any,
    pad: int | None,
    mask: Any = None,
    positions: Any = None,
    pad_is_token: bool = False,
) -> Rows:
    """The real tokens of each row of an array or a list of lists.

    Where the pad id is also a real token, only an array is taken to be padded, at its two ends.
    """
    if isinstance(token_ids, Rows):
        return token_ids
    rows = _arrays(name, token_ids)
    if any(row.size and row.dtype.kind not in "iu" for row in rows):
        raise ValueError(f"`{name}` must hold integers. Received dtype {rows[0].dtype}.")
    if mask is None:
        pad = None if pad_is_token and isinstance(token_ids, list | tuple) else pad
        real = [np.not_equal(row, -1 - row if pad is None else pad) for row in rows]
        if pad_is_token:
            real = [(row.cumsum() > 0) & (row[::-1].cumsum()[::-1] > 0) for row in real]
    else:
        real = [part != 0 for part in _like(rows, name, "padding_mask", mask)]
        flat = np.concatenate([[0], *_arrays("padding_mask", mask)])
        if not ((flat == 0) | (flat >= 1)).all():
            raise ValueError(arguments.not_a_mask("padding_mask", flat.min(), flat.max()))
    result = Rows(row.astype("int64")[kept] for row, kept in zip(rows, real, strict=True))
    if positions is not None:
        given = zip(_like(rows, name, "positions", positions, (1, 2)), real, strict=True)
        result.positions = [exact_in_32_bits("positions", part[kept]) for part, kept in given]
    return result


def array_sources(sources: Any, pad: int | None, may_be_tokens: bool = True) -> ArraySources:
    """Arrays, a dict or tuple of arrays, or a list with an array for each row.

    If `may_be_tokens`, rows of integers are taken for token ids. They get a mask, and are padded
    on the right to one length.
    """
    if isinstance(sources, ArraySources):
        return sources
    if _is_structure(sources):
        arrays = [_arrays("sources", x, _ANY_RANK) for x in _leaves(sources)]
        if len(set(counts := list(map(len, arrays)))) != 1:
            raise ValueError(
                f"All sources need the batch as their first axis. Received {counts} rows."
            )
        return ArraySources([(list(row), None) for row in zip(*arrays, strict=True)], sources)
    rows = _arrays("sources", sources, _ANY_RANK)
    integers = all(row.ndim == 1 and (row.dtype.kind in "iu" or not row.size) for row in rows)
    if not (may_be_tokens and integers):
        return ArraySources([([row], None) for row in rows])
    ids, mask = pad_rows(rows, max(map(len, rows), default=0), pad or 0, "int64")
    mask = mask if pad is None else mask & (ids != pad)
    pairs = zip(exact_in_32_bits("sources", ids), mask, strict=True)
    return ArraySources([([row], real) for row, real in pairs])


def target_prompts(prefix: Any, count: int, start: Any, pad: int | None) -> Rows:
    """For each of `count` sources, the start token and then its row of `prefix`, if given."""
    prefixes = token_rows("prefix", [[]] * count if prefix is None else prefix, pad)
    if len(prefixes) != count:
        raise ValueError(f"`prefix` has {len(prefixes)} rows for {count} sources.")
    return Rows(np.concatenate([[start], row]) for row in prefixes)


def pad_rows(
    rows: list[np.ndarray], width: int, filler: int, dtype: Any, left: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """One array, `(rows, width, ...)`, and the mask of its real entries."""
    lengths = np.array([len(row) for row in rows], int)[:, None]
    mask = np.arange(width) >= width - lengths if left else np.arange(width) < lengths
    padded = np.full((*mask.shape, *(rows[0].shape[1:] if rows else ())), filler, dtype)
    padded[mask] = np.concatenate(rows) if rows else 0
    return padded, mask


def _is_structure(value: Any) -> bool:
    is_inputs = isinstance(value, tuple) and all(len(getattr(x, "shape", ())) > 1 for x in value)
    return isinstance(value, dict) or (is_inputs and bool(value))


def _map_leaves(function: Any, value: Any) -> Any:
    """Unlike in `keras.tree`, a list is a leaf: it holds the rows of one input."""
    if isinstance(value, dict):
        return {name: _map_leaves(function, value[name]) for name in sorted(value)}
    return tuple(map(function, value)) if _is_structure(value) else function(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _map_leaves(found.append, value)
    return found


def _on_host(value: Any) -> Any:
    if isinstance(value, list | np.ndarray) or not sys.modules.get("keras"):
        return value  # `keras_pe.runtime` comes here too, and must not import Keras.
    from keras import ops

    from keras_pe import backend
    from keras_pe.layers.checks import check_dense

    check_dense(value)
    return backend.concrete_value(value) if ops.is_tensor(value) else value


def _arrays(name: str, values: Any, ranks: Any = (1,)) -> list[np.ndarray]:
    values = _on_host(values)
    is_rows = np.iterable(values) and not isinstance(values, str | dict)
    rows = [np.asarray(_on_host(row)) for row in values] if is_rows else None
    if rows is None or any(row.ndim not in ranks for row in rows):
        allowed = "a (batch, length) array or a list of lists, such as [[5, 7, 3]]"
        arguments.refuse(name, values, allowed)
    return rows


def _like(rows: list[np.ndarray], owner: str, name: str, values: Any, ranks: Any = (1,)) -> Any:
    parts = _arrays(name, values, ranks)
    if [len(part) for part in parts] != [len(row) for row in rows]:
        raise ValueError(f"`{name}` must have the shape of `{owner}`.")
    return parts
