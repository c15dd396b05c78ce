import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.score_bias import ScoreBias, clipped_offsets


@register
class RelativePositionBias(ScoreBias):
    """T5's learned bias per head and bucket of distance.

    Near distances have a bucket each, and far ones share logarithmically wider buckets. Pass one
    instance to several blocks to share its table; it stays shared after saving and loading.

    Args:
        num_heads: Number of heads. Default: that of the first block or scores that it meets.
        num_buckets: Rows of the table.
        max_distance: All distances from here on share the last bucket.
        bidirectional: Whether keys after the query get buckets of their own. Use False under a
            causal mask.
        initializer: Initializer of the `(num_buckets, num_heads)` table.

    Call arguments:
        attention_scores: `(batch, heads, queries, keys)`. The queries are the last keys.
        positions: Of the keys, `(keys,)` or `(batch, keys)`.

    Returns:
        The scores plus the bias.

    Example:

    >>> shared = pe.layers.RelativePositionBias()
    >>> x = np.ones((1, 5, 8))
    >>> for _ in range(2):
    ...     x = pe.layers.TransformerEncoder(16, num_heads=2, position=shared)(x)
    >>> tuple(shared.embeddings.shape)
    (32, 2)
    """

    def __init__(
        self,
        num_heads: int | None = None,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        initializer: Any = "zeros",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = arguments.optional_integer("num_heads", num_heads)
        self.bidirectional = arguments.flag("bidirectional", bidirectional)
        directions = 2 if bidirectional else 1
        self.num_buckets = arguments.integer("num_buckets", num_buckets, 2 * directions)
        self._per_direction = self.num_buckets // directions
        self.max_distance = arguments.integer(
            "max_distance", max_distance, self._per_direction // 2 + 1
        )
        self.initializer = arguments.keras_object(
            "initializer", initializer, keras.initializers.get, "zeros"
        )

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.num_heads = self.num_heads or arguments.integer("num_heads", input_shape[1])
        self._check_heads(input_shape[1])
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.num_buckets, self.num_heads),
            initializer=self.initializer,
        )

    def buckets(self, offset: np.ndarray) -> np.ndarray:
        """The bucket of each key position minus query position."""
        exact = self._per_direction // 2
        distance = np.abs(offset) if self.bidirectional else np.maximum(-offset, 0)
        growth = np.log(np.maximum(distance, exact) / exact) / math.log(self.max_distance / exact)
        # The margin keeps a distance that lies exactly on a boundary in the upper bucket.
        far = exact + np.floor(growth * (self._per_direction - exact) + 1e-9).astype(int)
        bucket = np.where(distance < exact, distance, np.minimum(far, self._per_direction - 1))
        return bucket + self._per_direction * (self.bidirectional & (offset > 0))

    def score_bias(self, query_positions: Tensor, key_positions: Tensor, num_heads: int) -> Tensor:
        self._check_heads(num_heads)
        reach = self.max_distance
        buckets = self.buckets(np.arange(-reach, reach + 1)).astype("int32")
        by_offset = backend.take(self.embeddings, buckets, axis=0)
        rows = clipped_offsets(self, query_positions, key_positions, reach)
        return ops.transpose(backend.take(by_offset, rows, axis=0), (0, 3, 1, 2))

    def _check_heads(self, num_heads: Any) -> None:
        if isinstance(num_heads, int) and num_heads != self.num_heads:
            arguments.refuse("num_heads", self.num_heads, f"that of the attention, {num_heads}")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "num_heads": self.num_heads,
            "num_buckets": self.num_buckets,
            "max_distance": self.max_distance,
            "bidirectional": self.bidirectional,
            "initializer": keras.initializers.serialize(self.initializer),
        }
