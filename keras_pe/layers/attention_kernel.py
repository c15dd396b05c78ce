"""Scaled dot-product attention on `(batch, heads, length, head_dim)` tensors."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention_pattern import HIDDEN, Pattern
from keras_pe.layers.dropout import Noise
from keras_pe.layers.position_scheme import PositionScheme

#: Scores computed at a time: few on a CPU, so that they stay in its cache.
CPU_BLOCK, ACCELERATOR_BLOCK = 2**20, 2**28
MIN_BLOCK_QUERIES = 128
#: Causal attention runs in this many stages, each over only the keys that it can see.
_STAGES = 4


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pattern: Pattern,
    scheme: PositionScheme | None = None,
    dropout: tuple[float, keras.random.SeedGenerator] | None = None,
    return_weights: bool = False,
    note: Callable[[str, Tensor], Tensor] = lambda _, value: value,
) -> tuple[Tensor, Tensor | None]:
    """Returns the attended values and, if asked, the weights before dropout.

    Keys and values may have fewer heads than queries. A query that sees no key gives zeros.
    `scheme` biases the scores. `dropout` is a rate and a seed generator.
    """
    noise = dropout and Noise.draw((*ops.shape(queries)[:3], ops.shape(keys)[2]), *dropout)
    if return_weights:
        attended, weights = _by_products(queries, keys, values, pattern, scheme, noise, note)
        return attended, note("weights", _seeing_only(pattern.visible(), weights))
    size = _block_size(queries, keys)
    if size is None or (_fuses(queries, pattern, scheme, noise) and pattern.is_compact):
        return _whole(queries, keys, values, pattern, scheme, noise), None
    return _in_blocks(queries, keys, values, pattern, scheme, noise, size), None


def _block_size(queries: Tensor, keys: Tensor) -> int | None:
    """How many queries to take at a time. None is all, as it must be for an unknown length."""
    (batch, heads, length, _), count = queries.shape, keys.shape[2]
    if not backend.is_static(length, count) or length <= MIN_BLOCK_QUERIES:
        return None
    scores = (batch if isinstance(batch, int) else 8) * heads * length * count
    blocks = -(-scores // (CPU_BLOCK if backend.on_cpu(queries) else ACCELERATOR_BLOCK))
    blocks = min(blocks, length // MIN_BLOCK_QUERIES)
    return -(-length // blocks) if blocks > 1 else None


def _in_blocks(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pattern: Pattern,
    scheme: PositionScheme | None,
    noise: Noise | None,
    size: int,
) -> Tensor:
    """Attention in linear memory, also in the backward pass."""
    length, count = queries.shape[2], -(-queries.shape[2] // size)
    # The last block is filled up with copies of the last query.
    indices = np.minimum(np.arange(count * size, dtype="int32"), length - 1).reshape(count, size)

    def block(
        part: Tensor, rows: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        seen = keys.shape[2]
        own = replace(pattern, bias=bias).select(rows, backend.indices(seen))
        words = noise and Noise(
            noise.rate, backend.take(noise.rows, rows, axis=2), noise.columns[:seen]
        )
        return _whole(part, keys, values, own, scheme, words)

    staged = pattern.causal and pattern.queries is pattern.keys
    edges = sorted({count * stage // _STAGES for stage in range(_STAGES + 1)})
    outputs = []
    for first, end in pairwise(edges if staged else (0, count)):
        rows, seen = ops.convert_to_tensor(indices[first:end]), end * size if staged else None
        parts = ops.moveaxis(backend.take(queries, rows, axis=2), 2, 0)
        shared = [keys[:, :, :seen], values[:, :, :seen]]
        shared += [] if pattern.bias is None else [pattern.bias]
        weights = [] if scheme is None else scheme.trainable_weights
        outputs.append(backend.map_recomputed(block, (parts, rows), shared, weights))
    joined = ops.moveaxis(ops.concatenate(outputs, 0), 0, 2)
    return ops.reshape(joined, (-1, queries.shape[1], count * size, queries.shape[3]))[
        :, :, :length
    ]


def _fuses(
    queries: Tensor, pattern: Pattern, scheme: PositionScheme | None, noise: Noise | None
) -> bool:
    plain = scheme is None and pattern.bias is None and noise is None
    return plain and backend.has_fused_attention(backend.dtype_of(queries))


def _whole(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pattern: Pattern,
    scheme: PositionScheme | None,
    noise: Noise | None,
) -> Tensor:
    if not _fuses(queries, pattern, scheme, noise):
        return _by_products(queries, keys, values, pattern, scheme, noise)[0]
    if pattern.is_plain:
        return backend.fused_attention(queries, keys, values, None, pattern.causal)
    visible = pattern.visible()
    return _seeing_only(visible, backend.fused_attention(queries, keys, values, visible, False))


def _by_products(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    pattern: Pattern,
    scheme: PositionScheme | None,
    noise: Noise | None,
    note: Callable[[str, Tensor], Tensor] = lambda _, value: value,
) -> tuple[Tensor, Tensor]:
    dtype, heads, head_dim = backend.dtype_of(queries), int(queries.shape[1]), int(queries.shape[3])
    scores = _grouped_product(queries * head_dim**-0.5, keys, "bhqd,bhkd->bhqk")
    scores, visible = note("scores", ops.cast(scores, backend.wide(dtype))), pattern.visible()
    if scheme is not None:
        bias = scheme.score_bias(pattern.queries.positions, pattern.keys.positions, heads)
        scores = scores + ops.cast(bias, scores.dtype)
    if pattern.bias is not None:
        scores = scores + ops.cast(pattern.bias, scores.dtype)
    if visible is not None:
        scores = ops.where(visible, scores, ops.cast(HIDDEN, scores.dtype))
    weights = ops.cast(backend.softmax(note("masked scores", scores)), dtype)
    kept = weights if noise is None else noise.apply(weights)
    return _seeing_only(visible, _grouped_product(kept, values, "bhqk,bhkd->bhqd")), weights


def _seeing_only(visible: Tensor | None, x: Tensor) -> Tensor:
    """`x` with zeros for the queries that see no key."""
    return x if visible is None else backend.keep(ops.any(visible, axis=-1, keepdims=True), x)


def _grouped_product(left: Tensor, right: Tensor, equation: str) -> Tensor:
    """A product in which consecutive heads of `left` share one head of `right`, uncopied."""
    heads, shared = int(left.shape[1]), int(right.shape[1])
    if heads != shared and not backend.is_static(*left.shape):
        # Exporters to ONNX cannot follow the reshaping below.
        owners = np.arange(heads, dtype="int32") * shared // heads
        right, shared = backend.take(right, owners, axis=1), heads
    if heads == shared:
        return ops.einsum(equation, left, right)
    batch, _, length, inner = ops.shape(left)
    stacked = ops.reshape(left, (batch, shared, heads // shared * length, inner))
    product = ops.einsum(equation, stacked, right)
    return ops.reshape(product, (batch, heads, length, ops.shape(product)[3]))
