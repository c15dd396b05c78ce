"""Batches of sentence pairs: grouped by length, then packed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_pe.text.trainer.devices import Devices
from keras_pe.text.trainer.pairs import TokenPairs
from keras_pe.training.packing import fill_rows, lay_out

_NARROWEST = 64
_POOL = 65_536  # Pairs that are packed at a time, which bounds both memory and the wait.
_Rows = list[list[int]]


class Place(NamedTuple):
    """Where a batch is in the endless stream."""

    epoch: int = 0
    pool: int = 0
    batch: int = 0


class Batch(NamedTuple):
    """This process's rows of a batch."""

    inputs: dict[str, np.ndarray]
    labels: np.ndarray
    tokens: int  #: Real labels in the rows of all processes.


class PairBatches:
    """Inputs and labels for `Seq2SeqTransformer`, in very few shapes and almost unpadded.

    Pairs are grouped by length into rows of up to 64, 128, 256... tokens, several to a row. A
    batch holds the same pairs on any number of devices: empty rows make it divide evenly.

    Args:
        pairs: The token ids.
        batch_tokens: Rows times their width in a batch, over all devices.
        devices: Who shares each batch. Default: one device.
    """

    def __init__(
        self, pairs: TokenPairs, batch_tokens: int, devices: Devices | None = None
    ) -> None:
        self._pairs, self._batch_tokens, self._devices = pairs, batch_tokens, devices or Devices()
        longest = pairs.lengths.max(axis=1)
        bounds = _NARROWEST * 2 ** np.arange(24)
        self._classes = np.searchsorted(bounds, longest).astype("uint8")
        self._widths = {
            group: -(-int(longest[self._classes == group].max()) // 8) * 8
            for group in np.unique(self._classes)
        }
        self.target_tokens = int(pairs.lengths[:, 1].sum(dtype="int64"))

    def once(self) -> Iterator[Batch]:
        """Every pair once, not shuffled."""
        for pool in _pools(np.arange(len(self._pairs))):
            yield from itertools.starmap(self._batch, self._plan(pool))

    def stream(self, seed: int, start: Place) -> Iterator[tuple[Batch, Place]]:
        """Shuffled epochs without end, each batch with the place from which to go on after it."""
        for epoch in itertools.count(start.epoch):
            order = np.random.default_rng([seed, epoch]).permutation(len(self._pairs))
            for number, pool in enumerate(_pools(order)):
                if (epoch, number) < start[:2]:
                    continue
                plan = self._plan(pool)
                np.random.default_rng([seed, epoch, number + 1]).shuffle(plan)
                for index in range(start.batch if (epoch, number) == start[:2] else 0, len(plan)):
                    yield self._batch(*plan[index]), Place(epoch, number, index + 1)

    def _plan(self, pool: np.ndarray) -> list[tuple[_Rows, int]]:
        plan = []
        for group, width in self._widths.items():
            order = pool[self._classes[pool] == group].tolist()
            rows = max(self._batch_tokens // width, 1)
            plan += [(batch, width) for batch in fill_rows(self._pairs.lengths, order, rows, width)]
        return plan

    def _batch(self, rows: _Rows, width: int) -> Batch:
        tokens = int(self._pairs.lengths[list(itertools.chain(*rows)), 1].sum())
        rows = [*rows, *[[]] * (-len(rows) % self._devices.count)]
        share = len(rows) // self._devices.processes
        rows = rows[self._devices.process * share :][:share]
        members = self._pairs.take(np.fromiter(itertools.chain(*rows), "int64"))
        numbers = itertools.count()
        rows = [[next(numbers) for _ in row] for row in rows]
        source, target, labels = (lay_out(side, rows, width) for side in members.sequences())
        inputs = {}
        for side, arrays in (("encoder", source), ("decoder", target)):
            inputs[f"{side}_token_ids"], inputs[f"{side}_segment_ids"] = arrays
        return Batch(inputs, labels[0], tokens)


def _pools(order: np.ndarray) -> list[np.ndarray]:
    return np.array_split(order, -(-len(order) // _POOL))
