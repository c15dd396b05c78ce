from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.positions.score_bias import clipped_offsets
from keras_pe.layers.sublayers import fresh_initializer


@register
class ShawEmbedding(PositionScheme, CompositeLayer):
    """A learned key and a learned value for each offset between two tokens (Shaw et al., 2018).

    They are added to the key and the value that a query sees. All heads share them.

    Args:
        max_distance: Offsets are clipped to this, in both directions.
        use_values: False adds to the keys only.
        initializer: Initializer of the `(2 * max_distance + 1, head_dim)` tables.

    Example:

    >>> encoder = pe.layers.TransformerEncoder(16, 2, position=pe.layers.ShawEmbedding(8))
    >>> tuple(encoder(np.ones((1, 5, 8))).shape)
    (1, 5, 8)
    """

    def __init__(
        self,
        max_distance: int = 16,
        use_values: bool = True,
        initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_distance = arguments.integer("max_distance", max_distance)
        self.use_values = arguments.flag("use_values", use_values)
        self.initializer = keras.initializers.get(initializer)

    def build(self, queries_shape: Shape) -> None:
        shape = 2 * self.max_distance + 1, queries_shape[-1]
        self.key_embeddings = self._table("key_embeddings", shape)
        if self.use_values:
            self.value_embeddings = self._table("value_embeddings", shape)

    def _table(self, name: str, shape: Shape) -> keras.Variable:
        return self.add_weight(shape, fresh_initializer(self.initializer, name), name=name)

    def has_hook(self, hook: str) -> bool:
        return super().has_hook(hook) and (hook != "value_bias" or self.use_values)

    def transform_scores(
        self, scores: Tensor, queries: Tensor, query_positions: Tensor, key_positions: Tensor
    ) -> Tensor:
        keys = self._by_pair(self.key_embeddings, query_positions, key_positions, scores.dtype)
        queries = backend.swap_heads(ops.cast(queries, scores.dtype)) * int(keys.shape[-1]) ** -0.5
        return scores + backend.swap_heads(ops.matmul(queries, ops.transpose(keys, (0, 1, 3, 2))))

    def value_bias(self, weights: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        values = self._by_pair(self.value_embeddings, query_positions, key_positions, weights.dtype)
        return backend.swap_heads(ops.matmul(backend.swap_heads(weights), values))

    def _by_pair(self, table: Tensor, queries: Tensor, keys: Tensor, dtype: Any) -> Tensor:
        """`(batch or 1, queries, keys, head_dim)`."""
        rows = clipped_offsets(self, queries, keys, self.max_distance)
        return backend.take(backend.cast(table, dtype), rows, axis=0)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "max_distance": self.max_distance,
            "use_values": self.use_values,
            "initializer": keras.initializers.serialize(self.initializer),
        }
