"""The loss and the metrics of the reference models: over logits, and over what counts."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Mixin, Tensor, distribution
from keras_pe.keras_compat.masks import get_mask, with_mask
from keras_pe.keras_compat.training import compiled_metrics, for_any_backend
from keras_pe.layers.checks import ValueChecks, check_indices
from keras_pe.layers.embeddings.pooling import gather_steps
from keras_pe.layers.masks import both
from keras_pe.models.customizing import overrides
from keras_pe.models.fusing import fused_loss, is_fused, is_plain_loss
from keras_pe.models.metrics import join_axes, update_metric
from keras_pe.models.unpadding import PLAN
from keras_pe.training import logits as scorers
from keras_pe.training.loss import IGNORED_LABEL, TokenCrossEntropy

#: A subclass that overrides one of these may log another loss than ours, so its log is left alone.
_STEPS = ("compute_loss", "train_step", "test_step")


class ScoresLogits(Mixin):
    """A mixin for the reference models."""

    #: Whether labels are class numbers whatever the loss, as token ids are.
    _labels_are_classes = False
    #: Whether the compiled loss and metrics are known to score each step by itself.
    _scores_each_step = False
    #: Whether nothing is compiled but a loss that can be fused with the output layer.
    _has_plain_loss = False

    def compile(
        self: Any, optimizer: Any = "adam", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """As in Keras. The default loss is cross-entropy, and losses read logits."""
        has_one_logit = self.output.shape[-1] == 1

        def resolved(item: Any) -> Any:
            if item is None or item in ("crossentropy", "ce"):
                item = "binary_crossentropy" if has_one_logit else TokenCrossEntropy()
            if has_one_logit and scorers.is_categorical(item):
                arguments.refuse("loss", item, "a binary or a regression loss for a single logit")
            return scorers.on_logits(item)

        super().compile(optimizer, keras.tree.map_structure(resolved, loss), *args, **kwargs)
        metrics = args[1:3], kwargs.get("metrics"), kwargs.get("weighted_metrics")
        self._scores_each_step = scorers.score_each_step(self._loss_scorer, metrics)
        others = metrics, args[:1], kwargs.get("loss_weights")
        self._has_plain_loss = is_plain_loss(self._loss_scorer, others)

    def compile_from_config(self: Any, config: dict[str, Any]) -> None:
        # Keras skips this step for a model that overrides `compile`.
        self.compile(**keras.saving.deserialize_keras_object(for_any_backend(config)))
        self.optimizer.build(self.trainable_variables)

    def compute_loss(
        self: Any,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """As in Keras, but a mean is over all terms alike, whichever batch or replica has them."""
        scorer = self._loss_scorer
        if scorer is None or y is None:
            return super().compute_loss(x, y, y_pred, sample_weight, training)
        rows = backend.size(y_pred if _packed_steps(x) is None else y, 0)
        y, counted, weights = self._terms(x, y, y_pred, sample_weight)
        labels, outputs = self._for_scorer(scorer, y, y_pred, counted)
        if is_fused(self):
            loss = fused_loss(self, y_pred, labels, counted, weights, training)
        else:
            loss = super().compute_loss(x, labels, with_mask(outputs, counted), weights, training)
            if scorers.takes_class_numbers(scorer) and not isinstance(scorer, TokenCrossEntropy):
                loss = _if_in_range(loss, labels, y_pred.shape[-1])
        reduction = getattr(scorer, "reduction", "mean")
        if reduction in (None, "none"):
            return loss
        rows, is_mean = ops.cast(rows, loss.dtype), reduction != "sum"
        terms = ops.ones(ops.shape(y_pred)[:-1]) if counted is None else counted
        terms = ops.cast(terms, loss.dtype)
        if weights is not None and reduction == "mean_with_sample_weight":
            terms = terms * ops.cast(weights, loss.dtype)
        loss, count = distribution.share_of_loss(
            self, loss, ops.sum(terms) if is_mean else rows, is_mean
        )
        if not overrides(self, *_STEPS):
            # Keras is about to log this loss with the weight `rows`, which makes `count` in all.
            reported = ops.stop_gradient(loss) * distribution.replicas()
            self.metrics[0].update_state(reported, count - rows)
        return loss

    def compute_metrics(self: Any, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        # Keras chooses the meaning of "accuracy" by the number of logits alone.
        is_binary = self._loss_scorer is not None and scorers.is_binary(self._loss_scorer)
        metrics = compiled_metrics(self, y, y_pred[..., :1] if is_binary else y_pred)
        if metrics:
            y, counted, all_weights = self._terms(x, y, y_pred, sample_weight)
        for metric, is_weighted in metrics:
            labels, outputs = self._for_scorer(metric, y, y_pred, counted)
            weights = all_weights if is_weighted else None
            update_metric(metric, labels, outputs, counted, weights)
        return self.get_metrics_result()

    @property
    def _loss_scorer(self: Any) -> Any:
        return keras.tree.flatten(getattr(self, "loss", None))[0]

    def _class_numbers(self: Any, y: Tensor, logits_shape: Any) -> Tensor | None:
        """`y` with one class number for each term, or None if it holds something else."""
        scorer = self._loss_scorer
        is_yes_or_no = scorer and scorers.is_binary(scorer) and logits_shape[-1] == 1
        takes_numbers = is_yes_or_no or (scorer and scorers.takes_class_numbers(scorer))
        if not (self._labels_are_classes or takes_numbers):
            return None
        if len(y.shape) < len(logits_shape):
            return y
        return y[..., 0] if y.shape[-1] == 1 else None

    def _terms(self: Any, x: Any, y: Tensor, logits: Tensor, sample_weight: Any) -> Any:
        """The labels, which of them count, and their weights, in the rows that `logits` has."""
        counted, steps = self._counted(x, y, logits), _packed_steps(x)
        if steps is None:
            return y, counted, _per_term(sample_weight, ops.shape(logits)[:-1])
        weights = _per_term(sample_weight, ops.shape(y)[:2])
        terms = ops.convert_to_tensor(y), counted, weights
        return tuple(None if values is None else gather_steps(values, steps) for values in terms)

    def _counted(self: Any, x: Any, y: Tensor, logits: Tensor) -> Tensor | None:
        """Which terms count, in the shape of `logits` without its last axis. None is all."""
        y = ops.convert_to_tensor(y)
        counted = None if x is None else self._real_steps(self._as_tensors(x), y)
        has_no_pad = self._parts.sides[-1].layout.pad_token_id is None
        if len(logits.shape) == 3 and has_no_pad and _packed_steps(x) is None:
            counted = both(counted, get_mask(logits))  # That of a caller's embedding.
        labels = self._class_numbers(y, logits.shape)
        for ignored in () if labels is None else self._ignored_labels:
            counted = both(counted, ops.not_equal(ops.cast(labels, "float32"), ignored))
        return counted

    @property
    def _ignored_labels(self: Any) -> list[int]:
        given = self._loss_scorer and scorers.ignored_class(self._loss_scorer)
        return [IGNORED_LABEL] if given is None else [IGNORED_LABEL, given]

    def _real_steps(self, inputs: dict[str, Tensor], y: Tensor) -> Tensor | None:
        """The steps that are not padding, in a model with a label for each step."""
        return None

    def _for_scorer(
        self: Any, scorer: Any, y: Tensor, logits: Tensor, counted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The labels and the outputs as `scorer` needs them. A user's own gets them unchanged."""
        if not scorers.is_built_in(scorer):
            return y, logits
        y = ops.convert_to_tensor(y)
        labels = self._class_numbers(y, logits.shape)
        if labels is not None and counted is not None:
            y = backend.zero_unless(counted, labels)  # A weight of zero would not stop NaN.
        if logits.shape[-1] == 1 and len(y.shape) < len(logits.shape):
            y = ops.expand_dims(y, -1)  # Or Keras would average along the sequence.
        if not scorers.reads_probabilities(scorer):
            return y, logits
        logits = ops.cast(logits, backend.at_least_float32(backend.dtype_of(logits)))
        is_binary = logits.shape[-1] == 1 or any(
            scorers.is_binary(item) for item in (scorer, self._loss_scorer) if item is not None
        )
        return y, ops.sigmoid(logits) if is_binary else ops.softmax(logits)

    def _check_labels(self: Any, inputs: dict[str, Any], y: Any) -> None:
        """For NumPy arrays, which may have an axis before the batch."""
        if not isinstance(y, np.ndarray) or self._loss_scorer is None:
            return
        classes, main = self.output.shape[-1], inputs[self._parts.sides[-1].input_name]
        if scorers.is_binary(self._loss_scorer):
            is_ignored = (y == IGNORED_LABEL) & (classes == 1)
            if (wrong := y[((y < 0) | (y > 1)) & ~is_ignored]).size:
                message = "A label for a binary loss must be from 0 to 1."
                raise ValueError(f"{message} Received: {wrong[0]}")
            return
        like = keras.tree.flatten(self._graph_inputs(inputs))[0]
        extra = like.ndim - len(self.inputs[0].shape)
        labels = self._class_numbers(y, (None,) * extra + self.output.shape)
        if labels is None:
            return
        suspect = ~((labels >= 0) & (labels < classes) & (labels == np.floor(labels)))
        if suspect.any() and (suspect := suspect & ~np.isin(labels, self._ignored_labels)).any():
            if len(self.output.shape) == 3 and getattr(main, "shape", None) == labels.shape:
                rows = keras.tree.map_structure(lambda x: join_axes(x, extra + 1), (inputs, labels))
                if (real := self._real_steps(*rows)) is not None:
                    suspect &= backend.to_numpy(real).reshape(labels.shape)
            check_indices(labels[suspect], classes, "label", "the number of logits")


def _if_in_range(loss: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Keras's losses give 0, and no error, for a label that is out of range."""
    checks = ValueChecks()
    checks.require(
        ops.all((labels >= 0) & (labels < classes)),
        lambda: f"A label must be from 0 to {classes - 1}, since there are {classes} logits.",
    )
    return checks.apply(loss)


def _packed_steps(x: Any) -> Tensor | None:
    """The steps of the batch that the outputs hold, if those are packed."""
    plan = x.get(PLAN, {}) if isinstance(x, dict) else {}
    return None if not plan or "places" in plan else plan["steps"][-1]


def _per_term(sample_weight: Any, shape: Any) -> Tensor | None:
    """A weight for each step of a row. Keras would spread the rows' weights along the steps."""
    if sample_weight is None:
        return None
    parts = keras.tree.flatten(sample_weight)
    weights = ops.convert_to_tensor(parts[0] if len(parts) == 1 else sample_weight)
    if len(weights.shape) > len(shape):
        weights = ops.squeeze(weights, -1)
    if len(weights.shape) < len(shape):
        weights = ops.expand_dims(weights, -1)
    return ops.copy(ops.broadcast_to(weights, shape))  # Keras 3.15 multiplies them in place.
