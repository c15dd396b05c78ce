"""A bad batch raises before it changes a weight, and leaves the model usable."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import SIZE, close, normal, once, randomize

IDS = np.random.default_rng(0).integers(1, 12, (12, 4)).astype("int32")
LABELS, CLASSES = np.roll(IDS, -1, 1), np.arange(12) % 2


def spoiled(values, wrong, row=9):
    """With one wrong entry, in the fifth batch of two rows."""
    values = values.astype(np.result_type(values, np.asarray(wrong)))
    values.reshape(len(values), -1)[row, 0] = wrong
    return values


class Batches(keras.utils.PyDataset):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return keras.tree.map_structure(lambda x: x[2 * index : 2 * index + 2], self.data)


def arrays(x, y):
    return {"x": x, "y": y, "batch_size": 2}


def tf_data(x, y):
    return {"x": pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((x, y)).batch(2)}


def py_dataset(x, y):
    return {"x": Batches((x, y))}


def generator(x, y):
    return {"x": (Batches((x, y))[index] for index in range(6))}


def small_model(kind=pe.models.CausalLM, loss=None, steps=1, **options):
    model = randomize(kind(**SIZE, dropout=0, **options))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), loss, steps_per_execution=steps)
    return model


def same_weights(model, expected):
    for weight, value in zip(model.weights, expected, strict=True):
        close(weight, value, 1e-4)


@pytest.fixture(scope="module")
def unbroken():
    """The weights after the four good batches, and after those and one more."""
    model, found = small_model(position=None), []
    for rows in (8, 2):
        model.fit(IDS[:rows], LABELS[:rows], 2, shuffle=False, verbose=0)
        found.append(model.get_weights())
    return found


@pytest.mark.parametrize(
    "source, steps",
    [(arrays, 1), (tf_data, 1), (py_dataset, 1), once(generator, 1), (arrays, 4), once(tf_data, 2)],
)
def test_fit_stops_at_a_bad_id_and_can_go_on(unbroken, source, steps):
    model = small_model(steps=steps, position=None)
    with pytest.raises(ValueError, match=r"token id .* 0 to 11.* Received: 12"):
        model.fit(**source(spoiled(IDS, 12), LABELS), shuffle=False, verbose=0)
    same_weights(model, unbroken[0])
    model.fit(IDS[:2], LABELS[:2], verbose=0)
    same_weights(model, unbroken[1])


@pytest.mark.parametrize("steps", [once(1), 4])
def test_evaluate_and_predict_name_a_bad_id_and_can_go_on(steps):
    model = small_model(pe.models.SequenceClassifier, steps=steps)
    expected = model.evaluate(IDS, CLASSES, 2, verbose=0)
    for source in (arrays, py_dataset):
        given = source(spoiled(IDS, 12), CLASSES)
        with pytest.raises(ValueError, match="Received: 12"):
            model.evaluate(**given, verbose=0)
        with pytest.raises(ValueError, match="Received: 12"):
            model.predict(given["x"], given.get("batch_size"), verbose=0)
    close(model.predict(IDS, 2, verbose=0), model(IDS))
    close(model.evaluate(IDS, CLASSES, 2, verbose=0), expected)


@pytest.mark.once
def test_bad_validation_data_leaves_the_trained_weights(unbroken):
    model, bad = small_model(position=None), (spoiled(IDS, -1), LABELS)
    with pytest.raises(ValueError, match="Received: -1"):
        model.fit(IDS[:8], LABELS[:8], 2, validation_data=bad, shuffle=False, verbose=0)
    same_weights(model, unbroken[0])


LM, PAIR, CLASSIFIER = (
    pe.models.CausalLM,
    pe.models.Seq2SeqTransformer,
    pe.models.SequenceClassifier,
)
ONES, SHORT = np.ones_like(IDS), {"position": "learned", "max_length": 3}
# The model, its options, a batch, and what the error says.
BAD = {
    "negative id": (LM, {}, spoiled(IDS, -3), LABELS, "Received: -3"),
    "fractional id": (LM, {}, spoiled(IDS, 2.5), LABELS, "Received: 2.5"),
    "long row": (LM, SHORT, IDS, LABELS, "holds 3 tokens.* 4|0 to 2"),
    "position": (LM, SHORT, {"token_ids": IDS, "positions": spoiled(ONES, 3)}, LABELS, "0 to 2"),
    "NaN position": (LM, {}, {"token_ids": IDS, "positions": spoiled(ONES, np.nan)}, LABELS, "NaN"),
    "mask": (LM, {}, {"token_ids": IDS, "padding_mask": spoiled(ONES, -1)}, LABELS, "1 means"),
    "label": (LM, {}, IDS, spoiled(LABELS, 12), "label.* 0 to 11"),
    "source id": (
        PAIR,
        {"source_vocabulary_size": 13},
        {"encoder_token_ids": spoiled(IDS, 13), "decoder_token_ids": IDS},
        LABELS,
        "0 to 12",
    ),
    "class": (CLASSIFIER, {}, IDS, spoiled(CLASSES, 3), "label.* 0 to 1"),
    "class, loss by name": (
        CLASSIFIER,
        {"loss": "sparse_categorical_crossentropy"},
        IDS,
        spoiled(CLASSES, 3),
        "label.* 0 to 1",
    ),
    "binary label": (CLASSIFIER, {"num_classes": 1}, IDS, spoiled(CLASSES, 2), "from 0 to 1"),
    "NaN label": (
        CLASSIFIER,
        {"num_classes": 1, "loss": "mse"},
        IDS,
        spoiled(normal(12), np.nan),
        "NaN",
    ),
}


@pytest.mark.parametrize("kind, options, x, y, message", BAD.values(), ids=BAD)
def test_each_kind_of_bad_batch(kind, options, x, y, message):
    model = small_model(kind, **options)
    before = model.get_weights()
    for method in (model.train_on_batch, model.test_on_batch):
        with pytest.raises(ValueError, match=message):
            method(x, y)
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, verbose=0)
    same_weights(model, before)


def test_nan_in_sample_weights_or_in_the_vectors_of_a_front():
    front = keras.Sequential([keras.Input((4, 3)), keras.layers.Dense(8)])
    model, x = small_model(CLASSIFIER, embedding=front), normal(12, 4, 3)
    with pytest.raises(ValueError, match="NaN or infinity in `inputs`"):
        model.fit(spoiled(x, np.inf), CLASSES, verbose=0)
    with pytest.raises(ValueError, match="NaN or infinity in `sample_weight`"):
        model.fit(x, CLASSES, sample_weight=spoiled(np.ones(12), np.nan), verbose=0)


def test_padding_may_overhang_the_table_and_have_any_label():
    model, ids = small_model(**SHORT), IDS * [1, 1, 1, 0]
    loss = model.evaluate(ids, np.where(ids, LABELS, 99), verbose=0)
    close(loss, model.evaluate(ids[:, :3], LABELS[:, :3], verbose=0))


def test_a_subclass_that_only_wraps_the_steps_is_checked_too():
    class Mine(LM):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    with pytest.raises(ValueError, match="Received: 12"):
        small_model(Mine).fit(spoiled(IDS, 12), LABELS, verbose=0)


@pytest.mark.parametrize("method", ["fit", "predict", "predict_on_batch", "__call__"])
def test_64_bit_numbers_are_not_narrowed_unseen(method):
    model, ids = small_model(), IDS.astype("int64")
    labels = [LABELS] * (method == "fit")
    with pytest.raises(ValueError, match="4294967301"):
        getattr(model, method)(spoiled(ids, 2**32 + 5), *labels)
    times = {"token_ids": ids, "positions": 1.7e9 + 0.5 + np.tile([0.0, 1, 4, 6], (12, 1))}
    with pytest.raises(ValueError, match="Subtract an origin"):
        getattr(model, method)(times, *labels)


@pytest.mark.once
def test_whole_float64_timestamps_act_by_their_differences():
    model, steps = small_model(), np.tile([0.0, 1, 4, 6], (12, 1))
    found = model.predict({"token_ids": IDS, "positions": 1.7e9 + steps}, verbose=0)
    close(found, model({"token_ids": IDS, "positions": steps}), 1e-4)
    with pytest.raises(ValueError, match="Subtract an origin"):
        model.evaluate(Batches(({"token_ids": IDS, "positions": 1.7e9 + steps}, LABELS)), verbose=0)
