from typing import Any

import keras
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.keras_compat.masks import get_mask
from keras_pe.layers.base import register
from keras_pe.layers.masks import both
from keras_pe.training.loss import IGNORED_LABEL, TokenCrossEntropy, as_logits


@register
class Perplexity(keras.metrics.Mean):
    """The exponential of the mean cross-entropy of all tokens seen.

    It skips the steps that the logits' mask hides, and labels of -100. In a reference model it
    counts exactly the steps that the loss counts.

    Args:
        from_logits: Whether the outputs are logits. By default, outputs that are not negative and
            sum to one are taken for probabilities.
        mask_token_id: Labels with this id are skipped too.

    Example:

    >>> round(float(pe.training.Perplexity()(np.array([[1, -100]]), np.zeros((1, 2, 4)))), 3)
    4.0
    """

    def __init__(
        self,
        from_logits: bool | None = None,
        mask_token_id: int | None = None,
        dtype: Any = None,
        name: str = "perplexity",
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.from_logits = (
            None if from_logits is None else arguments.flag("from_logits", from_logits)
        )
        self.mask_token_id = arguments.optional_integer("mask_token_id", mask_token_id, 0)
        self._direction = "down"  # For callbacks that monitor it.

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Any = None) -> None:
        real, logits = get_mask(y_pred), as_logits(ops.convert_to_tensor(y_pred), self.from_logits)
        labels = ops.convert_to_tensor(y_true)
        labels = ops.squeeze(labels, -1) if len(labels.shape) == len(logits.shape) else labels
        counted = both(ops.not_equal(labels, IGNORED_LABEL), real)
        if self.mask_token_id is not None:
            counted = counted & ops.not_equal(labels, self.mask_token_id)
        losses = TokenCrossEntropy().call(ops.where(counted, labels, 0), logits)
        weights = ops.cast(counted, self.dtype)
        if sample_weight is not None:
            given = ops.cast(sample_weight, self.dtype)
            per_row = len(given.shape) < len(weights.shape)
            weights = weights * (ops.expand_dims(given, -1) if per_row else given)
        super().update_state(ops.where(counted, losses, 0), sample_weight=weights)

    def result(self) -> Tensor:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        own = {"from_logits": self.from_logits, "mask_token_id": self.mask_token_id}
        return {**super().get_config(), **own}
