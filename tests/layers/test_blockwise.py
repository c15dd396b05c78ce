"""Attention in blocks of queries equals attention all at once."""

import numpy as np
import pytest
from keras import ops

from keras_pe import backend, layers
from keras_pe.layers.attention import kernel
from tests.helpers import BACKEND, array, built, close, gradients, normal, run

LENGTH = 11
PADDING = np.array([[0, 0, 0] + [1] * 8, [1] * 9 + [0, 0]], bool)
SEGMENTS = np.array([[1] * 5 + [2] * 6] * 2)
CASES = {
    "encoder": (
        layers.TransformerEncoder,
        {"position": "relative", "num_key_value_heads": 1},
        {"padding_mask": PADDING, "attention_mask": normal(2, LENGTH, LENGTH) > -1},
    ),
    "decoder": (
        layers.TransformerDecoder,
        {"position": "rotary", "sliding_window": 4},
        {"decoder_padding_mask": PADDING, "segment_ids": SEGMENTS},
    ),
    "frozen": (
        layers.TransformerEncoder,
        {"position": layers.RelativePositionBias(trainable=False)},
        {},
    ),
    "cross": (
        layers.TransformerDecoder,
        {},
        {
            "encoder_sequence": normal(2, LENGTH, 8, seed=2),
            "encoder_padding_mask": PADDING,
            "self_attention_cache": np.zeros((2, 2, 13, 2, 4), "float32"),
            "self_attention_cache_update_index": 1,
            "cross_attention_cache": np.zeros((2, 2, LENGTH, 2, 4), "float32"),
            "cross_attention_cache_update_index": 0,
        },
    ),
    "dropout": (
        layers.TransformerDecoder,
        {"position": "alibi", "attention_dropout": 0.3},
        {"training": True},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(case, monkeypatch):
    kind, options, call = CASES[case]
    shapes = [(2, LENGTH, 8)] * (2 if case == "cross" else 1)
    layer, x = built(kind(8, 2, **options), *shapes), normal(2, LENGTH, 8)
    weights = normal(2, LENGTH, 8, seed=1)
    seeds = [(v, array(v).copy()) for v in layer.variables if "seed" in v.name]

    def forward(x):
        learnt = {"attention_bias": x[:, None, None, :, 0], "positions": x[:, :, 1]}
        for variable, state in seeds:
            variable.assign(state)
        outputs = layer(x, **call, **(learnt if case == "dropout" else {}))
        return outputs[0] if case == "cross" else outputs

    def results():
        return gradients(layer, lambda x: ops.sum(ops.multiply(forward(x), weights)), x)

    whole, calls, mapped = results(), [], backend.map_recomputed
    monkeypatch.setattr(kernel, "CPU_BLOCK", 1)
    monkeypatch.setattr(kernel, "MIN_BLOCK_QUERIES", 3)
    monkeypatch.setattr(backend, "map_recomputed", lambda *a: calls.append(1) or mapped(*a))
    for actual, expected in zip(results(), whole, strict=True):
        close(actual, expected, 1e-4)
    assert calls
    if not seeds:
        close(
            run(forward, x, compile_it=BACKEND != "torch" or case == "frozen"),
            layer(x, **call, return_attention_scores=True)[0],
        )


def test_the_fused_kernel_equals_plain_products(monkeypatch):
    if BACKEND == "tensorflow":
        pytest.skip("TensorFlow has no fused kernel")
    layer = built(layers.TransformerDecoder(8, 2, num_key_value_heads=1), (2, LENGTH, 8))
    monkeypatch.setattr(backend, "has_fused_attention", lambda _: True)
    for mask in (None, PADDING):

        def both(x, mask=mask):
            scored = layer(x, decoder_padding_mask=mask, return_attention_scores=True)
            return layer(x, decoder_padding_mask=mask), scored[0]

        close(*run(both, normal(2, LENGTH, 8)))
