"""`fit`, `evaluate` and `predict` give the same whether or not they skip the padding."""

from functools import partial

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.models import unpadding
from tests.helpers import SIZE, array, close, once, randomize

LENGTHS = np.array([3, 20, 5, 1, 9, 4, 7, 2, 6, 8, 3, 2, 5, 4, 12, 1])


def padded(seed, lengths=LENGTHS, left=False, pad=0):
    ids = np.random.default_rng(seed).integers(3, 12, (len(lengths), 24))
    real = np.arange(24) < lengths[:, None]
    return np.where(real[:, ::-1] if left else real, ids, pad).astype("int32")


@pytest.fixture
def plans(monkeypatch):
    """Makes even tiny batches worth packing, and lists the plans that were made."""
    made, plan = [], unpadding.Planner._plan

    def recording(*arguments):
        made.append(plan(*arguments))
        return made[-1]

    monkeypatch.setattr(unpadding, "MIN_SAVING", 1)
    monkeypatch.setattr(unpadding.Planner, "_plan", recording)
    return made


def results(model, x, y, weights, loss=None, metric="accuracy"):
    """Predictions, scores, and the weights after an epoch, which then become what they were."""
    start = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=[metric], weighted_metrics=["accuracy"])
    history = model.fit(x, y, 8, sample_weight=weights, shuffle=False, verbose=0).history
    scores = model.evaluate(x, y, 8, sample_weight=weights, verbose=0)
    found = [model.predict(x, 8, verbose=0), *history.values(), scores, *model.get_weights()]
    model.set_weights(start)
    return found


IDS, LEFT, CLASSES = padded(0), padded(0, left=True), LENGTHS % 2
PAIRS = {"encoder_token_ids": padded(1, LENGTHS[::-1]), "decoder_token_ids": IDS}
TYPED = {"token_ids": IDS, "token_type_ids": padded(2) % 2}
HOLES = {"token_ids": padded(3, pad=5), "padding_mask": (IDS > 0) & (padded(4) != 7)}


@pytest.mark.parametrize(
    "kind, options, x, y",
    [
        ("SequenceClassifier", {"position": "learned", "num_token_types": 2}, TYPED, CLASSES),
        once("Seq2SeqTransformer", {"position": "relative"}, PAIRS, padded(5)),
        once("SequenceClassifier", {"pooling": "first", "position": "alibi"}, LEFT, CLASSES),
        once("SequenceClassifier", {"pooling": "last", "causal": True}, LEFT, CLASSES),
        ("CausalLM", {"sliding_window": 3}, LEFT, padded(5, left=True)),
        once("CausalLM", {"pad_token_id": None, "position": "cope"}, HOLES, padded(5, pad=4)),
        once("CausalLM", {"pad_token_id": 2}, padded(0, pad=2), padded(5, pad=2)),
        once("Seq2SeqTransformer", {"start_token_id": 0}, PAIRS, padded(5)),
        once("TokenClassifier", {"position": "shaw"}, HOLES, padded(5) % 2),
        once("TokenClassifier", {"num_classes": 1}, IDS, padded(5) % 2),
        once("MaskedLM", {"position": "rotary"}, IDS, np.where(IDS > 5, IDS, -100)),
    ],
)
def test_the_same_results(kind, options, x, y, plans, monkeypatch):
    model = randomize(getattr(pe.models, kind)(**SIZE, dropout=0.0, **options))
    weights = np.random.default_rng(0).uniform(size=y.shape if "position" in options else len(y))
    packed = results(model, x, y, weights)
    assert len(plans) == 6 and all(plans)
    monkeypatch.setattr(unpadding, "MIN_SAVING", np.inf)
    expected = results(model, x, y, weights)
    if y.ndim == 2:
        named = model._by_name(x)
        real = array(unpadding._real_steps(model._parts.sides[-1], named))
        assert not packed[0][~real].any()
        expected[0] *= real[..., None]
    for actual, value in zip(packed, expected, strict=True):
        close(actual, value, 1e-4)


def by_row(labels, logits):
    return ops.logsumexp(logits, axis=(1, 2), keepdims=True)[..., 0] - logits[..., 0]


class OwnLoss(keras.losses.SparseCategoricalCrossentropy):
    pass


@pytest.mark.once
@pytest.mark.parametrize(
    "options, scorers",
    [
        ({}, {"loss": OwnLoss(from_logits=True)}),
        ({"head": keras.layers.Dense(12, activity_regularizer="l2")}, {}),
        ({}, {"loss": by_row}),
        ({}, {"metrics": [lambda labels, logits: logits[..., 0]]}),
        ({"stochastic_depth": 0.5}, {}),
        ({"head": keras.Sequential([keras.layers.Conv1D(12, 3, padding="causal")])}, {}),
    ],
)
def test_what_could_tell_gets_the_padded_rows(options, scorers, plans):
    model = pe.models.CausalLM(**SIZE, **options)
    model.compile("sgd", **scorers)
    assert np.isfinite(model.train_on_batch(IDS, IDS)).all()
    assert not any(plans)


class Spy(keras.Model):
    def compute_loss(self, x, y, y_pred, *args, **kwargs):
        self.shapes.append(y_pred.shape)
        return ops.mean(y_pred)


class Mixed(pe.models.CausalLM, Spy):
    pass


@pytest.mark.once
@pytest.mark.parametrize("how", ["mixin", "assignment", "hook"])
def test_code_inside_the_model_sees_the_padded_rows(how, plans):
    model, shapes = (Mixed if how == "mixin" else pe.models.CausalLM)(**SIZE), []
    object.__setattr__(model, "shapes", shapes)
    model.compile("sgd")
    if how == "assignment":
        model.compute_loss = partial(Spy.compute_loss, model)
    if how == "hook":
        model.test_on_batch(IDS, IDS)
        model.decoder.blocks[0].register_forward_hook(lambda *call: shapes.append(call[-1].shape))
    model.test_on_batch(IDS, IDS)
    assert {tuple(shape[:2]) for shape in shapes} == {IDS.shape}


@pytest.mark.once
def test_a_head_that_drops_the_last_axis_is_not_taken_for_a_pooling(plans):
    head = keras.Sequential([keras.layers.Dense(1), keras.layers.Reshape((-1,))])
    model = pe.models.TokenClassifier(**SIZE, head=head)
    close(model.predict_on_batch(IDS), model(IDS))


@pytest.mark.once
def test_few_sizes_are_compiled_and_they_are_mostly_real_tokens(plans):
    model, random = pe.models.SequenceClassifier(**SIZE), np.random.default_rng(0)
    model.compile()
    planner = unpadding.Planner(model, labelled=False)
    planner._compiles = True
    for _ in range(300):
        ids = np.arange(128) < np.clip(random.lognormal(3.5, 0.6, (32, 1)), 1, 128)
        planner.with_plan(ids * 5, ids * 5)
    steps = [plan["steps"][0] for plan in plans]
    assert len({x.shape for x in steps}) <= 5
    assert np.mean([(x >= 0).mean() for x in steps]) > 0.8
