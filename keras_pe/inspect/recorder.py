"""Watching one eager forward pass, without touching the model."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.inspect.steps import Step
from keras_pe.keras_compat.hooks import intercepting, reading_last
from keras_pe.keras_compat.masks import get_mask
from keras_pe.layers import TransformerStack, probe
from keras_pe.layers.blocks.dropout import Dropout
from keras_pe.layers.masks import RestoreMask
from keras_pe.models import Seq2SeqTransformer
from keras_pe.models.sequence_layout import SequenceLayout

#: Attention has these as `(batch, length, heads, dim)`. The trace merges the last two axes.
_FULL_WIDTH = ("queries", "keys", "values", "joined heads")


def as_array(x: Any) -> np.ndarray | None:
    """A NumPy copy of `x`, or None if it is not a tensor whose value can be read."""
    if ops.is_tensor(x):
        x = backend.concrete_value(ops.cast(x, "float32") if "float16" in str(x.dtype) else x)
    return np.array(x) if isinstance(x, np.ndarray | np.generic | int | float) else None


class Recorder:
    """Collects what keras_pe's layers note, and the outputs of all other layers.

    Args:
        on_padded: Replaces each output whose mask hides something, given it and the mask.

    Attributes:
        padded: For each such output, the index of its step and where its padding is.
        unmasked: The index of the first step of each attention that got no padding mask.
    """

    def __init__(self, on_padded: Callable[[Tensor, Tensor], Tensor] = lambda x, _: x) -> None:
        self.steps: list[Step] = []
        self.padded: list[tuple[int, np.ndarray]] = []
        self.unmasked: list[int] = []
        self._on_padded = on_padded
        self._open: list[keras.Operation] = []
        self._seen: Counter[tuple[str, str]] = Counter()

    def run(self, model: keras.layers.Layer, inputs: Any, arguments: dict[str, Any]) -> None:
        # The scope drops updates to state, such as seeds and moving averages.
        with (
            keras.StatelessScope(),
            _encoder_first(model),
            probe.listening(self._note),
            intercepting(model, self._call),
        ):
            model(self._add_all("inputs", "input", inputs, 0), **arguments)

    def _note(self, layer: keras.layers.Layer, label: str, tensor: Tensor | None) -> None:
        value = as_array(tensor)
        if tensor is None and label == "padding mask":
            self.unmasked.append(len(self.steps))
        elif value is not None:
            if label in _FULL_WIDTH and value.ndim == 4:
                value = value.reshape(*value.shape[:2], value.shape[2] * value.shape[3])
            path = self._path()
            if not self._open or self._open[-1] is not layer:
                path = f"{path}/{layer.name.removesuffix('_layer')}"
            self._add(path, label, value)

    def _call(self, layer: keras.Operation, call: Callable[[], Any]) -> Any:
        is_helper = isinstance(layer, SequenceLayout | RestoreMask)
        if is_helper or (self._open and _notes_its_steps(self._open[-1])):
            return call()
        start = len(self.steps)
        self._open.append(layer)
        try:
            outputs = call()
            # Dropout that changed nothing repeats an earlier step, and so is left out.
            start = 0 if isinstance(layer, Dropout) else start
            return self._add_all(self._path(), "output", outputs, start)
        finally:
            self._open.pop()

    def _path(self) -> str:
        in_model = len(self._open) > 1 and isinstance(self._open[0], keras.Model)
        return "/".join(layer.name for layer in self._open[in_model:])

    def _add_all(self, path: str, label: str, tensors: Any, start: int) -> Any:
        """Adds a step for each tensor, unless a step from `start` on has the same value."""
        replaced, earlier = {}, range(len(self.steps) - 1, start - 1, -1)
        leaves = keras.tree.flatten_with_path(tensors)
        if isinstance(tensors, dict):  # Keras sorts the keys.
            leaves = sorted(leaves, key=lambda leaf: list(tensors).index(leaf[0][0]))
        for keys, tensor in leaves:
            value = as_array(tensor)
            if value is None:
                continue
            index = next((i for i in earlier if _same(self.steps[i].value, value)), None)
            if index is None:
                index = len(self.steps)
                words = keys if isinstance(tensors, dict) else (label, *keys)
                self._add(path, " ".join(map(str, words)), value)
            is_sequence = ops.is_tensor(tensor) and value.ndim > 2 and value.dtype.kind == "f"
            mask = get_mask(tensor) if is_sequence else None
            real = as_array(mask)
            if real is not None and real.shape == value.shape[:-1] and not real.all():
                self.padded.append((index, real == 0))
                if (new := self._on_padded(tensor, mask)) is not tensor:
                    replaced[id(tensor)] = new
        if not replaced:
            return tensors
        return keras.tree.map_structure(lambda x: replaced.get(id(x), x), tensors)

    def _add(self, path: str, label: str, value: np.ndarray) -> None:
        self._seen[path, label] += 1
        count = self._seen[path, label]
        self.steps.append(Step(path, label if count == 1 else f"{label} #{count}", value))


def _encoder_first(model: keras.layers.Layer) -> AbstractContextManager[None]:
    if isinstance(model, Seq2SeqTransformer):
        return reading_last(model, model.input["decoder_token_ids"])
    return nullcontext()


def _notes_its_steps(layer: keras.Operation) -> bool:
    is_ours = type(layer).__module__.startswith("keras_pe.layers.")
    return is_ours and not isinstance(layer, TransformerStack)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()
