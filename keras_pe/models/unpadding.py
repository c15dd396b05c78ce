"""Skipping the padding in `fit`, `evaluate` and `predict`, on a CPU.

On the host, the rows of a batch are packed into fewer rows, and a plan of that packing is added to
the inputs. The model gathers its tokens, and the loss its labels, by that plan. So the batches, the
loss, the gradients and the order of results are those of the padded arrays.
"""

import math
from collections import defaultdict
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor, distribution
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.embeddings.masked_lm_head import MaskedLMHead
from keras_pe.layers.embeddings.pooling import gather_steps
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.layers.sublayers import layers_in
from keras_pe.models.customizing import has_hooks, overrides
from keras_pe.models.side import Side
from keras_pe.training.packing import fill_rows

#: The name of the input that holds a plan. It must sort after the others, since Keras takes the
#: batch size from the input whose name sorts first.
#: Under `"steps"` a plan has, for each side, the number in the flattened batch of each packed
#: step. Under `"places"` it has the reverse, for the last side. In both, -1 is padding.
#: Without `"places"` the outputs stay packed, for a loss with a label for each step.
PLAN = "unpadding"
#: A plan is not worth making, or compiling for, unless it saves this many multiplications.
MIN_SAVING = 1e8
#: The packed rows must also be at most this share of the batch.
_MAX_SHARE = 0.8
#: A size that was compiled for is used again while it is at most this much larger than a new one.
_SLACK = 1.15
#: Once there are this many such sizes, any that fits is used again.
_MANY_SIZES = 4

#: The number of packed rows, and then their length on each side.
Size = tuple[int, ...]


class Planner:
    """Adds plans to the batches of one of a model's step functions."""

    def __init__(self, model: Any, labelled: bool) -> None:
        self._sides: list[Side] = model._parts.sides
        self._by_name, self._width = model._by_name, model.architecture.hidden_dim
        self._labels_steps = labelled and not model._pools
        self._compiles = backend.COMPILES or model.jit_compile
        self._sizes: dict[Size, set[Size]] = defaultdict(set)  # By the size of the padded batch.
        self._layers = list(layers_in(model))
        self._is_on = _can_pack(model) and (not self._labels_steps or model._scores_each_step)

    def with_plan(self, batch: Any, on_host: Any) -> Any:
        """`batch`, with a plan if that pays. `on_host` is the same batch as NumPy arrays."""
        if not self._is_on or any(map(has_hooks, self._layers)):
            return batch
        x, labels, _ = keras.utils.unpack_x_y_sample_weight(on_host)
        plan = self._plan(self._by_name(x), labels)
        if plan is None:
            return batch
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        x = keras.tree.map_structure(ops.convert_to_tensor, {**self._by_name(x), PLAN: plan})
        return keras.utils.pack_x_y_sample_weight(x, y, weights)

    def _plan(self, named: dict[str, Any], labels: Any) -> dict[str, Any] | None:
        shapes = [np.shape(named[side.input_name]) for side in self._sides]
        if not self._has_plain_shapes(named, shapes, labels):
            return None
        padded = (shapes[0][0], *(shape[1] for shape in shapes))
        if self._cost(padded) < MIN_SAVING:
            return None
        masks = [_real_steps(side, named) for side in self._sides]
        lengths = np.stack([mask.sum(axis=1) for mask in masks], axis=1)
        if not lengths.all() or lengths.sum() > _MAX_SHARE * _tokens(padded):
            return None
        size, rows = self._packing(lengths, padded)
        saving = self._cost(padded) - self._cost(size)
        if _tokens(size) > _MAX_SHARE * _tokens(padded) or saving < MIN_SAVING:
            return None
        self._sizes[padded].add(size)
        steps = [_steps(mask, rows, (size[0], n)) for mask, n in zip(masks, size[1:], strict=True)]
        if self._labels_steps:
            return {"steps": tuple(steps)}
        places, [used] = np.full(shapes[-1], -1, "int32"), np.nonzero(steps[-1].ravel() >= 0)
        places.flat[steps[-1].flat[used]] = used
        return {"steps": tuple(steps), "places": places}

    def _has_plain_shapes(self, named: dict[str, Any], shapes: list[Size], labels: Any) -> bool:
        """Other batches run as they are, and so raise their usual errors."""
        for side, shape in zip(self._sides, shapes, strict=True):
            given = side.optional_inputs(named)
            if (
                len(shape) != 2
                or shape[0] != shapes[0][0]
                or {"positions", "segment_ids"} & {*given}
            ):
                return False
            if any(np.shape(x) != shape for x in given.values()):
                return False
        return not self._labels_steps or np.shape(labels)[:2] == shapes[-1]

    def _cost(self, size: Size) -> int:
        """About how many multiplications the blocks take."""
        layers = [side.stack.num_layers for side in self._sides]
        return 12 * self._width**2 * size[0] * int(np.dot(layers, size[1:]))

    def _packing(self, lengths: np.ndarray, padded: Size) -> tuple[Size, list[list[int]]]:
        """The size to run at, and the members of each packed row. `lengths` is `(batch, sides)`."""
        # Rows somewhat longer than the longest leave few gaps, and room for later batches.
        widths = np.minimum(padded[1:], -(-lengths.max(axis=0) * 5 // 64) * 16).tolist()
        rows = _pack(lengths, widths)
        if not self._compiles:
            return (len(rows), *widths), rows
        known = sorted(self._sizes[padded], key=_tokens)
        totals = lengths.sum(axis=1)
        # Leave room for later batches: the relative standard deviation of a batch's token count.
        spread = totals.std() * math.sqrt(len(totals)) / totals.sum()
        new = (max(len(rows), round(len(rows) * (1 + spread))), *widths)
        for size in known:
            is_close = len(known) >= _MANY_SIZES or _tokens(size) <= _SLACK * _tokens(new)
            if is_close and (lengths <= size[1:]).all():
                packed = rows if list(size[1:]) == widths else _pack(lengths, size[1:])
                if len(packed) <= size[0]:
                    return size, packed
        return new, rows


def packed_inputs(side: Side, named: dict[str, Any], steps: Tensor) -> dict[str, Tensor]:
    """The inputs of one side in their packed rows, where each former row is a segment."""
    ids = named[side.input_name]
    names = [name for name in (side.input_name, side.prefix + "token_type_ids") if name in named]
    return {
        **{name: gather_steps(named[name], steps) for name in names},
        side.prefix + "padding_mask": steps >= 0,
        side.prefix + "segment_ids": ops.floor_divide(steps, backend.size(ids, 1)) + 1,
    }


def _can_pack(model: Any) -> bool:
    """Whether no part of the model could tell packed rows from others."""
    readers = "__call__", "compute_loss", "compute_metrics"
    if distribution.is_distributed(model) or overrides(model, *readers):
        return False
    for side in model._parts.sides:
        stack, scheme = side.stack, side.stack.position
        is_ours = type(side.embedding) is TokenEmbedding and type(stack) is TransformerStack
        if not is_ours or stack.options.stochastic_depth or getattr(scheme, "fixed_length", None):
            return False
    # A head after the pooling sees the batch's own rows again.
    head = None if model._pools else model.head
    if head is not None and type(head) not in (keras.layers.Dense, MaskedLMHead):
        return False
    is_regularized = any(layer.activity_regularizer is not None for layer in layers_in(model))
    return not is_regularized and backend.on_cpu(ops.zeros(()))


def _real_steps(side: Side, named: dict[str, Any]) -> np.ndarray:
    ids = np.asarray(named[side.input_name])
    mask = side.layout.mask(ids, named.get(side.prefix + "padding_mask"))
    if mask is None:
        return np.ones(ids.shape, bool)
    return (backend.to_numpy(mask) if ops.is_tensor(mask) else np.asarray(mask)) != 0


def _tokens(size: Size) -> int:
    return size[0] * sum(size[1:])


def _pack(lengths: np.ndarray, widths: Any) -> list[list[int]]:
    longest_first = np.argsort(-lengths.sum(axis=1), kind="stable").tolist()
    rows = next(fill_rows(lengths, longest_first, len(lengths), np.array(widths)[:, None]))
    return [row for row in rows if row]


def _steps(mask: np.ndarray, rows: list[list[int]], shape: Size) -> np.ndarray:
    numbers, steps = np.arange(mask.size).reshape(mask.shape), np.full(shape, -1, "int32")
    for row, members in zip(steps, rows, strict=False):
        real = numbers[members][mask[members]]
        row[: len(real)] = real
    return steps
