"""Losses and metrics read the models' logits as logits, and count only the steps that count."""

import keras
import numpy as np
import pytest
from keras import losses, metrics

import keras_pe as pe
from tests.helpers import SIZE, array, close, normal, randomize
from tests.reference import log_softmax

IDS = np.array([[1, 8, 3, 5], [1, 9, 4, 0], [1, 7, 0, 0], [1, 3, 3, 6]], "int32")
LABELS = np.array([[8, 3, 5, 2], [9, 4, 2, 0], [7, 2, 0, 0], [3, 3, 6, 2]], "int32")
REAL = IDS > 0
TEXTS = np.random.default_rng(0).integers(1, 12, (16, 3)).astype("int32")
YES = (np.arange(16) % 3 == 0).astype("int32")


@pytest.fixture(scope="module")
def lm():
    return randomize(pe.models.CausalLM(**SIZE, position=None))


def classifier(num_classes):
    """Its logits lie on both sides of 0, and some between 0 and 0.5."""
    model = randomize(pe.models.SequenceClassifier(**SIZE, dropout=0, num_classes=num_classes))
    model.head.bias.assign(array(model.head.bias) - array(model(TEXTS)).mean(0))
    return model


def scores(model, x, y, loss=None, batch_size=2, sample_weight=None, **options):
    model.compile("sgd", loss, **{"run_eagerly": True, **options})
    return model.evaluate(x, y, batch_size, 0, sample_weight, return_dict=True)


def token_losses(model, labels=LABELS):
    steps = log_softmax(array(model(IDS)))
    return -np.take_along_axis(steps, np.clip(labels, 0, 11)[..., None], -1)[..., 0]


def sigmoid(x):
    return 1 / (1 + np.exp(-array(x)))


def binary_loss(p, y):
    return -np.log(np.where(y, p, 1 - p)).mean()


@pytest.mark.parametrize(
    "loss",
    [
        "SparseCategoricalCrossentropy",
        "sparse_categorical_crossentropy",
        "crossentropy",
        losses.SparseCategoricalCrossentropy,
        losses.sparse_categorical_crossentropy,
        ["SparseCategoricalCrossentropy"],
        losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
    ids=str,
)
def test_every_spelling_of_cross_entropy_reads_logits(lm, loss):
    close(scores(lm, IDS, LABELS, loss)["loss"], token_losses(lm)[REAL].mean())


@pytest.mark.parametrize(
    "loss",
    ["categorical_crossentropy", "CategoricalCrossentropy", "kld", "KLDivergence"],
)
@pytest.mark.once
def test_one_hot_labels(lm, loss):
    found = scores(lm, IDS, np.eye(12, dtype="float32")[LABELS], loss, metrics=["accuracy"])
    close(found["loss"], token_losses(lm)[REAL].mean(), 1e-4)
    close(found["accuracy"], (array(lm(IDS)).argmax(-1) == LABELS)[REAL].mean())


@pytest.mark.parametrize("kind", [losses.SparseCategoricalCrossentropy, losses.BinaryCrossentropy])
def test_a_loss_object_that_expects_probabilities_is_refused(lm, kind):
    with pytest.raises(ValueError, match="from_logits=True"):
        lm.compile("adam", kind())


@pytest.mark.parametrize("run_eagerly", [True, False])
def test_cross_entropy_as_a_metric_equals_the_loss(lm, run_eagerly):
    given = [
        "sparse_categorical_crossentropy",
        metrics.SparseCategoricalCrossentropy(name="object"),
        metrics.SparseCategoricalCrossentropy(name="on_logits", from_logits=True),
        losses.SparseCategoricalCrossentropy(name="loss_object"),
        pe.training.TokenCrossEntropy(),
    ]
    found = scores(lm, IDS, LABELS, metrics=given, run_eagerly=run_eagerly)
    close(list(found.values()), [token_losses(lm)[REAL].mean()] * 6)


@pytest.mark.once
def test_ranks_and_weighted_metrics(lm):
    weights, ranks = np.array([1.0, 2, 0.5, 3]), array(lm(IDS)).argsort(-1)
    found = scores(
        lm,
        IDS,
        LABELS,
        sample_weight=weights,
        metrics=[metrics.SparseTopKCategoricalAccuracy(6, name="top")],
        weighted_metrics=["sparse_categorical_crossentropy"],
    )
    close(found["top"], (ranks[..., -6:] == LABELS[..., None]).any(-1)[REAL].mean())
    expected = np.average(token_losses(lm), weights=weights[:, None] * REAL)
    close(found["sparse_categorical_crossentropy"], expected)


def test_a_users_own_loss_and_metric_get_the_logits_and_the_mask(lm):
    def first_logit(labels, logits):
        return logits[..., 0]

    found = scores(lm, IDS, LABELS, first_logit, metrics=[first_logit])
    close(list(found.values()), [array(lm(IDS))[..., 0][REAL].mean()] * 2)


@pytest.mark.parametrize("loss", [None, "SparseCategoricalCrossentropy"])
@pytest.mark.parametrize("run_eagerly", [True, False])
def test_labels_of_minus_100_do_not_count(lm, loss, run_eagerly):
    labels = np.where(REAL, LABELS, -100)
    labels[0, :2] = labels[2:] = -100  # The second batch has no label at all.
    found = scores(lm, IDS, labels, loss, metrics=["accuracy"], run_eagerly=run_eagerly)
    close(found["loss"], token_losses(lm)[labels >= 0].mean())
    close(found["accuracy"], (array(lm(IDS)).argmax(-1) == labels)[labels >= 0].mean())


def test_a_batch_with_no_label_that_counts_changes_nothing():
    model = pe.models.CausalLM(**SIZE)
    before = model.get_weights()
    model.compile("sgd")
    assert model.train_on_batch(IDS, np.full_like(IDS, -100)) == 0
    for weight, value in zip(model.weights, before, strict=True):
        close(weight, value, 0)


@pytest.mark.parametrize("ignored", [3, -1, 255])
def test_ignore_class_gives_the_mean_over_all_batches(lm, ignored):
    labels = np.where(LABELS == 3, ignored, LABELS)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=ignored)
    close(scores(lm, IDS, labels, loss)["loss"], token_losses(lm)[REAL & (LABELS != 3)].mean())


def test_token_cross_entropy_alone_skips_minus_100():
    logits, labels = normal(1, 4, 9), np.array([[-100, -100, 7, 2]])
    expected = -log_softmax(logits)[0, [2, 3], [7, 2]].mean()
    close(pe.training.TokenCrossEntropy()(labels, logits), expected)


@pytest.mark.once
def test_a_classifier_skips_rows_labelled_minus_100():
    model, labels = classifier(2), np.where(np.arange(16) < 5, -100, YES)
    expected = -log_softmax(array(model(TEXTS)))[np.arange(16), YES][5:].mean()
    close(scores(model, TEXTS, labels)["loss"], expected)


@pytest.mark.parametrize("loss", [None, "bce", "BinaryCrossentropy", losses.binary_crossentropy])
@pytest.mark.parametrize("shape", [(16,), (16, 1)])
def test_one_logit_for_binary_labels(loss, shape):
    model = classifier(1)
    p = sigmoid(model(TEXTS))[:, 0]
    found = scores(
        model, TEXTS, YES.reshape(shape), loss, 8, metrics=["accuracy", metrics.Accuracy("same")]
    )
    close(found["loss"], binary_loss(p, YES))
    close([found["accuracy"], found["same"]], [((p > 0.5) == YES).mean()] * 2)


def binary_metrics():
    return [
        metrics.BinaryAccuracy(),
        metrics.BinaryCrossentropy(),
        metrics.Precision(name="precision"),
        metrics.Recall(thresholds=0.6, name="recall"),
        metrics.AUC(name="auc"),
        metrics.TruePositives(name="hits"),
        metrics.PrecisionAtRecall(0.5, name="at_recall"),
        metrics.F1Score(threshold=0.5, average="micro"),
        metrics.BinaryIoU(name="iou"),
    ]


@pytest.mark.parametrize("width, shape", [(1, (16,)), (1, (16, 1)), (3, (16, 3))])
@pytest.mark.once
def test_binary_metrics_see_probabilities(width, shape):
    model, labels = classifier(width), (normal(16, width) > 0).astype("float32")
    given = [*binary_metrics(), "accuracy", metrics.AUC(from_logits=True, name="auc_on_logits")]
    found = scores(model, TEXTS, labels.reshape(shape), "bce", 16, metrics=given)
    p = sigmoid(model(TEXTS))
    for metric in binary_metrics():
        close(found[metric.name], metric(labels, p))
    close(found["accuracy"], ((p > 0.5) == labels).mean())
    close(found["auc_on_logits"], found["auc"])


@pytest.mark.once
def test_a_threshold_of_zero_is_meant_for_logits():
    model = classifier(1)
    found = scores(model, TEXTS, YES, metrics=[metrics.BinaryAccuracy(threshold=0.0)])
    close(found["binary_accuracy"], ((array(model(TEXTS))[:, 0] > 0) == YES).mean())


def class_metrics():
    return [
        metrics.CategoricalCrossentropy(),
        metrics.KLDivergence(),
        metrics.AUC(multi_label=True, num_labels=3, name="auc"),
        metrics.Precision(class_id=1, name="precision"),
        metrics.Recall(top_k=2, class_id=0, name="recall"),
        metrics.F1Score(average="macro"),
        metrics.OneHotMeanIoU(3, name="iou"),
    ]


@pytest.mark.parametrize("loss", ["categorical_crossentropy", None])
@pytest.mark.once
def test_metrics_of_several_classes_see_probabilities_and_one_hot_labels(loss):
    model, labels = classifier(3), np.arange(16) % 3
    one_hot, p = np.eye(3, dtype="float32")[labels], np.exp(log_softmax(array(model(TEXTS))))
    given = class_metrics()
    found = scores(model, TEXTS, labels if loss is None else one_hot, loss, 16, metrics=given)
    for metric in class_metrics():
        close(found[metric.name], metric(one_hot, p.astype("float32")))


@pytest.mark.parametrize("metric", ["auc", "precision", "binary_accuracy"])
@pytest.mark.once
def test_a_binary_metric_refuses_two_logits_for_one_label(metric):
    with pytest.raises(Exception, match="num_classes=1"):  # Keras wraps the ValueError.
        scores(classifier(2), TEXTS, YES, batch_size=2, metrics=[metric])


@pytest.mark.once
def test_mean_iou_of_class_numbers():
    model, labels = classifier(3), np.arange(16) % 3
    given = [metrics.MeanIoU(3, sparse_y_pred=False, name="dense"), metrics.MeanIoU(3, name="iou")]
    found = scores(model, TEXTS, labels, metrics=[*given, metrics.Accuracy()])
    best = array(model(TEXTS)).argmax(-1)
    close([found["dense"], found["iou"]], [array(metrics.MeanIoU(3)(labels, best))] * 2)
    close(found["accuracy"], (best == labels).mean())


@pytest.mark.once
def test_one_logit_for_regression():
    model, values = classifier(1), 5 * normal(16)
    errors = array(model(TEXTS))[:, 0] - values
    found = scores(model, TEXTS, values, "mse", metrics=["mae", metrics.R2Score(name="r2")])
    close(found["loss"], np.square(errors).mean())
    close(found["mae"], np.abs(errors).mean())
    close(found["r2"], 1 - np.square(errors).mean() / values.var())


def test_one_logit_refuses_a_loss_over_classes():
    with pytest.raises(ValueError, match="single logit"):
        classifier(1).compile("adam", "sparse_categorical_crossentropy")


@pytest.mark.once
def test_a_loss_given_by_name_learns_and_survives_saving(tmp_path):
    model = pe.models.CausalLM(**SIZE)
    given = ["accuracy", "sparse_categorical_crossentropy"]
    model.compile(keras.optimizers.Adam(0.05), "SparseCategoricalCrossentropy", metrics=given)
    assert model.fit(IDS, LABELS, epochs=30, verbose=0).history["accuracy"][-1] > 0.6
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loss, _, metric = loaded.evaluate(IDS, LABELS, verbose=0)
    close([loss, metric], [token_losses(model)[REAL].mean()] * 2, 1e-4)


def test_a_start_id_that_is_the_pad_id():
    ids = {"pad_token_id": 0, "start_token_id": 0, "end_token_id": 1}
    model = randomize(pe.models.Seq2SeqTransformer(**SIZE, **ids))
    unpadded = randomize(pe.models.Seq2SeqTransformer(**SIZE, **ids | {"pad_token_id": None}))
    source, expected = np.array([[5, 6, 7]]), []
    targets, labels = np.array([[0, 8, 9, 0], [0, 0, 0, 0]]), np.array([[8, 9, 1, 0], [1, 0, 0, 0]])
    for row, length in enumerate((3, 1)):
        alone = {"encoder_token_ids": source, "decoder_token_ids": targets[row : row + 1, :length]}
        steps = log_softmax(array(unpadded(alone)))[0]
        expected += list(-steps[np.arange(length), labels[row, :length]])
    x = {"encoder_token_ids": source.repeat(2, 0), "decoder_token_ids": targets}
    close(scores(model, x, labels)["loss"], np.mean(expected))


@pytest.mark.once
def test_class_weight_weighs_classes_and_is_refused_for_tokens(lm):
    model = classifier(2)
    terms = -log_softmax(array(model(TEXTS)))[np.arange(16), YES] * np.where(YES, 3, 1)
    model.compile("sgd", run_eagerly=True)
    close(model.train_on_batch(TEXTS, YES, class_weight={0: 1, 1: 3}), terms.mean())
    with pytest.raises(ValueError, match="sample_weight"):
        lm.fit(IDS, LABELS, class_weight={2: 3.0})
