from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

import keras
import numpy as np

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.generation.loop import Loop, Request
from keras_pe.generation.options import MAX_NEW_TOKENS, SearchOptions
from keras_pe.generation.prompts import token_rows
from keras_pe.generation.requests import checked_limits, random_streams, requests, worth_halving
from keras_pe.layers.positions.rotary_embedding import RotaryEmbedding
from keras_pe.layers.sublayers import walk

_OPTIONS = ("max_new_tokens", "seed", *(field.name for field in fields(SearchOptions)))


class Generator:
    """The compiled decoding loop, for any model made of `TransformerDecoder` blocks.

    Args:
        model: The built model or layer that holds every weight the functions use.
        step: `step(token_ids, cache, *context)` gives `(batch, tokens, width)`. It embeds the ids
            at `cache.positions` and calls `block.decode(x, cache, *context)` on each block. Its
            tokens are either the prompt or one per beam, so no other layer in it may mix tokens.
        head: Maps the step's output to logits. Default: the step returns logits.
        encode: `encode(source_ids, source_mask)` gives the tuple `context`, usually the encoder's
            output and the mask, each with the batch as its first axis. It runs once per sentence.
            Sources arrive padded on the left.
        pad_token_id: The id of padding, or None.
        end_token_id: The default for the option of that name.
        max_length: The most positions that the step can take, if there is a limit.

    Example:

    >>> embed = pe.layers.TokenAndPositionEmbedding(50, 20, 16, mask_zero=True)
    >>> block, head = pe.layers.TransformerDecoder(32, 2), keras.layers.Dense(50)
    >>> model = keras.Sequential([keras.Input((None,), dtype="int32"), embed, block, head])
    >>> def step(token_ids, cache):
    ...     return block.decode(embed(token_ids, positions=cache.positions), cache)
    >>> generator = pe.generation.Generator(model, step, head, end_token_id=None)
    >>> generator.generate([[5, 7, 3]], max_new_tokens=4, num_beams=2).shape
    (1, 4)
    """

    def __init__(
        self,
        model: keras.layers.Layer,
        step: Callable[..., Tensor],
        head: Callable[[Tensor], Tensor] | None = None,
        encode: Callable[[Tensor, Tensor], tuple[Tensor, ...]] | None = None,
        pad_token_id: int | None = 0,
        end_token_id: int | None = 2,
        max_length: int | None = None,
    ) -> None:
        if not model.built:
            raise ValueError("`model` must be built. Call it once first.")
        self.pad_token_id = arguments.optional_integer("pad_token_id", pad_token_id, 0)
        self.end_token_id = arguments.optional_integer("end_token_id", end_token_id, 0)
        self.max_length = arguments.optional_integer("max_length", max_length)
        self._model, self._encodes = model, encode is not None
        self._loop = partial(Loop, step, head or (lambda x: x), encode, self.pad_token_id)
        self._rotaries = [x for x in walk(model).values() if isinstance(x, RotaryEmbedding)]
        self._compile = lru_cache(maxsize=32)(self._compile_anew)

    def loop(self, **options: Any) -> Loop:
        """The uncompiled loop for these `SearchOptions`. For true scores, set `return_scores`."""
        for name in options:
            arguments.choice("option", name, _OPTIONS)
        return self._loop(SearchOptions(**{"end_token_id": self.end_token_id, **options}))

    def generate(
        self,
        prompts: Any,
        sources: Any = None,
        max_new_tokens: Any = 32,
        seed: Any = None,
        **options: Any,
    ) -> Any:
        """Continues `prompts`, given `sources` if there is an encoder.

        Both are arrays padded on either side, or lists of lists. The other arguments and the
        result are those of the models' `generate`.
        """
        loop = self.loop(**options)
        wanted = loop.options.num_return_sequences
        copies, best = (wanted or 1, 1) if loop.options.samples else (1, wanted or 1)
        run = self._compiled(loop, "run")()
        outputs: list[np.ndarray] = []
        scores: list[float] = []

        def decode(batch: tuple[int, Request]) -> list[np.ndarray]:
            return [backend.to_numpy(x)[: batch[0]] for x in run(batch[1])]

        batches = self._requests(loop, prompts, sources, max_new_tokens, seed, copies, True)
        for part, part_scores, failed in backend.overlapped(decode, batches):
            _check_finite(failed)
            # With fewer possible hypotheses than were asked for, the rest are empty.
            part = np.where(np.isfinite(part_scores)[..., None], part, -1)
            outputs.extend(part[:, :best].reshape(len(part) * best, -1))
            scores.extend(part_scores[:, :best].ravel())
        width = max((int((row >= 0).sum()) for row in outputs), default=0)
        tokens = np.full((len(outputs), width), -1, "int32")
        for row, output in zip(tokens, outputs, strict=True):
            row[: len(output)] = output[:width]
        shape = (len(outputs),) if wanted is None else (len(outputs) // wanted, wanted)
        tokens = self._padded(tokens, loop).reshape(*shape, width)
        if loop.options.return_scores:
            return tokens, np.array(scores, "float32").reshape(shape)
        return tokens

    def stream(
        self,
        prompts: Any,
        sources: Any = None,
        max_new_tokens: Any = 32,
        seed: Any = None,
        **options: Any,
    ) -> Iterator[np.ndarray]:
        """As `generate` with one beam, but yields each step's `(batch,)` tokens as they come."""
        loop = self.loop(**options)
        if loop.options.num_beams > 1:
            arguments.refuse("num_beams", loop.options.num_beams, "1: beams change earlier tokens")
        for name in ("num_return_sequences", "return_scores"):
            if options.get(name):
                arguments.refuse(name, options[name], "left out when streaming")
        return self._steps(loop, list(self._requests(loop, prompts, sources, max_new_tokens, seed)))

    def _steps(self, loop: Loop, batches: list[tuple[int, Request]]) -> Iterator[np.ndarray]:
        start, advance = self._compiled(loop, "start"), self._compiled(loop, "advance")
        parts = [list(start()(request)) for _, request in batches]
        for step in range(MAX_NEW_TOKENS):
            columns = []
            for (rows, request), part in zip(batches, parts, strict=True):
                if backend.to_numpy(part[1].search.done).all():
                    columns.append(np.full(rows, -1, "int32"))
                    continue
                part[1] = advance()(request, *part)
                _check_finite(backend.to_numpy(part[1].failed)[:rows])
                columns.append(backend.to_numpy(part[1].search.live.tokens)[:rows, 0, step])
            if all((column < 0).all() for column in columns):
                return
            yield self._padded(np.concatenate(columns), loop)

    def _padded(self, tokens: np.ndarray, loop: Loop) -> np.ndarray:
        filler = loop.options.end_token_id if self.pad_token_id is None else self.pad_token_id
        return np.where(tokens < 0, np.int32(filler or 0), tokens)

    def _compiled(self, loop: Loop, method: str) -> Callable[[], Callable[..., Any]]:
        # Quantizing, LoRA and rotary scaling change the graph; other weight changes do not.
        weights = tuple(map(id, self._model.weights))
        return self._compile(loop.options, method, weights, *(r.scaling for r in self._rotaries))

    def _compile_anew(self, options: SearchOptions, method: str, *_: Any) -> Callable[..., Any]:
        return backend.compile_function(getattr(self._loop(options), method), self._model.weights)

    def _requests(
        self,
        loop: Loop,
        prompts: Any,
        sources: Any,
        limits: Any,
        seed: Any,
        copies: int = 1,
        overlapped: bool = False,
    ) -> Iterator[tuple[int, Request]]:
        if self._encodes != (sources is not None):
            raise ValueError("Pass `sources` if, and only if, the generator has `encode`.")
        prompts = token_rows("prompts", prompts, self.pad_token_id)
        if sources is not None:
            sources = token_rows("sources", sources, self.pad_token_id)
        limits = checked_limits(limits, prompts, self.max_length)
        streams = random_streams(seed, len(prompts), copies) if loop.options.samples else None
        halves = overlapped and worth_halving(len(prompts) * copies, loop.options.num_beams)
        return requests(prompts, sources, limits, streams, copies, halves, self.pad_token_id or 0)


def _check_finite(failed: np.ndarray) -> None:
    if failed.any():
        raise ValueError(
            "The model gave logits that are not finite. A token id or a position is outside its "
            "table, or the weights hold NaN."
        )
