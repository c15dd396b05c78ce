"""Rows of token ids as the loop's input: tensors of a few fixed shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.generation.loop import Request
from keras_pe.generation.options import MAX_NEW_TOKENS
from keras_pe.generation.prompts import Rows

#: Larger batches are decoded in parts, which bounds memory and the number of compiled shapes.
MAX_ROWS = 256
#: So many sequences keep a core busy with products, and so are worth a thread of their own.
FULL_PART = 64
_SHORTEST = 16


def checked_limits(max_new_tokens: Any, prompts: Rows, max_length: int | None) -> np.ndarray:
    limits = _per_row("max_new_tokens", max_new_tokens, len(prompts), 1, MAX_NEW_TOKENS)
    for index, (prompt, limit) in enumerate(zip(prompts, limits, strict=True)):
        if not len(prompt):
            raise ValueError(f"Prompt {index} is empty. Begin it with the start token.")
        if max_length is not None and limit > (room := max_length - len(prompt) + 1):
            allowed = f"at most {room} here: the position table holds {max_length} tokens"
            arguments.refuse("max_new_tokens", limit, allowed)
    return np.array(limits, "int32")


def random_streams(seed: Any, rows: int, copies: int) -> list[list[int]]:
    """The seed of each sample's own stream of draws."""
    if seed is None:
        seed = np.random.randint(2**31)  # Follows `keras.utils.set_random_seed`.
    seeds, shared = _per_row("seed", seed, rows, 0, None), np.ndim(seed) == 0
    return [[seeds[row], row * shared, copy] for row in range(rows) for copy in range(copies)]


def worth_halving(rows: int, beams: int) -> bool:
    """Whether a batch is decoded sooner as two halves of one shape, side by side."""
    return 1 < rows <= MAX_ROWS and _rounded(rows) * beams >= 2 * FULL_PART and backend.overlaps()


def requests(
    prompts: Rows,
    sources: Rows | None,
    limits: np.ndarray,
    streams: list[list[int]] | None,
    copies: int,
    halves: bool,
    pad: int,
) -> Iterator[tuple[int, Request]]:
    """Batches that hold each row `copies` times, each with its number of real rows."""
    if sources is not None and len(sources) != len(prompts):
        raise ValueError(f"There are {len(sources)} sources for {len(prompts)} prompts.")
    total = len(prompts) * copies
    size = min(MAX_ROWS, _rounded(total)) // (2 if halves else 1)
    for first in range(0, total, size):
        count = min(size, total - first)
        # Rows past `count` only round the shape. Their limit of 0 makes them done at once.
        padded = size if halves else _rounded(count)
        rows = (first + np.arange(padded) % count) // copies
        row_limits = np.where(np.arange(len(rows)) < count, limits[rows], np.int32(0))
        uniforms = np.zeros((len(rows), _rounded(int(row_limits.max()), _SHORTEST)), "float32")
        for draws, stream in zip(uniforms, (streams or [])[first : first + count], strict=False):
            draws[:] = np.random.default_rng(stream).random(len(draws))
        source = () if sources is None else _left_padded([sources[i] for i in rows], _SHORTEST, pad)
        prompt = _left_padded([prompts[i] for i in rows], 1 if source else _SHORTEST, pad)
        request = Request(*prompt, source, row_limits, uniforms)
        yield count, keras.tree.map_structure(ops.convert_to_tensor, request)


def power_of_two(size: int, minimum: int) -> int:
    return max(minimum, 1 << (size - 1).bit_length())


def _rounded(size: int, minimum: int = 1) -> int:
    """The next power of two, on backends that compile a graph for each shape."""
    return power_of_two(size, minimum) if backend.COMPILES else max(size, 1)


def _left_padded(
    rows: Sequence[np.ndarray], minimum: int, pad: int
) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    width = _rounded(int(lengths.max()), minimum)
    mask = np.arange(width) >= width - lengths[:, None]
    ids = np.full(mask.shape, pad, "int32")
    ids[mask] = np.concatenate(rows)
    return ids, mask


def _per_row(name: str, value: Any, rows: int, minimum: int, maximum: int | None) -> list[int]:
    if np.ndim(value) == 0:
        return [arguments.integer(name, value, minimum, maximum)] * rows
    if len(value) != rows:
        arguments.refuse(name, value, f"one integer, or one for each of the {rows} rows")
    return [arguments.integer(name, item, minimum, maximum) for item in value]
