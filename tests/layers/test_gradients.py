"""Gradients are right under rematerialization, quantization and torch's transforms."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.layers.embeddings.reversible_embedding import ReversibleEmbedding
from tests.helpers import (
    BACKEND,
    SIZE,
    array,
    built,
    close,
    differ,
    gradients,
    normal,
    once,
    randomize,
    run,
)

IDS = np.array([[1, 8, 3, 5, 7, 2], [1, 9, 4, 2, 0, 0]], "int32")
LABELS = np.roll(IDS, -1, 1)
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="These are torch's transforms.")


def own_model(dropout):
    ids = keras.Input((6,), dtype="int32")
    x = pe.layers.TokenAndPositionEmbedding(12, 6, 8, mask_zero=True)(ids)
    return keras.Model(ids, pe.layers.TransformerStack(1, 16, 2, dropout=dropout)(x))


def trains_alike_under_remat(make, labels, tolerance=1e-4):
    found = []
    for scope in (keras.RematScope("full"), nullcontext()):
        keras.utils.set_random_seed(0)
        with scope:
            model = randomize(make())
        model.compile(keras.optimizers.SGD(0.1), pe.training.TokenCrossEntropy())
        model.fit(IDS, labels, epochs=2, shuffle=False, verbose=0)
        found.append(model.get_weights())
    for actual, expected in zip(*found, strict=True):
        close(actual, expected, tolerance)


def test_a_reference_model_made_under_remat_trains_as_without():
    trains_alike_under_remat(lambda: pe.models.CausalLM(**SIZE, dropout=0.3), LABELS)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_model_that_keras_recomputes_whole_is_right_or_refused(dropout):
    works = BACKEND == "torch" or (BACKEND == "jax" and not dropout)
    with nullcontext() if works else pytest.raises(Exception, match=r"custom_gradient|tracer"):
        trains_alike_under_remat(lambda: own_model(dropout), np.where(IDS, LABELS % 8, -100))


def test_a_recomputed_stack_hands_on_an_explicit_mask():
    with keras.RematScope("full"):
        stack = built(pe.layers.TransformerStack(1, 16, 2), (2, 6, 8))
    x, pool = normal(2, 6, 8), keras.layers.GlobalAveragePooling1D()
    found = run(lambda x, real: pool(stack(x, real)), x, IDS > 0, compile_it=BACKEND != "torch")
    close(found[1], array(stack(x[1:, :4]))[0].mean(0))


@pytest.mark.once
def test_lora_in_mixed_precision_under_remat():
    def make():
        keras.config.set_dtype_policy("mixed_bfloat16")
        model = pe.models.SequenceClassifier(**SIZE)
        pe.layers.enable_lora(model, 2)
        return model

    trains_alike_under_remat(make, np.array([0, 1]), 1e-2)


@pytest.mark.parametrize(
    "scope",
    [
        {"mode": "full"},
        once({"mode": "activations"}),
        once({"mode": "larger_than", "output_size_threshold": 8}),
        once({"mode": "list_of_layers", "layer_names": ["block"]}),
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


@pytest.mark.parametrize("mode", ["int8", once("int4")])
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
    for through in (lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x)):
        keras.utils.set_random_seed(0)
        block = built(pe.layers.TransformerEncoder(16, 2, 0.3), (2, 6, 8))

        def loss(x, block=block, through=through):
            return (through(lambda x: block(x, training=True), x) ** 2).sum()

        found.append([gradients(block, loss, normal(2, 6, 8))[0] for _ in range(2)])
    close(*found)
    differ(*found[0])
