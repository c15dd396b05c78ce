"""Gradients are right under rematerialization, quantization and torch's transforms."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.layers.embeddings.reversible_embedding import ReversibleEmbedding
from tests.helpers import BACKEND, SIZE, array, built, close, differ, gradients, normal, randomize

IDS = np.array([[1, 8, 3, 5, 7, 2], [1, 9, 4, 2, 0, 0]], "int32")
LABELS = np.roll(IDS, -1, 1)
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="These are torch's transforms.")


def blocks():
    ids = keras.Input((6,), dtype="int32")
    x = pe.layers.TokenAndPositionEmbedding(12, 6, 8, mask_zero=True)(ids)
    x = pe.layers.TransformerEncoder(16, 2, dropout=0.3, position="relative")(x)
    return keras.Model(ids, x)


def language_model():
    return pe.models.CausalLM(**SIZE, dropout=0.3)


def weights_after_two_steps(make, scope, labels=LABELS % 8):
    keras.utils.set_random_seed(0)
    with scope:
        model = randomize(make())
    model.compile(keras.optimizers.SGD(0.1), pe.training.TokenCrossEntropy())
    model.fit(IDS, np.array(labels), epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize("make", [blocks, language_model])
def test_a_whole_model_made_under_remat_trains_as_without(make):
    expected = weights_after_two_steps(make, nullcontext())
    for actual, wanted in zip(
        weights_after_two_steps(make, keras.RematScope("full")), expected, strict=True
    ):
        close(actual, wanted)


def test_lora_in_mixed_precision_under_remat():
    def make():
        keras.config.set_dtype_policy("mixed_bfloat16")
        model = pe.models.SequenceClassifier(**SIZE)
        pe.layers.enable_lora(model, 2)
        return model

    found = [weights_after_two_steps(make, s, [0, 1]) for s in (keras.RematScope(), nullcontext())]
    for actual, wanted in zip(*found, strict=True):
        close(actual, wanted, 1e-2)


@pytest.mark.parametrize(
    "scope",
    [
        {"mode": "full"},
        {"mode": "activations"},
        {"mode": "larger_than", "output_size_threshold": 8},
        {"mode": "list_of_layers", "layer_names": ["block"]},
    ],
    ids=lambda scope: scope["mode"],
)
def test_each_mode_of_remat_gives_the_gradients_without_it(scope):
    found = []
    for context in (keras.RematScope(**scope), nullcontext()):
        keras.utils.set_random_seed(0)
        with context:
            block = built(pe.layers.TransformerEncoder(16, 2, 0.3, name="block"), (2, 6, 8))

        def loss(x, block=block):
            return ops.sum(block(x, IDS > 0, training=True) * ops.array(normal(2, 6, 8, seed=1)))

        found.append(gradients(block, loss, normal(2, 6, 8)))
    for actual, expected in zip(*found, strict=True):
        close(actual, expected)


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_gradient_through_a_quantized_head_is_that_of_its_table(mode, tied):
    table = built(ReversibleEmbedding(12, 8, tie_weights=tied), None)
    kernel = array(table.embeddings).T if tied else array(table.reverse_embeddings)
    keras.Sequential([keras.Input((1,), dtype="int32"), table]).quantize(mode)
    assert table.quantization_mode == mode
    upstream = normal(2, 3, 12, seed=1)
    [found, *_] = gradients(
        table, lambda x: ops.sum(table(x, reverse=True) * ops.array(upstream)), normal(2, 3, 8)
    )
    expected = upstream @ kernel.T
    assert np.abs(found - expected).max() < (0.02 if mode == "int8" else 0.2) * expected.max()


def test_lora_learns_as_well_on_int8_as_on_floats():
    histories = []
    for quantized in (False, True):
        keras.utils.set_random_seed(0)
        model = pe.models.CausalLM(**SIZE)
        if quantized:
            model.quantize("int8")
        pe.layers.enable_lora(model, 2)
        for index, weight in enumerate(model.trainable_weights[::2]):
            weight.assign(0.3 * normal(*weight.shape, seed=index))
        model.compile(keras.optimizers.Adam(0.03))
        histories.append(model.fit(IDS, LABELS, epochs=20, verbose=0).history["loss"])
    in_floats, in_int8 = (losses[0] - losses[-1] for losses in histories)
    assert in_floats > 0.3 and in_int8 > 0.85 * in_floats


@on_torch
@pytest.mark.parametrize("position", ["rotary", "relative"])
def test_torch_transforms_at_600_tokens(position):
    import torch

    block = built(pe.layers.TransformerDecoder(16, 4, position=position), (1, 600, 8))
    x, direction = (torch.tensor(normal(1, 600, 8, seed=seed)) for seed in (0, 1))

    def loss(x):
        return (block(x) * direction).sum()

    expected = gradients(block, loss, x.clone())[0]
    close(torch.func.grad(loss)(x), expected, 1e-4)
    close(torch.func.jvp(loss, (x,), (direction,))[1], (expected * array(direction)).sum(), 1e-3)
    close(torch.vmap(block)(torch.stack([x, direction]))[1], block(direction), 1e-4)


@on_torch
def test_torchs_own_checkpoint_sees_the_same_dropout():
    from torch.utils.checkpoint import checkpoint

    found = []
    for run in (lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x)):
        keras.utils.set_random_seed(0)
        block = built(pe.layers.TransformerEncoder(16, 2, 0.3), (2, 6, 8))

        def loss(x, block=block, run=run):
            return (run(lambda x: block(x, training=True), x) ** 2).sum()

        found.append([gradients(block, loss, normal(2, 6, 8))[0] for _ in range(2)])
    close(*found)
    differ(*found[0])
