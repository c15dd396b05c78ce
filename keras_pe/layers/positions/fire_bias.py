from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.positions.score_bias import ScoreBias, offsets


@register
class FireBias(ScoreBias, CompositeLayer):
    """FIRE (Li et al., 2024): a small network turns the relative distance into a bias per head.

    Its input is `log(c * distance + 1) / log(c * max(position, threshold) + 1)`, which stays from
    0 to 1 at any length. `c` and the threshold are learned. The attention must be causal.

    Args:
        hidden_dim: Width of the network's hidden layer.
        distance_scale: The initial `c`.
        threshold: The initial position up to which distances are not rescaled.

    Call arguments:
        attention_scores: `(batch, heads, queries, keys)`. The queries are the last keys.
        positions: Of the keys, `(keys,)` or `(batch, keys)`.

    Example:

    >>> decoder = pe.layers.TransformerDecoder(16, 2, position="fire")
    >>> tuple(decoder(np.ones((1, 5, 8))).shape)
    (1, 5, 8)
    """

    needs_causal_mask = True

    def __init__(
        self,
        hidden_dim: int = 32,
        distance_scale: float = 0.1,
        threshold: float = 512,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.hidden_dim = arguments.integer("hidden_dim", hidden_dim)
        self.distance_scale = arguments.positive("distance_scale", distance_scale)
        self.threshold = arguments.positive("threshold", threshold)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        heads, width = arguments.integer("num_heads", input_shape[1]), self.hidden_dim
        first = keras.initializers.Constant(self.distance_scale)
        self.distance_factor = self.add_weight((), first, name="distance_factor")
        self.threshold_factor = self.add_weight((), "ones", name="threshold_factor")
        # The kinks of the hidden units start out spread over the inputs from 0 to 1.
        spread = keras.initializers.RandomUniform
        self.slopes = self.add_weight((width,), spread(-1, 1), name="slopes")
        self.shifts = self.add_weight((width,), spread(-1, 1), name="shifts")
        self.embeddings = self.add_weight((width, heads), "glorot_uniform", name="embeddings")

    def score_bias(self, query_positions: Tensor, key_positions: Tensor, num_heads: int) -> Tensor:
        dtype = self.variable_dtype

        def log_scaled(x: Tensor) -> Tensor:
            return ops.log(ops.abs(self.distance_factor * x) + 1)

        distance = log_scaled(ops.cast(offsets(query_positions, key_positions), dtype))
        threshold = ops.abs(self.threshold_factor * self.threshold)
        reach = log_scaled(ops.maximum(ops.cast(query_positions, dtype), threshold))
        relative = ops.expand_dims(distance / (ops.expand_dims(reach, 2) + 1e-6), -1)
        hidden = ops.relu(relative * self.slopes + self.shifts)
        bias = backend.linear(hidden, backend.cast(self.embeddings, hidden.dtype))
        return ops.transpose(bias, (0, 3, 1, 2))

    def get_config(self) -> dict[str, Any]:
        names = "hidden_dim", "distance_scale", "threshold"
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
