"""The hooks `transform_scores` and `value_bias`, against float64 formulas."""

import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.layers.attention import kernel
from tests import reference
from tests.generation.tools import varied
from tests.helpers import array, built, close, gradients, normal
from tests.schemes import Relative


@pytest.fixture(autouse=True)
def formula(monkeypatch):
    """Makes the NumPy reference follow `Relative`."""

    def attention(layer, x, source, allowed=True, scheme=None, bias=None):
        q, k, v = (
            np.einsum("lw,whd->hld", x, reference.value(dense.kernel))
            + reference.value(dense.bias)[:, None]
            for dense in (layer.query_dense, layer.key_dense, layer.value_dense)
        )
        for_keys, for_values = reference.value(scheme.vectors)
        distances = (np.arange(len(x))[:, None] - np.arange(len(x))) / 4
        scores = 3 * np.tanh(q @ k.swapaxes(1, 2) / 2 / 3) + (q @ for_keys)[..., None] * distances
        weights = np.exp(reference.log_softmax(np.where(allowed, scores, -np.inf)))
        attended = weights @ v + (weights * distances).sum(-1, keepdims=True) * for_values
        outputs = np.einsum("hld,hdw->lw", attended, reference.value(layer.output_dense.kernel))
        return outputs + reference.value(layer.output_dense.bias)

    monkeypatch.setattr(reference, "attention", attention)


X, MASK = normal(2, 9, 8), np.arange(9) >= np.array([[0], [2]])


@pytest.mark.parametrize("kind", [pe.layers.TransformerEncoder, pe.layers.TransformerDecoder])
def test_whole_and_blockwise_attention(kind, monkeypatch):
    block = built(kind(16, 2, position=Relative(), num_key_value_heads=1), X.shape)
    masks = {
        "padding_mask" if kind is pe.layers.TransformerEncoder else "decoder_padding_mask": MASK
    }

    def loss(x):
        return ops.sum(ops.multiply(block(x, **masks), normal(2, 9, 8, seed=1) * MASK[..., None]))

    found = []
    for size in (None, 5):
        monkeypatch.setattr(kernel, "_block_size", lambda *_, size=size: size)
        for x, y, real in zip(X, array(block(X, **masks)), MASK, strict=True):
            close(y[real], reference.block(block, x[real]))
        found.append(gradients(block, loss, X))
    for whole, blockwise in zip(*found, strict=True):
        close(blockwise, whole, 1e-4)


def test_a_stacked_cache():
    block = built(pe.layers.TransformerDecoder(16, 2, position=Relative()), X.shape)
    expected, cache = np.stack([reference.block(block, x) for x in X]), ops.zeros((2, 2, 9, 2, 4))
    for start in (0, 3, 6):
        y, cache = block(
            X[:, start : start + 3],
            self_attention_cache=cache,
            self_attention_cache_update_index=start,
        )
        close(y, expected[:, start : start + 3])


def test_beam_search():
    model, prompts = varied(pe.models.CausalLM, position=Relative()), [[1, 5, 6], [4]]
    tokens, scores = model.generate(prompts, 4, 3, end_token_id=None, return_scores=True)
    rows = zip(prompts, tokens, strict=True)
    close(scores, [reference.score(model, *row) / 4 for row in rows], 1e-4)
