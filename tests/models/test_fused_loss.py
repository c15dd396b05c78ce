"""A loss that is fused with the output layer gives what the loss of whole logits gives."""

from functools import partial

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe.models import fusing, scoring, unpadding
from keras_pe.training import fused_loss
from tests.helpers import BACKEND, SIZE, array, close, once, randomize
from tests.models.test_unpadding import IDS, PAIRS, padded

LABELS = np.where(padded(6) == 7, -100, padded(5))
SMOOTH = pe.training.TokenCrossEntropy(0.1)


@pytest.fixture
def fused(monkeypatch):
    """Makes even a tiny vocabulary worth fusing, in uneven parts, and counts the fused losses."""
    calls = []
    monkeypatch.setattr(fusing, "MIN_VOCABULARY", 1)
    monkeypatch.setattr(fused_loss, "PART_ROWS", 40)
    monkeypatch.setattr(scoring, "fused_loss", lambda *a: calls.append(1) or fusing.fused_loss(*a))
    return calls


def results(model, x, loss, weights, **options):
    """The losses and the weights after an epoch whose last batch is short."""
    start = model.get_weights()
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    history = model.fit(x, LABELS, 9, sample_weight=weights, shuffle=False, verbose=0).history
    score = model.evaluate(x, LABELS, 16, sample_weight=weights, verbose=0)
    found = [history["loss"], score, *model.get_weights()]
    model.set_weights(start)
    return found


def penalize(model):
    model.embedding.table.embeddings.regularizer = keras.regularizers.L2(0.01)


def add_lora(model):
    pe.layers.enable_lora(model, 2)


@pytest.mark.parametrize(
    "kind, options, loss, change, jit",
    [
        ("CausalLM", {"output_bias": True}, SMOOTH, penalize, "auto"),
        ("CausalLM", {"tie_output": False}, "sparse_categorical_crossentropy", add_lora, False),
        once("CausalLM", {"tie_output": False, "pad_token_id": None}, SMOOTH, None, False),
        once("Seq2SeqTransformer", {}, None, None, False),
    ],
)
def test_the_same_results(kind, options, loss, change, jit, fused, monkeypatch):
    model = randomize(getattr(pe.models, kind)(**SIZE, dropout=0.0, **options))
    if change:
        change(model)
    jit = jit or BACKEND == "jax"
    x, weights = IDS, np.random.default_rng(0).uniform(size=IDS.shape)
    if kind == "Seq2SeqTransformer":
        monkeypatch.setattr(unpadding, "MIN_SAVING", 1)
        x, weights = PAIRS, None
    actual = results(model, x, loss, weights, jit_compile=jit)
    assert fused
    fused.clear()
    monkeypatch.setattr(fusing, "MIN_VOCABULARY", np.inf)
    for ours, theirs in zip(actual, results(model, x, loss, weights, jit_compile=jit), strict=True):
        close(ours, theirs, 1e-4)
    assert not fused


def test_large_logits_against_float64(monkeypatch):
    monkeypatch.setattr(fused_loss, "PART_ROWS", 4)
    random = np.random.default_rng(0)
    vectors, table, weights = (random.normal(0, 5, shape) for shape in ((11, 8), (30, 8), 11))
    labels, logits = random.integers(0, 30, 11), vectors @ table.T
    losses = np.logaddexp.reduce(logits, 1) - 0.8 * logits[range(11), labels] - 0.2 * logits.mean(1)
    tensors = [keras.ops.array(x, "float32") for x in (vectors, table, labels, weights)]
    total = fused_loss.summed_cross_entropy(*tensors, 0.2, (False, False))
    np.testing.assert_allclose(array(total), losses @ weights, rtol=1e-5)


def test_no_rows_give_no_loss():
    vectors, table, labels = (keras.ops.ones(shape) for shape in ((0, 8), (30, 8), (0,)))
    assert fused_loss.summed_cross_entropy(vectors, table, labels, labels, 0.1, (True, True)) == 0


class OwnCall(pe.models.CausalLM):
    def call(self, inputs, training=None):
        return 2 * super().call(inputs, training)


class OwnLoss(keras.Model):
    def compute_loss(self, x, y, y_pred, *args, **kwargs):
        return keras.ops.mean(y_pred**2)


class Mixed(pe.models.CausalLM, OwnLoss):
    pass


def assigned(**options):
    model = pe.models.CausalLM(**options)
    model.compute_loss = partial(OwnLoss.compute_loss, model)
    return model


def hooked(**options):
    model = pe.models.CausalLM(**options)
    model.embedding.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.once
def test_autocast_is_not_fused(fused):
    model = pe.models.CausalLM(**SIZE)
    model.compile("sgd")
    with pytest.importorskip("torch").autocast("cpu"):
        assert np.isfinite(model.train_on_batch(IDS, IDS))
    assert not fused


@pytest.mark.once
@pytest.mark.parametrize(
    "kind, options, compiled",
    [
        (Mixed, {}, {}),
        (assigned, {}, {}),
        (hooked, {}, {}),
        (OwnCall, {}, {}),
        (pe.models.CausalLM, {"head": keras.layers.Dense(12)}, {}),
        (pe.models.CausalLM, {"dtype": "mixed_bfloat16"}, {}),
        (pe.models.CausalLM, {}, {"metrics": ["accuracy"]}),
        (pe.models.CausalLM, {}, {"loss_weights": 0.5}),
        (pe.models.CausalLM, {}, {"loss": pe.training.TokenCrossEntropy(reduction="sum")}),
    ],
)
def test_whatever_else_reads_the_logits_gets_them(kind, options, compiled, fused):
    model = kind(**SIZE, **options)
    model.compile("sgd", **compiled)
    assert np.isfinite(model.train_on_batch(IDS, IDS)).all()
    assert not fused


@pytest.mark.once
def test_only_the_step_itself_is_fused(fused):
    model = pe.models.CausalLM(**SIZE)
    model.compile("sgd")
    with pytest.raises(ValueError, match="label"):
        model.train_step((keras.ops.array(IDS), keras.ops.array(IDS * 2)))
    assert fused
    assert model(IDS).shape == (*IDS.shape, SIZE["vocabulary_size"])
