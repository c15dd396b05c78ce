import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from tests.helpers import SIZE, array, close, normal

L = pe.layers
X = np.zeros((2, 4, 8), "float32")
BAD = [
    (L.SinePositionEncoding, (), "max_wavelength", [0, "big", float("nan")]),
    (L.SinePositionEncoding, (), "layout", ["mixed"]),
    (L.PositionEmbedding, (), "sequence_length", [None, 0, 2.5, True]),
    (L.PositionEmbedding, (8,), "initializer", ["glorot"]),
    (L.PositionEmbedding, (8,), "seq_axis", [-1, 3]),
    (L.TokenAndPositionEmbedding, (8, 8), "embedding_dim", [None, -1]),
    (L.TokenAndPositionEmbedding, (8, 8, 8), "mask_zero", ["yes"]),
    (L.TransformerEncoder, (8,), "num_heads", [0, 9]),
    (L.TransformerEncoder, (8, 2), "dropout", [1, -0.1]),
    (L.TransformerEncoder, (8, 2), "activation", ["rleu"]),
    (L.TransformerEncoder, (8, 2), "layer_norm_epsilon", [0]),
    (L.TransformerEncoder, (8, 2), "position", ["rope", "sine", 3]),
    (L.TransformerDecoder, (8, 2), "num_key_value_heads", [3]),
    (L.TransformerDecoder, (8, 2), "normalization", ["batch"]),
    (L.TransformerDecoder, (8, 2), "sliding_window", [0]),
    (L.TransformerDecoder, (8, 2), "attention_dropout", [2]),
    (L.RotaryEmbedding, (), "rope_type", ["yran"]),
    (L.RotaryEmbedding, (), "rotary_dim", [3, 10]),
    (L.RotaryEmbedding, (), "beta_fast", [0.5]),
    (L.AlibiBias, (), "alibi_bias_max", [-1]),
    (L.RelativePositionBias, (), "max_distance", [8]),
    (L.GridPositionEmbedding, (), "grid_shape", [4, ()]),
    (L.AddPositions, (), "position", ["rotary", None]),
    (L.AddPositions, ("learned",), "max_length", [None]),
    (pe.models.CausalLM, tuple(SIZE.values()), "position", ["absolute"]),
    (pe.models.CausalLM, tuple(SIZE.values()), "pad_token_id", [12]),
    (pe.models.Seq2SeqTransformer, tuple(SIZE.values()), "start_token_id", [12]),
    (pe.models.SequenceClassifier, tuple(SIZE.values()), "num_classes", [0]),
]


@pytest.mark.parametrize(
    "kind, given, name, value",
    [
        pytest.param(*case[:3], v, id=f"{case[0].__name__}-{case[2]}-{v}")
        for case in BAD
        for v in case[3]
    ],
)
def test_bad_arguments_are_named(kind, given, name, value):
    with pytest.raises(ValueError) as error:
        kind(*given, **{name: value}).build(X.shape)
    assert f"`{name}` must be " in str(error.value) and f"{name}={value!r}" in str(error.value)


def test_calls_that_do_not_fit_the_layer():
    alone, crossing = L.TransformerDecoder(16, 2), L.TransformerDecoder(16, 2)
    alone(X), crossing(X, X)
    cache = np.zeros((2, 2, 4, 2, 4), "float32")
    for call, message in [
        (lambda: alone(X, X), "built without cross-attention"),
        (lambda: crossing(X), "built with cross-attention"),
        (lambda: crossing(X, X, self_attention_cache=cache), "both"),
        (lambda: crossing(X, X, segment_ids=np.ones((2, 4), int)), "encoder_segment_ids"),
        (lambda: alone(X, self_attention_cache_update_index=0), "no `self_attention_cache`"),
        (lambda: alone(X, self_attention_cache=cache[..., :3]), r"\(2, 2, None, 2, 4\)"),
        (lambda: alone(X, positions=np.arange(4)), "no `position` scheme"),
        (lambda: alone(X, attention_bias=np.ones((1, 1, 4, 4), bool)), "floats"),
        (lambda: alone(X[..., :6]), r"\(None, None, 8\)"),
        (lambda: L.TransformerEncoder(16, 2)(X[0]), r"\(batch, length, width\)"),
        (lambda: L.SinePositionEncoding()(X, positions=np.arange(3)), "positions"),
        (lambda: pe.models.CausalLM(**SIZE, windw=3), "windw"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_seeded_initializer_is_reproducible_and_differs_by_kernel():
    def kernels():
        seeded = keras.initializers.GlorotUniform(seed=1)
        layer = L.TransformerDecoder(8, 2, kernel_initializer=seeded)
        layer(X, X)
        return [tuple(array(w).ravel()) for w in layer.weights if w.name == "kernel"]

    first = kernels()
    keras.utils.set_random_seed(99)
    assert first == kernels() and len(set(first)) == 10


def test_symbolic_scores():
    inputs, layer = keras.Input((3, 8)), L.TransformerEncoder(16, 2)
    y, scores = layer(inputs, return_attention_scores=True)
    assert (y.shape, scores.shape) == ((None, 3, 8), (None, 2, 3, 3))
    close(ops.sum(keras.Model(inputs, scores)(normal(1, 3, 8)), -1), np.ones((1, 2, 3)))


def test_ragged_input_says_how_to_pad():
    import tensorflow as tf

    ids, vectors = (
        tf.ragged.constant([[1, 2], [3]]),
        tf.ragged.constant([[[1.0, 2]], []], ragged_rank=1),
    )
    for layer, x in [
        (L.TokenAndPositionEmbedding(5, 5, 4), ids),
        (L.SinePositionEncoding(), vectors),
        (L.TransformerEncoder(4, 1), vectors),
        (pe.models.CausalLM(**SIZE), ids),
    ]:
        with pytest.raises(ValueError, match=r"Ragged.*pad_sequences"):
            layer(x)


def test_a_users_layer_builds_on_an_unknown_length():
    class Wrapper(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.embed, self.encode = (
                L.TokenAndPositionEmbedding(9, 5, 8),
                L.TransformerEncoder(8, 2),
            )

        def call(self, ids):
            return self.encode(self.embed(ids))

    assert Wrapper()(keras.Input((None,), dtype="int32")).shape == (None, None, 8)


def test_overriding_a_private_method_of_kerashub_is_refused():
    with pytest.raises(TypeError, match="_get_inverse_freq"):

        class Scaled(L.RotaryEmbedding):
            def _get_inverse_freq(self, rotary_dim):
                return super()._get_inverse_freq(rotary_dim) / 2

    class OwnHelper(L.AlibiBias):
        def _get_slopes(self, num_heads):
            return np.ones(num_heads)

        def call(self, scores):
            return scores * self._get_slopes(1)
