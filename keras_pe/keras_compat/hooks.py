"""Watching and ordering the calls of one model's layers. Keras has no forward hooks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from keras_pe.keras_compat.layers import sublayers

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def intercepting(
    model: keras.Layer, around: Callable[[keras.Operation, Callable[[], Any]], Any]
) -> Iterator[None]:
    """Sends this thread's calls of the layers and graph operations in `model` via `around`.

    Meanwhile each of them has a subclass of its class. No other object is touched.
    """
    thread = threading.get_ident()

    def watched(kind: type) -> type:
        def call(self: keras.Operation, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return kind.__call__(self, *args, **kwargs)
            return around(self, lambda: kind.__call__(self, *args, **kwargs))

        return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})

    with _ONE_AT_A_TIME:
        originals = [(operation, type(operation)) for operation in _operations(model, {})]
        subclasses = {kind: watched(kind) for kind in {kind for _, kind in originals}}
        try:
            for operation, kind in originals:
                object.__setattr__(operation, "__class__", subclasses[kind])
            yield
        finally:
            for operation, kind in originals:
                object.__setattr__(operation, "__class__", kind)


@contextmanager
def reading_last(model: keras.Model, late_input: keras.KerasTensor) -> Iterator[None]:
    """Makes a functional model run all that does not depend on `late_input` first.

    Keras orders operations by their distance from the output, which interleaves two branches.
    """
    with _ONE_AT_A_TIME:
        by_depth, late_tensors = model._nodes_by_depth, {id(late_input)}
        early, late = [], []
        for node in (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]):
            if late_tensors.isdisjoint(map(id, node.input_tensors)):
                early.append(node)
            else:
                late.append(node)
                late_tensors.update(map(id, node.outputs))
        vars(model)["_nodes_by_depth"] = {0: early + late}
        try:
            yield
        finally:
            vars(model)["_nodes_by_depth"] = by_depth


def _operations(operation: keras.Operation, found: dict[int, Any]) -> list[keras.Operation]:
    if id(operation) not in found:
        found[id(operation)] = operation
        inner = sublayers(operation) if isinstance(operation, keras.Layer) else []
        for child in (*inner, *getattr(operation, "operations", ())):
            _operations(child, found)
    return list(found.values())
