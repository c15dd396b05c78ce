"""A learning rate schedule over a run whose length is set in minutes or in steps."""

import time
from collections.abc import Callable

WARM_UP = 0.1


def learning_rate(progress: float, peak: float) -> float:
    """Rises linearly over the first tenth of the run, then falls linearly to zero."""
    return peak * max(min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)), 0.0)


class Budget:
    """How much of a run is spent: by steps or by the clock, whichever is further.

    Args:
        steps: The most steps to take.
        deadline: The time on `clock` at which to stop, if any.
    """

    def __init__(
        self, steps: int, deadline: float | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.step, self._steps = 0, steps
        self._deadline, self._clock = deadline, clock
        self._start: float | None = None

    def advance(self) -> None:
        self.step += 1
        if self._start is None:  # The first step compiles, which must not use up the warm-up.
            self._start = self._clock()

    @property
    def progress(self) -> float:
        by_steps = self.step / self._steps
        if self._deadline is None or self._start is None:
            return by_steps
        by_clock = (self._clock() - self._start) / max(self._deadline - self._start, 1e-9)
        return min(max(by_steps, by_clock), 1.0)
