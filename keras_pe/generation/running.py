"""A batch that is being decoded eagerly, so that rows can leave it and join it."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.generation.loop import Loop, Request, take_rows
from keras_pe.layers.attention.cache import KeyValueCache


class RunningBatch:
    """The state of some rows between steps. `indices` says which of the caller's rows they are."""

    def __init__(self, loop: Loop, indices: np.ndarray, request: Request) -> None:
        self.loop, self.indices, self._source_shapes = loop, indices, _source_shapes(request)
        self.prefill, state = loop.start(request)
        self.request = request._replace(source=(), positions=None)  # They are not read again.
        self.state = loop.advance(self.request, self.prefill, state)

    def __len__(self) -> int:
        return len(self.indices)

    def advance_until(self, share: float) -> np.ndarray:
        """Decodes until this share of the rows is done, and returns which are."""
        while (done := backend.to_numpy(self.state.search.done)).mean() < share:
            self.state = self.loop.advance(self.request, self.prefill, self.state)
        return done

    def results(self, rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return self.indices[rows], [backend.to_numpy(x)[rows] for x in self.state.results]

    def keep_rows(self, rows: np.ndarray) -> RunningBatch:
        chosen, self.indices = ops.convert_to_tensor(rows, "int32"), self.indices[rows]
        pairs = [KeyValueCache(pair).keep_rows(chosen).pair for pair in self.state.pairs]
        parts = self.request, self.prefill, self.state._replace(pairs=[])
        self.request, self.prefill, state = take_rows(chosen, *parts)
        self.state = state._replace(pairs=pairs)
        return self

    def can_add(self, request: Request) -> bool:
        """Whether the sources have equal shapes, since what `encode` returns cannot be padded."""
        return _source_shapes(request) == self._source_shapes

    def add_rows(self, other: RunningBatch) -> None:
        """Appends the rows of `other`, shifting slots so that all rows write to the same one."""
        batches = self, other
        # The oldest slots are dropped if no remaining row attends to them.
        seen = [backend.to_numpy(ops.any(b.state.visible, axis=(0, 1))) for b in batches]
        used = max(b.state.next_slot - int(s.argmax()) for b, s in zip(batches, seen, strict=True))
        width = max(b.request.prompt.shape[1] for b in batches)
        caches, aligned = [], []
        for batch in batches:
            request, prefill, state = batch.request, batch.prefill, batch.state
            shift, left = used - state.next_slot, width - request.prompt.shape[1]
            caches.append([KeyValueCache(pair, state.next_slot) for pair in state.pairs])
            request = request._replace(
                prompt=_shifted(request.prompt, left, 1),
                prompt_mask=_shifted(request.prompt_mask, left, 1),
            )
            prefill = prefill._replace(
                key_order=_shifted(prefill.key_order, shift, 1),
                key_positions=_shifted(prefill.key_positions, shift, 1),
            )
            visible = _shifted(state.visible, shift, 2)
            aligned.append((request, prefill, state._replace(visible=visible, pairs=[])))
        self.request, self.prefill, state = keras.tree.map_structure(_joined, *aligned)
        pairs = [ours.add_rows(theirs, used).pair for ours, theirs in zip(*caches, strict=True)]
        # Tokens are padded with -1 and `_joined` pads with 0, so they are shifted by one for it.
        found = [b.state.search for b in batches]
        live, finished = (
            part._replace(tokens=_joined(*(s[i].tokens + 1 for s in found)) - 1)
            for i, part in enumerate(state.search[:2])
        )
        search = state.search._replace(live=live, finished=finished)
        self.state = state._replace(next_slot=used, pairs=pairs, search=search)
        self.indices = np.concatenate([self.indices, other.indices])


def _source_shapes(request: Request) -> list[Any]:
    return [tuple(x.shape[1:]) for x in keras.tree.flatten(request.source) if x is not None]


def _shifted(x: Tensor | None, by: int, axis: int) -> Tensor | None:
    """`x` with `by` zeros put in front along `axis`. A negative number cuts entries off."""
    if x is None or by <= 0:
        return x if x is None else x[(slice(None),) * axis + (slice(-by, None),)]
    return ops.pad(x, [(by * (i == axis), 0) for i in range(x.ndim)])


def _joined(*parts: Any) -> Any:
    """The rows of all parts, with zeros at the end of any axis that is shorter."""
    if not getattr(parts[0], "ndim", 0):
        return parts[0]
    sizes = np.max([x.shape for x in parts], axis=0)
    gaps = ([(0, int(gap) * (i > 0)) for i, gap in enumerate(sizes - x.shape)] for x in parts)
    return ops.concatenate([ops.pad(x, gap) for x, gap in zip(parts, gaps, strict=True)])
