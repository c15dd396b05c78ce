"""Import time. This module must import neither keras_pe nor KerasHub."""

from importlib import import_module
from types import SimpleNamespace

from benchmarks.cases import OURS
from benchmarks.worker import Job


def load(side: str, _: SimpleNamespace) -> Job:
    import_module("keras")
    return Job(lambda: import_module("keras_pe" if side == OURS else "keras_hub"), lambda _: [])
