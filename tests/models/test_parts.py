"""Replacing the embedding, the stacks and the head of a model."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.generation.tools import check_scores, fed
from tests.helpers import SIZE, close, randomize

SOURCE, PROMPTS = np.array([[5, 6, 7], [8, 9, 0]]), np.array([[1], [1]])


def stack(layers, **options):
    return pe.layers.TransformerStack(layers, 8, 2, **options)


def reloaded(model, folder):
    randomize(model).save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def test_a_translator_with_every_part_replaced(tmp_path):
    embed, encoder = keras.layers.Embedding(12, 8), stack(1, position="alibi")
    decoder = stack(2, causal=True, position="sine")
    head = keras.Sequential([keras.layers.Dense(5, "tanh"), keras.layers.Dense(12)])
    parts = {"embedding": embed, "encoder": encoder, "decoder": decoder, "head": head}
    model = reloaded(pe.models.Seq2SeqTransformer(**SIZE, **parts), tmp_path)
    assert len(model.weights) == sum(len(part.weights) for part in parts.values())
    tokens, scores = model.generate(SOURCE, 3, 2, end_token_id=None, return_scores=True)
    ids = fed(PROMPTS, tokens)
    logits = head(decoder(embed(ids), encoder(embed(SOURCE), SOURCE != 0)))
    check_scores(logits, tokens, scores)
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    close(clone({"encoder_token_ids": SOURCE, "decoder_token_ids": ids}), logits)


def test_a_language_model_with_an_embedding_that_cannot_serve_as_its_head(tmp_path):
    embed = keras.Sequential([keras.layers.Embedding(12, 3), keras.layers.Dense(8)])
    original = pe.models.CausalLM(**SIZE, embedding=embed)
    model = reloaded(original, tmp_path)
    tokens, scores = model.generate(PROMPTS, 3, end_token_id=None, return_scores=True)
    check_scores(original.head(original.decoder(embed(fed(PROMPTS, tokens)))), tokens, scores)


def test_a_classifier_with_its_own_stack_and_head(tmp_path):
    encoder, head = stack(2, position="rotary"), keras.layers.Dense(3)
    original = pe.models.SequenceClassifier(**SIZE, encoder=encoder, head=head)
    model = reloaded(original, tmp_path)
    hidden = encoder(original.embedding(SOURCE), SOURCE != 0)
    close(model(SOURCE), head(keras.layers.GlobalAveragePooling1D()(hidden)))
    assert model.num_classes == 3


def test_the_decoder_may_have_another_depth(tmp_path):
    model = pe.models.Seq2SeqTransformer(**{**SIZE, "num_layers": 2}, num_decoder_layers=1)
    model = reloaded(model, tmp_path)
    assert (len(model.encoder.blocks), len(model.decoder.blocks)) == (2, 1)


@pytest.mark.parametrize(
    "part, message",
    [
        (lambda: {"decoder": stack(1)}, "causal=True"),
        (lambda: {"head": keras.layers.Dense(12, "softmax")}, "returns logits"),
        (lambda: {"embedding": pe.layers.TokenAndPositionEmbedding(12, 4, 8)}, "free of positions"),
        (lambda: {"embedding": "table"}, "a Keras model or layer"),
    ],
)
def test_parts_that_would_go_wrong_are_refused(part, message):
    with pytest.raises(ValueError, match=message):
        pe.models.CausalLM(**SIZE, **part())
