from typing import Any

import keras

from keras_pe.backend import Shape, Tensor
from keras_pe.layers import probe
from keras_pe.layers.base import register
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.embeddings.reversible_embedding import ReversibleEmbedding


@register
class TokenEmbedding(CompositeLayer):
    """The models' token table. Its vectors are scaled by the root of the width, to unit variance.

    With `reverse=True` it maps vectors to logits.
    """

    def __init__(self, vocabulary_size: int, width: int, tied: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = ReversibleEmbedding(
            vocabulary_size,
            width,
            tie_weights=tied,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            dtype=self.dtype_policy,
            name="table",
        )

    def build(self, input_shape: Shape) -> None:
        self.table.build(None)

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        if reverse:
            return probe.note(self, "logits", self.table.apply(inputs, reverse=True))
        vectors = self.table.apply(inputs) * self.table.output_dim**0.5
        return probe.note(self, "embedding", vectors)

    def compute_output_spec(self, inputs: Tensor, reverse: bool = False) -> keras.KerasTensor:
        shape = self.table.compute_output_spec(inputs, reverse).shape
        return keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "vocabulary_size": self.table.input_dim,
            "width": self.table.output_dim,
            "tied": self.table.tie_weights,
        }
