"""The decoding loop, as tensor operations that compile and export.

The beams of a sentence are decoded as if they were several new tokens of one batch row. They
share that row's prompt, source and cache, and each sees only the slots of its own ancestors, so
nothing is copied per beam and the cache is never reordered.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.generation import constraints, storage
from keras_pe.generation.candidates import IMPOSSIBLE, best_tokens, pick, without
from keras_pe.generation.options import SearchOptions
from keras_pe.generation.search import Search, beam_step, begin, single_step
from keras_pe.layers.attention.cache import DecodingCache, Pair
from keras_pe.layers.masks import read_mask, with_mask
from keras_pe.layers.positions.resolve import resolve_positions

_WORTH_DROPPING = 0.2  # The share of finished rows that pays for copying the others' caches.


class Request(NamedTuple):
    prompt: Tensor  #: `(batch, length)`.
    prompt_mask: Tensor
    source: tuple[Tensor, ...]  #: Ids and mask, or nothing.
    limits: Tensor  #: The most new tokens for each row, `(batch,)`.
    uniforms: Tensor  #: `(batch, steps)`. Random draws, whose shape also sizes the cache.


class Fixed(NamedTuple):
    """What the first pass computes for all later steps."""

    context: tuple[Tensor, ...]
    source_pairs: list[Pair]
    key_positions: Tensor
    prompt_lengths: Tensor


class State(NamedTuple):
    step: Tensor  #: Number of tokens chosen so far.
    search: Search
    visible: Tensor  #: The slots that each beam sees, `(batch, beams, slots)`.
    pairs: list[Pair]
    failed: Tensor  #: Rows that met a NaN, `(batch,)`.


@dataclass(frozen=True)
class Loop:
    """`step`, `head` and `encode` are those of `Generator`."""

    step: Callable[..., Tensor]
    head: Callable[[Tensor], Tensor]
    encode: Callable[[Tensor, Tensor], tuple[Tensor, ...]] | None
    pad_token_id: int | None
    options: SearchOptions

    def run(self, request: Request) -> tuple[Tensor, Tensor, Tensor]:
        """The finished tokens and scores, best first, and which rows failed."""
        fixed, state = self.start(request)
        if not backend.COMPILES:
            return self._run_shrinking(request, fixed, state)
        (state,) = ops.while_loop(
            lambda state: ~ops.all(state.search.done),
            lambda state: (self.advance(request, fixed, state),),
            (state,),
        )
        return *state.search.finished, state.failed

    def _run_shrinking(self, request: Request, fixed: Fixed, state: State) -> Any:
        """Sets finished rows aside, which only a loop without fixed shapes can do."""
        rows, order, results = np.arange(len(request.limits)), [], []
        while True:
            done = backend.to_numpy(state.search.done)
            if done.mean() < _WORTH_DROPPING:
                state = self.advance(request, fixed, state)
                continue
            order.append(rows[done])
            results.append(_rows((*state.search.finished, state.failed), np.flatnonzero(done)))
            if done.all():
                break
            masks = [read_mask(x) if ops.is_tensor(x) else None for x in fixed.context]
            request, fixed, state, masks = _rows(
                (request, fixed, state, masks), np.flatnonzero(~done)
            )
            carried = zip(fixed.context, masks, strict=True)
            fixed = fixed._replace(
                context=tuple(x if mask is None else with_mask(x, mask) for x, mask in carried)
            )
            rows = rows[~done]
        joined = tuple(ops.concatenate(parts) for parts in zip(*results, strict=True))
        return _rows(joined, np.argsort(np.concatenate(order)))

    def start(self, request: Request) -> tuple[Fixed, State]:
        """Reads source and prompt in one pass each.

        The first step reads the prompt's last token again. So tokens are chosen in one place only,
        and XLA drops the pass over a lone start token, both of which shorten compiling.
        """
        beams, real = self.options.num_beams, request.prompt_mask
        context = () if self.encode is None else tuple(self.encode(*request.source))
        positions, kept = resolve_positions(None, padding_mask=real), _prompt_slots(request)
        cache = DecodingCache(positions, positions, prompt_mask=real)
        if backend.COMPILES or kept:
            self._feed(request.prompt, cache, context)
        slots = backend.indices(ops.shape(real)[1])
        last = ops.max(backend.where(real, slots, 0), axis=1, keepdims=True)
        lengths = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)

        steps = ops.shape(request.uniforms)[1]
        later = lengths - 1 + backend.indices(steps * beams) // beams
        key_positions = ops.concatenate([positions[:, :kept], later], 1)
        earlier = (real & (slots < last))[:, :kept]
        seen = ops.concatenate([earlier, ops.zeros_like(later, dtype="bool")], axis=1)
        state = State(
            ops.convert_to_tensor(0, "int32"),
            begin(ops.take_along_axis(request.prompt, last, axis=1), request.limits, beams, steps),
            ops.stack([seen] * beams, axis=1),
            [storage.with_room(pair, kept, steps * beams) for pair in cache.own_pairs],
            ops.zeros_like(request.limits, dtype="bool"),
        )
        return Fixed(context, cache.source_pairs, key_positions, lengths), state

    def advance(self, request: Request, fixed: Fixed, state: State) -> State:
        """Feeds the newest token of every beam, and chooses the next."""
        beams, limits = self.options.num_beams, request.limits
        step = state.step if backend.COMPILES else int(state.step)
        first = _prompt_slots(request) + step * beams
        slots = backend.indices(backend.shape(state.visible)[2])
        visible = state.visible | (slots - first == backend.indices(beams)[:, None])
        # A row that is done goes on computing, so it must stay within its own positions.
        taken = backend.where(limits > step, step, limits - 1)
        position = fixed.prompt_lengths + backend.where(taken > 0, taken, 0)[:, None] - 1
        used = None if backend.COMPILES else first + beams
        cache = DecodingCache(
            position + 0 * state.search.last,
            fixed.key_positions[:, :used],
            visible=visible[:, :, :used],
            own_pairs=list(state.pairs),
            source_pairs=fixed.source_pairs,  # Filled here, if `start` made no pass.
            join=partial(storage.join, first),
        )
        logits = self.head(self._feed(state.search.last, cache, fixed.context))
        state = state._replace(visible=visible, pairs=cache.own_pairs)
        return self._choose(request, state, ops.cast(logits, "float32"))

    def _feed(self, token_ids: Tensor, cache: DecodingCache, context: tuple[Tensor, ...]) -> Tensor:
        hidden = self.step(token_ids, cache, *context)
        if not cache.own_pairs:
            raise ValueError("`step` must pass its cache to `TransformerDecoder.decode`.")
        return hidden

    def _choose(self, request: Request, state: State, logits: Tensor) -> State:
        options, step, visible = self.options, state.step, state.visible
        gains, ids, broken = self._candidates(request, state, logits)
        if options.num_beams > 1:
            search, parents = beam_step(state.search, gains, ids, step, request.limits, options)
            visible = pick(visible, parents)
        else:
            search = single_step(state.search, gains, ids, step, request.limits, options)
        failed = state.failed | (broken & ~state.search.done)
        search = search._replace(done=search.done | failed)
        return State(step + 1, search, visible, state.pairs, failed)

    def _candidates(
        self, request: Request, state: State, logits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities and ids of each beam's best tokens, and which rows hold a NaN."""
        options, vocabulary = self.options, logits.shape[-1]
        end = arguments.optional_integer("end_token_id", options.end_token_id, 0, vocabulary - 1)
        pad = None if self.pad_token_id == end else self.pad_token_id
        logits, barred = self._constrained(request, state, logits)
        # Scores that nobody reads need no normalizing.
        scored = options.return_scores or options.num_beams > 1
        total = backend.logsumexp(logits) if scored else backend.peak(logits)
        broken = ~ops.all(abs(total) < np.inf, axis=1)
        logits = logits if barred is None else backend.where(barred, IMPOSSIBLE, logits)
        logits = backend.reshape(logits, (-1, vocabulary))
        if options.samples:
            logits, uniform = without(logits, pad), ops.take(request.uniforms, state.step, axis=1)
            settings = options.temperature, options.top_k, options.top_p
            ids = constraints.sample(logits, uniform, *settings)[:, None]
            best = pick(logits, ids)
        else:
            # Each beam's best tokens, one to spare for the end token, hold the best of all.
            count = 1 if options.num_beams == 1 else min(options.num_beams + 1, vocabulary)
            best, ids = best_tokens(logits, count, pad)
        return best - backend.reshape(total, (-1, 1)), ids, broken

    def _constrained(
        self, request: Request, state: State, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """The logits after the repetition penalty, and which tokens the options bar, if any."""
        options, (_, beams, vocabulary), barred = self.options, logits.shape, None
        if options.end_token_id is not None and options.min_new_tokens:
            early = state.step < options.min_new_tokens
            barred = (backend.indices(vocabulary) == options.end_token_id) & early
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
            prompt = ops.where(request.prompt_mask, request.prompt, -1)
            prompts = ops.stack([prompt] * beams, axis=1)
            history = ops.concatenate([prompts, state.search.live.tokens], axis=2)
            if options.repetition_penalty != 1:
                logits = constraints.penalize_repeats(logits, history, options.repetition_penalty)
            if size := options.no_repeat_ngram_size:
                length = prompt.shape[1] + state.step
                repeats = constraints.repeats_ngram(history, length, size, vocabulary)
                barred = repeats if barred is None else barred | repeats
        return logits, barred


def _prompt_slots(request: Request) -> int | Tensor:
    """How many slots of the cache hold the prompt."""
    return 0 if request.prompt.shape[1] == 1 else backend.size(request.prompt, 1)


def _rows(tensors: Any, indices: np.ndarray) -> Any:
    """These batch rows of each tensor in a structure."""
    chosen = ops.convert_to_tensor(indices, "int32")

    def select(x: Any) -> Any:
        return backend.take(x, chosen, axis=0) if getattr(x, "ndim", 0) else x

    return keras.tree.map_structure(select, tensors)
