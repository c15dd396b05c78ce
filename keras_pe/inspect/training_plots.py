"""Training curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_pe import arguments
from keras_pe.inspect.canvas import LITERAL, Axes, labelled, legend


def plot_training(history: Any, metric: str = "loss", ax: Axes | None = None) -> Axes:
    """A metric over a training run, and its validation values if there are any.

    Args:
        history: What `fit` returns, or its `history` dict; or a list of what
            `keras_pe.text.train` hands to `on_progress`.
        metric: The name of the metric.
        ax: The axes to draw on. Default: those of a new figure.

    Example:

    >>> len(pe.inspect.plot_training({"loss": [2.0, 1.2], "val_loss": [1.9, 1.4]}).lines)
    2
    """
    unit, curves = _curves(history)
    arguments.choice("metric", metric, curves)
    ax = labelled(ax, "", unit, metric)
    ax.yaxis.label.set(**LITERAL)
    for key, name in ((metric, "training"), (f"val_{metric}", "validation")):
        if points := curves.get(key):
            marker = "o" if len(points) <= 30 else None
            ax.plot(list(points), list(points.values()), marker=marker, markersize=4, label=name)
    return legend(ax)


def _curves(history: Any) -> tuple[str, dict[str, dict[int, float]]]:
    """The unit of time, and each metric's values by time."""
    # Importing the trainer's `Progress` to test for it would need the `text` extra.
    reports = history if isinstance(history, Sequence) else ()
    if reports and all(hasattr(report, "validation_loss") for report in reports):
        checks = {p.step: p.validation_loss for p in history if p.validation_loss is not None}
        return "step", {"loss": {p.step: p.loss for p in history}, "val_loss": checks}
    fitted = isinstance(history, keras.callbacks.History)
    logs = history.history if fitted else history
    if not isinstance(logs, Mapping) or not any(map(len, logs.values())):
        arguments.refuse("history", history, "a History, its dict, or a list of Progress")
    count = max(map(len, logs.values()))
    epochs = [epoch + 1 for epoch in (history.epoch if fitted else range(count))]
    return "epoch", {name: _by_epoch(name, values, epochs) for name, values in logs.items()}


def _by_epoch(name: str, values: Sequence[float], epochs: list[int]) -> dict[int, float]:
    """Keras does not record `validation_freq`, so it is worked out from the number of values."""
    choices = ([e for e in epochs if e % every == 0] for every in range(1, epochs[-1] + 1))
    fitting = {tuple(chosen) for chosen in choices if len(chosen) == len(values)}
    if len(fitting) != 1:
        raise ValueError(
            f"`history` has {len(values)} values of {name!r} for {len(epochs)} epochs, which does "
            "not tell their epochs. Pass a dict without it."
        )
    return dict(zip(fitting.pop(), values, strict=True))
