import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests import reference
from tests.helpers import array, built, close, eager_and_compiled, normal, run

HALF = {"mixed_bfloat16": 2**-8, "mixed_float16": 2**-11}  # Half a unit in the last place at 1.


@pytest.mark.parametrize("width", [1, 7, 16])
def test_sine_is_the_formula(width):
    layer, x = layers.SinePositionEncoding(500), np.zeros((2, 5, width), "float32")
    close(layer(x, start_index=3)[1], reference.sine(range(3, 8), width, 500), 1e-6)
    assert not layer.weights


def test_sine_positions_override_start_index():
    layer, x = layers.SinePositionEncoding(), np.zeros((2, 3, 8), "float32")
    rows = np.array([[4, 0, -9], [2.5, 70000.25, 1]], "float32")
    close(layer(x, start_index=50, positions=rows), reference.sine(rows, 8), 1e-5)
    close(layer(x, positions=np.array([4, 0, -9]))[1], reference.sine(rows[0], 8), 1e-5)


def test_concatenated_layout():
    table = reference.sine(range(5), 8)
    encoding = layers.SinePositionEncoding(layout="concatenated")(np.zeros((1, 5, 8)))
    close(encoding[0], np.concatenate([table[:, ::2], table[:, 1::2]], -1))


def test_sine_of_a_known_length_is_a_constant(monkeypatch):
    monkeypatch.setattr(ops, "sin", None)
    close(
        run(layers.SinePositionEncoding(), np.zeros((1, 5, 8), "float32"))[0],
        reference.sine(range(5), 8),
    )


@eager_and_compiled
@pytest.mark.parametrize("policy, start", [("mixed_bfloat16", 0), ("mixed_float16", 100_000)])
def test_sine_in_half_precision(policy, start, compile_it):
    layer, x = layers.SinePositionEncoding(dtype=policy), np.zeros((1, 4096, 32), "float32")
    expected = reference.sine(range(start, start + 4096), 32)
    traced = run(lambda x, i: layer(x, start_index=i), x, np.int32(start), compile_it=compile_it)
    for encoding in (array(layer(x, start_index=start))[0], array(traced)[0]):
        assert np.abs(encoding - expected).max() <= HALF[policy] / 2 + 1e-5
        assert len(np.unique(encoding, axis=0)) == 4096


@eager_and_compiled
def test_sine_at_long_positions(compile_it):
    positions = (np.array([[100_000], [1_000_000], [2**31 - 100]]) + np.arange(64)).astype("int32")
    layer, x = layers.SinePositionEncoding(), np.zeros((3, 64, 128), "float32")
    encoding = run(lambda x, p: layer(x, positions=p), x, positions, compile_it=compile_it)
    assert np.abs(array(encoding) - reference.sine(positions, 128)).max() < 1e-5


@eager_and_compiled
@pytest.mark.parametrize("policy", HALF)
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_rotary_and_alibi_in_half_precision(policy, dtype, compile_it):
    positions = np.arange(4096).astype(dtype)
    rotary, alibi = layers.RotaryEmbedding(dtype=policy), layers.AlibiBias(dtype=policy)
    turned, bias = run(
        lambda x, scores, p: (rotary(x, positions=p), alibi(scores, positions=p)),
        np.ones((1, 4096, 8), "float32"),
        np.zeros((1, 3, 1, 4096), "float32"),
        positions,
        compile_it=compile_it,
    )
    expected = reference.rotary(np.ones((4096, 8)), positions)
    assert np.abs(array(turned)[0] - expected).max() <= HALF[policy] + 1e-5
    exact = np.outer(reference.alibi_slopes(3), np.arange(-4095, 1)).astype("float32")
    close(bias[0, :, 0], ops.cast(exact, policy.removeprefix("mixed_")), 0)


def test_half_precision_positions_are_refused():
    with pytest.raises(ValueError, match=r"positions.*float16"):
        layers.SinePositionEncoding()(np.zeros((1, 3, 4)), positions=np.arange(3, dtype="float16"))


@pytest.mark.parametrize("position", ["rotary", "alibi"])
def test_far_positions_in_a_half_precision_block(position):
    layer = built(
        layers.TransformerEncoder(16, 2, position=position, dtype="mixed_bfloat16"), (1, 5, 8)
    )
    x = normal(1, 5, 8)
    close(layer(x, positions=np.arange(5, dtype="float32") + 100_001), layer(x), 0.1)


@eager_and_compiled
def test_very_negative_float16_scores_still_beat_the_mask(compile_it):
    layer = layers.TransformerEncoder(4, 1, kernel_initializer="zeros", dtype="mixed_float16")
    layer.build((1, 3, 4))
    _, weights = run(
        lambda x, mask, bias: layer(x, mask, attention_bias=bias, return_attention_scores=True),
        normal(1, 3, 4),
        np.array([[1, 1, 0]], "int32"),
        np.array([[[[-40, -50, -60]]]], "float16"),
        compile_it=compile_it,
    )
    close(weights[0, 0, 0], [1, 0, 0], 1e-3)


def test_a_float64_block_with_grouped_heads():
    options = {"num_key_value_heads": 2, "position": "alibi"}
    wide, usual = (
        built(layers.TransformerEncoder(16, 4, **options, dtype=dtype), (2, 5, 8))
        for dtype in ("float64", "float32")
    )
    close(wide(normal(2, 5, 8)), usual(normal(2, 5, 8)), 1e-4)
