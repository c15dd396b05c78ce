"""One step of each search strategy: from candidate tokens to the next hypotheses."""

from typing import NamedTuple

from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor, top_k, where
from keras_pe.generation.candidates import IMPOSSIBLE, pick
from keras_pe.generation.options import SearchOptions


class Hypotheses(NamedTuple):
    tokens: Tensor  #: `(batch, beams, steps)`, -1 after the last token.
    scores: Tensor  #: `(batch, beams)`.


class Search(NamedTuple):
    live: Hypotheses  #: Scored by the sum of log-probabilities.
    finished: Hypotheses  #: Best first, scored with the length penalty.
    last: Tensor  #: The newest token of each live hypothesis, `(batch, beams)`.
    done: Tensor  #: `(batch,)`.


def begin(last: Tensor, limits: Tensor, beams: int, steps: int | Tensor) -> Search:
    """`last` is the last token of each prompt, `(batch, 1)`."""
    batch = ops.shape(limits)[0]
    tokens = ops.zeros((batch, beams, steps), "int32") - 1
    zeros = ops.zeros((batch, beams), "float32")
    first_only = where(backend.indices(beams) > 0, IMPOSSIBLE, zeros)
    live, finished = Hypotheses(tokens, first_only), Hypotheses(tokens, zeros + IMPOSSIBLE)
    return Search(live, finished, ops.concatenate([last] * beams, axis=1), limits < 1)


def single_step(
    search: Search,
    gain: Tensor,
    token: Tensor,
    step: Tensor,
    limits: Tensor,
    options: SearchOptions,
) -> Search:
    """Greedy search or sampling, given each row's token and its log-probability, `(batch, 1)`."""
    # Constraints can bar every token, which ends the row.
    moves, length = ~search.done[:, None] & (gain > IMPOSSIBLE), step + 1
    tokens = _appended(search.live.tokens, where(moves, token, -1), step)
    live = Hypotheses(tokens, search.live.scores + where(moves, gain, 0.0))
    scores = where(moves, _penalized(live.scores, length, options), search.finished.scores)
    done = ~moves[:, 0] | (length >= limits)
    if options.end_token_id is not None:
        done = done | (token[:, 0] == options.end_token_id)
    return Search(live, Hypotheses(tokens, scores), token, done)


def beam_step(
    search: Search, gains: Tensor, ids: Tensor, step: Tensor, limits: Tensor, options: SearchOptions
) -> tuple[Search, Tensor]:
    """Beam search, given each beam's best tokens and their log-probabilities, a row per beam.

    Also returns the beam that each new hypothesis continues.
    """
    beams, end, width = options.num_beams, options.end_token_id, ids.shape[-1]
    totals = backend.reshape(gains, (-1, beams, width)) + search.live.scores[..., None]
    totals, picks = top_k(backend.reshape(totals, (-1, beams * width)), min(2, width) * beams)
    ids, parents = pick(backend.reshape(ids, (-1, beams * width)), picks), picks // width
    tokens = _appended(pick(search.live.tokens, parents), ids, step)
    ends, length = ids == (-1 if end is None else end), step + 1

    # Only a candidate that earned a place in the beam may finish.
    finishes = (ends | (length >= limits)[:, None]) & ~search.done[:, None]
    scores = where(finishes, _penalized(totals, length, options), IMPOSSIBLE)[:, :beams]
    scores, kept = top_k(ops.concatenate([search.finished.scores, scores], 1), beams)
    pool = ops.concatenate([search.finished.tokens, tokens[:, :beams]], 1)
    finished = Hypotheses(pick(pool, kept), scores)

    totals, kept = top_k(where(ends, IMPOSSIBLE, totals), beams)
    if options.early_stopping:
        # Or a few early ends would cut short a better hypothesis that is still going.
        ahead = _penalized(totals[:, 0], length, options) <= scores[:, 0]
        settled = (scores[:, -1] > IMPOSSIBLE) & ahead
    else:
        # Sums only fall, so a live hypothesis does best at the length that the penalty favours.
        favoured = limits if options.length_penalty > 0 else length + 1
        needed = scores[:, (options.num_return_sequences or 1) - 1]
        settled = _penalized(totals[:, 0], favoured, options) <= needed
    done = search.done | settled | (length >= limits)
    live = Hypotheses(pick(tokens, kept), totals)
    return Search(live, finished, pick(ids, kept), done), pick(parents, kept)


def _appended(tokens: Tensor, new: Tensor, step: Tensor) -> Tensor:
    return where(backend.indices(backend.shape(tokens)[2]) == step, new[..., None], tokens)


def _penalized(sums: Tensor, length: Tensor, options: SearchOptions) -> Tensor:
    return sums / backend.cast(length, sums.dtype) ** float(options.length_penalty)
