"""An output layer and its cross-entropy in one, so that a batch's logits never exist at once."""

from typing import Any

from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.checks import lookup

#: Rows of logits at a time. Fewer make slow products, and more leave the CPU's cache.
PART_ROWS = 512
#: A very large batch has larger parts, since each part copies the gradient of all the vectors.
_MOST_PARTS = 32


def summed_cross_entropy(
    vectors: Tensor,
    table: Tensor,
    labels: Tensor,
    weights: Tensor,
    smoothing: float,
    trained: tuple[bool, bool],
) -> Tensor:
    """The weighted sum of the losses of the logits `vectors @ table.T`.

    Args:
        vectors: `(rows, width)`.
        table: `(vocabulary, width)`.
        labels: `(rows,)`.
        weights: `(rows,)`.
        smoothing: As in `TokenCrossEntropy`.
        trained: Whether `vectors`, and whether `table`, will be asked for a gradient.
    """

    def rows_of(ids: Tensor) -> Tensor:
        return backend.take(table, ids, axis=0)

    # A loss is the log-sum-exp of the logits less their target, which is linear in the table.
    targets = lookup(rows_of, labels, table.shape[0], "label", "the number of logits")
    if smoothing:
        targets = targets * (1 - smoothing) + ops.mean(table, axis=0) * smoothing
    chosen = ops.sum(vectors * targets, axis=1)
    if vectors.shape[0] == 0:
        return ops.sum(chosen)

    @ops.custom_gradient
    def total(vectors: Tensor, table: Tensor, chosen: Tensor) -> Any:
        fixed = map(ops.stop_gradient, (vectors, table, chosen, weights))
        loss, *gradients = _in_parts(*fixed, trained=trained)

        def backward(*args: Tensor, upstream: Tensor | None = None) -> Any:
            upstream = args[0] if upstream is None else upstream  # torch passes it by name.
            pairs = zip((*gradients, -weights), (*trained, True), strict=True)
            return tuple(gradient * upstream if needed else None for gradient, needed in pairs)

        return loss, backward

    return total(vectors, table, chosen)


def _in_parts(*inputs: Tensor, trained: tuple[bool, bool]) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and the gradients of its log-sum-exps, made while each part's logits exist."""
    vectors, table, chosen, weights = inputs
    rows = ops.shape(vectors)[0]
    count = backend.smaller((rows + PART_ROWS - 1) // PART_ROWS, _MOST_PARTS)
    size = (rows + count - 1) // count
    # Rows of weight zero fill up the last part.
    slots = backend.arange(count * size)
    sources = ops.minimum(slots, rows - 1)
    weights = backend.zero_unless(slots < rows, backend.take(weights, sources, axis=0))
    columns = [backend.take(x, sources, axis=0) for x in (vectors, chosen)] + [weights]
    parts = [ops.reshape(x, (count, size, x.shape[1] if x.ndim > 1 else 1)) for x in columns]

    def add_part(index: Any, sums: Any) -> Any:
        (x, target, weight), (loss, for_vectors, for_table) = (p[index] for p in parts), sums
        logits = backend.inner_products(x, table)
        highest = ops.max(logits, axis=1, keepdims=True)
        powers = backend.exp_in_place(logits, highest)
        norms = ops.sum(powers, axis=1, keepdims=True)
        loss = loss + ops.sum((highest - target + ops.log(norms)) * weight)
        if trained[0]:
            is_this_part = ops.equal(backend.arange(count), index)[:, None, None]
            for_vectors = backend.where(
                is_this_part, powers @ table * (weight / norms), for_vectors
            )
        if trained[1]:
            for_table = backend.add_product(for_table, powers, x * (weight / norms))
        return loss, for_vectors, for_table

    likes = zip((parts[0], table), trained, strict=True)
    zeros = [ops.zeros_like(x) if needed else ops.zeros(()) for x, needed in likes]
    loss, for_vectors, for_table = ops.fori_loop(0, count, add_part, (ops.zeros(()), *zeros))
    if trained[0]:
        for_vectors = ops.reshape(for_vectors, (-1, vectors.shape[1]))[:rows]
    return loss, for_vectors, for_table
