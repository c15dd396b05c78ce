"""64-bit numbers that 32 bits cannot hold give the right result or an error."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests.helpers import built, close, normal

STEPS, X = np.array([0.0, 1, 4]), normal(1, 3, 8)
RELATIVE = {
    "rotary block": lambda: built(layers.TransformerEncoder(16, 2, position="rotary"), X.shape),
    "alibi block": lambda: built(layers.TransformerDecoder(16, 2, position="alibi"), X.shape),
    "stack": lambda: built(layers.TransformerStack(1, 16, 2, position="rotary"), X.shape),
}
ALL = {**RELATIVE, "rotary": layers.RotaryEmbedding, "sine": layers.AddPositions}


@pytest.mark.parametrize("make", RELATIVE.values(), ids=RELATIVE)
def test_whole_timestamps_act_by_their_differences(make):
    layer = make()
    close(layer(X, positions=1.7e9 + STEPS), layer(X, positions=STEPS), 1e-4)


def test_whole_timestamps_in_alibi_alone():
    layer, scores = layers.AlibiBias(symmetric=True), normal(1, 2, 3, 3)
    close(layer(scores, positions=1.7e9 + STEPS), layer(scores, positions=STEPS))


@pytest.mark.parametrize("make", ALL.values(), ids=ALL)
def test_positions_that_cannot_be_kept_are_refused(make):
    layer = make()
    for positions in (
        1.7e9 + STEPS / 2,
        (1.7e9 + STEPS / 2).tolist(),
        (1.7e12 + STEPS).astype("int64"),
        ops.convert_to_tensor(1.7e9 + STEPS, "float32"),
    ):
        with pytest.raises(ValueError, match="Subtract an origin"):
            layer(X, positions=positions)
    with pytest.raises(ValueError, match="Subtract an origin"):
        layer(keras.Input((3, 8)), positions=keras.Input((3,), dtype="float64"))


def test_float32_timestamps_never_pass_a_compiled_model_unseen():
    x, positions = keras.Input((3, 8)), keras.Input((3,))
    model = keras.Model([x, positions], RELATIVE["rotary block"]()(x, positions=positions))
    try:
        assert np.isnan(model.predict([X, 1.7e9 + STEPS[None]], verbose=0)).all()
    except ValueError as error:
        assert "Subtract an origin" in str(error)


def test_a_token_id_does_not_wrap_around():
    layer, ids = layers.TokenAndPositionEmbedding(12, 4, 8), np.array([[3, 2**32 + 5]])
    layer.build(ids.shape)
    for table in (layer, layer.token_embedding):
        with pytest.raises(ValueError, match="4294967301"):
            table(ids)
