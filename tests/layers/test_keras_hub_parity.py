"""The real KerasHub, side by side."""

import inspect

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from tests.helpers import array, close, gradients, normal, python, randomize

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:Layer.*mask attached")]
NAMES = [
    "SinePositionEncoding",
    "PositionEmbedding",
    "TokenAndPositionEmbedding",
    "TransformerEncoder",
    "TransformerDecoder",
    "RotaryEmbedding",
    "AlibiBias",
    "FNetEncoder",
]
X, SOURCE = normal(2, 5, 8), normal(2, 4, 6, seed=1)
REAL, SOURCE_REAL = np.arange(5) < np.array([[5], [3]]), np.arange(4) < np.array([[2], [4]])
ALLOWED = (normal(2, 5, 5) > 0) | (np.arange(5) == 0)
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 5, 0, 0]], "int32")


@pytest.fixture(scope="module")
def hub():
    return pytest.importorskip("keras_hub").layers


def twins(hub, name, options, *inputs):
    theirs, ours = getattr(hub, name)(**options), getattr(pe.layers, name)(**options)
    theirs(*inputs), ours(*inputs)
    ours.set_weights(randomize(theirs).get_weights())
    return ours, theirs


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("method", ["__init__", "call"])
def test_signatures_begin_with_kerashubs(hub, name, method):
    def listed(module):
        found = inspect.signature(getattr(getattr(module, name), method)).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert listed(pe.layers)[: len(listed(hub))] == listed(hub)


@pytest.mark.parametrize(
    "name, options, x",
    [
        ("SinePositionEncoding", {"max_wavelength": 300}, X[..., :7]),
        ("PositionEmbedding", {"sequence_length": 9}, X),
        (
            "TokenAndPositionEmbedding",
            {"vocabulary_size": 7, "sequence_length": 9, "embedding_dim": 8, "tie_weights": False},
            IDS,
        ),
        ("RotaryEmbedding", {"scaling_factor": 2.0, "denominator_dim": 16}, normal(2, 5, 3, 8)),
        ("RotaryEmbedding", {"rope_type": "dynamic", "scaling_factor": 2.0}, X),
        (
            "RotaryEmbedding",
            {"rope_type": "yarn", "scaling_factor": 4.0, "sequence_axis": 2},
            normal(2, 3, 5, 8),
        ),
    ],
)
def test_position_layers(hub, name, options, x):
    ours, theirs = twins(hub, name, options, x)
    for call in (
        {},
        {"start_index": 3},
        {"start_index": ops.convert_to_tensor(2)},
        {"start_index": 3, "positions": IDS[0]},
        {"positions": IDS},
    ):
        close(ours(x, **call), theirs(x, **call), 1e-5)


@pytest.mark.parametrize("heads", [4, 6])
def test_alibi(hub, heads):
    scores = normal(2, heads, 3, 5)
    ours, theirs = twins(hub, "AlibiBias", {"alibi_bias_max": 6}, scores)
    close(ours(scores), theirs(scores), 1e-5)


@pytest.mark.parametrize(
    "name, options, inputs, call",
    [
        ("PositionEmbedding", {"sequence_length": 9}, [X], {"start_index": 2}),
        (
            "TransformerEncoder",
            {"num_heads": 2},
            [X],
            {"padding_mask": REAL, "attention_mask": ALLOWED},
        ),
        (
            "TransformerEncoder",
            {"num_heads": 3, "normalize_first": True, "activation": "gelu", "dropout": 0.2},
            [X],
            {},
        ),
        (
            "TransformerDecoder",
            {"num_heads": 2, "normalize_first": True},
            [X],
            {"decoder_padding_mask": REAL, "use_causal_mask": False},
        ),
        (
            "TransformerDecoder",
            {"num_heads": 2},
            [X, SOURCE],
            {
                "decoder_padding_mask": REAL,
                "decoder_attention_mask": ALLOWED,
                "encoder_padding_mask": SOURCE_REAL,
                "encoder_attention_mask": ALLOWED[..., :4],
            },
        ),
    ],
)
def test_outputs_and_gradients(hub, name, options, inputs, call):
    options = {"intermediate_dim": 16, **options} if "Transformer" in name else options
    results, weighting = [], normal(2, 5, 8, seed=2) * REAL[..., None] / 8
    for layer in twins(hub, name, options, *inputs):

        def loss(x, layer=layer):
            return ops.sum(layer(x, *inputs[1:], **call) * ops.convert_to_tensor(weighting))

        results.append([array(layer(*inputs, **call))[REAL], *gradients(layer, loss, X)])
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-5)


def test_attention_scores(hub):
    pair = twins(hub, "TransformerEncoder", {"intermediate_dim": 16, "num_heads": 2}, X)
    close(*(layer(X, REAL, return_attention_scores=True)[1] for layer in pair), 1e-5)


def test_caches(hub):
    results = []
    for layer in twins(
        hub, "TransformerDecoder", {"intermediate_dim": 16, "num_heads": 2}, X, SOURCE
    ):
        own, cross, seen = ops.zeros((2, 2, 6, 2, 4)), ops.zeros((2, 2, 4, 2, 4)), []
        for start, end in ((0, 3), (3, 4)):
            y, own, cross = layer(
                X[:, start:end],
                SOURCE,
                self_attention_cache=own,
                self_attention_cache_update_index=start,
                cross_attention_cache=cross,
                cross_attention_cache_update_index=None if start else 0,
            )
            seen += [y, own, cross]
        results.append(seen)
    for ours, theirs in zip(*results, strict=True):
        close(ours, theirs, 1e-5)


def translator(layers):
    ids = keras.Input((None,), dtype="int32")
    x = layers.TokenAndPositionEmbedding(7, 9, 8, tie_weights=False, mask_zero=True)(ids)
    source = layers.TransformerEncoder(16, 2, dropout=0.1)(x)
    y = keras.layers.Embedding(7, 8)(ids)
    y = y + layers.SinePositionEncoding()(y) + layers.PositionEmbedding(9)(y)
    y = layers.TransformerDecoder(16, 2, normalize_first=True)(y, source)
    return keras.Model(ids, layers.TransformerDecoder(16, 2)(y))


def test_files_load_both_ways_and_without_kerashub(hub, tmp_path):
    theirs, ours = randomize(translator(hub)), translator(pe.layers)
    expected = array(theirs(IDS))[REAL]
    theirs.save_weights(tmp_path / "theirs.weights.h5")
    ours.load_weights(tmp_path / "theirs.weights.h5")
    close(array(ours(IDS))[REAL], expected, 1e-5)

    ours.save_weights(tmp_path / "ours.weights.h5")
    randomize(theirs, seed=5).load_weights(tmp_path / "ours.weights.h5")
    close(array(theirs(IDS))[REAL], expected, 0)

    theirs.save(tmp_path / "theirs.keras")
    assert (
        type(pe.load_keras_hub_model(tmp_path / "theirs.keras").layers[-1])
        is pe.layers.TransformerDecoder
    )
    assert (
        type(keras.saving.load_model(tmp_path / "theirs.keras").layers[-1])
        is hub.TransformerDecoder
    )
    program = f"""
import numpy as np, keras_pe as pe
model = pe.load_keras_hub_model(sys.argv[1])
np.save(sys.argv[2], model.predict(np.array({IDS.tolist()}), verbose=0))
"""
    python(program, tmp_path / "theirs.keras", tmp_path / "out.npy", without=["keras_hub"])
    close(np.load(tmp_path / "out.npy")[REAL], expected, 1e-5)


def test_cached_attention(hub):
    ours, theirs = twins(hub, "CachedMultiHeadAttention", {"num_heads": 2, "key_dim": 3}, X, X)
    close(ours(X, X, attention_mask=ALLOWED), theirs(X, X, attention_mask=ALLOWED), 1e-5)
    caches = [np.zeros((2, 2, 5, 2, 3), "float32")] * 2
    for start, end, index in ((0, 3, 0), (3, 5, 3), (3, 5, None)):
        x, mask = X[:, start:end], np.tri(5, dtype=bool)[None, start:end]
        results = [
            layer(
                x,
                x,
                attention_mask=mask,
                cache=cache,
                cache_update_index=index,
                return_attention_scores=True,
            )
            for layer, cache in zip((ours, theirs), caches, strict=True)
        ]
        for pair in zip(*results, strict=True):
            close(*pair, 1e-5)
        caches = [result[2] for result in results]


@pytest.mark.parametrize(
    "name, options, inputs",
    [
        ("FNetEncoder", {"intermediate_dim": 16, "activation": "gelu"}, [X]),
        ("RMSNormalization", {"input_dim": 8}, [X]),
        ("MaskedLMHead", {"vocabulary_size": 7, "activation": "softmax"}, [X, IDS[:, :2] % 5]),
        ("ReversibleEmbedding", {"input_dim": 7, "output_dim": 8, "tie_weights": False}, [IDS]),
    ],
)
def test_the_other_layers(hub, name, options, inputs):
    ours, theirs = twins(hub, name, options, *inputs)
    close(ours(*inputs), theirs(*inputs), 1e-5)
    if name == "ReversibleEmbedding":
        close(ours(X, reverse=True), theirs(X, reverse=True), 1e-5)


def test_files_with_the_other_layers(hub, tmp_path):
    def model(module, **fnet):
        inputs = [keras.Input((5,), dtype="int32"), keras.Input((2,), dtype="int32")]
        table = module.ReversibleEmbedding(7, 8, mask_zero=True)
        x = module.FNetEncoder(16, **fnet)(table(inputs[0]))
        x = module.CachedMultiHeadAttention(2, 3)(x, x, attention_mask=inputs[0][:, None] > 0)
        return keras.Model(inputs, module.MaskedLMHead(token_embedding=table)(x, inputs[1]))

    theirs, inputs = randomize(model(hub)), [IDS, np.array([[4, 0], [1, 2]])]
    theirs.save(tmp_path / "model.keras")
    close(pe.load_keras_hub_model(tmp_path / "model.keras")(inputs), theirs(inputs), 1e-5)
    theirs.save_weights(tmp_path / "model.weights.h5")
    ours = model(pe.layers, mix_padding=True)
    ours.load_weights(tmp_path / "model.weights.h5")
    close(ours(inputs), theirs(inputs), 1e-5)
