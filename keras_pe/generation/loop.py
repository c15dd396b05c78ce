"""The decoding loop, as tensor operations that compile and export.

The beams of a sentence are decoded as if they were several new tokens of one batch row. They
share that row's prompt, source and cache, and each sees only the slots of its own ancestors, so
nothing is copied per beam and the cache is never reordered.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.generation import constraints
from keras_pe.generation.options import SearchOptions
from keras_pe.generation.search import IMPOSSIBLE, Search, beam_step, begin, pick, single_step
from keras_pe.layers.decoding_cache import DecodingCache, Pair
from keras_pe.layers.masks import read_mask, with_mask
from keras_pe.layers.positions import resolve_positions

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
        while len(rows):
            done = backend.to_numpy(state.search.done)
            if done.mean() < _WORTH_DROPPING:
                state = self.advance(request, fixed, state)
                continue
            order.append(rows[done])
            results.append(_rows((*state.search.finished, state.failed), np.flatnonzero(done)))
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
        """Reads source and prompt in one pass each, and chooses the first token."""
        beams, real = self.options.num_beams, request.prompt_mask
        context = () if self.encode is None else tuple(self.encode(*request.source))
        positions = resolve_positions(None, padding_mask=real)
        slots = ops.arange(ops.shape(real)[1], dtype="int32")
        cache = DecodingCache(positions, positions, real, lambda _, new: new)
        hidden = self.step(request.prompt, cache, *context)
        if not cache.own_pairs:
            raise ValueError("`step` must pass its cache to `TransformerDecoder.decode`.")
        last = ops.max(ops.where(real, slots, 0), axis=1, keepdims=True)
        logits = self.head(ops.take_along_axis(hidden, ops.expand_dims(last, -1), axis=1))

        steps = ops.shape(request.uniforms)[1]
        room = steps * beams
        lengths = ops.sum(ops.cast(real, "int32"), axis=1, keepdims=True)
        later = lengths + ops.floor_divide(ops.arange(room, dtype="int32"), beams)
        fixed = Fixed(context, cache.source_pairs, ops.concatenate([positions, later], 1), lengths)
        seen = ops.concatenate([real, ops.zeros_like(later, dtype="bool")], axis=1)
        state = State(
            ops.convert_to_tensor(0, "int32"),
            begin(request.limits, beams, steps),
            ops.stack([seen] * beams, axis=1),
            [(_extended(keys, room), _extended(values, room)) for keys, values in cache.own_pairs],
            ops.zeros_like(request.limits, dtype="bool"),
        )
        return fixed, self._choose(request, state, ops.concatenate([logits] * beams, axis=1))

    def advance(self, request: Request, fixed: Fixed, state: State) -> State:
        """Feeds the newest token of every beam, and chooses the next."""
        beams = self.options.num_beams
        first = backend.size(request.prompt, 1) + (state.step - 1) * beams
        slots = ops.arange(ops.shape(state.visible)[2], dtype="int32")
        own = ops.equal(slots - first, ops.expand_dims(ops.arange(beams, dtype="int32"), 1))
        # A row that is done goes on computing, so it must stay within its own positions.
        taken = ops.maximum(ops.minimum(state.step, request.limits - 1), 0)
        position = fixed.prompt_lengths + ops.expand_dims(taken, 1) - 1
        visible = state.visible | own
        cache = DecodingCache(
            position + ops.zeros_like(state.search.last),
            fixed.key_positions,
            visible,
            lambda stored, new: backend.overwrite(stored, first, new, axis=2),
            list(state.pairs),
            list(fixed.source_pairs),
            None if backend.COMPILES else int(first) + beams,
        )
        logits = self.head(self.step(state.search.last, cache, *fixed.context))
        state = state._replace(visible=visible, pairs=cache.own_pairs)
        return self._choose(request, state, logits)

    def _choose(self, request: Request, state: State, logits: Tensor) -> State:
        options, step, visible = self.options, state.step, state.visible
        log_probs, broken = self._log_probs(request, state, ops.cast(logits, "float32"))
        if options.num_beams > 1:
            search, parents = beam_step(state.search, log_probs, step, request.limits, options)
            visible = pick(visible, parents)
        else:
            uniform = ops.take(request.uniforms, step, axis=1) if options.samples else None
            search = single_step(state.search, log_probs, step, request.limits, uniform, options)
        failed = state.failed | (broken & ~state.search.done)
        search = search._replace(done=search.done | failed)
        return State(step + 1, search, visible, state.pairs, failed)

    def _log_probs(self, request: Request, state: State, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities with barred tokens at minus infinity, and which rows hold a NaN."""
        options, vocabulary = self.options, logits.shape[-1]
        end = arguments.optional_integer("end_token_id", options.end_token_id, 0, vocabulary - 1)
        ids = ops.arange(vocabulary, dtype="int32")
        barred = ops.equal(ids, -1 if self.pad_token_id in (None, end) else self.pad_token_id)
        if end is not None and options.min_new_tokens:
            barred = barred | (ops.equal(ids, end) & (state.step < options.min_new_tokens))
        if options.repetition_penalty != 1 or options.no_repeat_ngram_size:
            prompt = ops.where(request.prompt_mask, request.prompt, -1)
            prompts = ops.stack([prompt] * options.num_beams, axis=1)
            history = ops.concatenate([prompts, state.search.live.tokens], axis=2)
            if options.repetition_penalty != 1:
                logits = constraints.penalize_repeats(logits, history, options.repetition_penalty)
            if size := options.no_repeat_ngram_size:
                length = prompt.shape[1] + state.step
                barred = barred | constraints.repeats_ngram(history, length, size, vocabulary)
        total = ops.logsumexp(logits, axis=-1, keepdims=True)
        broken = ~ops.all(ops.isfinite(total), axis=(1, 2))
        return ops.where(barred, IMPOSSIBLE, logits - total), broken


def _rows(tensors: Any, indices: np.ndarray) -> Any:
    """These batch rows of each tensor in a structure."""
    chosen = ops.convert_to_tensor(indices, "int32")

    def select(x: Any) -> Any:
        return backend.take(x, chosen, axis=0) if getattr(x, "ndim", 0) else x

    return keras.tree.map_structure(select, tensors)


def _extended(cache: Tensor, slots: Any) -> Tensor:
    batch, heads, _, head_dim = ops.shape(cache)
    return ops.concatenate([cache, ops.zeros((batch, heads, slots, head_dim), cache.dtype)], 2)
