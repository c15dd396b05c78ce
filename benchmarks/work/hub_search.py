"""Decoding with KerasHub's key/value caches, in one compiled loop."""

from functools import cache
from typing import Any

import numpy as np
from keras import ops, tree

from benchmarks.work import tools
from benchmarks.work.hub import Twin

_NEVER = -1e9


class Search:
    """Greedy or beam search over a `Twin`. As in keras_pe, the pad id is never chosen.

    Args:
        end: The id that ends a row, or None. Beam search stops once `beams` hypotheses have ended.
        sampler: Whether to use KerasHub's samplers, which is for `end=None` only.
    """

    def __init__(
        self, twin: Twin, beams: int, end: int | None, xla: bool, sampler: bool = False
    ) -> None:
        self.twin, self.beams, self.end = twin, beams, end
        loop = self._sampled if sampler else self._greedy if beams == 1 else self._beam

        @cache
        def function(steps: int) -> Any:
            def search(ids: Any, limits: Any) -> Any:
                return loop(*self._prefill(ids, steps), limits, steps)

            return tools.compiled(search, twin.model.variables, xla)

        self._function = function

    def __call__(self, ids: np.ndarray, limits: list[int], steps: int) -> np.ndarray:
        """`(batch, steps)` new tokens, from sources or else unpadded prompts."""
        return self._function(steps)(*(ops.convert_to_tensor(x, "int32") for x in (ids, limits)))

    def _prefill(self, ids: Any, steps: int) -> tuple[Any, list[Any], Any]:
        """The first logits and the caches of each beam, and the function for later steps."""
        twin, a, batch = self.twin, self.twin.architecture, ids.shape[0]

        def empty(length: int) -> list[Any]:
            shape = (batch, 2, length, a.num_heads, a.hidden_dim // a.num_heads)
            return [ops.zeros(shape) for _ in range(a.num_layers)]

        cross, crossed = {}, []
        if twin.encoder is not None:
            cross, crossed = twin.encode(ids), empty(ids.shape[1])
            ids = ops.full((batch, 1), tools.START, "int32")
        last = ids.shape[1] - 1
        state = self._forward(ids, 0, empty(last + steps), crossed, cross, 0)
        if self.beams > 1:
            state, cross = tree.map_structure(
                lambda x: ops.repeat(x, self.beams, axis=0), (state, cross)
            )
        logits, caches, crossed = state

        def advance(tokens: Any, step: Any, caches: list[Any]) -> tuple[Any, list[Any]]:
            # The source's keys and values stay outside the loop, so beams never reorder them.
            tokens = ops.reshape(tokens, (batch * self.beams, 1))
            return self._forward(tokens, last + step, caches, crossed, cross, None)[:2]

        return logits, caches, advance

    def _forward(
        self, ids: Any, index: Any, caches: Any, crossed: Any, cross: Any, cross_index: int | None
    ) -> tuple[Any, list[Any], list[Any]]:
        decoder, caches, crossed = self.twin.decoder, list(caches), list(crossed)
        x = decoder.embed(ids, index)
        for i, block in enumerate(decoder.blocks):
            own = {"self_attention_cache": caches[i], "self_attention_cache_update_index": index}
            if cross:
                own.update(
                    cross_attention_cache=crossed[i], cross_attention_cache_update_index=cross_index
                )
                x, caches[i], crossed[i] = block(x, **own, **cross)
            else:
                x, caches[i] = block(x, **own)
        logits = self.twin.embedding(decoder.norm(x[:, -1:]), reverse=True)[:, 0]
        barred = np.float32(_NEVER) * (np.arange(logits.shape[-1]) == tools.PAD)
        return logits + ops.convert_to_tensor(barred), caches, crossed

    def _ends(self, tokens: Any) -> Any:
        return ops.equal(tokens, -1 if self.end is None else self.end)

    def _greedy(self, logits: Any, caches: Any, advance: Any, limits: Any, steps: int) -> Any:
        def choose(step: Any, logits: Any, caches: Any, done: Any, tokens: Any) -> tuple[Any, ...]:
            new = ops.where(done, tools.PAD, ops.cast(ops.argmax(logits, axis=-1), "int32"))
            done = done | self._ends(new) | (step + 1 >= limits)
            return step + 1, new, caches, done, _put(tokens, step, new)

        tokens = ops.zeros((limits.shape[0], steps), "int32")
        return _loop(choose, advance, logits, caches, limits < 1, tokens)

    def _beam(self, logits: Any, caches: Any, advance: Any, limits: Any, steps: int) -> Any:
        batch, beams, vocabulary = limits.shape[0], self.beams, logits.shape[-1]

        def choose(step: Any, logits: Any, caches: Any, done: Any, *state: Any) -> tuple[Any, ...]:
            sums, tokens, ended, best_score, best = state
            sums = ops.log_softmax(logits) + ops.reshape(sums, (-1, 1))
            wanted = beams if self.end is None else 2 * beams
            sums, picks = ops.top_k(ops.reshape(sums, (batch, -1)), wanted)
            picks = ops.cast(picks, "int32")
            parents = picks // vocabulary + ops.arange(batch, dtype="int32")[:, None] * beams
            new = picks % vocabulary
            tokens = _put(ops.take(tokens, parents, axis=0), step, new)
            # Slicing the result of `top_k` would make XLA sort the whole vocabulary.
            ends = (self._ends(new) | (step + 1 >= limits)[:, None]) & ~done[:, None]
            ends = ends & (ops.arange(wanted, dtype="int32") < beams)
            scores = ops.where(ends, sums / ops.cast(step + 1, "float32"), _NEVER)
            score, winner = ops.max(scores, axis=1), ops.argmax(scores, axis=1)[:, None]
            best = ops.where((score > best_score)[:, None], _pick(tokens, winner), best)
            ended = ended + ops.sum(ops.cast(ends, "int32"), axis=1)
            sums, kept = ops.top_k(ops.where(self._ends(new), _NEVER, sums), beams)
            caches = [ops.take(x, _pick(parents, kept), axis=0) for x in caches]
            state = ops.reshape(sums, (batch, beams)), _pick(tokens, kept), ended
            state = *state, ops.maximum(score, best_score), best
            return step + 1, _pick(new, kept), caches, ended >= beams, *state

        sums = ops.tile(ops.array([[0.0] + [_NEVER] * (beams - 1)], "float32"), (batch, 1))
        live, best = ops.zeros((batch * beams, steps), "int32"), ops.zeros((batch, steps), "int32")
        state = sums, live, ops.zeros((batch,), "int32"), ops.full((batch,), _NEVER), best
        return _loop(choose, advance, logits, caches, limits < 1, *state)

    def _sampled(self, _: Any, caches: Any, advance: Any, limits: Any, steps: int) -> Any:
        """As KerasHub's own encoder-decoders do it, which repeats the start token's step."""

        def next_logits(prompt: Any, caches: Any, index: Any) -> tuple[Any, None, Any]:
            tokens = ops.slice(prompt, [0, index - 1], [limits.shape[0] * self.beams, 1])
            logits, caches = advance(tokens, index - 1, caches)
            return logits, None, caches

        samplers = tools.peer("keras_hub").samplers
        sampler = samplers.BeamSampler(self.beams) if self.beams > 1 else samplers.GreedySampler()
        prompt = ops.full((limits.shape[0], steps + 1), tools.START, "int32")
        caches = [x[:: self.beams] for x in caches]
        return sampler(next_logits, prompt, caches, index=1, model=self.twin.model)[:, 1:]


def _loop(choose: Any, advance: Any, logits: Any, caches: Any, *state: Any) -> Any:
    """Alternates the model and `choose` until all rows are done. The last state is the result."""

    def body(step: Any, new: Any, caches: Any, *state: Any) -> tuple[Any, ...]:
        return choose(step, *advance(new, step, caches), *state)

    first = choose(ops.convert_to_tensor(0, "int32"), logits, caches, *state)
    return ops.while_loop(lambda *state: ~ops.all(state[3]), body, first)[-1]


def _put(tokens: Any, step: Any, new: Any) -> Any:
    here = ops.equal(ops.arange(tokens.shape[-1], dtype="int32"), step)
    return ops.where(here, new[..., None], tokens)


def _pick(values: Any, indices: Any) -> Any:
    """Each row's entries of axis 1 at `indices`, with the first two axes joined."""
    (batch, count, *rest), wanted = values.shape, indices.shape[1]
    rows = ops.cast(indices, "int32") + ops.arange(batch, dtype="int32")[:, None] * count
    flat = ops.reshape(values, (batch * count, *rest))
    return ops.take(flat, ops.reshape(rows, (batch * wanted,)), axis=0)
