"""Position schemes such as a user might write."""

from keras import ops

import keras_pe as pe


class Relative(pe.layers.PositionScheme):
    """It caps the scores, and uses a learned vector for keys and for values, times distance."""

    def build(self, queries_shape):
        self.vectors = self.add_weight(shape=(2, queries_shape[-1]))

    def distances(self, query_positions, key_positions):
        offsets = ops.expand_dims(query_positions, (1, 3)) - ops.expand_dims(key_positions, (1, 2))
        return ops.cast(offsets, "float32") / 4

    def transform_scores(self, scores, queries, query_positions, key_positions):
        slopes = ops.sum(queries * self.vectors[0], axis=-1, keepdims=True)
        return 3 * ops.tanh(scores / 3) + slopes * self.distances(query_positions, key_positions)

    def value_bias(self, weights, query_positions, key_positions):
        distances = self.distances(query_positions, key_positions)
        return ops.sum(weights * distances, axis=-1, keepdims=True) * self.vectors[1]


class Distance(pe.layers.PositionScheme):
    """Scores fall with the distance between two points of a plane."""

    num_axes = 2

    def score_bias(self, query_positions, key_positions, num_heads):
        offsets = ops.expand_dims(query_positions, 2) - ops.expand_dims(key_positions, 1)
        return -ops.expand_dims(ops.sum(ops.abs(ops.cast(offsets, "float32")), -1), 1)
