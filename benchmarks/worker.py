"""What runs inside a contender's process. Nothing here imports Keras before it is asked to."""

import gc
import importlib
import os
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple


class UnsupportedError(Exception):
    """The contender cannot do this work. It is skipped, which is no failure."""


@dataclass
class Job:
    """A contender's work, ready to be called.

    Attributes:
        run: Does the work once, and returns when it is finished.
        check: From the result of `run` to what is compared: float arrays or decoded sentences.
        note: From the result of `run` to a remark for the table.
        tokens: The tokens in one run, where contenders differ in it and rates are compared.
        identical: The share of decoded sentences that must be the same as ours.
        tunable: False if it takes no settings, like keras_pe's `generate`.
    """

    run: Callable[[], Any]
    check: Callable[[Any], list[Any]] = list
    note: Callable[[Any], str] = lambda _: ""
    tokens: int | None = None
    identical: float = 0.95
    tunable: bool = True


class Task(NamedTuple):
    work: str
    side: str
    parameters: tuple[tuple[str, Any], ...]


_started: dict[Task, tuple[Job, Any, dict[str, Any]]] = {}
_used = False


def set_up(backend: str, keep_memory: bool) -> None:
    os.environ.update(KERAS_BACKEND=backend, CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is for the tables.
    if keep_memory:
        from keras_pe.cli.process import keep_freed_memory

        keep_freed_memory()


def start(task: Task) -> dict[str, Any]:
    """Builds the job and calls it once. Returns the time and memory of that call."""
    global _used
    if task not in _started:
        module, name = task.work.split(".")
        work = getattr(importlib.import_module(f"benchmarks.work.{module}"), name)
        job = work(task.side, SimpleNamespace(**dict(task.parameters)))
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        before, began = _peak_bytes(), time.perf_counter()
        result = job.run()
        facts = {
            "first_call": time.perf_counter() - began,
            "peak_bytes": _peak_bytes(),
            "added_bytes": _peak_bytes() - before,
            "new_process": not _used,
            "tokens": job.tokens,
            "tunable": job.tunable,
        }
        _started[task], _used = (job, result, facts), True
    return _started[task][2]


def sample(task: Task, seconds: float) -> float:
    """The mean time of a call, over as many as fill `seconds`."""
    run, calls, began = _started[task][0].run, 0, time.perf_counter()
    while not calls or time.perf_counter() - began < seconds:
        run()
        calls += 1
    return (time.perf_counter() - began) / calls


def outcome(task: Task, compared: bool) -> tuple[list[Any] | None, float, str]:
    job, result, _ = _started[task]
    return job.check(result) if compared else None, job.identical, job.note(result)


def clear() -> None:
    _started.clear()
    gc.collect()


def _peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
