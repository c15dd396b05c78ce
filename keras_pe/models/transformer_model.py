"""The base class of the reference models."""

from functools import partial
from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor, distribution
from keras_pe.layers import quantization
from keras_pe.layers.base import check_dense
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.layers.masks import read_mask
from keras_pe.models.architecture import Architecture
from keras_pe.training.loss import TokenCrossEntropy

_LOGIT_LOSSES = {
    "sparse_categorical_crossentropy": keras.losses.SparseCategoricalCrossentropy,
    "categorical_crossentropy": keras.losses.CategoricalCrossentropy,
    "binary_crossentropy": keras.losses.BinaryCrossentropy,
}
#: A subclass that overrides one of these may log another loss than ours, so its log is left alone.
_STEPS = ("compute_loss", "train_step", "test_step")


class TransformerModel(keras.Model):
    """A functional model over token ids, which also takes masks and segment ids in a dict.

    The graph has token ids as its only inputs, so that plain calls and exports need nothing else.
    A dict with more runs the same layers through `_forward`, which also drew the graph.
    """

    #: The prefixes of the input names: one per sequence that the model reads.
    _sides: tuple[str, ...] = ("",)
    _optional_inputs: tuple[str, ...] = ("padding_mask", "segment_ids")

    fit = distribution.any_batch_size(keras.Model.fit)
    evaluate = distribution.any_batch_size(keras.Model.evaluate)
    predict = distribution.any_batch_size(keras.Model.predict)
    train_on_batch = distribution.any_batch_size(keras.Model.train_on_batch)
    test_on_batch = distribution.any_batch_size(keras.Model.test_on_batch)
    predict_on_batch = distribution.any_batch_size(keras.Model.predict_on_batch)
    train_step = distribution.numbering_rows(keras.Model.train_step)

    def __init__(self, architecture: Architecture, parts: Any, **kwargs: Any) -> None:
        inputs = {
            f"{side}token_ids": keras.Input((None,), dtype="int32", name=f"{side}token_ids")
            for side in self._sides
        }
        super().__init__(
            inputs=inputs if len(inputs) > 1 else inputs["token_ids"],
            outputs=self._forward(architecture, parts, inputs, None),
            name=kwargs.get("name"),
            trainable=kwargs.get("trainable", True),
        )
        self.dtype_policy = keras.dtype_policies.get(kwargs.get("dtype"))
        self.architecture, self._parts = architecture, parts
        quantization.restore(self, kwargs.get(quantization.KEY))

    @staticmethod
    def _forward(
        architecture: Architecture, parts: Any, inputs: dict[str, Tensor], training: bool | None
    ) -> Tensor:
        raise NotImplementedError

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, dict):
            inputs = {name: value for name, value in inputs.items() if value is not None}
        for value in inputs.values() if isinstance(inputs, dict) else [inputs]:
            check_dense(value)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        if not isinstance(inputs, dict) and len(self._sides) > 1:
            names = " and ".join(f"'{side}token_ids'" for side in self._sides)
            raise ValueError(f"`inputs` must be a dict of {names}. Received: {type(inputs)}")
        forward = partial(self._forward, self.architecture, self._parts, training=training)
        return distribution.on_split_batch(forward, self._named(inputs, mask))

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if isinstance(inputs, dict):
            ids = {name: value for name, value in inputs.items() if name.endswith("token_ids")}
            inputs = ids if len(ids) > 1 else inputs["token_ids"]
        return super().compute_output_spec(inputs)

    def _named(self, inputs: Any, mask: Any = None) -> dict[str, Tensor]:
        """The inputs as a dict of tensors, with names and shapes checked."""
        if isinstance(inputs, list | tuple) and len(inputs) == 1:
            inputs = inputs[0]
        if not isinstance(inputs, dict):
            inputs = {"token_ids": inputs, "padding_mask": mask if ops.is_tensor(mask) else None}
        kinds = ("token_ids", *self._optional_inputs)
        owners = {side + kind: f"{side}token_ids" for side in self._sides for kind in kinds}
        named = {k: ops.convert_to_tensor(v) for k, v in inputs.items() if v is not None}
        for name, value in named.items():
            ids = named[owners[arguments.choice("input name", name, owners)]]
            arguments.shape(name, value.shape, batch=ids.shape[0], length=ids.shape[-1])
        return named

    def compile(self, optimizer: Any = "adam", loss: Any = None, *args: Any, **kwargs: Any) -> None:
        """As in Keras. The default loss is `TokenCrossEntropy`, and losses read logits."""
        loss = TokenCrossEntropy() if loss is None else keras.tree.map_structure(_on_logits, loss)
        super().compile(optimizer, loss, *args, **kwargs)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        """As in Keras, but a mean is over all terms alike, whichever batch or replica has them."""
        logits, sample_weight = self._counted(x, y, y_pred), _per_term(sample_weight, y_pred)
        loss = super().compute_loss(x, y, logits, sample_weight, training)
        compiled = keras.tree.flatten(getattr(self, "loss", None))[0]
        reduction = getattr(compiled, "reduction", "mean")
        if compiled is None or reduction in (None, "none"):
            return loss
        rows, is_mean = ops.cast(backend.size(logits, 0), loss.dtype), reduction != "sum"
        weights = sample_weight if reduction == "mean_with_sample_weight" else None
        terms = _terms(logits, weights, loss.dtype) if is_mean else rows
        loss, terms = distribution.share_of_loss(loss, terms, is_mean)
        if all(getattr(type(self), name) is getattr(TransformerModel, name) for name in _STEPS):
            # Keras is about to log this loss with the weight `rows`, which makes `terms` in all.
            reported = ops.stop_gradient(loss) * distribution.replicas()
            self.metrics[0].update_state(reported, terms - rows)
        return loss

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        logits, sample_weight = self._counted(x, y, y_pred), _per_term(sample_weight, y_pred)
        return super().compute_metrics(x, y, logits, sample_weight)

    def _counted(self, x: Any, y: Tensor, logits: Tensor) -> Tensor:
        """`logits`, masked to the steps that count."""
        return logits

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras skips this step for a model that overrides `compile`.
        self.compile(**keras.saving.deserialize_keras_object(config))
        self.optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        return {
            **self.architecture.get_config(),
            **quantization.describe(self),
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
        }


def _per_term(sample_weight: Any, logits: Tensor) -> Tensor | None:
    """A weight for each step of a row. Keras would spread the rows' weights along the steps."""
    if sample_weight is None:
        return None
    parts, shape = keras.tree.flatten(sample_weight), ops.shape(logits)[:-1]
    weights = ops.convert_to_tensor(parts[0] if len(parts) == 1 else sample_weight)
    if len(weights.shape) > len(shape):
        weights = ops.squeeze(weights, -1)
    if len(weights.shape) < len(shape):
        weights = ops.expand_dims(weights, -1)
    return ops.broadcast_to(weights, shape)


def _terms(logits: Tensor, weights: Tensor | None, dtype: Any) -> Tensor:
    """What a mean loss divides by: the steps or rows that count, or the sum of their `weights`."""
    mask = read_mask(logits)
    counted = ops.ones(ops.shape(logits)[:-1], dtype) if mask is None else ops.cast(mask, dtype)
    return ops.sum(counted if weights is None else counted * ops.cast(weights, dtype))


def _on_logits(loss: Any) -> Any:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", None)
    if name in _LOGIT_LOSSES:
        return _LOGIT_LOSSES[name](from_logits=True)
    if name in ("crossentropy", "ce"):
        return TokenCrossEntropy()
    if isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits") is False:
        raise ValueError(
            f"The model returns logits, so `loss` needs from_logits=True. Received: {loss.name}"
        )
    return loss


def padding_mask(architecture: Architecture, inputs: dict[str, Tensor], side: str = "") -> Tensor:
    """The explicit mask, else the one that the pad id gives, else None."""
    if f"{side}padding_mask" in inputs:
        return inputs[f"{side}padding_mask"]
    pad = architecture.pad_token_id
    return None if pad is None else ops.not_equal(inputs[f"{side}token_ids"], pad)


def token_embedding(architecture: Architecture, kwargs: dict[str, Any]) -> TokenEmbedding:
    return TokenEmbedding(
        architecture.vocabulary_size,
        architecture.hidden_dim,
        architecture.tie_output,
        dtype=kwargs.get("dtype"),
        name="token_embedding",
    )
