import keras
import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests.helpers import array, built, close, normal, run

X = np.zeros((2, 4, 6), "float32")


@pytest.fixture
def table():
    return built(layers.PositionEmbedding(8), X.shape)


def test_rows_come_from_the_table(table):
    rows, chosen = array(table.position_embeddings), np.array([[7, 0, 3, 3], [1, 2, 5, 6]])
    close(table(X, start_index=4)[1], rows[4:], 0)
    close(table(X, start_index=ops.convert_to_tensor(2))[1], rows[2:6], 0)
    close(table(X, start_index=7, positions=chosen), rows[chosen], 0)
    close(table(X, positions=chosen[0])[1], rows[chosen[0]], 0)


def test_seq_axis():
    layer = built(layers.PositionEmbedding(10, seq_axis=1), (2, 10, 3, 16))
    expected = np.broadcast_to(array(layer.position_embeddings)[:, None], (2, 10, 3, 16))
    close(layer(np.zeros((2, 10, 3, 16))), expected, 0)


@pytest.mark.parametrize("start", [7, np.array(7), -1])
def test_a_known_start_past_the_table_raises(table, start):
    with pytest.raises(ValueError, match=r"from 0 to 7.*is 8\. Received.*(10|-1)"):
        table(X, start_index=start)


def test_a_static_length_past_the_table_raises_when_the_model_is_built():
    with pytest.raises(ValueError, match=r"is 8.*length 10"):
        layers.PositionEmbedding(8)(keras.Input((10, 6)))
    with pytest.raises(ValueError, match=r"is 8.*length 10"):
        layers.TokenAndPositionEmbedding(5, 8, 6)(keras.Input((10,)))


def test_a_traced_start_past_the_table_gives_nan(table):
    y = array(run(lambda x, start: table(x, start_index=start), X, np.int32(7)))
    close(y[0, 0], array(table.position_embeddings)[7], 0)
    assert np.isnan(y[:, 1:]).all()


@pytest.mark.parametrize("wrong", [-1, 8, 1.5])
def test_wrong_positions_and_ids(table, wrong):
    embedding = built(layers.TokenAndPositionEmbedding(8, 4, 6), (2, 4))
    indices = np.array([[0, 1, 2, 3], [4, 5, wrong, 7]], "float32" if wrong % 1 else "int32")
    for function in (lambda i: table(X, positions=i), embedding):
        with pytest.raises(ValueError, match=f"is 8. Received: {wrong}"):
            function(indices)
        spoilt = np.isnan(array(run(function, indices)))
        assert spoilt[1, 2].all() and spoilt.sum() == 6


@pytest.mark.parametrize("index", [4, -1])
def test_a_cache_index_out_of_range(index):
    decoder = built(layers.TransformerDecoder(16, 2), (1, 1, 8))
    x, cache = normal(1, 1, 8), np.zeros((1, 2, 4, 2, 4), "float32")

    def step(x, cache, index):
        return decoder(x, self_attention_cache=cache, self_attention_cache_update_index=index)

    for known in (index, np.array(index)):
        with pytest.raises(ValueError, match=f"has 4 slots.*={index}"):
            step(x, cache, known)
    assert all(np.isnan(array(y)).all() for y in run(step, x, cache, np.int32(index)))
