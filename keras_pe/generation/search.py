"""One step of each search strategy: from log-probabilities to the next hypotheses."""

from typing import NamedTuple

from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.generation.constraints import sample
from keras_pe.generation.options import SearchOptions

IMPOSSIBLE = float("-inf")
_GROUP = 64


class Hypotheses(NamedTuple):
    tokens: Tensor  #: `(batch, beams, steps)`, -1 after the last token.
    scores: Tensor  #: `(batch, beams)`.


class Search(NamedTuple):
    live: Hypotheses  #: Scored by the sum of log-probabilities.
    finished: Hypotheses  #: Best first, scored with the length penalty.
    last: Tensor  #: The newest token of each live hypothesis, `(batch, beams)`.
    done: Tensor  #: `(batch,)`.


def begin(limits: Tensor, beams: int, steps: int | Tensor) -> Search:
    batch = ops.shape(limits)[0]
    tokens = ops.zeros((batch, beams, steps), "int32") - 1
    zeros = ops.zeros((batch, beams), "float32")
    first_only = ops.where(ops.arange(beams, dtype="int32") > 0, IMPOSSIBLE, zeros)
    live, finished = Hypotheses(tokens, first_only), Hypotheses(tokens, zeros + IMPOSSIBLE)
    return Search(live, finished, ops.zeros((batch, beams), "int32"), limits < 1)


def single_step(
    search: Search,
    log_probs: Tensor,
    step: Tensor,
    limits: Tensor,
    uniform: Tensor,
    options: SearchOptions,
) -> Search:
    """Greedy search or sampling. `log_probs` is `(batch, 1, vocabulary)`."""
    log_probs = log_probs[:, 0]
    if options.samples:
        token = sample(log_probs, uniform, options.temperature, options.top_k, options.top_p)
    else:
        token = ops.cast(ops.argmax(log_probs, axis=-1), "int32")
    token = ops.expand_dims(token, 1)
    gain = ops.take_along_axis(log_probs, token, axis=1)
    # Constraints can bar every token, which ends the row.
    moves = ops.expand_dims(~search.done, 1) & (gain > IMPOSSIBLE)
    tokens = _appended(search.live.tokens, ops.where(moves, token, -1), step)
    live = Hypotheses(tokens, search.live.scores + ops.where(moves, gain, 0.0))
    scores = ops.where(moves, _penalized(live.scores, step + 1, options), search.finished.scores)
    done = ~moves[:, 0] | (step + 1 >= limits)
    if options.end_token_id is not None:
        done = done | ops.equal(token[:, 0], options.end_token_id)
    return Search(live, Hypotheses(tokens, scores), token, done)


def beam_step(
    search: Search, log_probs: Tensor, step: Tensor, limits: Tensor, options: SearchOptions
) -> tuple[Search, Tensor]:
    """Beam search. Also returns the beam that each new hypothesis continues."""
    beams, end, vocabulary = options.num_beams, options.end_token_id, log_probs.shape[-1]
    # Each beam's best tokens, one to spare for the end token, hold the best of all.
    width = min(beams + 1, vocabulary)
    best, ids = top_k(ops.reshape(log_probs, (-1, vocabulary)), width)
    totals = ops.reshape(best, (-1, beams, width)) + ops.expand_dims(search.live.scores, -1)
    totals, picks = ops.top_k(ops.reshape(totals, (-1, beams * width)), min(2, width) * beams)
    ids = ops.cast(pick(ops.reshape(ids, (-1, beams * width)), picks), "int32")
    parents = ops.cast(ops.floor_divide(picks, width), "int32")
    tokens = _appended(pick(search.live.tokens, parents), ids, step)
    ends = ops.equal(ids, -1 if end is None else end)

    # Only a candidate that earned a place in the beam may finish.
    finishes = (ends | ops.expand_dims(step + 1 >= limits, 1)) & ops.expand_dims(~search.done, 1)
    scores = ops.where(finishes, _penalized(totals, step + 1, options), IMPOSSIBLE)[:, :beams]
    scores, kept = ops.top_k(ops.concatenate([search.finished.scores, scores], 1), beams)
    pool = ops.concatenate([search.finished.tokens, tokens[:, :beams]], 1)
    finished = Hypotheses(pick(pool, kept), scores)

    totals, kept = ops.top_k(ops.where(ends, IMPOSSIBLE, totals), beams)
    if options.early_stopping:
        # Or a few early ends would cut short a better hypothesis that is still going.
        ahead = _penalized(totals[:, 0], step + 1, options) <= scores[:, 0]
        settled = (scores[:, -1] > IMPOSSIBLE) & ahead
    else:
        # Sums only fall, so a live hypothesis does best at the length that the penalty favours.
        length = limits if options.length_penalty > 0 else step + 2
        needed = scores[:, (options.num_return_sequences or 1) - 1]
        settled = _penalized(totals[:, 0], length, options) <= needed
    done = search.done | settled | (step + 1 >= limits)
    live = Hypotheses(pick(tokens, kept), totals)
    return Search(live, finished, pick(ids, kept), done), pick(parents, kept)


def top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`ops.top_k` of `(rows, vocabulary)`, searching only the `k` groups with the best maxima."""
    size = scores.shape[1]
    if size < 4 * k * _GROUP:
        return ops.top_k(scores, k)
    if size % _GROUP:
        scores = ops.pad(scores, ((0, 0), (0, -size % _GROUP)), constant_values=IMPOSSIBLE)
    groups = ops.reshape(scores, (-1, -(-size // _GROUP), _GROUP))
    _, chosen = ops.top_k(ops.max(groups, axis=-1), k)
    best, places = ops.top_k(ops.reshape(pick(groups, chosen), (-1, k * _GROUP)), k)
    ids = pick(chosen, ops.floor_divide(places, _GROUP)) * _GROUP + ops.mod(places, _GROUP)
    return best, ops.minimum(ids, size - 1)


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """For each batch row, the entries of axis 1 at `indices`."""
    rows, count = ops.shape(values)[0], values.shape[1]
    flat = ops.reshape(values, (rows * count, *ops.shape(values)[2:]))
    starts = ops.expand_dims(ops.arange(rows, dtype="int32") * count, 1)
    return backend.take(flat, starts + ops.cast(indices, "int32"), axis=0)


def _appended(tokens: Tensor, new: Tensor, step: Tensor) -> Tensor:
    here = ops.equal(ops.arange(ops.shape(tokens)[2], dtype="int32"), step)
    return ops.where(here, ops.expand_dims(new, -1), tokens)


def _penalized(sums: Tensor, length: Tensor, options: SearchOptions) -> Tensor:
    return sums / ops.cast(length, "float32") ** float(options.length_penalty)
