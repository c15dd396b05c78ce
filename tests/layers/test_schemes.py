import keras
import numpy as np
import pytest

from keras_pe import layers
from tests import reference
from tests.helpers import array, built, close, differ, normal, randomize


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"start_index": 3}, [3, 4, 5, 6, 7]),
        ({"start_index": 3, "positions": np.array([9, 0, 1, 1, 2])}, [9, 0, 1, 1, 2]),
        ({"padding_mask": np.array([[0, 1, 0, 1, 0]]), "start_index": 2}, [2, 2, 2, 3, 3]),
        ({"segment_ids": np.array([[1, 1, 2, 2, 1]])}, [0, 1, 0, 1, 0]),
        (
            {
                "segment_ids": np.array([[4, 4, 4, 2, 2]]),
                "padding_mask": np.array([[0, 1, 1, 1, 1]]),
            },
            [0, 0, 1, 0, 1],
        ),
    ],
)
def test_resolve_positions(options, expected):
    assert array(layers.resolve_positions(5, **options)).tolist() == [expected]


def test_rotary_pairings_axes_and_partial_rotation():
    x = normal(1, 5, 8)
    expected = reference.rotary(x[0], range(2, 7))
    close(layers.RotaryEmbedding()(x, start_index=2)[0], expected)
    moved = layers.RotaryEmbedding(sequence_axis=2, feature_axis=1)(x.swapaxes(1, 2), start_index=2)
    close(moved[0], expected.T)
    adjacent = [0, 4, 1, 5, 2, 6, 3, 7]
    turned = layers.RotaryEmbedding(pairing="adjacent")(x[..., adjacent], start_index=2)
    close(turned[0], expected[:, adjacent])
    partly = array(layers.RotaryEmbedding(rotary_dim=4)(x))[0]
    close(partly, np.concatenate([reference.rotary(x[0, :, :4], range(5)), x[0, :, 4:]], -1))


@pytest.mark.parametrize(
    "scheme", [lambda: layers.AlibiBias(symmetric=True), layers.RelativePositionBias]
)
def test_biases_called_alone(scheme):
    scores = normal(1, 3, 20, 20)
    layer = built(scheme(), scores.shape)
    expected = scores[0] + np.stack([reference.score_bias(layer, head, 3, 20) for head in range(3)])
    close(layer(scores)[0], expected)
    close(layer(scores[:, :, -2:])[0], expected[:, -2:])


def test_a_shared_bias_stays_shared_in_nested_models(tmp_path):
    shared, inputs = layers.RelativePositionBias(), keras.Input((None, 8))
    inner = keras.Sequential(
        [keras.Input((None, 8)), layers.TransformerEncoder(16, 2, position=shared)]
    )
    model = keras.Model(inputs, layers.TransformerDecoder(16, 2, position=shared)(inner(inputs)))
    randomize(model).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[1].layers[0].position is loaded.layers[2].position
    close(loaded(normal(1, 5, 8)), model(normal(1, 5, 8)), 0)


@pytest.mark.parametrize("grid", [(2, 3), (2, 3, 2)])
def test_grid_schemes_treat_each_axis_as_a_sequence(grid):
    x, share = normal(1, *grid, 12), 12 // len(grid)
    coordinates = [axis.ravel() for axis in np.indices(grid)]
    flat = x.reshape(1, -1, 12)
    sine = np.concatenate([reference.sine(along, share) for along in coordinates], -1)
    close(layers.GridSinePositionEncoding(grid)(x), sine.reshape(x.shape))
    close(layers.AddPositions(layers.GridSinePositionEncoding(grid))(flat), flat + sine)
    learned = built(layers.GridPositionEmbedding(grid), x.shape)
    close(learned(x), array(learned.position_embeddings).reshape(x.shape), 0)

    rates = 100.0 ** (-np.arange(0, share, 2) / share)
    angles = np.concatenate([np.outer(along, rates) for along in coordinates], -1)
    turned = (flat[..., :6] + 1j * flat[..., 6:]) * np.exp(1j * angles)
    expected = np.concatenate([turned.real, turned.imag], -1)
    close(layers.GridRotaryEmbedding(grid)(x), expected.reshape(x.shape))
    close(layers.GridRotaryEmbedding(grid)(flat[:, :, None])[:, :, 0], expected)


def test_masked_cells_keep_their_place_in_a_grid():
    encoder = built(
        layers.TransformerEncoder(16, 2, position=layers.GridRotaryEmbedding((2, 3))), (1, 6, 8)
    )
    x, kept = normal(1, 6, 8), np.array([0, 2, 3, 5])
    masked = array(encoder(x, np.isin(np.arange(6), kept)[None]))[:, kept]
    close(encoder(x[:, kept], positions=kept), masked)
    differ(encoder(x[:, kept], positions=np.arange(4)), masked)
    with pytest.raises(ValueError, match=r"grid_shape.*\(1, 4, 8\)"):
        encoder(x[:, kept])
    with pytest.raises(ValueError, match="grid_shape"):
        layers.GridPositionEmbedding((2, 3))(normal(1, 3, 2, 8))


def test_tables_grow_and_interpolate():
    old, new = (
        built(layers.PositionEmbedding(3), (1, 3, 4)),
        built(layers.PositionEmbedding(5), (1, 5, 4), seed=1),
    )
    rows, fresh = array(old.position_embeddings), array(new.position_embeddings).copy()
    layers.transfer_weights(old, new, "grow")
    close(new.position_embeddings, np.concatenate([rows, fresh[3:]]), 0)
    layers.transfer_weights(old, new, "interpolate")
    close(array(new.position_embeddings)[::2], rows)
    close(array(new.position_embeddings)[1::2], (rows[1:] + rows[:-1]) / 2)
    with pytest.raises(ValueError, match="Only position tables"):
        layers.transfer_weights(old, built(layers.PositionEmbedding(5), (1, 5, 6)))


def test_a_grid_is_resized_as_pytorch_does():
    import torch

    old, new = (built(layers.GridPositionEmbedding(g), (1, None, 4)) for g in ((2, 3), (5, 4)))
    layers.transfer_weights(old, new)
    image = torch.tensor(array(old.position_embeddings).T.reshape(1, 4, 2, 3))
    expected = torch.nn.functional.interpolate(image, (5, 4), mode="bilinear", align_corners=True)
    close(new.position_embeddings, expected.numpy().reshape(4, 20).T)
