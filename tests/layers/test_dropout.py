import numpy as np
import pytest

from keras_pe import layers
from keras_pe.layers.blocks.dropout import Dropout
from tests.helpers import array, built, close, differ, normal


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_are_independent_draws_at_the_rate(rate):
    layer, ones = Dropout(rate, seed=3), np.ones((64, 32, 128), "float32")
    outputs = np.stack([array(layer(ones, training=True)) for _ in range(4)])
    close(np.unique(outputs), [0, 1 / (1 - rate)])
    z = ((outputs == 0) - rate) / np.sqrt(rate * (1 - rate))
    # Each statistic is a standard normal if the draws are independent.
    assert abs(z.sum()) / z.size**0.5 < 5
    for axis in range(4):
        for shift in (1, 2, 3):
            assert abs((z * np.roll(z, shift, axis)).sum()) / z.size**0.5 < 6
        sums = z.sum(axis) / z.shape[axis] ** 0.5
        assert abs(sums.var() - 1) < 0.08


@pytest.mark.parametrize(
    "rates", [{"dropout": 0.3, "attention_dropout": 0}, {"attention_dropout": 0.3}]
)
def test_each_dropout_acts_in_training_only(rates):
    layer, x = built(layers.TransformerEncoder(16, 2, **rates), (2, 6, 8)), normal(2, 6, 8)
    close(layer(x), built(layers.TransformerEncoder(16, 2), (2, 6, 8))(x), 0)
    differ(layer(x, training=True), layer(x, training=True))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_no_two_rows_or_columns_of_a_mask_are_more_alike_than_independent_draws(rate):
    def likeness(mask):
        pairs = [np.corrcoef(m) - np.eye(len(m)) for m in (mask, mask.T)]
        return np.abs(pairs).max()

    layer, ones = Dropout(rate, seed=3), np.ones((1, 512, 512), "float32")
    random = np.random.default_rng(0)
    independent = max(likeness(random.random((512, 512)) < rate) for _ in range(8))
    found = max(likeness(array(layer(ones, training=True))[0] == 0) for _ in range(8))
    assert found < 1.25 * independent
