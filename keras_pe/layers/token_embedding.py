from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers import probe
from keras_pe.layers.base import register
from keras_pe.layers.quantization import CompositeLayer
from keras_pe.layers.ranges import lookup
from keras_pe.layers.sublayers import is_plain


@register
class TokenEmbedding(CompositeLayer):
    """The models' token table: ids to vectors of unit variance, and with `reverse` to logits."""

    def __init__(self, vocabulary_size: int, width: int, tied: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.table = keras.layers.ReversibleEmbedding(
            vocabulary_size,
            width,
            tie_weights=tied,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
            dtype=self.dtype_policy,
            name="table",
        )
        self.table.supports_masking = True  # Or Keras warns when LoRA or quantization calls it.

    def build(self, input_shape: Shape) -> None:
        self.table.build(None)
        self._restore_quantization()

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        if reverse:
            return probe.note(self, "logits", self._logits(ops.cast(inputs, self.compute_dtype)))
        vectors = embed_tokens(self.table, inputs) * self.table.output_dim**0.5
        return probe.note(self, "embedding", vectors)

    def _logits(self, x: Tensor) -> Tensor:
        table = self.table
        if not is_plain(table):
            return table(x, reverse=True)
        kernel = ops.transpose(table.embeddings) if table.tie_weights else table.reverse_embeddings
        return backend.linear(x, backend.cast(kernel, x))

    def compute_output_spec(self, inputs: Tensor, reverse: bool = False) -> keras.KerasTensor:
        return self.table.compute_output_spec(inputs, reverse)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "vocabulary_size": self.table.input_dim,
            "width": self.table.output_dim,
            "tied": self.table.tie_weights,
        }


def embed_tokens(embedding: keras.layers.Embedding, token_ids: Tensor) -> Tensor:
    return lookup(embedding, token_ids, embedding.input_dim, "token id", "the vocabulary size")
