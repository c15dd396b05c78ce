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
        if not table.tie_weights:
            return backend.linear(x, backend.cast(table.reverse_embeddings, x.dtype))
        embeddings = backend.cast(table.embeddings, x.dtype)
        if not backend.is_static(*x.shape):
            return backend.linear(x, ops.transpose(embeddings))
        logits = backend.inner_products(backend.reshape(x, (-1, x.shape[-1])), embeddings)
        return backend.reshape(logits, (*x.shape[:-1], table.input_dim))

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
    def read(ids: Tensor) -> Tensor:
        if not is_plain(embedding):
            return embedding(ids)
        return ops.cast(ops.take(embedding.embeddings, ids, axis=0), embedding.compute_dtype)

    return lookup(read, token_ids, embedding.input_dim, "token id", "the vocabulary size")
