"""What each backend override gains: `python -m benchmarks.overrides BACKEND`.

Each piece of work is timed with the override and with the portable function in its place, in
alternation. An override is not tried on more work once it has gained 5%.
"""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from benchmarks import worker
from benchmarks.cases import CASES, OURS

WORK = [
    ("decode", {"batch": 1}),
    ("block", {"mode": "train", "kind": "decoder", "length": 128}),
    ("block", {"mode": "infer", "kind": "encoder", "length": 32}),
    ("lm", {"task": "fit", "size": "large"}),
    ("decode", {"batch": 32}),
    ("block", {"mode": "train", "kind": "decoder", "length": 512}),
]
#: These answer a question about the backend, or have no portable form that trains or compiles.
NOT_FOR_SPEED = """is_traced to_numpy local_parts is_ragged on_cpu is_inferring_shapes checkpoint
    compile_function map_rows update_slots while_loop needs_gradient size_as_tensor take_per_row
    for_pairs gains_from_threads is_off_device can_branch shared_part repeated
    has_autocast seeded fused_dropout dense_attention""".split()  # noqa: SIM905
#: These are there for an export, for a GPU, or for right gradients.
NEEDED = {
    "jax": ["arange", "linear", "fused_attention"],
    "tensorflow": ["swap_heads", "activate", "softmax"],
    "torch": ["take", "layer_norm", "random_words", "segment_sum", "constant"],
}
ENOUGH, ROUNDS = 1.05, 3


@contextmanager
def replaced(old: Any, new: Any) -> Iterator[None]:
    """Replaces a function wherever the package has imported it."""
    modules = [m for name, m in list(sys.modules.items()) if name.startswith("keras_pe.")]
    places = [(m, name) for m in modules for name, value in vars(m).items() if value is old]
    for module, name in places:
        setattr(module, name, new)
    try:
        yield
    finally:
        for module, name in places:
            setattr(module, name, old)


def started(case: str, label: dict[str, Any]) -> Callable[[], Any]:
    row = next(row for row in CASES[case][1] if label.items() <= row.label.items())
    module, name = row.work.split(".")
    sizes = row.parameters | {"xla": True} | ({"steps": 1} if case == "lm" else {})
    work = getattr(importlib.import_module(f"benchmarks.work.{module}"), name)
    run = work(OURS, SimpleNamespace(**sizes)).run
    run()
    return run


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def gain(override: Any, portable: Any, run: Callable[[], Any], work: Any) -> float | None:
    """The time without the override over the time with it. None if the work never calls it."""
    calls = []
    with replaced(override, lambda *a, **k: calls.append(1) or portable(*a, **k)):
        # An eager job looks the function up on each call. A compiled one must be made anew.
        without = run if os.environ["KERAS_BACKEND"] == "torch" else started(*work)
        without()
    if not calls:
        return None

    def slow() -> float:
        with replaced(override, portable):
            return seconds(without)

    ratios = []
    for _ in range(ROUNDS):
        first, fast, last = slow(), seconds(run) + seconds(run), slow()
        ratios.append((first + last) / fast)
    return statistics.median(ratios)


def main(backend: str, *chosen: str) -> None:
    worker.set_up(backend, keep_memory=False)
    from keras_pe.backend.overrides import PORTABLE

    own = vars(importlib.import_module(f"keras_pe.backend.{backend}"))
    left_out = NOT_FOR_SPEED + NEEDED[backend]
    waiting = list(chosen) or [n for n in PORTABLE if n in own and n not in left_out]
    for work in WORK:
        run = started(*work) if waiting else None
        for name in list(waiting):
            if (ratio := gain(own[name], PORTABLE[name], run, work)) is not None:
                print(f"{name:<20} {ratio:5.2f}  {work[0]} {work[1]}", flush=True)
                if ratio >= ENOUGH:
                    waiting.remove(name)


if __name__ == "__main__":
    main(*sys.argv[1:])
