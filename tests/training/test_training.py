import os
import signal

import numpy as np
import pytest
import torch

import keras_pe as pe
from keras_pe.training.batches import PairBatches
from keras_pe.training.loop import train_model
from keras_pe.training.schedule import Budget, learning_rate
from tests import reference
from tests.helpers import SIZE, close, normal, randomize


def random_pairs(count, longest):
    random = np.random.default_rng(0)

    def sentence():
        return random.integers(3, 12, random.integers(1, longest)).tolist()

    return [(sentence(), [1, *sentence(), 2]) for _ in range(count)]


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_matches_pytorch(smoothing):
    logits, labels = normal(2, 3, 7) * 30, np.array([[0, 6, 2], [1, 1, 5]])
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits).transpose(1, 2), torch.tensor(labels), label_smoothing=smoothing
    )
    close(pe.training.TokenCrossEntropy(smoothing)(labels, logits), expected.item())
    with pytest.raises(ValueError, match=r"label.*Received: 7"):
        pe.training.TokenCrossEntropy()(labels + 1, logits)


def unpacked(*sides):
    return sorted(
        tuple(ids[row][segments[row] == segment].tolist() for ids, segments in sides)
        for row in range(len(sides[0][0]))
        for segment in range(1, sides[0][1][row].max() + 1)
    )


@pytest.mark.once
def test_packing_keeps_every_example_whole():
    pairs = random_pairs(2000, 15)
    sides = pe.training.pack(*zip(*pairs, strict=True), length=48)
    assert unpacked(*sides) == sorted(pairs)
    assert (sides[1][0] != 0).mean() > 0.85
    with pytest.raises(ValueError, match="`length` must be at least 16"):
        pe.training.pack(*zip(*pairs, strict=True), length=10)


@pytest.mark.once
def test_an_epoch_holds_each_pair_once_in_one_shape_per_length_class():
    pairs = random_pairs(500, 20) + random_pairs(20, 120)
    batches, found = list(PairBatches(pairs, 256).epoch(np.random.default_rng(0))), []
    for x, labels in batches:
        source = x["encoder_token_ids"], x["encoder_segment_ids"]
        found += unpacked(source, (labels, x["decoder_segment_ids"]))
    assert sorted(found) == sorted((source, target[1:]) for source, target in pairs)
    assert len({labels.shape for _, labels in batches}) == 2


def test_a_packed_batch_has_the_loss_of_its_pairs():
    pairs, model = random_pairs(6, 6), randomize(pe.models.Seq2SeqTransformer(**SIZE))
    batches = PairBatches(pairs, 64)
    [(x, labels)] = batches.epoch()
    assert x["decoder_segment_ids"].max() > 1
    model.compile()
    total = sum(reference.score(model, [1], target[1:], source) for source, target in pairs)
    close(model.test_on_batch(x, labels), -total / batches.target_tokens)


@pytest.mark.once
def test_the_schedule_fits_the_time_left_after_compiling():
    now = [40.0]
    budget, rates = Budget(10**6, deadline=140.0, clock=lambda: now[0]), []
    budget.advance()
    for now[0] in (45.0, 50.0, 95.0, 141.0):
        rates.append(learning_rate(budget.progress, 2.0))
    close(rates, [1, 2, 1, 0])


@pytest.mark.once
@pytest.mark.parametrize(
    "mishap, reason", [("interrupt", "interrupted at step 4"), ("nan", "was nan")]
)
def test_a_run_that_stops_keeps_its_best_weights(mishap, reason):
    model, batches = pe.models.Seq2SeqTransformer(**SIZE), PairBatches(random_pairs(6, 6), 64)
    losses = []

    def on_progress(progress):
        losses.append(progress.validation_loss)
        if progress.step == 3 and mishap == "interrupt":
            os.kill(os.getpid(), signal.SIGINT)
        elif progress.step == 3:
            model.weights[0].assign(model.weights[0] * np.nan)

    assert reason in train_model(
        model, batches, batches, Budget(10, None), 0.01, 0.0, 0, on_progress
    )
    close(model.test_on_batch(*next(batches.epoch())), min(losses))
