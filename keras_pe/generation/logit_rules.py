"""From a step's logits to its candidate tokens: penalties, barred tokens and sampling."""

from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.generation.candidates import IMPOSSIBLE, best_tokens, pick, without
from keras_pe.generation.options import SearchOptions, Settings


class Progress(NamedTuple):
    """What a `logits_processor` is told. Its first axis has an entry for each beam of each row.

    Rows are sorted and batched, so that axis does not follow the order of the prompts.

    Attributes:
        prompt: `(sequences, length)`, with -1 before the first token.
        tokens: `(sequences, length)`, the new tokens so far, with -1 after the last.
        last_token: `(sequences,)`, which at first is that of the prompt.
        step: `(sequences,)`, the number of new tokens so far.
    """

    prompt: Tensor
    tokens: Tensor
    last_token: Tensor
    step: Tensor


def next_tokens(
    logits: Tensor,
    read_progress: Callable[[], Progress],
    read_uniforms: Callable[[], Tensor],
    pad: int | None,
    options: SearchOptions,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor]:
    """The log-probabilities and ids of each beam's best tokens, and which rows hold a NaN.

    `logits` is `(batch, beams, vocabulary)`. The first two results have a row for each beam.
    """
    vocabulary, ends, progress = logits.shape[-1], options.end_token_id, cache(read_progress)
    for name in ("end_token_id", "suppress_tokens"):
        for token in getattr(options, name):
            arguments.integer(name, token, 0, vocabulary - 1)
    logits = backend.reshape(logits, (-1, vocabulary))
    if options.repetition_penalty is not None:
        logits = _penalize_repeats(logits, progress(), settings.repetition_penalty)
    if options.logits_processor is not None:
        sequences = logits.shape[0]
        logits = ops.cast(options.logits_processor(logits, progress()), "float32")
        result = "logits_processor(...)"
        arguments.shape(result, logits.shape, sequences=sequences, vocabulary=vocabulary)

    # If no score is returned or compared, the logits need not be normalized.
    scored = options.return_scores or options.num_beams > 1
    total = ops.logsumexp(logits, axis=-1) if scored else backend.max_or_nan(logits)
    if options.logits_processor is not None:  # It may bar every token, which ends the row.
        total = backend.where(backend.max_or_nan(logits) == IMPOSSIBLE, 0.0, total)
    broken = ~ops.all(backend.reshape(abs(total) < np.inf, (-1, options.num_beams)), axis=1)

    if barred := _barred(progress, options, vocabulary):
        logits = backend.where(reduce(ops.logical_or, barred), IMPOSSIBLE, logits)
    pad = None if pad in ends else pad
    if options.samples:
        logits = without(logits, pad)
        ids = _sample(logits, read_uniforms(), options, settings)[:, None]
        best = pick(logits, ids)
    else:
        # Each beam offers enough tokens to fill all beams even if its best ones are end tokens.
        count = 1 if options.num_beams == 1 else options.num_beams + max(len(ends), 1)
        best, ids = best_tokens(logits, min(count, vocabulary), pad)
    return best - total[:, None], ids, broken


def _barred(
    progress: Callable[[], Progress], options: SearchOptions, vocabulary: int
) -> list[Tensor]:
    """For each rule that is on, the tokens that it bars."""

    def among(tokens: tuple[int, ...]) -> Tensor:
        return ops.convert_to_tensor(np.isin(np.arange(vocabulary), tokens))

    barred = [among(options.suppress_tokens)] if options.suppress_tokens else []
    if options.end_token_id and options.min_new_tokens:
        early = progress().step[:, None] < options.min_new_tokens
        barred.append(among(options.end_token_id) & early)
    if options.no_repeat_ngram_size:
        barred.append(_repeats_ngram(progress(), options.no_repeat_ngram_size, vocabulary))
    return barred


def _occurs(tokens: Tensor, chosen: Tensor, vocabulary: int) -> Tensor:
    """For `(sequences, length)` tokens, which ids stand where `chosen` is True."""
    sequences = tokens.shape[0]
    cells = backend.arange(sequences)[:, None] * vocabulary + ops.maximum(tokens, 0)
    hits = ops.reshape(ops.cast(chosen, "float32"), (-1,))
    totals = ops.segment_sum(hits, ops.reshape(cells, (-1,)), sequences * vocabulary)
    return ops.reshape(totals, (sequences, vocabulary)) > 0


def _penalize_repeats(logits: Tensor, progress: Progress, penalty: Tensor) -> Tensor:
    history = ops.concatenate([progress.prompt, progress.tokens], axis=1)
    lowered = ops.where(logits > 0, logits / penalty, logits * penalty)
    return ops.where(_occurs(history, history >= 0, logits.shape[-1]), lowered, logits)


def _repeats_ngram(progress: Progress, size: int, vocabulary: int) -> Tensor:
    """Which ids would complete an n-gram that prompt and output already hold."""
    history = ops.concatenate([progress.prompt, progress.tokens], axis=1)
    length, end = history.shape[1], progress.prompt.shape[1] + progress.step[:, None]
    padded = ops.pad(history, ((0, 0), (size - 1, 0)), constant_values=-1)
    matches = history >= 0
    for offset in range(size - 1):
        recent = pick(padded, end + offset)
        matches = matches & ops.equal(padded[:, offset : offset + length], recent) & (recent >= 0)
    return _occurs(history, matches, vocabulary)


def _sample(logits: Tensor, uniform: Tensor, options: SearchOptions, settings: Settings) -> Tensor:
    """Draws from `(batch, vocabulary)` by inverting the distribution at `uniform`, `(batch,)`."""
    ids, vocabulary = None, logits.shape[-1]
    if options.top_k is not None or options.top_p is not None:
        logits, ids = ops.top_k(logits, min(options.top_k or vocabulary, vocabulary))
    weights = ops.exp((logits - ops.max(logits, axis=-1, keepdims=True)) / settings.temperature)
    totals, possible = ops.cumsum(weights, axis=-1), weights > 0
    if options.top_p is not None:
        within = totals - weights < settings.top_p * totals[:, -1:]
        possible = possible & (within | (settings.top_p >= 1))
    total = ops.max(ops.where(possible, totals, 0.0), axis=-1, keepdims=True)
    reached = possible & (totals >= ops.expand_dims(uniform, -1) * total)
    choice = ops.argmax(ops.cast(reached, "int32"), axis=-1)
    if ids is not None:
        choice = ops.take_along_axis(ids, ops.expand_dims(choice, -1), axis=-1)[:, 0]
    return ops.cast(choice, "int32")
