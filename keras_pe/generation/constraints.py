"""What changes the logits before a token is chosen."""

from keras import ops

from keras_pe.backend import Tensor


def occurs(tokens: Tensor, counts: Tensor, vocabulary_size: int) -> Tensor:
    """For `(batch, beams, length)` tokens, which ids stand where `counts` is True."""
    batch, beams, _ = tokens.shape
    starts = ops.reshape(ops.arange(batch * beams, dtype="int32"), (batch, beams, 1))
    cells = ops.reshape(starts * vocabulary_size + ops.maximum(tokens, 0), (-1,))
    hits = ops.reshape(ops.cast(counts, "float32"), (-1,))
    totals = ops.segment_sum(hits, cells, batch * beams * vocabulary_size)
    return ops.reshape(totals, (batch, beams, vocabulary_size)) > 0


def penalize_repeats(logits: Tensor, history: Tensor, penalty: float) -> Tensor:
    """`history` is `(batch, beams, length)`, with -1 where there is no token."""
    lowered = ops.where(logits > 0, logits / penalty, logits * penalty)
    return ops.where(occurs(history, history >= 0, logits.shape[-1]), lowered, logits)


def repeats_ngram(history: Tensor, end: Tensor, size: int, vocabulary_size: int) -> Tensor:
    """Which ids would complete an n-gram that `history[..., :end]` already holds."""
    length = history.shape[-1]
    padded = ops.pad(history, ((0, 0), (0, 0), (size - 1, 0)), constant_values=-1)
    matches = history >= 0
    for back in range(size - 1):
        recent = ops.take(padded, ops.reshape(end + back, (1,)), axis=2)
        matches = matches & ops.equal(padded[..., back : back + length], recent) & (recent >= 0)
    return occurs(history, matches, vocabulary_size)


def sample(
    log_probs: Tensor, uniform: Tensor, temperature: float | None, k: int | None, p: float | None
) -> Tensor:
    """Draws from `(batch, vocabulary)` by inverting the distribution at `uniform`, `(batch,)`."""
    ids, logits = None, log_probs / (temperature or 1.0)
    if k is not None or p is not None:
        logits, ids = ops.top_k(logits, min(k or logits.shape[-1], logits.shape[-1]))
    weights = ops.exp(logits - ops.max(logits, axis=-1, keepdims=True))
    totals, possible = ops.cumsum(weights, axis=-1), weights > 0
    if p is not None and p < 1:
        possible = possible & (totals - weights < p * totals[:, -1:])
    total = ops.max(ops.where(possible, totals, 0.0), axis=-1, keepdims=True)
    reached = possible & (totals >= ops.expand_dims(uniform, -1) * total)
    choice = ops.argmax(ops.cast(reached, "int32"), axis=-1)
    if ids is not None:
        choice = ops.take_along_axis(ids, ops.expand_dims(choice, -1), axis=-1)[:, 0]
    return ops.cast(choice, "int32")
