"""Handing a batch to a metric in the form that it takes, without the steps that do not count."""

from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.keras_compat.masks import with_mask
from keras_pe.keras_compat.training import wrapped_function
from keras_pe.training import logits as scorers


def update_metric(
    metric: keras.Metric,
    labels: Tensor,
    outputs: Tensor,
    counted: Tensor | None,
    weights: Tensor | None,
) -> None:
    """`counted` and `weights` have the shape of `outputs` without its last axis."""
    function, _ = wrapped_function(metric)
    is_loss = isinstance(function, keras.losses.Loss)
    if not (is_loss or scorers.is_built_in(metric)):
        metric.update_state(labels, with_mask(outputs, counted), sample_weight=weights)
        return
    # Many of Keras's metrics ignore masks, or take only one prediction per row.
    if counted is not None:
        real = ops.cast(counted, "float32")
        weights = real if weights is None else real * ops.cast(weights, "float32")
    outputs = ops.cast(outputs, backend.at_least_float32(backend.dtype_of(outputs)))
    if is_loss:  # Called as usual, it would average over padding too.
        terms = function.call(ops.cast(labels, outputs.dtype), outputs)
        if weights is not None and not len(terms.shape):
            weights = ops.sum(weights)
        keras.metrics.Mean.update_state(metric, *_as_rows(terms, weights, len(terms.shape)))
        return
    axes = len(outputs.shape) - 1
    labels, weights = _as_rows(labels, weights, axes)
    metric.update_state(*_matched(metric, labels, join_axes(outputs, axes)), sample_weight=weights)


def _as_rows(x: Tensor, weights: Tensor | None, axes: int) -> tuple[Tensor, Tensor | None]:
    return join_axes(x, axes), None if weights is None else join_axes(weights, axes)


def _matched(metric: Any, labels: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The labels and the outputs, `(rows, width)`, as one of Keras's own metrics compares them."""
    width = outputs.shape[-1]
    if len(labels.shape) == 2 and labels.shape[-1] == 1:
        labels = labels[:, 0]
    are_numbers = len(labels.shape) == 1
    if scorers.compares_classes(metric):
        best = outputs[:, 0] > 0 if width == 1 else ops.argmax(outputs, -1)
        stay = are_numbers or not getattr(metric, "sparse_y_true", True)
        return labels if stay else ops.argmax(labels, -1), ops.cast(best, "int32")
    takes_numbers = scorers.takes_class_numbers(metric) or getattr(metric, "sparse_y_true", False)
    if not are_numbers or (takes_numbers and width > 1):
        return labels, outputs
    if width == 1:
        return labels[:, None], outputs
    if scorers.judges_yes_or_no(metric):
        raise ValueError(
            f"The metric {metric.name!r} takes one probability for each label, but the model "
            f"gives {width} logits for each. Use `num_classes=1`, `class_id` or one-hot labels."
        )
    return ops.one_hot(ops.cast(labels, "int32"), width), outputs


def join_axes(x: Tensor, axes: int) -> Tensor:
    """`x` with its first `axes` axes joined."""
    return ops.reshape(x, (-1, *x.shape[axes:]))
