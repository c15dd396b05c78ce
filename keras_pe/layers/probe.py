"""The points at which layers show their intermediate values to `keras_pe.trace`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from keras_pe.backend import Tensor

Listener = Callable[[keras.layers.Layer, str, Tensor | None], None]


class _Probe(threading.local):
    listener: Listener | None = None


_PROBE = _Probe()


def active() -> bool:
    return _PROBE.listener is not None


def note(layer: keras.layers.Layer, step: str, value: Tensor | None) -> Tensor:
    """Shows `value` to the listener, if there is one, and returns it."""
    if _PROBE.listener is not None:
        _PROBE.listener(layer, step, value)
    return value


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    previous, _PROBE.listener = _PROBE.listener, listener
    try:
        yield
    finally:
        _PROBE.listener = previous
