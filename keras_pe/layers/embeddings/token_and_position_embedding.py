from typing import Any

import keras
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.keras_compat.masks import is_in_graph
from keras_pe.layers import probe
from keras_pe.layers.base import register
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.embeddings.reversible_embedding import ReversibleEmbedding
from keras_pe.layers.masks import MaskKeepingTensor
from keras_pe.layers.positions.position_embedding import PositionEmbedding
from keras_pe.layers.sharing import deserialize_shared, serialize_shared
from keras_pe.layers.sublayers import fresh_initializer

_TABLES = ("token_embedding", "position_embedding")


@register
class TokenAndPositionEmbedding(CompositeLayer):
    """The sum of a token embedding and a learned position embedding.

    A token id or position outside its table raises a `ValueError`, or gives NaN inside a
    compiled graph. `layer.token_embedding(hidden, reverse=True)` projects back to logits.

    Args:
        vocabulary_size: Number of token ids.
        sequence_length: Number of positions.
        embedding_dim: Width of the output.
        tie_weights: Whether the reverse projection uses the token table.
        embeddings_initializer: Initializer of both tables.
        mask_zero: Whether id 0 is padding, which the output then carries as its mask.

    Call arguments:
        inputs: Token ids, `(batch, length)`.
        start_index: Position of the first token, an integer or a tensor.
        positions: `(length,)` or `(batch, length)`. Overrides `start_index`.

    Returns:
        `(batch, length, embedding_dim)`.

    Example:

    >>> layer = pe.layers.TokenAndPositionEmbedding(100, 10, 16, mask_zero=True)
    >>> tuple(layer(np.array([[5, 7, 3, 0]])).shape)
    (1, 4, 16)
    """

    def __init__(
        self,
        vocabulary_size: int,
        sequence_length: int,
        embedding_dim: int,
        tie_weights: bool = True,
        embeddings_initializer: Any = "uniform",
        mask_zero: bool = False,
        **kwargs: Any,
    ) -> None:
        shared = {name: deserialize_shared(kwargs.pop(name, None)) for name in _TABLES}
        super().__init__(**kwargs)
        self.vocabulary_size = arguments.integer("vocabulary_size", vocabulary_size)
        self.sequence_length = arguments.integer("sequence_length", sequence_length)
        self.embedding_dim = arguments.integer("embedding_dim", embedding_dim)
        self.embeddings_initializer = arguments.keras_object(
            "embeddings_initializer", embeddings_initializer, keras.initializers.get, "uniform"
        )
        self.token_embedding = shared["token_embedding"] or ReversibleEmbedding(
            self.vocabulary_size,
            self.embedding_dim,
            tie_weights=arguments.flag("tie_weights", tie_weights),
            embeddings_initializer=fresh_initializer(self.embeddings_initializer, "token"),
            mask_zero=arguments.flag("mask_zero", mask_zero),
            dtype=self.dtype_policy,
            name="token_embedding",
        )
        self.position_embedding = shared["position_embedding"] or PositionEmbedding(
            self.sequence_length,
            fresh_initializer(self.embeddings_initializer, "position"),
            dtype=self.dtype_policy,
            name="position_embedding",
        )
        self.token_embedding.is_held = self.position_embedding.is_held = True

    def build(self, input_shape: Shape) -> None:
        if not self.token_embedding.built:
            self.token_embedding.build(tuple(input_shape))
        if not self.position_embedding.built:
            self.position_embedding.build((*input_shape, self.embedding_dim))

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        tokens = probe.note(self, "embedding", self.token_embedding.apply(inputs))
        encoding = self.position_embedding.call(tokens, start_index, positions)
        probe.note(self, "position vectors", encoding)
        return probe.note(self, "plus positions", tokens + encoding)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return ops.not_equal(inputs, 0) if self.token_embedding.mask_zero else mask

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape, self.embedding_dim)

    def compute_output_spec(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> keras.KerasTensor:
        self.position_embedding.check_length(inputs.shape[-1], start_index, positions)
        return MaskKeepingTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        # A table that a functional model also calls directly must come back as one layer.
        tables = {name: getattr(self, name) for name in _TABLES}
        return {
            **super().get_config(),
            **{name: serialize_shared(x) for name, x in tables.items() if is_in_graph(x)},
            "vocabulary_size": self.vocabulary_size,
            "sequence_length": self.sequence_length,
            "embedding_dim": self.embedding_dim,
            "tie_weights": self.token_embedding.tie_weights,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "mask_zero": self.token_embedding.mask_zero,
        }
