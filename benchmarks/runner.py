"""Starts the workers, calls them in alternation, and compares what they return."""

import multiprocessing
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks import worker
from benchmarks.cases import HUB, OURS, SETTINGS, Row

TOLERANCE = 2e-3
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS_PER_ROW = 3, 7, 2.0


@dataclass
class Result:
    """One contender on one row. `facts` is what `worker.start` returns."""

    side: str
    settings: dict[str, bool] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    agreement: str = ""
    note: str = ""
    failed: bool = False


class Runner:
    """Measures rows on one backend, keeping a process for each contender between rows."""

    def __init__(self, backend: str, keep_memory: bool, rounds: int | None, quick: bool) -> None:
        self.backend, self.keep_memory = backend, keep_memory
        self.rounds, self.quick = rounds, quick
        self._sample_seconds = 0.0 if quick else 0.1
        self._workers: dict[str, ProcessPoolExecutor] = {}

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].shutdown()

    def measure(self, row: Row) -> list[Result]:
        """The results of keras_pe, if it takes part, and then of each peer."""
        if row.cold:
            self.close()
        results = [Result(side) for side in (OURS,) * row.ours + row.peers]
        tasks: dict[str, worker.Task] = {}

        def each(action: Callable[[Result], None], order: list[Result]) -> None:
            for result in order:
                if result.side in tasks or action is start:
                    try:
                        action(result)
                    except Exception as error:
                        tasks.pop(result.side, None)
                        self._give_up(result, error)

        def start(result: Result) -> None:
            if result.side != OURS:
                result.settings = self._fastest_settings(row, result.side)
            elif self.backend == "tensorflow" and "xla" in row.settings:
                theirs = next((r.settings for r in results if r.side == HUB), row.parameters)
                result.settings = {"xla": theirs.get("xla", True)}
            tasks[result.side] = _task(row, result.side, result.settings)
            result.facts = self._call(tasks[result.side], worker.start)
            if not result.facts.pop("tunable"):
                result.settings = {}

        def sample(result: Result) -> None:
            task = tasks[result.side]
            if not row.cold:
                result.seconds.append(self._call(task, worker.sample, self._sample_seconds))
                return
            if result.seconds:
                self._workers.pop(result.side).shutdown()
            result.seconds.append(self._call(task, worker.start)["first_call"])

        def compare(result: Result) -> None:
            compared = OURS in tasks and len(tasks) > 1
            output, identical, result.note = self._call(
                tasks[result.side], worker.outcome, compared
            )
            outputs[result.side] = output
            if compared and result.side != OURS:
                result.ratios = (_costs(result) / _costs(results[0])).tolist()
                agrees, result.agreement = agreement(outputs[OURS], output, identical)
                result.failed = not agrees

        each(start, results[::-1])  # Ours last, when KerasHub has chosen its settings.
        rounds, began = self.rounds or (1 if row.cold or self.quick else None), time.monotonic()
        for done in range(rounds or _MOST_ROUNDS):
            late = time.monotonic() - began > _SECONDS_PER_ROW
            if late and rounds is None and done >= _FEWEST_ROUNDS:
                break
            each(sample, results[:: -1 if done % 2 else 1])
        outputs: dict[str, Any] = {}
        each(compare, results)
        for process in self._workers.values():
            process.submit(worker.clear).result()
        if row.cold:
            self.close()
        return results

    def _fastest_settings(self, row: Row, side: str) -> dict[str, bool]:
        choices = {
            name: (row.parameters[name],) if name in row.parameters else values
            for name, values in SETTINGS[side].items()
            if name in row.settings and (name != "xla" or self.backend == "tensorflow")
        }
        best = {name: values[0] for name, values in choices.items()}

        def seconds(settings: dict[str, bool]) -> float:
            smaller = {name: min(size, row.parameters[name]) for name, size in row.trial.items()}
            task = _task(row, side, settings | smaller)
            self._call(task, worker.start)
            first = self._call(task, worker.sample, self._sample_seconds)
            if first > 1:
                return first
            return min(first, self._call(task, worker.sample, self._sample_seconds))

        others = [{name: value} for name, values in choices.items() for value in values[1:]]
        if others and not self.quick:
            lowest = seconds(best)
            for change in others:
                if (taken := seconds(best | change)) < lowest:
                    best, lowest = best | change, taken
        return best

    def _call(self, task: worker.Task, function: Callable[..., Any], *arguments: Any) -> Any:
        if task.side not in self._workers:
            # The memory settings come with keras_pe, whose import must not precede its timing.
            keep_memory = self.keep_memory and task.work != "startup.load"
            self._workers[task.side] = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), worker.set_up, (self.backend, keep_memory)
            )
        time.sleep(0.02)  # Lets the last worker's threads stop spinning.
        return self._workers[task.side].submit(function, task, *arguments).result()

    def _give_up(self, result: Result, error: Exception) -> None:
        result.seconds = []
        if isinstance(error, worker.UnsupportedError):
            result.note = f"skipped: {error}"
            return
        traceback.print_exception(error)
        cause = str(error).strip().partition("\n")[0][:120]
        result.failed, result.note = True, f"FAILED: {type(error).__name__}: {cause}"
        if isinstance(error, BrokenProcessPool):
            self._workers.pop(result.side).shutdown()


def agreement(ours: list[Any], theirs: list[Any], identical: float) -> tuple[bool, str]:
    """Whether two lists of float arrays, or of sentences, agree, and how well."""
    if [np.shape(x) for x in ours] != [np.shape(x) for x in theirs]:
        return False, "DIFFER: shapes"
    if not ours:
        return True, ""
    pairs = list(zip(ours, theirs, strict=True))
    if np.asarray(ours[0]).dtype.kind == "f":
        error = np.max([np.abs(a - b).max() / np.abs(a).max() for a, b in pairs])
        agrees, text = bool(error <= TOLERANCE), f"{error:.0e}"
    else:
        same = sum(np.array_equal(a, b) for a, b in pairs)
        agrees, text = same >= identical * len(pairs), f"{same}/{len(pairs)}"
    return agrees, text if agrees else f"DIFFER: {text}"


def _task(row: Row, side: str, settings: dict[str, Any]) -> worker.Task:
    defaults = {name: values[0] for peer in SETTINGS.values() for name, values in peer.items()}
    return worker.Task(row.work, side, tuple((defaults | row.parameters | settings).items()))


def _costs(result: Result) -> np.ndarray:
    return np.array(result.seconds) / (result.facts["tokens"] or 1)
