"""What callbacks remember, such as the patience used, carried over to a resumed run."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from keras.callbacks import Callback, CSVLogger, LambdaCallback

#: Keras sets `params` for each run, and changes the sign of `min_delta` when it first uses it.
_SETTINGS = ("params", "min_delta")


def resumable(callbacks: Sequence[Callback], path: Path, resumes: bool) -> list[Callback]:
    """Return `callbacks` between two that restore their state from `path` and save it there."""
    if not callbacks:
        return []
    for callback in callbacks:
        if resumes and isinstance(callback, CSVLogger):
            callback.append = True  # Otherwise it empties the log of the earlier part.
    state = _State(callbacks, path)
    return [
        LambdaCallback(on_epoch_begin=state.restore),
        *callbacks,
        LambdaCallback(on_epoch_end=state.save),
    ]


class _State:
    """The public attributes that changed during the run and that JSON can hold.

    Settings such as `patience` do not change, so a resumed run may give new ones. The state is
    kept for every epoch, because a killed run's checkpoint can be one epoch behind.
    """

    def __init__(self, callbacks: Sequence[Callback], path: Path) -> None:
        self._path = path
        self._callbacks: dict[str, Callback] = {}
        for index, callback in enumerate(callbacks):
            earlier = sum(type(other) is type(callback) for other in callbacks[:index])
            self._callbacks[f"{type(callback).__qualname__} {earlier}"] = callback
        self._initial: dict[str, dict[str, Any]] = {}
        self._epochs: dict[str, dict[str, dict[str, Any]]] = {}

    def restore(self, epoch: int, logs: Any = None) -> None:
        if self._initial:
            return
        self._initial = {key: _attributes(callback) for key, callback in self._callbacks.items()}
        if not epoch or not self._path.exists():
            return
        data = self._path.read_bytes()
        self._epochs = json.loads(data)
        saved = json.loads(data).get(str(epoch - 1), {})  # A copy, which callbacks may change.
        for key, callback in self._callbacks.items():
            for name, value in saved.get(key, {}).items():
                setattr(callback, name, value)
                self._initial[key].pop(name, None)

    def save(self, epoch: int, logs: Any = None) -> None:
        self._epochs[str(epoch)] = {
            key: {
                name: value
                for name, value in _attributes(callback).items()
                if name not in self._initial[key] or value != self._initial[key][name]
            }
            for key, callback in self._callbacks.items()
        }
        partial = self._path.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            json.dump(self._epochs, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)


def _attributes(callback: Callback) -> dict[str, Any]:
    """Copies of the public attributes that JSON can hold.

    Flags are left out: they often record that something was set up in the earlier process.
    """
    return {
        name: json.loads(json.dumps(value, default=np.generic.item))
        for name, value in vars(callback).items()
        if not name.startswith("_") and name not in _SETTINGS
        if _is_plain(value) and not isinstance(value, bool)
    }


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    return isinstance(value, str | int | float | np.integer | np.floating | np.bool_ | None)
