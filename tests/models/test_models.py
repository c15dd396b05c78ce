import keras
import numpy as np
import pytest

import keras_pe as pe
from tests import reference
from tests.helpers import SCHEMES, SIZE, TOLERANCE, array, close, differ, randomize

SOURCE, TARGET = (
    np.array([[5, 6, 7, 0], [0, 0, 4, 9]]),
    np.array([[1, 8, 3, 2, 0], [0, 0, 1, 9, 2]]),
)


def pair(source, target, **more):
    return {"encoder_token_ids": source, "decoder_token_ids": target, **more}


def real(row):
    return row[row != 0]


@pytest.mark.parametrize("position", SCHEMES)
def test_all_three_match_the_reference_with_padding_on_either_side(position):
    options = {**SIZE, "position": position, "max_length": 4}
    translator = randomize(pe.models.Seq2SeqTransformer(**options))
    language_model = randomize(pe.models.CausalLM(**options))
    classifier = randomize(pe.models.SequenceClassifier(**options, num_classes=3))
    translated, continued, classes = (
        array(y)
        for y in (translator(pair(SOURCE, TARGET)), language_model(TARGET), classifier(TARGET))
    )
    for row, (source, target) in enumerate(zip(SOURCE, TARGET, strict=True)):
        close(
            translated[row, target != 0], reference.logits(translator, real(target), real(source))
        )
        close(continued[row, target != 0], reference.logits(language_model, real(target)))
        pooled = reference.stack(classifier.encoder, classifier.embedding, real(target)).mean(0)
        close(classes[row], reference.dense(classifier.get_layer("head"), pooled))


def test_separate_vocabularies_untied_output_and_post_norm(tmp_path):
    options = {"source_vocabulary_size": 30, "tie_output": False, "normalize_first": False}
    model = randomize(
        pe.models.Seq2SeqTransformer(
            **{**SIZE, "num_layers": 2}, **options, position=("learned", "relative")
        )
    )
    model.save(tmp_path / "model.keras")
    logits = keras.saving.load_model(tmp_path / "model.keras")(pair(SOURCE * 3, TARGET))
    close(logits[0, :4], reference.logits(model, TARGET[0, :4], SOURCE[0, :3] * 3))
    assert isinstance(model.get_layer("decoder_1"), pe.layers.TransformerDecoder)


def test_another_pad_id_or_an_explicit_mask():
    model = randomize(pe.models.CausalLM(**SIZE, position="sine", pad_token_id=11))
    expected = reference.logits(model, [0, 5, 0])
    close(model(np.array([[11, 11, 0, 5, 0]]))[0, 2:], expected)
    masked = {"token_ids": np.array([[4, 4, 0, 5, 0]]), "padding_mask": np.array([[0, 0, 1, 1, 1]])}
    close(model.predict(masked, verbose=0)[0, 2:], expected)
    with pytest.raises(ValueError, match=r"input name.*'pading_mask'"):
        model({"token_ids": TARGET, "pading_mask": TARGET})


@pytest.mark.parametrize("position", SCHEMES)
def test_packed_segments_equal_their_solo_runs(position):
    model = randomize(pe.models.CausalLM(**SIZE, position=position, max_length=2))
    logits = model({"token_ids": np.array([[5, 6, 7, 8]]), "segment_ids": np.array([[1, 1, 2, 2]])})
    close(logits[0, 2:], reference.logits(model, [7, 8]))


def test_no_loss_across_a_segment_boundary():
    model = randomize(pe.models.CausalLM(**SIZE))
    model.compile()
    inputs = {"token_ids": np.array([[5, 6, 7, 8]]), "segment_ids": np.array([[1, 1, 2, 2]])}
    expected = -(reference.score(model, [5], [6]) + reference.score(model, [7], [8])) / 2
    close(model.evaluate(inputs, np.array([[6, 7, 8, 0]]), verbose=0), expected)


@pytest.mark.parametrize("loss", [None, "sparse_categorical_crossentropy"])
def test_padding_counts_in_neither_loss_nor_accuracy(loss):
    model = randomize(pe.models.Seq2SeqTransformer(**SIZE))
    model.compile("adam", loss, metrics=["accuracy"])
    rows = [(real(t), real(s)) for s, t in zip(SOURCE, TARGET, strict=True)]
    rows = [([1, *reference.greedy(model, [1], 1, s, None), *t[2:]], s) for t, s in rows]
    target = np.array([[*rows[0][0], 0], [0, 0, *rows[1][0]]])
    loss = -sum(reference.score(model, t[:1], t[1:], s) for t, s in rows) / 5
    hits = sum((reference.logits(model, t[:-1], s).argmax(-1) == t[1:]).sum() for t, s in rows)
    assert hits
    for extra in (0, 3):
        source, padded = (np.pad(ids, ((0, 0), (0, extra))) for ids in (SOURCE, target))
        close(
            model.evaluate(pair(source, padded[:, :-1]), padded[:, 1:], verbose=0), [loss, hits / 5]
        )


def test_a_loss_that_expects_probabilities_is_refused():
    with pytest.raises(ValueError, match="from_logits=True"):
        pe.models.CausalLM(**SIZE).compile("adam", keras.losses.SparseCategoricalCrossentropy())


def test_fit_from_arrays_tf_data_and_a_pydataset():
    import tensorflow as tf

    x, y = pair(SOURCE, TARGET[:, :-1]), TARGET[:, 1:]

    class Batches(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, index):
            return x, y

    model, losses = pe.models.Seq2SeqTransformer(**SIZE), []
    model.compile(keras.optimizers.Adam(0.01))
    for data in ((x, y), (tf.data.Dataset.from_tensors((x, y)),), (Batches(),)):
        losses.append(np.mean(model.fit(*data, epochs=8, verbose=0).history["loss"]))
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_trains_saves_and_generates(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = randomize(pe.models.CausalLM(**SIZE, position="sine"))
    model.compile()
    assert np.isfinite(model.train_on_batch(TARGET[:, :-1], TARGET[:, 1:]))
    model.save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.output.dtype == policy.removeprefix("mixed_")
    close(loaded(TARGET)[0, :4], reference.logits(model, TARGET[0, :4]), TOLERANCE[policy])
    tokens, scores = loaded.generate([[1, 8]], 3, end_token_id=None, return_scores=True)
    close(scores[0], reference.score(model, [1, 8], tokens[0]) / 3, TOLERANCE[policy])


def test_dropout_is_on_in_training_only():
    model = pe.models.SequenceClassifier(**SIZE, dropout=0.5)
    close(model(TARGET), model(TARGET), 0)
    differ(model(TARGET, training=True), model(TARGET))
    assert np.isfinite(array(model(TARGET * 0))).all()


def test_a_model_inside_another_model():
    inner = randomize(pe.models.CausalLM(**SIZE))
    inputs = {
        name: keras.Input((None,), dtype="int32", name=name)
        for name in ("segment_ids", "token_ids")
    }
    outer = keras.Model(inputs, inner(inputs))
    packed = {"token_ids": np.array([[5, 6, 7, 8]]), "segment_ids": np.array([[1, 1, 2, 2]])}
    close(outer(packed)[0, 2:], reference.logits(inner, [7, 8]))


def test_dropout_is_on_in_fit():
    model = randomize(pe.models.CausalLM(**SIZE, dropout=0.5))
    model.compile(keras.optimizers.SGD(0.0))
    losses = model.fit(TARGET[:, :-1], TARGET[:, 1:], epochs=2, shuffle=False, verbose=0).history[
        "loss"
    ]
    differ(*losses)


@pytest.mark.parametrize(
    "pad, ids, mask, labels",
    [
        (None, [5, 6, 7, 9], [1, 1, 1, 0], [6, 7, 9, 9]),  # Sliced from one padded row.
        (None, [5, 6, 9, 9], [1, 1, 0, 0], [6, 7, 9, 9]),  # Inputs and labels padded apart.
        (0, [5, 0, 7, 0], [1, 1, 1, 0], [0, 7, 0, 0]),  # The pad id as a real token.
        (2, [5, 6, 2, 2], None, [6, 2, 2, 2]),  # The end token as the pad id.
    ],
)
def test_exactly_the_real_labels_count(pad, ids, mask, labels):
    model = randomize(pe.models.CausalLM(**SIZE, pad_token_id=pad))
    model.compile(loss=["sparse_categorical_crossentropy"])
    x = {"token_ids": np.array([ids]), "padding_mask": mask and np.array([mask])}
    loss = model.compute_loss(x, np.array([labels]), model(x))
    close(loss, -reference.score(model, ids[:1], labels[:2]) / 2)


def test_a_model_cut_from_a_reference_model_saves(tmp_path):
    whole = randomize(pe.models.SequenceClassifier(**SIZE))
    keras.Model(whole.input, whole.get_layer("pooling").output).save(tmp_path / "cut.keras")
    pooled = keras.saving.load_model(tmp_path / "cut.keras")(TARGET)
    close(pooled[1], reference.stack(whole.encoder, whole.embedding, real(TARGET[1])).mean(0))
