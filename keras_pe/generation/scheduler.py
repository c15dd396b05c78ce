"""Which rows are decoded together, and on which thread.

A compiled loop needs few distinct shapes, and runs until its last row ends. An eager loop sets
finished rows aside, and takes waiting rows in their place.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend.distribution import batch_devices, spread_rows
from keras_pe.generation.calls import Result, draws
from keras_pe.generation.loop import Loop, Request
from keras_pe.generation.options import Settings
from keras_pe.generation.prompts import ArraySources, Rows, pad_rows
from keras_pe.generation.running import RunningBatch
from keras_pe.generation.sizes import Size

#: The most rows and the most sequences (rows times beams) in a batch. They bound memory.
MAX_ROWS, MAX_SEQUENCES = 256, 1024
#: This many sequences keep a CPU core busy. Larger batches are split between two threads.
_SEQUENCES_PER_THREAD, _THREADS = 64, 2
#: Dropping rows copies the caches of the others, so it waits until this share is finished.
_WORTH_DROPPING = 0.2

#: The indices of some rows, and the size that they are padded to.
Batch = tuple[np.ndarray, Size]
Fit = Callable[[Size], Size]


@dataclass
class Scheduler:
    """The work of one call of `generate`. Each prompt is decoded `copies` times."""

    prompts: Rows
    sources: Rows | ArraySources | None
    limits: np.ndarray
    seeds: list[list[int]] | None  #: For each copy of each prompt.
    settings: Settings
    pad: int
    beams: int
    copies: int = 1

    def batches(self, fit: Fit = lambda size: size, threads: bool = False) -> list[Batch]:
        """The batches, longest first. `fit` gives the size that each is padded to."""
        most = _SEQUENCES_PER_THREAD if threads else MAX_SEQUENCES
        most, devices = min(max(most // self.beams, 1), MAX_ROWS), batch_devices()
        order = sorted(range(len(self.prompts) * self.copies), key=self._size, reverse=True)
        batches = []
        for _, members in groupby(order, lambda index: self._size(index)[0]):
            group = np.fromiter(members, int)
            count = -(-len(group) // (most * devices))
            if threads and count > 1:
                count += -count % _THREADS
            rows = -(-len(group) // count)
            for first in range(0, len(group), rows):
                part = group[first : first + rows]
                _, sources, prompts, limits = zip(*map(self._size, part), strict=True)
                # Filling up the last batch is quicker than compiling for its size.
                per_device = -(-rows // devices) if backend.COMPILES else len(part)
                source = max(*sources, isinstance(self.sources, Rows))
                size = fit(Size(per_device, max(prompts), int(source), int(max(limits))))
                batches.append((part, size._replace(rows=size.rows * devices)))
        return batches

    def _size(self, index: int) -> tuple[Any, ...]:
        """A shape that all rows of a batch must share, then the lengths to sort by."""
        row, sources = index // self.copies, self.sources
        shape = sources.shape(row) if isinstance(sources, ArraySources) else ()
        source_length = len(sources[row]) if isinstance(sources, Rows) else 0
        return shape, source_length, len(self.prompts[row]), self.limits[row]

    def request(self, indices: np.ndarray, size: Size) -> Request:
        rows = np.resize(indices, size.rows) // self.copies
        # The rows that fill the batch up have a limit of 0, which makes them done at once.
        limits = np.where(np.arange(size.rows) < len(indices), self.limits[rows], np.int32(0))
        uniforms = np.zeros((size.rows, size.steps), "float32")
        for row, index in zip(uniforms, indices if self.seeds else (), strict=False):
            row[:] = draws((self.seeds or [])[index], len(row))
        source: tuple[Any, ...] = ()
        if isinstance(self.sources, ArraySources):
            source = self.sources.batch(rows)
        elif self.sources is not None:
            source = _padded(self.sources, rows, size.source, self.pad, left=False)
        prompt, positions = _padded(self.prompts, rows, size.prompt, self.pad, left=True), None
        if self.prompts.positions is not None:
            positions, _ = _padded(self.prompts.positions, rows, size.prompt, 0, left=True)
        request = Request(*prompt, positions, source, limits, uniforms, self.settings)
        return keras.tree.map_structure(_to_tensor, request)

    def run_batches(
        self, run: Callable[[Request], Any], fit: Fit, threads: bool
    ) -> Iterator[Result]:
        """`run` gives the results of a batch as NumPy arrays."""

        def decode(batch: Batch) -> Result:
            return batch[0], [x[: len(batch[0])] for x in run(self.request(*batch))]

        batches = self.batches(fit, threads)
        if len(batches) < 2 or not threads:
            yield from map(decode, batches)
            return
        # Keras keeps its dtype policy per thread.
        inherit = partial(keras.config.set_dtype_policy, keras.config.dtype_policy())
        pool = ThreadPoolExecutor(_THREADS, initializer=inherit)
        try:
            yield from pool.map(decode, batches)
        finally:
            pool.shutdown(cancel_futures=True)

    def run_eagerly(self, loop: Loop) -> list[Result]:
        waiting, results = deque(self.batches()), []
        running: RunningBatch | None = None
        while waiting or running:
            if running is None:
                running = self._start(loop, waiting)
            elif waiting and self._may_join(running, *waiting[0]):
                running.add_rows(self._start(loop, waiting))
            done = running.advance_until(_WORTH_DROPPING)
            results.append(running.results(np.flatnonzero(done)))
            running = None if done.all() else running.keep_rows(np.flatnonzero(~done))
        return results

    def _may_join(self, running: RunningBatch, indices: np.ndarray, size: Size) -> bool:
        """Whether a waiting batch can be added to `running` once that is at most half its size."""
        if 2 * len(running) > size.rows:
            return False
        return running.can_add(self.request(indices[:1], size._replace(rows=1)))

    def _start(self, loop: Loop, waiting: deque[Batch]) -> RunningBatch:
        indices, size = waiting.popleft()
        return RunningBatch(loop, indices, self.request(indices, size))


def _padded(
    sequences: list[np.ndarray], rows: np.ndarray, width: int, filler: int, left: bool
) -> tuple[np.ndarray, np.ndarray]:
    chosen = [sequences[row] for row in rows]
    dtype = "float32" if any(row.dtype.kind == "f" for row in chosen) else "int32"
    return pad_rows(chosen, width, filler, dtype, left)


def _to_tensor(x: Any) -> Any:
    if x is None:
        return None
    if x.dtype == "float64":
        x = x.astype(keras.config.floatx())  # As in `fit`.
    if x.ndim and batch_devices() > 1:
        return spread_rows(x)
    # A compiled function takes NumPy arrays quicker than they could be converted.
    return x if backend.COMPILES else ops.convert_to_tensor(x)
