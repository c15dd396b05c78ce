"""Everything that a run needs to go on, in one file that is replaced whole or not at all.

Keras's `BackupAndRestore` does not serve: it keeps neither the dropout seeds nor the place in the
data, and it writes over its files in place.
"""

import io
import json
import os
import zipfile
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from keras_pe.text.trainer.batches import Place
from keras_pe.text.trainer.devices import Devices

_VERSION = 1
_RESTART = 'start afresh with resume="never" (--resume never)'


@dataclass
class Counters:
    """How far a run is."""

    step: int = 0
    place: Place = field(default_factory=Place)
    tokens: int = 0
    seconds: float = 0.0
    first_step_seconds: float = 0.0
    validations: int = 0
    losses: tuple[float, int] = (0.0, 0)  #: Their sum and number since the last validation.
    best_loss: float | None = None


@dataclass
class Snapshot:
    counters: Counters
    values: list[np.ndarray]  #: Weights, dropout seeds and the optimizer's variables.
    best_weights: list[np.ndarray]


@dataclass
class Checkpoint:
    """A run's checkpoint. Only process 0 touches the file, so the others need not see it.

    Attributes:
        path: The file.
        identity: JSON values that define the run. A checkpoint with others is refused.
        seconds: The longest time between two saves.
        may_differ: Keys of `identity` that need not match.
        resumes: False ignores the file until it is replaced.
    """

    path: Path
    identity: dict[str, Any]
    seconds: float = 300.0
    may_differ: Collection[str] = ()
    devices: Devices = field(default_factory=Devices)
    resumes: bool = True

    def check_processes(self) -> None:
        """Fails unless all processes were started for the same run."""
        first = self.devices.share(json.dumps(self._identity).encode())
        with self.devices.together():
            if changes := self._changes(json.loads(first), ()):
                raise ValueError(f"This process differs from process 0: {changes}.")

    def save(self, snapshot: Snapshot) -> None:
        with self.devices.together():
            if self.devices.process == 0:
                self._write(snapshot)

    def load(self, shapes: list[tuple[int, ...]]) -> Snapshot | None:
        """The last snapshot, if there is one. Its `values` must have `shapes`."""
        with self.devices.together():
            found = self.resumes and self.devices.process == 0 and self.path.exists()
            data = self.path.read_bytes() if found else b""
        found, data = self.devices.gather(np.array(found))[0], self.devices.share(data)
        if not found:
            return None
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(data)) as archive:
                header, *arrays = (archive[f"arr_{i}"] for i in range(len(archive)))
            facts = json.loads(header.tobytes())
            identity, counters = facts["identity"], Counters(**facts["counters"])
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.path} is damaged ({error}). Restore it from a copy, or {_RESTART}."
            ) from None
        values, best_weights = arrays[: facts["values"]], arrays[facts["values"] :]
        changes = self._changes(identity, self.may_differ)
        if changes or [value.shape for value in values] != shapes:
            raise ValueError(
                f"{self.path} belongs to a different run: "
                f"{changes or 'its model or optimizer has other variables'}. Repeat the earlier "
                f"command to resume it, choose another folder, or {_RESTART}."
            )
        counters.place = Place(*counters.place)
        return Snapshot(counters, values, best_weights)

    @property
    def _identity(self) -> dict[str, Any]:
        plain = json.dumps({**self.identity, "format": _VERSION}, default=_plain)
        return json.loads(plain)

    def _changes(self, other: dict[str, Any], ignored: Collection[str]) -> str:
        return "; ".join(
            f"{name} is {value!r} here and {other.get(name)!r} there"
            for name, value in self._identity.items()
            if other.get(name) != value and name not in ignored
        )

    def _write(self, snapshot: Snapshot) -> None:
        facts = {
            "identity": self._identity,
            "counters": asdict(snapshot.counters),
            "values": len(snapshot.values),
        }
        header = np.frombuffer(json.dumps(facts, default=_plain).encode(), "uint8")
        partial = self.path.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                np.savez(file, header, *snapshot.values, *snapshot.best_weights)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except OSError as error:
            raise OSError(
                f"Cannot write the checkpoint {self.path}: {error.strerror or error}. Put that "
                "right, and the same command resumes from the last whole checkpoint."
            ) from None
        finally:
            partial.unlink(missing_ok=True)


def _plain(value: Any) -> Any:
    """What JSON holds of a NumPy number or of a layer."""
    if isinstance(value, np.generic):
        return value.item()
    return [type(value).__name__, {k: v for k, v in value.get_config().items() if k != "name"}]
