from types import SimpleNamespace
from typing import Any

import keras
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.layers.base import register
from keras_pe.layers.embeddings.mean_pooling import MeanPooling
from keras_pe.layers.positions.registry import serialize_scheme
from keras_pe.models.architecture import Architecture
from keras_pe.models.stack import Stack
from keras_pe.models.transformer_model import TransformerModel, padding_mask, token_embedding


@register
class SequenceClassifier(TransformerModel):
    """An encoder, the mean over real tokens, and a linear layer.

    It maps token ids to logits `(batch, num_classes)`. In place of the ids it takes a dict of
    `token_ids` and `padding_mask`.

    Args:
        position: A scheme's name or layer, or None.
        num_classes: Number of logits.
        **kwargs: The others, like the sizes, are described in `Architecture`.

    Example:

    >>> model = pe.models.SequenceClassifier(50, 2, 2, 16, 32, num_classes=3)
    >>> tuple(model(np.array([[5, 7, 3, 0]])).shape)
    (1, 3)
    """

    _optional_inputs = ("padding_mask",)

    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        position: Any = "sine",
        num_classes: int = 2,
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        num_classes, dtype = arguments.integer("num_classes", num_classes, 2), kwargs.get("dtype")
        if not a.tie_output:
            arguments.refuse("tie_output", a.tie_output, "left out: a classifier outputs no tokens")
        parts = SimpleNamespace(
            encoder=Stack("encoder", a, token_embedding(a, kwargs), position, causal=False),
            pooling=MeanPooling(dtype=dtype, name="pooling"),
            head=keras.layers.Dense(num_classes, dtype=dtype, name="head"),
        )
        super().__init__(a, parts, **kwargs)
        self.num_classes = num_classes

    @staticmethod
    def _forward(
        architecture: Architecture, parts: Any, inputs: dict[str, Tensor], training: bool | None
    ) -> Tensor:
        mask = padding_mask(architecture, inputs)
        hidden = parts.encoder(inputs["token_ids"], mask, training=training)
        mask = ops.ones_like(inputs["token_ids"]) if mask is None else mask
        return parts.head(parts.pooling(hidden, mask))

    @property
    def encoder(self) -> Stack:
        return self._parts.encoder

    def get_config(self) -> dict[str, Any]:
        own = {"position": serialize_scheme(self.encoder.position), "num_classes": self.num_classes}
        return {**super().get_config(), **own}
