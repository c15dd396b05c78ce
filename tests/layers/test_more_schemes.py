"""Shaw, xPos, FIRE and CoPE against float64 loops written from their papers."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import layers
from keras_pe.layers.attention import kernel
from tests import reference
from tests.helpers import BACKEND, SIZE, array, built, close, gradients, normal, randomize, run
from tests.reference import value

LENGTH = 7
X = normal(2, LENGTH, 8)


def shaw(scheme, q, k, v, i):
    rows = np.clip(np.arange(len(k)) - i, -2, 2) + 2
    return (k + value(scheme.key_embeddings)[rows]) @ q / 2, v + value(scheme.value_embeddings)[
        rows
    ]


def xpos(scheme, q, k, v, i):
    distance = i - np.arange(len(k))[:, None]
    decay = ((np.array([0, 0.5]) + 0.4) / 1.4) ** (distance / 3)
    turn = np.exp(1j * distance * 10000.0 ** -np.array([0, 0.5]))
    products = (q[:2] + 1j * q[2:]) * np.conj(k[:, :2] + 1j * k[:, 2:]) * turn * decay
    return products.real.sum(1) / 2, v


def fire(scheme, q, k, v, i, head):
    c, threshold = abs(value(scheme.distance_factor)), abs(3 * value(scheme.threshold_factor))
    relative = np.log(c * (i - np.arange(len(k))) + 1) / (np.log(c * max(threshold, i) + 1) + 1e-6)
    hidden = np.maximum(relative[:, None] * value(scheme.slopes) + value(scheme.shifts), 0)
    return k @ q / 2 + hidden @ value(scheme.embeddings)[:, head], v


def cope(scheme, q, k, v, i):
    scores = k @ q / 2
    distances = [(1 / (1 + np.exp(-scores[j:]))).sum() for j in range(len(k))]
    return scores + np.interp(distances, range(3), value(scheme.embeddings) @ q), v


CASES = {
    shaw: lambda: layers.ShawEmbedding(2),
    xpos: lambda: layers.XPosEmbedding(scale_base=3),
    fire: lambda: layers.FireBias(5, threshold=3),
    cope: lambda: layers.ContextualPositionEncoding(3),
}
each_scheme = pytest.mark.parametrize("formula", CASES, ids=lambda formula: formula.__name__)


def attention(formula):
    layer = layers.CachedMultiHeadAttention(2, 4, position=CASES[formula]())
    layer.build(X.shape, X.shape)
    return randomize(layer)


def expected(layer, formula, x, causal=True):
    q, k, v = (reference.dense(getattr(layer, f"{n}_dense"), x) for n in ("query", "key", "value"))
    heads = np.zeros_like(q)
    for i, head in np.ndindex(len(x), 2):
        seen = slice(i + 1 if causal else None), head
        more = (head,) if formula is fire else ()
        scores, values = formula(layer.position, q[i, head], k[seen], v[seen], i, *more)
        heads[i, head] = np.exp(reference.log_softmax(scores)) @ values
    return np.tensordot(heads, value(layer.output_dense.kernel)) + value(layer.output_dense.bias)


@each_scheme
def test_the_formula_holds_with_padding_packing_and_a_cache(formula):
    layer = attention(formula)
    whole = np.stack([expected(layer, formula, x) for x in X])
    close(layer(X, X, use_causal_mask=True), whole, 1e-4)

    masking = keras.layers.Masking()

    def padded_and_packed(x, segments):
        x = masking(x)
        return layer(x, x, use_causal_mask=True, segment_ids=segments)

    row = np.concatenate([np.zeros((2, 8), "float32"), X[0], X[1]])[None]
    segments = np.repeat([[1, 2]], [2 + LENGTH, LENGTH], axis=1)
    outputs = run(padded_and_packed, row, segments, compile_it=BACKEND != "torch")
    close(outputs[0, 2:], whole.reshape(-1, 8), 1e-4)

    cache = np.zeros((2, 2, LENGTH + 1, 2, 4), "float32")
    for start, end in ((0, 5), (5, 6), (6, 7)):
        x = X[:, start:end]
        y, cache = layer(x, x, cache=cache, cache_update_index=start, use_causal_mask=True)
        close(y, whole[:, start:end], 1e-4)


def test_shaw_tells_both_directions_apart():
    layer = attention(shaw)
    close(layer(X, X)[0], expected(layer, shaw, X[0], causal=False), 1e-4)


@each_scheme
def test_blocks_of_queries_give_the_same_gradients(formula, monkeypatch):
    layer = attention(formula)

    def loss(x):
        return keras.ops.sum(keras.ops.sin(layer(x, x, use_causal_mask=True)))

    whole = gradients(layer, loss, X)
    assert all(
        np.abs(gradient).max() > 0 for gradient in whole[len(whole) - len(layer.position.weights) :]
    )
    monkeypatch.setattr(kernel, "_block_size", lambda *_: 4)
    for actual, wanted in zip(gradients(layer, loss, X), whole, strict=True):
        close(actual, wanted, 2e-4)


@pytest.mark.parametrize("name", ["shaw", "xpos", "fire", "cope"])
def test_beam_scores_are_those_of_the_full_pass(name):
    model = randomize(pe.models.CausalLM(**SIZE, position=name))
    prompts = [[1, 5, 6], [7]]
    found = model.generate(prompts, 4, num_beams=2, end_token_id=None, return_scores=True)
    ids = keras.utils.pad_sequences([[*p, *t] for p, t in zip(prompts, found[0], strict=True)])
    steps = reference.log_softmax(model.predict_on_batch(ids))[:, -5:-1]
    close(found[1], np.take_along_axis(steps, found[0][..., None], -1).mean((1, 2)), 1e-4)


@pytest.mark.parametrize("name", ["xpos", "fire", "cope"])
def test_a_causal_scheme_is_refused_in_an_encoder(name):
    with pytest.raises(ValueError, match="causal attention only"):
        pe.models.SequenceClassifier(**SIZE, position=name)


@pytest.mark.parametrize("dtype, limit", [("float32", 33994), ("mixed_float16", 4532)])
def test_xpos_is_right_up_to_its_limit(dtype, limit):
    scheme = layers.XPosEmbedding(dtype=dtype)
    layer = layers.MultiHeadAttention(2, 4, position=scheme, dtype=dtype)
    first = array(layer(X, X, use_causal_mask=True))
    assert scheme.position_limit == limit
    last = np.arange(limit - LENGTH, limit)
    close(layer(X, X, use_causal_mask=True, positions=last), first, 1e-4 if "32" in dtype else 2e-2)
    with pytest.raises(ValueError, match="overflow"):
        layer(X, X, use_causal_mask=True, positions=last + 1)


def test_xpos_takes_its_range_from_the_queries():
    half, full = (
        layers.MultiHeadAttention(2, 4, position=layers.XPosEmbedding(), dtype=dtype)
        for dtype in ("mixed_float16", "float32")
    )
    outputs = [built(layer, X.shape, X.shape)(X, X, use_causal_mask=True) for layer in (half, full)]
    close(*outputs, 3e-2)


def test_a_scheme_may_use_plain_names_for_its_own_settings():
    class Clipped(layers.PositionScheme):
        def __init__(self):
            super().__init__()
            self.max_length, self.time_unit = 2, 3.0

        def score_bias(self, query_positions, key_positions, num_heads):
            return keras.ops.zeros((1, 1, 1, 1))

    models = [randomize(pe.models.CausalLM(**SIZE, position=p)) for p in (Clipped(), None)]
    close(*(model.predict_on_batch(np.array([[1, 5, 6, 7]])) for model in models))
