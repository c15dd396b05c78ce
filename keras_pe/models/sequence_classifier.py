from typing import Any

import keras

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.layers.base import register
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.embeddings.mean_pooling import MeanPooling
from keras_pe.models.architecture import Architecture
from keras_pe.models.cloning import cloneable
from keras_pe.models.parts import own_embedding, own_head, token_table
from keras_pe.models.side import Side
from keras_pe.models.transformer_model import Parts, TransformerModel


@register
class SequenceClassifier(TransformerModel):
    """An encoder, the mean over real tokens, and a linear layer.

    It maps token ids to logits `(batch, num_classes)`. In place of the ids it takes a dict of
    `token_ids` and, if wanted, `padding_mask` and `positions`.

    Args:
        position: A scheme's name or layer, or None.
        num_classes: Number of logits. One is for binary labels or regression.
        embedding: A Keras model from anything to `(batch, length, hidden_dim)`, whose mask is
            used. The model then takes its input, which in a dict is named `inputs`.
        encoder: Replaces the stack: a `TransformerStack`.
        head: Replaces the linear layer: a layer from the mean vector to logits.
        **kwargs: The others, like the sizes, are described in `Architecture`.

    Example:

    >>> model = pe.models.SequenceClassifier(50, 2, 2, 16, 32, num_classes=3)
    >>> tuple(model(np.array([[5, 7, 3, 0]])).shape)
    (1, 3)
    """

    _optional_inputs = ("padding_mask", "positions")

    @cloneable
    def __init__(
        self,
        vocabulary_size: int | None,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        position: Any = "sine",
        num_classes: int = 2,
        *,
        embedding: Any = None,
        encoder: Any = None,
        head: Any = None,
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        num_classes, dtype = arguments.integer("num_classes", num_classes), kwargs.get("dtype")
        if not a.tie_output:
            arguments.refuse("tie_output", a.tie_output, "left out: a classifier outputs no tokens")
        embedding, head = own_embedding("embedding", embedding), own_head(head)
        given = {"num_classes": num_classes, "embedding": embedding, "head": head}
        embedding = token_table(a, dtype) if embedding is None else embedding
        head = keras.layers.Dense(num_classes, dtype=dtype, name="head") if head is None else head
        side = Side.make("encoder", "", a, embedding, position, encoder, dtype)
        super().__init__(a, Parts([side], head, given), **kwargs)

    @classmethod
    def _draw(cls, parts: Parts, inputs: dict[str, Any], dtype: Any) -> Tensor:
        hidden, mask, _ = parts.sides[0](inputs)
        return parts.head(MeanPooling(dtype=dtype, name="pooling")(hidden, mask))

    @property
    def encoder(self) -> TransformerStack:
        return self._parts.sides[0].stack

    @property
    def num_classes(self) -> int:
        return self.output.shape[-1]
