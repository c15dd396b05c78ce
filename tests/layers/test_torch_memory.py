"""The paths that torch takes on a CPU to spare memory give what its own operations give."""

import numpy as np
import pytest
import torch

import keras_pe as pe
from keras_pe import backend
from keras_pe.layers.attention import kernel
from tests.helpers import BACKEND, built, close, normal

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="these paths are torch's")


def leaves(*shapes):
    return [torch.tensor(normal(*s, seed=i), requires_grad=True) for i, s in enumerate(shapes)]


def test_large_products_and_their_loss():
    x, kernel, bias = inputs = leaves((2, 150, 4), (4, 4000), (4000,))
    labels = torch.tensor(np.random.default_rng(0).integers(0, 4000, (2, 150)))
    weights = torch.tensor(normal(2, 150))
    actual = backend.cross_entropy(backend.linear(x, kernel, bias), labels, 0.1)
    expected = torch.nn.functional.cross_entropy(
        (x @ kernel + bias).transpose(1, 2), labels, label_smoothing=0.1, reduction="none"
    )
    close(actual, expected, 1e-4)
    gradients = (torch.autograd.grad(loss, inputs, weights) for loss in (actual, expected))
    for ours, theirs in zip(*gradients, strict=True):
        close(ours, theirs, 1e-3)


def test_large_products_under_vmap_and_autocast():
    x, kernels = leaves((300, 4), (2, 4, 4000))
    close(torch.vmap(lambda kernel: backend.linear(x, kernel))(kernels), x @ kernels)
    with torch.autocast("cpu"):
        assert torch.equal(backend.linear(x, kernels[0]), x @ kernels[0])


def test_second_derivatives_of_attention_in_blocks(monkeypatch):
    layer = built(pe.layers.TransformerDecoder(8, 2, position="relative"), (2, 11, 8))

    def penalty_gradients():
        [x] = leaves((2, 11, 8))
        [first] = torch.autograd.grad(layer(x)[..., 0].sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, layer.position.embeddings.value])

    whole = penalty_gradients()
    monkeypatch.setattr(kernel, "CPU_BLOCK", 1)
    monkeypatch.setattr(kernel, "MIN_BLOCK_QUERIES", 3)
    for actual, expected in zip(penalty_gradients(), whole, strict=True):
        close(actual, expected, 1e-3)


def test_writing_to_position_vectors_leaves_the_table_alone():
    layer = built(pe.layers.PositionEmbedding(4), (1, 4, 8))
    [before] = (table.copy() for table in layer.get_weights())
    with torch.no_grad():
        layer(normal(1, 4, 8)).add_(1)
    close(layer.get_weights()[0], before, 0)


def test_blocks_train_a_scheme_that_holds_a_torch_module(monkeypatch):
    class Learnt(pe.layers.PositionScheme):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 2, bias=False)

        def score_bias(self, query_positions, key_positions, num_heads):
            distance = (query_positions[:, :, None] - key_positions[:, None]).abs().float()
            return self.linear(distance[..., None] / 8).permute(0, 3, 1, 2)

    scheme = Learnt()
    layer, x = pe.layers.TransformerEncoder(8, 2, position=scheme), normal(2, 11, 8)
    layer(x)

    def gradient():
        return torch.autograd.grad(layer(x)[..., 0].sum(), scheme.linear.module.weight)[0]

    whole = gradient()
    monkeypatch.setattr(kernel, "CPU_BLOCK", 1)
    monkeypatch.setattr(kernel, "MIN_BLOCK_QUERIES", 3)
    assert whole.abs().min() > 1e-3
    close(gradient(), whole, 1e-4)
