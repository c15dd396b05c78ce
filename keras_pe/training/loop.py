"""Training on sentence pairs within a budget, keeping the best weights."""

import itertools
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import keras
import numpy as np

from keras_pe import backend
from keras_pe.training.batches import PairBatches
from keras_pe.training.loss import TokenCrossEntropy
from keras_pe.training.schedule import Budget, learning_rate

_VALIDATIONS = 10


@dataclass(frozen=True)
class Progress:
    """The state of a run after a step. Losses are per token and include label smoothing."""

    step: int
    fraction: float
    epochs: float
    loss: float
    validation_loss: float | None = None  #: Set on the steps that validate.


def train_model(
    model: keras.Model,
    batches: PairBatches,
    validation: PairBatches,
    budget: Budget,
    peak_rate: float,
    label_smoothing: float,
    seed: int,
    on_progress: Callable[[Progress], None],
) -> str | None:
    """Trains `model`, and leaves it with the weights that had the lowest validation loss.

    Returns:
        Why the run stopped early, or None if it used its budget.
    """
    optimizer = keras.optimizers.Adam(0.0, beta_2=0.98, epsilon=1e-8)
    model.compile(optimizer, TokenCrossEntropy(label_smoothing), jit_compile=backend.COMPILES)
    random = np.random.default_rng(seed)
    stream = itertools.chain.from_iterable(batches.epoch(random) for _ in itertools.count())
    best_loss, best_weights, validations, tokens, stopped = math.inf, None, 0, 0, None
    with _interruption() as interrupted:
        for inputs, labels in stream:
            optimizer.learning_rate = learning_rate(budget.progress, peak_rate)
            loss = float(model.train_on_batch(inputs, labels))
            budget.advance()
            tokens += np.count_nonzero(labels)
            fraction, validation_loss = budget.progress, None
            if not math.isfinite(loss):
                stopped = f"the loss was {loss} at step {budget.step}; lower the learning rate"
                break
            if interrupted.is_set():
                stopped = f"it was interrupted at step {budget.step}"
            if stopped or int(fraction * _VALIDATIONS) > validations:
                validations = int(fraction * _VALIDATIONS)
                validation_loss = _mean_loss(model, validation)
                if validation_loss < best_loss:
                    best_loss, best_weights = validation_loss, model.get_weights()
            epochs = tokens / batches.target_tokens
            on_progress(Progress(budget.step, fraction, epochs, loss, validation_loss))
            if stopped or fraction >= 1:
                break
    if best_weights is None:
        raise ValueError(f"Training gave no usable model: {stopped or 'the loss is not finite'}.")
    model.set_weights(best_weights)
    return stopped


def _mean_loss(model: keras.Model, batches: PairBatches) -> float:
    total = sum(float(model.test_on_batch(x, y)) * np.count_nonzero(y) for x, y in batches.epoch())
    return float(total / batches.target_tokens)


@contextmanager
def _interruption() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C into a flag, so that the step in progress can finish."""
    event = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield event
        return

    def handle(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous)
