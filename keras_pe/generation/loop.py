"""The decoding loop, as tensor operations that compile and export.

The beams of a sentence are decoded as if they were several new tokens of one batch row. They
share that row's prompt, source and cache, and each sees only the slots of its own ancestors, so
nothing is copied per beam and the cache is never reordered.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.generation.candidates import pick
from keras_pe.generation.logit_rules import Progress, next_tokens
from keras_pe.generation.options import SearchOptions, Settings
from keras_pe.generation.search import Search, beam_step, begin, single_step
from keras_pe.keras_compat.masks import get_mask, set_mask
from keras_pe.layers.attention.cache import DecodingCache, KeyValueCache, Pair
from keras_pe.layers.positions.resolve import resolve_positions
from keras_pe.training.loss import as_logits

#: How many times smaller the batch is in the second stage of `run_in_stages`.
SHRINKAGE = 4


class Request(NamedTuple):
    prompt: Tensor  #: `(batch, length)`.
    prompt_mask: Tensor
    positions: Tensor | None  #: Of the prompt. None counts its real tokens.
    source: tuple[Any, ...]  #: The arguments of `encode`, or nothing.
    limits: Tensor  #: The most new tokens for each row, `(batch,)`.
    uniforms: Tensor  #: `(batch, steps)`. Random draws, whose shape also sizes the cache.
    settings: Settings


class Prefill(NamedTuple):
    """What the pass over source and prompt computes for all later steps."""

    context: tuple[Any, ...]  #: What `encode` returned.
    context_masks: tuple[Any, ...]  #: The masks that its tensors carried, however nested.
    source_pairs: list[Pair | None]
    key_order: Tensor  #: For each slot of the cache, the number of real tokens before it.
    key_positions: Tensor | None  #: None if they are `key_order`.


class State(NamedTuple):
    search: Search
    next_slot: int | Tensor  #: Where all rows store their next keys and values.
    visible: Tensor  #: The slots that each beam sees, `(batch, beams, slots)`.
    pairs: list[Any]
    failed: Tensor  #: Rows whose logits were not finite, `(batch,)`.

    @property
    def results(self) -> tuple[Tensor, Tensor, Tensor]:
        """The finished tokens and scores, best first, and which rows failed."""
        return *self.search.finished, self.failed

    @property
    def rows_left(self) -> Tensor:
        return ops.sum(ops.cast(~self.search.done, "int32"))


@dataclass(frozen=True)
class Loop:
    """The functions and `from_logits` are those of `Generator`.

    Attributes:
        static: Whether every step has the same shapes, and reads no tensor on the host.
        grows: Whether `start` leaves it to `grow` to make room in a static cache.
        run_block: That of `DecodingCache`.
    """

    step: Callable[..., Tensor]
    head: Callable[[Tensor], Tensor]
    encode: Callable[[Any, Tensor | None], tuple[Tensor, ...]] | None
    pad_token_id: int | None
    from_logits: bool | None
    options: SearchOptions
    static: bool = backend.COMPILES
    grows: bool = False
    run_block: Callable[..., Tensor | None] | None = None

    def run(self, request: Request) -> tuple[Tensor, Tensor, Tensor]:
        """The `results` of the state in which all rows are done."""
        return self._until(0, request, *self.start(request)).results

    def run_in_stages(self, request: Request) -> tuple[Tensor, ...]:
        """As `run`. It takes longer to compile, and is quicker if most rows end early.

        All rows start with half of the cache. Those that outlast it, or outlast most other rows,
        then go on a few at a time.
        """
        rows, steps = request.uniforms.shape
        loop, few, half = replace(self, grows=True), rows // SHRINKAGE, steps // 2
        prefill, state = loop.start(request)
        state = loop._until(few, request, prefill, loop.grow(state, half))
        order = ops.argsort(ops.cast(state.search.done, "int32"))

        def finish_group(progress: Any) -> Any:
            first, results = progress
            group = backend.take(order, first + backend.arange(few), axis=0)
            its_request, its_prefill, begun = take_rows(group, request, prefill, state)
            ended = loop._until(0, its_request, its_prefill, loop.grow(begun, steps - half))
            pairs = zip(results, ended.results, strict=True)
            return first + few, tuple(ops.scatter_update(x, group[:, None], y) for x, y in pairs)

        progress = ops.convert_to_tensor(0, "int32"), state.results
        return backend.while_loop(lambda p: p[0] < state.rows_left, finish_group, progress)[1]

    def _until(self, left: int, request: Request, prefill: Prefill, state: State) -> State:
        """Advances until at most so many rows are `left`, or a cache that grows is full."""

        def goes_on(state: State) -> Tensor:
            has_rows = state.rows_left > left
            return has_rows & (state.next_slot < state.visible.shape[2]) if self.grows else has_rows

        return backend.while_loop(goes_on, partial(self.advance, request, prefill), state)

    def start(self, request: Request) -> tuple[Prefill, State]:
        """Reads source and prompt in one pass each.

        No token is chosen here: the first `advance` reads the prompt's last token again. That
        shortens compiling, and lets XLA drop this pass if the prompt is only a start token.
        """
        beams, real, given = self.options.num_beams, request.prompt_mask, request.positions
        context, masks = self._part(self._context)(request.source) if self.encode else ((), ())
        context = _with_masks(context, masks)
        order = resolve_positions(None, padding_mask=real)
        positions = order if given is None else resolve_positions(None, positions=given)
        cache = DecodingCache(positions, positions, order, order, prompt_mask=real)
        prompt_slots = 0 if real.shape[1] == 1 else backend.size(real, 1)
        if self.static or prompt_slots:
            self._feed(request.prompt, cache, context)

        slots, steps = backend.arange(ops.shape(real)[1]), ops.shape(request.uniforms)[1]
        last = ops.max(backend.where(real, slots, 0), axis=1, keepdims=True)
        # The step that writes each slot after the prompt.
        # A finished row is still computed, so its positions must stop at its own limit.
        slot_steps = ops.minimum(
            backend.arange(steps * beams) // beams, ops.maximum(request.limits[:, None] - 1, 0)
        )
        key_order = ops.concatenate([order[:, :prompt_slots], pick(order, last) + slot_steps], 1)
        if given is not None:
            given = ops.concatenate(
                [positions[:, :prompt_slots], _step_positions(cache, last, slot_steps)], 1
            )
        prefill = Prefill(context, masks, [c.pair for _, c in cache.layers], key_order, given)

        seen = (real & (slots < last))[:, :prompt_slots]
        if not self.grows:
            seen = ops.concatenate([seen, ops.zeros_like(slot_steps, dtype="bool")], axis=1)
        if self.static:  # An eager cache grows by itself.
            for own, _ in cache.layers:
                own.reserve(prompt_slots, None if self.grows else steps * beams)
        return prefill, State(
            begin(pick(request.prompt, last), request.limits, beams, steps),
            ops.convert_to_tensor(prompt_slots, "int32") if self.static else prompt_slots,
            ops.stack([seen] * beams, axis=1),
            [own.pair for own, _ in cache.layers],
            ops.zeros_like(request.limits, dtype="bool"),
        )

    def grow(self, state: State, steps: int) -> State:
        """Makes room for so many more steps."""
        slots, room = state.visible.shape[2], steps * self.options.num_beams
        unseen = ops.zeros((*state.visible.shape[:2], room), "bool")
        for index, pair in enumerate(state.pairs):  # In place, to free each old pair at once.
            state.pairs[index] = KeyValueCache(pair).reserve(slots, room).pair
        return state._replace(visible=ops.concatenate([state.visible, unseen], axis=2))

    def advance(self, request: Request, prefill: Prefill, state: State) -> State:
        """Feeds the newest token of every beam, and chooses the next."""
        beams, first = self.options.num_beams, state.next_slot
        new_slots = backend.arange(beams) + first
        slots = backend.arange(ops.shape(state.visible)[2])
        visible = state.visible | (slots == new_slots[:, None])
        used = first + beams if not self.static else visible.shape[2] if self.grows else None
        order = positions = backend.take(prefill.key_order, new_slots, axis=1)
        key_order = key_positions = prefill.key_order[:, :used]
        if prefill.key_positions is not None:
            positions = backend.take(prefill.key_positions, new_slots, axis=1)
            key_positions = prefill.key_positions[:, :used]
        stored = zip(state.pairs, prefill.source_pairs, strict=True)
        cache = DecodingCache(
            positions,
            key_positions,
            order,
            key_order,
            visible=visible[:, :, :used],
            layers=[(KeyValueCache(own, first), KeyValueCache(source)) for own, source in stored],
        )
        context = _with_masks(prefill.context, prefill.context_masks)
        hidden = self._feed(state.search.last, cache, context)
        if not prefill.source_pairs:  # `start` made no pass over a lone start token.
            prefill.source_pairs.extend(source.pair for _, source in cache.layers)
        state = state._replace(next_slot=first + beams, visible=visible, pairs=[])
        state = self._part(self._choose)(request, state, hidden)
        return state._replace(pairs=[own.pair for own, _ in cache.layers])

    def _part(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Where the blocks are compiled on their own, so is the work before and after them."""
        return function if self.run_block is None else backend.shared_part(function)

    def _context(self, source: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """What `encode` returns, and the masks that those tensors carry."""
        assert self.encode is not None
        context = self.encode(*source)
        context = tuple(context) if isinstance(context, tuple | list) else (context,)
        leaves = keras.tree.flatten(context)
        return context, tuple(get_mask(x) if ops.is_tensor(x) else None for x in leaves)

    def _feed(self, token_ids: Tensor, cache: DecodingCache, context: tuple[Any, ...]) -> Tensor:
        cache.run_block = self.run_block
        hidden = self.step(token_ids, cache, *context)
        if not cache.blocks_run:
            raise ValueError("`step` must pass its cache to `TransformerDecoder.decode`.")
        return hidden

    def _choose(self, request: Request, state: State, hidden: Tensor) -> State:
        options, search, visible = self.options, state.search, state.visible
        gains, ids, broken = next_tokens(
            as_logits(self.head(hidden), self.from_logits),
            lambda: _progress(request, search),
            lambda: pick(request.uniforms, search.steps[:, None])[:, 0],
            self.pad_token_id,
            options,
            request.settings,
        )
        rules = request.limits, options, request.settings.length_penalty
        if options.num_beams > 1:
            search, parents = beam_step(search, gains, ids, *rules)
            visible = pick(visible, parents)
        else:
            search = single_step(search, gains, ids, *rules)
        failed = state.failed | (broken & ~state.search.done)
        search = search._replace(done=search.done | failed)
        return state._replace(search=search, visible=visible, failed=failed)


def take_rows(rows: Any, request: Request, prefill: Prefill, state: State) -> Any:
    """Those rows of all three. What has no axis for the batch is shared by all rows, and stays."""

    def take(x: Any) -> Any:
        has_rows = tuple(getattr(x, "shape", ()))[:1] == tuple(request.limits.shape)
        return backend.take(x, rows, axis=0) if has_rows else x

    return keras.tree.map_structure(take, (request, prefill, state))


def _progress(request: Request, search: Search) -> Progress:
    _, beams, steps = ops.shape(search.live.tokens)
    prompt = ops.where(request.prompt_mask, request.prompt, -1)
    rows = backend.arange(ops.shape(prompt)[0] * beams) // beams
    return Progress(
        backend.take(prompt, rows, axis=0),
        backend.reshape(search.live.tokens, (-1, steps)),
        backend.reshape(search.last, (-1,)),
        backend.take(search.steps, rows, axis=0),
    )


def _step_positions(prompt: DecodingCache, last: Tensor, steps: Tensor) -> Tensor:
    """The position of the token that each step feeds, where the caller gave those of the prompt.

    Step 0 feeds the prompt's last token. Later steps count on from the prompt's highest position.
    """
    positions, real = prompt.positions, prompt.prompt_mask
    steps, final = ops.cast(steps, positions.dtype), pick(positions, last)
    if len(positions.shape) == 3:
        real, steps = ops.expand_dims(real, -1), steps[..., None]
    axes = tuple(range(1, len(positions.shape)))
    highest = ops.max(backend.where(real, positions, final), axis=axes, keepdims=True)
    return backend.where(steps == 0, final, highest + steps)


def _with_masks(context: Any, masks: Any) -> tuple[Any, ...]:
    pairs = zip(keras.tree.flatten(context), masks, strict=True)
    return keras.tree.pack_sequence_as(tuple(context), [set_mask(x, mask) for x, mask in pairs])
