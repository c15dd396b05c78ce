"""The backbone, the token classifier, the masked LM, and the options that BERT needs."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests import reference
from tests.helpers import SIZE, array, close, normal, randomize
from tests.reference import value

IDS = np.array([[5, 6, 7, 0], [0, 0, 4, 9]])
ROWS = [row[row != 0] for row in IDS]


def hidden_states(model):
    return np.concatenate([reference.stack(model.encoder, model.embedding, row) for row in ROWS])


@pytest.mark.parametrize("causal", [False, True])
def test_a_backbone_hands_on_its_states_and_their_mask(causal):
    backbone = randomize(pe.models.TransformerBackbone(**SIZE, causal=causal))
    close(array(backbone(IDS))[IDS != 0], hidden_states(backbone))
    ids = keras.Input((None,), dtype="int32")
    pooled = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(backbone(ids)))
    close(pooled.predict(IDS, verbose=0)[1], hidden_states(backbone)[3:].mean(0))


def test_token_types_an_embedding_norm_a_scale_and_first_token_pooling(tmp_path):
    options = {"num_token_types": 2, "embedding_norm": True, "embedding_scale": 1.0}
    model = randomize(pe.models.SequenceClassifier(**SIZE, **options, pooling="first"))
    model.save(tmp_path / "model.keras")
    loaded, stack = keras.saving.load_model(tmp_path / "model.keras"), model.encoder
    types = np.array([[0, 1, 1, 0], [0, 0, 0, 1]])
    for inputs, kinds in (({"token_type_ids": types}, [0, 1]), ({}, [0, 0])):
        x = value(model.embedding.table.embeddings)[[4, 9]] + reference.sine([0, 1], 8)
        x = reference.norm(stack.embedding_norm, x + value(model.embedding.types.embeddings)[kinds])
        x = reference.norm(stack.norm, reference.block(stack.blocks[0], x))
        close(loaded({"token_ids": IDS, **inputs})[1], reference.dense(model.head, x[0]))
    with pytest.raises(ValueError, match="token type"):
        model.predict({"token_ids": IDS, "token_type_ids": 2 * types}, verbose=0)


def test_a_token_classifier_counts_real_labelled_tokens():
    model = randomize(pe.models.TokenClassifier(**SIZE, num_classes=3))
    model.compile(metrics=["accuracy", pe.training.Perplexity()])
    steps = reference.log_softmax(reference.dense(model.head, hidden_states(model)))[[0, 2, 3, 4]]
    labels, wanted = np.array([[2, -100, 0, 7], [1, -1, 1, 2]]), [2, 0, 1, 2]
    loss = -steps[range(4), wanted].mean()
    expected = [loss, (steps.argmax(-1) == wanted).mean(), np.exp(loss)]
    close(model.evaluate(IDS, labels, batch_size=1, verbose=0), expected, 1e-4)


def test_regression_for_each_frame_skips_the_padding_of_a_front():
    front = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Masking(), keras.layers.Dense(8)]
    )
    sizes = {**SIZE, "vocabulary_size": None}
    model = randomize(pe.models.TokenClassifier(**sizes, num_classes=1, embedding=front))
    frames, targets = normal(2, 4, 3) * (IDS != 0)[..., None], normal(2, 4)
    model.compile(loss="mse")
    errors = (array(model(frames))[..., 0] - targets)[IDS != 0]
    close(model.evaluate(frames, targets, verbose=0), (errors**2).mean())
    model.compile()  # With one logit, the default loss is binary.
    labels = np.where(np.arange(4) == 2, -100, targets > 0)
    margins = (array(model(frames))[..., 0] * (2 * labels - 1))[(IDS != 0) & (labels >= 0)]
    close(model.evaluate(frames, labels, verbose=0), np.log1p(np.exp(-margins)).mean())


@pytest.mark.parametrize("tie_output", [True, False])
def test_a_masked_lm_scores_the_hidden_tokens(tie_output):
    model = randomize(pe.models.MaskedLM(**SIZE, tie_output=tie_output))
    head, x = model.head, hidden_states(model)
    x = reference.norm(
        head._intermediate_layer_norm, np.maximum(reference.dense(head._intermediate_dense, x), 0)
    )
    kernel = value(model.embedding.table.embeddings).T if tie_output else value(head._kernel)
    steps = reference.log_softmax(x @ kernel + value(head._bias))
    model.compile()
    labels = np.array([[-100, 8, -100, -100], [-100, -100, -100, 3]])
    close(model.evaluate(IDS, labels, verbose=0), -(steps[1, 8] + steps[4, 3]) / 2)


def test_a_classifier_takes_over_a_pretrained_embedding_and_encoder(tmp_path):
    pretrained = randomize(pe.models.MaskedLM(**SIZE))
    parts = {"embedding": pretrained.embedding, "encoder": pretrained.encoder}
    model = pe.models.SequenceClassifier(**SIZE, **parts)
    model.save(tmp_path / "model.keras")
    expected = reference.dense(model.head, hidden_states(pretrained)[3:].mean(0))
    close(keras.saving.load_model(tmp_path / "model.keras")(IDS)[1], expected)


def test_masking_keeps_berts_shares_and_spares_special_tokens():
    ids = np.random.default_rng(0).integers(4, 1000, (2000, 24))
    ids[:, 0], ids[:, 15], ids[:, 16:], ids[0, 1:] = 1, 2, 0, 0
    inputs, labels = pe.training.mask_tokens(ids, 3, 1000, seed=0)
    chosen = labels != -100
    assert (labels == ids)[chosen].all() and (inputs == ids)[~chosen].all()
    assert not chosen[ids < 3].any() and chosen[1:].any(1).all() and inputs[chosen].min() == 3
    shares = [
        chosen.sum() / (ids > 3).sum(),
        (inputs == 3)[chosen].mean(),
        (inputs == ids)[chosen].mean(),
    ]
    close(shares, [0.15, 0.8, 0.1], 0.015)
    assert (pe.training.mask_tokens(ids, 3, 1000, seed=0)[0] == inputs).all()


@pytest.mark.parametrize("activation", [None, "softmax"])
def test_perplexity_in_a_model_with_a_tied_head(activation):
    ids, table = (
        keras.Input((None,), dtype="int32"),
        pe.layers.ReversibleEmbedding(12, 8, mask_zero=True),
    )
    logits = table(table(ids), reverse=True)
    model = randomize(keras.Model(ids, keras.layers.Activation(activation)(logits)))
    model.compile(
        loss=pe.training.TokenCrossEntropy(), metrics=[pe.training.Perplexity(mask_token_id=11)]
    )
    labels, vectors = np.array([[1, 2, 11, 4], [5, 6, 7, 8]]), value(table.embeddings)
    steps = np.take_along_axis(
        reference.log_softmax(vectors[IDS] @ vectors.T), labels[..., None], -1
    )
    expected = np.exp(-steps[(IDS != 0) & (labels != 11)].mean())
    close(model.evaluate(IDS, labels, batch_size=1, verbose=0)[1], expected, 1e-4)


def test_the_mask_of_an_embedding_serves_where_there_is_no_pad_id():
    table = keras.layers.Embedding(12, 8, mask_zero=True)
    model = randomize(pe.models.SequenceClassifier(**SIZE, pad_token_id=None, embedding=table))
    close(model(IDS)[1], model(IDS[1:, 2:])[0])


def test_a_causal_backbone_reads_a_series(tmp_path):
    front = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(8)])
    stack = pe.layers.TransformerStack(1, 16, 2, causal=True, position="alibi")
    model = randomize(
        pe.models.TransformerBackbone(**SIZE, causal=True, embedding=front, encoder=stack)
    )
    model.save(tmp_path / "model.keras")
    x = normal(1, 4, 3)
    expected = reference.block(stack.blocks[0], reference.dense(front.layers[0], x[0]))
    close(keras.saving.load_model(tmp_path / "model.keras")(x)[0], expected)


@pytest.mark.parametrize("x, message", [([[4, 12]], "token id"), ([[4] * 5], "holds 4|is 4")])
def test_a_bad_batch_for_an_embedding_model_is_refused(x, message):
    front = keras.Sequential([keras.Input((None,), dtype="int32"), keras.layers.Embedding(12, 8)])
    model = pe.models.SequenceClassifier(**SIZE, embedding=front, position="learned", max_length=4)
    model.compile()
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(np.array(x), np.array([0]))


def test_parts_that_would_be_misread_are_refused():
    pretrained = pe.models.MaskedLM(**SIZE, pad_token_id=1)
    for parts, message in (
        ({"embedding": pretrained.embedding}, "pad_token_id=0"),
        ({"encoder": pretrained.encoder, "position": "rotary"}, "its own scheme"),
        ({"embedding": pe.layers.TokenAndPositionEmbedding(12, 4, 8)}, "free of positions"),
    ):
        with pytest.raises(ValueError, match=message):
            pe.models.SequenceClassifier(**SIZE, **parts)


def test_lora_on_the_feed_forward_layers(tmp_path):
    model = randomize(pe.models.TokenClassifier(**SIZE, gated=True))
    before = array(model(IDS))
    pe.layers.enable_lora(model, 2, targets=("feedforward",))
    assert [w.path.split("/")[-2][:11] for w in model.trainable_weights] == ["feedforward"] * 6
    close(model(IDS), before)
    for weight in model.trainable_weights:
        weight.assign(normal(*weight.shape))
    close(array(model(IDS))[IDS != 0], reference.dense(model.head, hidden_states(model)), 1e-4)
    model.save(tmp_path / "model.keras")
    assert len(keras.saving.load_model(tmp_path / "model.keras").trainable_weights) == 6
