"""How a loop is run, which depends on the backend, the device and the depth of the model."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_pe import backend
from keras_pe.generation.calls import Result, power_of_two
from keras_pe.generation.loop import SHRINKAGE, Loop, Request, State, take_rows
from keras_pe.generation.scheduler import Scheduler
from keras_pe.generation.shared_blocks import SharedBlocks
from keras_pe.generation.sizes import Size, Sizes, Waste, rounded
from keras_pe.layers.sublayers import is_stock, layers_in

#: Sharing compiled blocks costs a call from Python for each. It pays if it spares this many.
FEWEST_SPARED = 5
#: A cache that grows in stages has room for this many steps at first, and then doubles.
FIRST_STAGE = 256
#: The time of a step in each stage of `run_in_stages`, over that of a step of `run`.
_HALF_CACHE_COST, _GROUP_COST = 0.85, 0.5
#: A decoded token of a small model takes this many times as long as its weights suggest.
_DECODED_TOKEN_COST = 4

type Run = Callable[[Request], Any]


class Runner:
    """Runs a loop in one of three ways.

    - Whole: JAX and TensorFlow compile it as one function.
    - Step by step, with static shapes: for a deep model on a CPU, JAX and TensorFlow compile one
      block for all. On an accelerator, torch replays a recorded step. Streams run this way too.
    - Eagerly: torch on a CPU, where rows can leave and join the batch.
    """

    def __init__(self, loop: Loop, model: keras.Layer, on_cpu: bool, xla: bool) -> None:
        #: On a CPU, finished rows cost time. They are dropped once that is worth compiling for.
        self._drops_rows = backend.COMPILES and on_cpu and keras.distribution.distribution() is None
        blocks = None
        if self._drops_rows and xla:
            blocks = SharedBlocks(model)
            blocks = blocks if blocks.spared >= FEWEST_SPARED else None
        self._loop, self._is_whole = loop, backend.COMPILES and blocks is None
        static = backend.COMPILES or not on_cpu
        self._stepped = replace(loop, static=static, grows=static, run_block=blocks)
        compiled = partial(backend.compile_function, variables=model.variables, xla=xla)
        self._run, self._run_in_stages = compiled(loop.run), compiled(loop.run_in_stages)
        self._start = compiled(self._stepped.start, in_parts=blocks is not None)
        self._advance = compiled(self._stepped.advance, in_parts=blocks is not None)
        code = loop.step, *map(type, layers_in(model))
        #: A user's code may keep a tensor, such as a table of angles, and train with it later.
        self._has_own_code = bool(loop.options.logits_processor) or not all(map(is_stock, code))
        weights = sum(math.prod(weight.shape) for weight in model.weights)
        self._whole_sizes, self._step_sizes = (Sizes(weights, loop.options.num_beams) for _ in "12")
        self._waste = Waste(weights * loop.options.num_beams)

    def results(self, scheduler: Scheduler) -> Iterable[Result]:
        if self._is_whole:
            threads = backend.gains_from_threads()
            whole = partial(self._whole_results, self._run(), self._run_in_stages())
            return scheduler.run_batches(whole, self._whole_sizes.fit, threads)
        if not self._stepped.static:
            with nullcontext() if self._has_own_code else backend.inference_mode():
                return backend.compile_function(scheduler.run_eagerly, [])()(self._loop)
        run = self._last_results
        # On torch, all steps then share what is made of the weights.
        run = run if backend.COMPILES else backend.compile_function(run, [])()
        return scheduler.run_batches(run, self.step_size, threads=False)

    def step_size(self, needed: Size) -> Size:
        """What a batch for `states` is padded to."""
        if backend.COMPILES:
            return self._step_sizes.fit(needed)
        # The attention kernels of a GPU are prepared anew for each shape.
        return rounded(needed, 3) if self._stepped.static else needed

    def states(self, request: Request) -> Iterator[State]:
        """The state after each step, until all rows are done. Each spends the one before it."""
        return (state for _, state in self._steps(request, drops_rows=False))

    def _steps(self, request: Request, drops_rows: bool) -> Iterator[tuple[np.ndarray, State]]:
        """As `states`, with the rows of `request` that each state holds."""
        loop, beams = self._stepped, self._loop.options.num_beams
        prefill, state = self._start()(request)

        def advance(state: State) -> State:
            return self._advance()(request, prefill, state)

        rows, left = np.arange(request.limits.shape[0]), request.uniforms.shape[1]
        while left:
            stage = left
            if loop.static:
                stage = min(left, max(FIRST_STAGE, state.visible.shape[2] // beams))
                state = loop.grow(state, stage)
            step = backend.repeated(advance) if loop.static else advance
            left -= stage
            for _ in range(stage):
                state = step(state)
                yield rows, state
                done = backend.to_numpy(state.search.done)
                if done.all():
                    return
                if drops_rows and (kept := self._rows_to_keep(request, done)) is not None:
                    request, prefill, state = take_rows(kept, request, prefill, state)
                    rows = rows[kept]

    def _rows_to_keep(self, request: Request, done: np.ndarray) -> np.ndarray | None:
        """A power of two of rows that includes the unfinished ones, if that is now worthwhile."""
        count = power_of_two((~done).sum())
        if 2 * count > len(done):
            return None
        size = count, _lengths(request)
        self._waste.add(size, len(done) - count)
        return done.argsort()[:count].astype("int32") if self._waste.outweighs(size) else None

    def _last_results(self, request: Request) -> Any:
        steps = self._steps(request, self._drops_rows)
        by_size = {len(rows): (rows, state.results) for rows, state in steps}
        (_, first), *later = by_size.values()
        results = [backend.to_numpy(x).copy() for x in first]
        for rows, parts in later:
            for whole, part in zip(results, parts, strict=True):
                whole[rows] = backend.to_numpy(part)
        return results

    def _whole_results(self, run: Run, run_in_stages: Run, request: Request) -> Any:
        rows, steps = request.uniforms.shape
        size = rows, _lengths(request)
        outputs = (run_in_stages if self._waste.outweighs(size) else run)(request)
        results = list(map(backend.to_numpy, outputs))
        if self._drops_rows and rows >= SHRINKAGE:
            self._waste.add(size, _saved_by_stages((results[0] >= 0).sum(2).max(1), steps))
        return results


def _saved_by_stages(lengths: np.ndarray, steps: int) -> int:
    """About what `run_in_stages` saves on rows of these lengths, in tokens. It can be negative."""
    few, longest = len(lengths) // SHRINKAGE, lengths.max()
    first_stage = min(np.sort(lengths)[-few - 1], steps // 2)
    groups = math.ceil((lengths > first_stage).sum() / few)
    staged = first_stage * _HALF_CACHE_COST + groups * (longest - first_stage) * _GROUP_COST
    return int((longest - staged) * len(lengths) * _DECODED_TOKEN_COST)


def _lengths(request: Request) -> tuple[Any, ...]:
    """The sizes of a request other than its number of rows."""
    return tuple(tuple(x.shape[1:]) for x in keras.tree.flatten(request) if x is not None)
