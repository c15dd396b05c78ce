"""The loss that `fit` and `evaluate` report does not depend on how the data is cut into batches."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import SIZE, array, close, randomize

IDS = np.array([[1, 5, 6, 7, 8], [1, 9, 4, 3, 5], [1, 0, 0, 0, 0], [1, 7, 0, 0, 0]])
LABELS = np.array([[5, 6, 7, 8, 2], [9, 4, 3, 5, 2], [2, 0, 0, 0, 0], [7, 2, 0, 0, 0]])


def token_losses(model):
    logits = array(model(IDS))
    chosen = np.take_along_axis(logits, LABELS[..., None], -1)[..., 0]
    return (np.log(np.exp(logits).sum(-1)) - chosen) * (LABELS > 0)


def test_the_mean_is_over_tokens():
    model = randomize(pe.models.CausalLM(**SIZE, position=None))
    expected = token_losses(model).sum() / 13
    model.compile(keras.optimizers.SGD(0.0))
    close(model.evaluate(IDS, LABELS, batch_size=2, verbose=0), expected)
    close(model.fit(IDS, LABELS, 2, shuffle=False, verbose=0).history["loss"], [expected])


@pytest.mark.once
@pytest.mark.parametrize("weights", [[1.0, 2, 0.5, 3], np.arange(20.0).reshape(4, 5)])
@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_with_sample_weights(reduction, weights):
    model, weights = randomize(pe.models.CausalLM(**SIZE)), np.array(weights)
    each = weights.reshape(4, -1) * (LABELS > 0)
    divisor = 13 if reduction == "sum_over_batch_size" else each.sum()
    model.compile(loss=pe.training.TokenCrossEntropy(reduction=reduction))
    loss = model.evaluate(IDS, LABELS, batch_size=3, sample_weight=weights, verbose=0)
    close(loss, (token_losses(model) * each).sum() / divisor)


@pytest.mark.once
def test_a_term_that_a_subclass_adds_is_reported_in_full():
    class Penalized(pe.models.CausalLM):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + 10

    model = randomize(Penalized(**SIZE))
    model.compile()
    close(model.evaluate(IDS, LABELS, verbose=0), token_losses(model).sum() / 13 + 10)
