"""What every layer must do, whatever it computes."""

import json

import keras
import numpy as np
import pytest

from keras_pe import layers
from tests.helpers import BACKEND, TOLERANCE, array, close, normal, randomize, run

X, SCORES, IDS = normal(2, 6, 8), normal(2, 2, 6, 6), np.array([[3, 1, 4, 1, 5, 0]] * 2, "int32")
MODERN = {
    "num_key_value_heads": 1,
    "normalization": "rms",
    "gated": True,
    "use_bias": False,
    "sliding_window": 3,
    "position": "relative",
    "normalize_first": True,
    "activation": "silu",
}
CASES = [
    (layers.SinePositionEncoding, {"max_wavelength": 500, "layout": "concatenated"}, X),
    (layers.PositionEmbedding, {"sequence_length": 9}, X),
    (
        layers.TokenAndPositionEmbedding,
        {"vocabulary_size": 7, "sequence_length": 9, "embedding_dim": 8, "mask_zero": True},
        IDS,
    ),
    (layers.AddPositions, {"position": "learned", "max_length": 9, "scale": 2.0}, X),
    (
        layers.RotaryEmbedding,
        {"rope_type": "yarn", "scaling_factor": 2, "rotary_dim": 4, "pairing": "adjacent"},
        X,
    ),
    (layers.AlibiBias, {"alibi_bias_max": 4, "symmetric": True}, SCORES),
    (layers.RelativePositionBias, {"num_buckets": 8, "max_distance": 5}, SCORES),
    (layers.GridSinePositionEncoding, {"grid_shape": (2, 3)}, X),
    (layers.GridPositionEmbedding, {"grid_shape": (2, 3)}, X),
    (layers.GridRotaryEmbedding, {"grid_shape": (2, 3), "pairing": "adjacent"}, X),
    (layers.TransformerEncoder, {"intermediate_dim": 16, "num_heads": 2, "dropout": 0.1}, X),
    (
        layers.TransformerDecoder,
        {"intermediate_dim": 16, "num_heads": 2, "dropout": 0.1, **MODERN},
        X,
    ),
]
pytestmark = pytest.mark.parametrize("kind, options, x", CASES, ids=[c[0].__name__ for c in CASES])


def test_config_round_trip(kind, options, x):
    layer = kind(**options)
    layer(x)
    randomize(layer)
    twin = kind.from_config(json.loads(json.dumps(layer.get_config())))
    twin(x)
    twin.set_weights(layer.get_weights())
    close(twin(x), layer(x), 0)


def test_symbolic_compiled_trained_and_saved(kind, options, x, tmp_path):
    layer = kind(**options)
    shape = (2, None, None) if x is SCORES else (None, *x.shape[2:])
    inputs = keras.Input(shape, dtype=x.dtype)
    model = randomize(keras.Sequential([inputs, layer, keras.layers.Rescaling(1.0)]))
    expected = array(layer(x))
    assert all(a in (None, b) for a, b in zip(model.output_shape, expected.shape, strict=True))
    close(run(model, x), expected)
    if layer.weights:
        before = layer.get_weights()
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=BACKEND != "torch")
        model.fit(x, expected + normal(*expected.shape), verbose=0)
        assert not np.allclose(before[0], layer.get_weights()[0])
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(x), model(x), 0)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(kind, options, x, policy):
    full, half = kind(**options), kind(**options, dtype=policy)
    for layer in (full, half):
        layer(x)
        randomize(layer)
    output = half(x)
    assert keras.backend.standardize_dtype(output.dtype) == policy.removeprefix("mixed_")
    assert half(keras.Input(x.shape[1:], dtype=x.dtype)).dtype == policy.removeprefix("mixed_")
    assert all(weight.dtype == "float32" for weight in half.weights)
    close(output, full(x), TOLERANCE[policy])
