"""The reference models on audio frames, pixels and dicts."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests import reference
from tests.generation.tools import check_scores, fed, varied
from tests.helpers import SIZE, array, close, differ, once, randomize
from tests.models.fronts import FRONTS, LENGTHS, fields, frames, pixels

TARGET = np.array([[1, 5, 6, 7, 2], [1, 8, 2, 0, 0], [1, 9, 4, 2, 0], [1, 3, 3, 3, 2]], "int32")
each_front = pytest.mark.parametrize("make", FRONTS)


def encoded(model, front, data, make):
    """The encoder's output for each row without its padding, computed in NumPy."""
    for x, length in zip(array(front(data)), [6] * 4 if make is pixels else LENGTHS, strict=True):
        x = x[:length] + reference.sine(range(length), 8)
        yield reference.norm(model.encoder.norm, reference.block(model.encoder.blocks[0], x))


def train_and_reload(model, front, x, y, folder):
    before = front.get_weights()[0]
    model.compile(keras.optimizers.SGD(0.02), "sparse_categorical_crossentropy")
    losses = model.fit(x, y, batch_size=4, epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and not np.array_equal(front.get_weights()[0], before)
    model.save(folder / "model.keras")
    loaded = keras.saving.load_model(folder / "model.keras")
    assert len(loaded.weights) == len(model.weights)
    return loaded


@pytest.mark.parametrize("make", [frames, once(pixels), once(fields)])
def test_sequence_to_sequence(make, tmp_path):
    front, data = make()
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front, dropout=0.0)
    inputs = {"encoder_inputs": data, "decoder_token_ids": TARGET[:, :-1]}
    loaded = train_and_reload(model, front, inputs, TARGET[:, 1:], tmp_path)
    tokens, scores = loaded.generate(data, 4, 3, end_token_id=None, return_scores=True)
    ids, head = (
        fed(TARGET[:, :1], tokens),
        reference.value(model.embedding.table.reverse_embeddings),
    )
    rows = zip(ids, encoded(model, front, data, make), strict=True)
    logits = np.stack(
        [reference.stack(model.decoder, model.embedding, *row) @ head for row in rows]
    )
    check_scores(logits, tokens, scores)
    close(loaded({**inputs, "decoder_token_ids": ids}), logits, 1e-4)


@each_front
def test_classifier(make, tmp_path):
    (front, data), size = make(), {**SIZE, "vocabulary_size": None}
    model = randomize(pe.models.SequenceClassifier(**size, dropout=0.0, embedding=front))
    loaded = train_and_reload(model, front, data, np.array([0, 1, 1, 0]), tmp_path)
    means = np.stack([x.mean(0) for x in encoded(model, front, data, make)])
    close(loaded(data), reference.dense(model.head, means), 1e-4)


def test_frames_as_a_list_or_with_a_mask_of_their_own():
    front, data = frames()
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front)
    options = {"max_new_tokens": 3, "end_token_id": None, "return_scores": True}
    _, expected = model.generate(data[:2], **options)
    close(model.generate([data[0], data[1, :2]], **options)[1], expected)
    mask = data[:2].any(-1)
    noisy = np.where(mask[..., None], data[:2], 7)
    close(model.generate(noisy, padding_mask=mask, **options)[1], expected)
    differ(model.generate(noisy, **options)[1], expected)


def test_integers_are_left_to_the_embedding_model_which_makes_their_mask():
    words = keras.layers.Embedding(9, 8, mask_zero=True)
    front = keras.Sequential([keras.Input((None,), dtype="int32"), words])
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front)
    data = np.array([[3, 4, 5], [6, 0, 0]])
    tokens, scores = model.generate(data, 3, end_token_id=None, return_scores=True)
    inputs = {"encoder_inputs": data, "decoder_token_ids": fed(TARGET[:2, :1], tokens)}
    check_scores(model(inputs), tokens, scores)


def test_sources_that_do_not_fit_are_refused():
    front, data = fields()
    model = pe.models.Seq2SeqTransformer(**SIZE, source_embedding=front)
    with pytest.raises(ValueError, match="batch as their first axis"):
        model.generate({**data, "boxes": data["boxes"][:3]})
    with pytest.raises(ValueError, match="boxes"):
        model.generate({"words": data["words"]})
    with pytest.raises(ValueError, match="hidden_dim"):
        pe.models.Seq2SeqTransformer(**{**SIZE, "hidden_dim": 4}, source_embedding=frames()[0])
