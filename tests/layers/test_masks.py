import itertools
import warnings

import keras
import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests import reference
from tests.helpers import (
    array,
    built,
    close,
    differ,
    eager_and_compiled,
    gradients,
    normal,
    randomize,
    run,
)

SHORT, PADDED = np.array([[5, 7, 3]], "int32"), np.array([[5, 7, 3, 0, 0, 0, 0, 0]], "int32")
POSITION_LAYERS = {
    "sine": layers.SinePositionEncoding,
    "learned": lambda: layers.PositionEmbedding(8),
}
SUMS = {
    "e+p": lambda e, p: e + p,
    "p+e": lambda e, p: p + e,
    "Add": lambda e, p: keras.layers.Add()([e, p]),
    "scaled+p": lambda e, p: e * 3.0 + p,
    "e+p+more": lambda e, p: e + p + e * 0.5,
}


def pooled(inputs, x):
    outputs = keras.layers.GlobalAveragePooling1D()(layers.TransformerEncoder(16, 2)(x))
    return randomize(keras.Model(inputs, outputs))


@pytest.mark.parametrize("position, add", [*itertools.product(POSITION_LAYERS, SUMS)])
def test_adding_positions_keeps_the_mask(position, add, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        ids = keras.Input((None,), dtype="int32")
        e = keras.layers.Embedding(10, 8, mask_zero=True)(ids)
        model = pooled(ids, SUMS[add](e, POSITION_LAYERS[position]()(e)))
        close(model(PADDED), model(SHORT))
        if add == "e+p":
            model.save(tmp_path / "model.keras")
            loaded = keras.saving.load_model(tmp_path / "model.keras")
            close(loaded.predict(PADDED, verbose=0), model(SHORT))


@eager_and_compiled
def test_a_subclassed_model_keeps_the_mask_with_padding_on_either_side(compile_it):
    class Pooled(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [
                keras.layers.Embedding(10, 8, mask_zero=True),
                layers.AddPositions("learned", max_length=3, scale=2.0),
                layers.TransformerEncoder(16, 2),
                keras.layers.GlobalAveragePooling1D(),
            ]

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    model = Pooled()
    model(SHORT)
    expected = array(randomize(model)(SHORT))
    both_sides = np.concatenate([PADDED, np.roll(PADDED, 5)])
    close(run(model, both_sides, compile_it=compile_it), np.repeat(expected, 2, 0))


def test_masks_reach_blocks_that_get_other_tensors_too():
    embed = layers.TokenAndPositionEmbedding(10, 8, 8, mask_zero=True)
    encoder, decoder = layers.TransformerEncoder(16, 2), layers.TransformerDecoder(16, 2)

    def forward(ids):
        x = embed(ids, start_index=ops.convert_to_tensor(0))
        source = encoder(x, attention_mask=np.ones((1, ids.shape[1], ids.shape[1]), bool))
        return keras.layers.GlobalAveragePooling1D()(decoder(x, source, use_causal_mask=False))

    close(forward(PADDED), forward(SHORT))


def test_a_subclass_with_kerashubs_signature_gets_the_mask():
    class Wrapped(layers.TransformerEncoder):
        def call(self, inputs, padding_mask=None):
            return super().call(inputs, padding_mask)

    embed, encoder = keras.layers.Embedding(10, 8, mask_zero=True), Wrapped(16, 2)
    close(encoder(embed(PADDED))[:, :3], encoder(embed(SHORT)))


@eager_and_compiled
@pytest.mark.parametrize(
    "kind, name",
    [
        (layers.TransformerEncoder, "padding_mask"),
        (layers.TransformerDecoder, "decoder_padding_mask"),
    ],
)
def test_the_output_carries_an_explicit_mask(kind, name, compile_it):
    x, mask = keras.Input((None, 8)), keras.Input((None,), dtype="int32")
    y = keras.layers.GlobalAveragePooling1D()(kind(16, 2)(x, **{name: mask}))
    model, values = randomize(keras.Model([x, mask], y)), normal(1, 8, 8)
    padded = run(lambda *a: model(list(a)), values, np.sign(PADDED), compile_it=compile_it)
    close(padded, model([values[:, :3], np.sign(SHORT)]))


@pytest.mark.parametrize("kind", [layers.TransformerEncoder, layers.TransformerDecoder])
def test_rows_with_nothing_to_attend_to(kind):
    layer, real = built(kind(16, 2), (2, 3, 8)), np.array([[0, 0, 0], [0, 1, 1]], bool)
    name = "padding_mask" if kind is layers.TransformerEncoder else "decoder_padding_mask"
    x = normal(2, 3, 8)
    plain = array(layer(x, **{name: real}))
    with_scores, scores = layer(x, **{name: real}, return_attention_scores=True)
    close(with_scores, plain)
    assert not array(scores)[0].any() and not array(scores)[1, :, :, 0].any()
    close(plain[1, 1:], reference.block(layer, x[1, 1:]))
    found = gradients(layer, lambda x: ops.sum(layer(x, **{name: real}) ** 2), x)
    assert np.isfinite(plain).all() and all(np.isfinite(g).all() for g in found)

    x[0, 1], x[1, 0] = np.inf, np.nan
    spoilt = array(layer(x, **{name: real}))
    close(spoilt[1, 1:], plain[1, 1:])
    close(spoilt[0, [0, 2]], plain[0, [0, 2]])


@pytest.mark.parametrize(
    "rate, scores, extra", [*itertools.product([0, 0.3], [False, True], [False, True])]
)
def test_a_decoder_never_sees_the_future(rate, scores, extra):
    layer = built(layers.TransformerDecoder(16, 2, dropout=rate), (2, 3, 8))
    x = normal(10, 8)[np.array([[1, 2, 3], [1, 2, 9]])]
    mask = np.ones((2, 3, 3), bool) if extra else None
    outputs = layer(x, decoder_attention_mask=mask, return_attention_scores=scores)
    y = array(outputs[0] if scores else outputs)
    close(y[0, :2], y[1, :2])
    differ(y[0, 2], y[1, 2])


def test_no_gradient_flows_from_the_future_in_training():
    layer = built(layers.TransformerDecoder(16, 2, dropout=0.3), (1, 3, 8))
    [found, *_] = gradients(
        layer, lambda x: ops.sum(layer(x, training=True)[:, :2] ** 3), normal(1, 3, 8)
    )
    assert found[0, :2].any() and not found[0, 2].any()


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
@pytest.mark.parametrize("name, shape", [("padding_mask", (2, 3)), ("attention_mask", (2, 3, 3))])
def test_additive_masks_are_refused(hidden, name, shape):
    layer, x = built(layers.TransformerEncoder(16, 2), (2, 3, 8)), normal(2, 3, 8)
    mask = np.ones(shape, "float32")
    mask[1, ..., 2] = hidden
    with pytest.raises(ValueError, match=f"`{name}`.*1 means attend"):
        layer(x, **{name: mask})
    y = array(run(lambda x, mask: layer(x, **{name: mask}), x, mask))
    assert np.isfinite(y[0]).all() and np.isnan(y[1]).all()


def test_mask_shapes_are_checked():
    layer = layers.TransformerEncoder(16, 2)
    with pytest.raises(ValueError, match=r"\(2, 3, 3\)\. Received shape \(3, 3\)"):
        layer(normal(2, 3, 8), attention_mask=np.ones((3, 3)))
    with pytest.raises(ValueError, match=r"padding_mask.*\(2, 3\)\. Received shape \(2, 4\)"):
        layer(normal(2, 3, 8), padding_mask=np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"attention_mask.*Received shape \(None, 3\)"):
        layer(keras.Input((3, 8)), attention_mask=keras.Input((3,)))


def test_attention_mask_and_bias_match_the_reference():
    layer, x, bias = (
        built(layers.TransformerEncoder(16, 2), (1, 5, 8)),
        normal(1, 5, 8),
        normal(1, 2, 5, 5),
    )
    allowed = (normal(1, 5, 5) > 0) | np.eye(5, dtype=bool)
    expected = reference.block(layer, x[0], allowed=allowed[0], bias=bias[0])
    close(layer(x, attention_mask=allowed, attention_bias=bias)[0], expected)
    close(layer(x, attention_bias=np.where(allowed, bias, -np.inf))[0], expected)
