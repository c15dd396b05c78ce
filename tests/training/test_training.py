import itertools

import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_pe as pe
from keras_pe.text.trainer.batches import PairBatches, Place
from keras_pe.text.trainer.devices import Devices
from keras_pe.text.trainer.pairs import TokenPairs
from keras_pe.text.trainer.schedule import Budget, learning_rate
from tests import reference
from tests.helpers import SIZE, array, built, close, gradients, normal, randomize


def random_pairs(count, longest):
    random = np.random.default_rng(0)

    def sentence():
        return random.integers(3, 12, random.integers(1, longest)).tolist()

    return [(sentence(), [1, *sentence(), 2]) for _ in range(count)]


def token_pairs(pairs):
    tokens = np.concatenate([side for pair in pairs for side in pair]).astype("int32")
    return TokenPairs.end_to_end(tokens, np.array([(len(a), len(b) - 1) for a, b in pairs]))


def test_block_muon_treats_attention_kernels_as_keras_treats_matrices():
    block = built(pe.layers.TransformerEncoder(4, 2), (1, 3, 8))
    attention = block._self_attention_layer
    kernels = [attention.query_dense.kernel, attention.output_dense.kernel]
    matrices = [keras.Variable(array(kernel).reshape(8, 8)) for kernel in kernels]
    for kind, variables in ((pe.training.BlockMuon, kernels), (keras.optimizers.Muon, matrices)):
        optimizer = kind(0.1)
        for step in range(2):
            gradients = [normal(*v.shape, seed=step) for v in variables]
            optimizer.apply([ops.convert_to_tensor(g) for g in gradients], variables)
    for kernel, matrix in zip(kernels, matrices, strict=True):
        close(array(kernel).reshape(8, 8), matrix, 1e-4)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_loss_matches_pytorch(smoothing):
    logits, labels = normal(2, 3, 7) * 30, np.array([[0, 6, 2], [1, 1, 5]])
    leaf, loss = torch.tensor(logits, requires_grad=True), pe.training.TokenCrossEntropy(smoothing)
    expected = torch.nn.functional.cross_entropy(
        leaf.transpose(1, 2), torch.tensor(labels), label_smoothing=smoothing
    )
    close(loss(labels, logits), expected.item())
    [gradient] = gradients(keras.layers.Layer(), lambda x: loss(labels, x), logits)
    close(gradient, torch.autograd.grad(expected, leaf)[0].numpy())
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


def pairs_in(batches):
    found = []
    for x, labels, _ in batches:
        source = x["encoder_token_ids"], x["encoder_segment_ids"]
        found += unpacked(source, (labels, x["decoder_segment_ids"]))
    return found


@pytest.mark.once
def test_an_epoch_holds_each_pair_once_in_one_shape_per_length_class(monkeypatch):
    monkeypatch.setattr("keras_pe.text.trainer.batches._POOL", 200)
    pairs = random_pairs(500, 20) + random_pairs(20, 120)
    batches = PairBatches(token_pairs(pairs), 256)
    stream = list(itertools.islice(batches.stream(0, Place()), 120))
    epochs = [[batch for batch, place in stream if place.epoch == n] for n in (0, 1)]
    for epoch in epochs:
        assert sorted(pairs_in(epoch)) == sorted((source, target[1:]) for source, target in pairs)
        assert len({batch.labels.shape for batch in epoch}) == 2
    assert pairs_in(epochs[0]) != pairs_in(epochs[1])
    for (_, place), (following, _) in itertools.pairwise(stream[:50]):
        np.testing.assert_equal(next(batches.stream(0, place))[0], following)


@pytest.mark.once
def test_processes_split_the_batches_of_one_device():
    pairs = token_pairs(random_pairs(100, 20))
    parts = [PairBatches(pairs, 128, Devices(4, 2, process)).once() for process in (0, 1)]
    for whole, *halves in zip(PairBatches(pairs, 128).once(), *parts, strict=True):
        assert len(whole.labels) == 5 and [len(half.labels) for half in halves] == [4, 4]
        assert sorted(pairs_in(halves)) == pairs_in([whole])
        assert {half.tokens for half in halves} == {np.count_nonzero(whole.labels)}


def test_a_packed_batch_has_the_loss_of_its_pairs():
    pairs, model = random_pairs(6, 6), randomize(pe.models.Seq2SeqTransformer(**SIZE))
    batches = PairBatches(token_pairs(pairs), 64)
    [(x, labels, _)] = batches.once()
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
