"""Timestamps, grids of any size, and rotary positions that follow length or have several axes."""

from functools import partial

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import layers
from tests import helpers, reference
from tests.helpers import BACKEND, SIZE, array, built, close, differ, normal, randomize
from tests.reference import value

#: `torch.compile` takes seconds for each call, so there one test stands for all.
run = partial(helpers.run, compile_it=BACKEND != "torch")
X = normal(2, 5, 8)
#: Hours, which cross a carry in the digits of the timestamps below.
HOURS = np.array([[0, 0.25, 1.5, 4, 30.125], [2, 2.5, 3, 700, 701]])
CLOCKS = {
    "float64 seconds": (1_702_887_423.37 + HOURS * 3600, 3600),
    "int64 milliseconds": (1_700_000_000_123 + (HOURS * 3.6e6).astype("int64"), 3.6e6),
    "datetime64": (np.datetime64("1960-03-01", "ns") + (HOURS * 3.6e12).astype("m8[ns]"), 3.6e12),
}
TIMED = [layers.SinePositionEncoding, layers.RotaryEmbedding, layers.AlibiBias]


@pytest.mark.parametrize("clock", CLOCKS)
def test_timestamps_are_as_exact_as_small_numbers(clock):
    times, unit = CLOCKS[clock]
    hours = (times.astype("int64") if times.dtype.kind == "M" else times) / unit
    sine = layers.SinePositionEncoding(time_unit=unit)
    close(sine(X, positions=times), reference.sine(hours, 8), 1e-5)
    for kind in TIMED[1:]:
        timed, plain = (
            built(layers.TransformerEncoder(16, 2, position=kind(time_unit=u)), X.shape)
            for u in (unit, None)
        )
        expected = plain(X, positions=HOURS)
        close(timed(X, positions=times), expected, 1e-4)
        parts = layers.split_timestamps(times)
        close(run(lambda x, p, f=timed: f(x, positions=p), X, parts), expected, 1e-4)


@pytest.mark.parametrize("kind", TIMED[1:])
def test_a_unit_far_below_one_timestamp(kind):
    steps = np.array([[0, 1, 3, 4, 9]])
    timed, plain = (
        built(layers.TransformerEncoder(16, 2, position=kind(time_unit=unit)), X.shape)
        for unit in (2**-27, None)
    )
    close(timed(X, positions=1000 + (steps - 2) * 2.0**-27), plain(X, positions=steps), 1e-4)


def test_timestamps_in_a_cache():
    times, unit = CLOCKS["int64 milliseconds"]
    block = layers.TransformerDecoder(16, 2, position=layers.RotaryEmbedding(time_unit=unit))
    whole, cache = built(block, X.shape)(X, positions=times), np.zeros((2, 2, 6, 2, 4))
    for part in (slice(0, 4), slice(4, 5)):
        index = {"self_attention_cache": cache, "self_attention_cache_update_index": part.start}
        outputs, cache = block(X[:, part], positions=times[:, part], **index)
        close(outputs, whole[:, part], 1e-4)


@pytest.mark.parametrize("kind, clock", list(zip(TIMED, list(CLOCKS)[::-1], strict=True)))
def test_timestamps_in_fit(kind, clock):
    import tensorflow as tf

    (times, unit), ids, labels = CLOCKS[clock], np.arange(1, 11).reshape(2, 5), np.array([0, 1])
    if kind is layers.SinePositionEncoding:  # It is absolute, so the origin matters.
        times = (HOURS * unit).astype("int64")
    timed, plain = (
        randomize(pe.models.SequenceClassifier(**SIZE, dropout=0, position=kind(time_unit=u)))
        for u in (unit, None)
    )
    for model, positions in ((timed, times), (plain, HOURS)):
        model.compile(keras.optimizers.SGD(0.1))
        model.fit({"token_ids": ids, "positions": positions}, labels, shuffle=False, verbose=0)
    expected = plain({"token_ids": ids, "positions": HOURS})
    close(timed({"token_ids": ids, "positions": times}), expected, 2e-4)
    data = tf.data.Dataset.from_tensors({"token_ids": ids, "positions": times})
    split = data.map(lambda x: {**x, "positions": layers.split_timestamps(x["positions"])})
    close(timed.predict(split, verbose=0), expected, 2e-4)


def test_generation_says_that_new_tokens_have_no_timestamps():
    model = pe.models.CausalLM(**SIZE, position=layers.RotaryEmbedding(time_unit=60))
    with pytest.raises(ValueError, match="new tokens have no timestamps"):
        model.generate(np.array([[1, 4]]), 2, positions=1.7e9 + np.array([[0, 60]]))


def test_timestamps_that_keras_would_narrow_are_refused():
    block = layers.TransformerEncoder(16, 2, position=layers.AlibiBias(time_unit=60))
    seconds = 1.7e9 + np.arange(5)[None]
    for positions in (None, keras.ops.convert_to_tensor(seconds.astype("int32"))):
        with pytest.raises(ValueError, match="split_timestamps"):
            block(X, positions=positions)
    with pytest.raises(ValueError, match="split_timestamps"):
        block(keras.Input((5, 8)), positions=keras.Input((5,), dtype="int64"))
    with pytest.raises(ValueError, match="float32"):
        block(X, positions=seconds.astype("float32"))
    timed = lambda x, positions: block(x, positions=positions)  # noqa: E731
    assert np.isnan(array(helpers.run(timed, X, seconds.astype("float32")))).all()
    close(run(timed, X, HOURS.astype("float32")), block(X, positions=HOURS))


@pytest.mark.parametrize("size", [(3, 4), (5, 7), (2, 2)])
def test_a_learned_grid_is_resized_as_an_image_would_be(size):
    import torch

    layer = built(layers.GridPositionEmbedding((3, 4), resize=True), (None, None, None, 8))
    table = torch.tensor(value(layer.position_embeddings).T.reshape(1, 8, 3, 4))
    expected = torch.nn.functional.interpolate(table, size, mode="bilinear").numpy()
    close(run(layer, np.zeros((1, *size, 8), "float32")), expected.transpose(0, 2, 3, 1))


def test_a_sine_grid_of_twice_the_size_takes_half_steps():
    layer = layers.GridSinePositionEncoding((2, 3), resize=True)
    cell = array(layer(np.zeros((1, 4, 6, 8))))[0, 3, 2]
    close(cell, np.concatenate([reference.sine(1.25, 4), reference.sine(0.75, 4)]))


@pytest.mark.parametrize(
    "kind",
    [layers.GridPositionEmbedding, layers.GridSinePositionEncoding, layers.GridRotaryEmbedding],
)
def test_extra_tokens_have_no_cell(kind):
    patches = normal(2, 2, 3, 8)
    flatten = built(layers.FlattenGrid(num_extra_tokens=2), patches.shape)
    tokens, coordinates = flatten(patches, return_positions=True)
    close(tokens[1], np.concatenate([value(flatten.tokens), patches[1].reshape(6, 8)]))
    plain, extra = (built(kind((2, 3), num_extra_tokens=n), patches.shape) for n in (0, 2))
    first = array(tokens)[:, :2] * (kind is layers.GridRotaryEmbedding)
    expected = np.concatenate([first, array(plain(patches)).reshape(2, 6, 8)], axis=1)
    close(extra(tokens), expected)
    close(extra(tokens, positions=coordinates), expected)
    close(extra(patches), plain(patches))


def test_one_vision_model_trains_and_predicts_at_several_resolutions():
    images = keras.Input((None, None, 8))
    x = layers.AddPositions(layers.GridPositionEmbedding((2, 2), resize=True))(images)
    x, positions = layers.FlattenGrid(1, grid_shape=(2, 2))(x, return_positions=True)
    rotary = layers.GridRotaryEmbedding((2, 2), num_extra_tokens=1)
    model = keras.Model(
        images, layers.TransformerEncoder(16, 2, position=rotary)(x, positions=positions)[:, 0]
    )
    model.compile("sgd", "mse")
    batches = [(normal(2, *size, 8), normal(2, 8)) for size in ((2, 2), (3, 5), (4, 4))]
    before = model.predict_on_batch(batches[2][0])
    model.fit((batch for batch in batches[:2]), steps_per_epoch=2, shuffle=False, verbose=0)
    differ(model.predict_on_batch(batches[2][0]), before)
    close(model.predict_on_batch(batches[2][0]), model(batches[2][0]))


def test_each_axis_turns_its_own_section():
    x, points = normal(1, 5, 12), 9 * normal(1, 5, 3)
    layer = layers.RotaryEmbedding(sections=(1, 2, 3))
    by_axis = np.stack([reference.rotary(x[0], points[0, :, axis]) for axis in range(3)])
    expected = by_axis[np.tile([0, 1, 1, 2, 2, 2], 2), :, np.arange(12)].T
    close(layer(x, positions=points)[0], expected)
    close(layer(x), layers.RotaryEmbedding()(x))  # Text counts on all axes alike.


SCALINGS = {
    "dynamic_ntk": {"scaling_factor": 2.0},
    "longrope": {"scaling_factor": 4.0, "short_factor": [1, 1.5], "long_factor": [3, 7.5]},
}


def by_length(rope_type):
    options = {"rope_type": rope_type, "original_max_position_embeddings": 4}
    return layers.RotaryEmbedding(100, **options, **SCALINGS[rope_type])


def turned_by_transformers(rope_type, x, length):
    """`x` is `(tokens, 4)`, at the last positions of a sequence of `length`."""
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    name, scaling = rope_type.removesuffix("_ntk"), dict(SCALINGS[rope_type])
    scaling |= {"rope_type": name, "rope_theta": 100.0, "factor": scaling.pop("scaling_factor")}
    trained = {"original_max_position_embeddings": 4} if name == "longrope" else {}
    longest = 16 if trained else 4
    config = LlamaConfig(
        hidden_size=4,
        num_attention_heads=1,
        max_position_embeddings=longest,
        rope_parameters=scaling | trained,
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[name](config, "cpu", seq_len=length)
    angles = np.outer(np.arange(length - len(x), length), frequencies.numpy())
    turned = amplitude * (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


@pytest.mark.parametrize("rope_type", SCALINGS)
def test_a_scaling_follows_the_length_of_each_sequence(rope_type):
    x, layer = normal(1, 9, 4), by_length(rope_type)
    for length in (4, 5, 9):
        close(layer(x[:, :length])[0], turned_by_transformers(rope_type, x[0, :length], length))
    block = built(layers.TransformerDecoder(8, 1, position=by_length(rope_type)), x.shape)
    packed = run(lambda x, s: block(x, segment_ids=s), x, np.repeat([[1, 2]], [3, 6], axis=1))
    close(packed, np.concatenate([array(block(x[:, :3])), array(block(x[:, 3:]))], axis=1))
    for positions in (None, np.arange(9)):
        padded = block(x, decoder_padding_mask=np.arange(9)[None] < 3, positions=positions)
        close(padded[:, :3], packed[:, :3])


@pytest.mark.parametrize("rope_type", SCALINGS)
def test_a_cached_key_keeps_the_length_at_which_it_was_written(rope_type):
    model = randomize(pe.models.CausalLM(12, 1, 1, 4, 8, position=by_length(rope_type)))
    [tokens], [score] = model.generate([[1, 5, 6]], 5, end_token_id=None, return_scores=True)
    [block], ids = model.decoder.blocks, np.array([[1, 5, 6, *tokens]])
    x, cache, hidden = array(model.embedding(ids)), np.zeros((1, 2, 8, 1, 4)), []
    normed = reference.norm(block._self_attention_layer_norm, x[0])
    keys = reference.dense(block._self_attention_layer.key_dense, normed)[:, 0]
    for start, end in ((0, 3), (3, 4), (4, 5), (5, 6), (6, 7)):
        index = {"self_attention_cache": cache, "self_attention_cache_update_index": start}
        outputs, cache = block(x[:, start:end], **index)
        close(cache[0, 0, start:end, 0], turned_by_transformers(rope_type, keys[start:end], end))
        hidden.append(array(outputs)[:, -1])
    logits = array(model.logits(model.decoder.norm(np.stack(hidden, 1))))[0]
    close(score, reference.log_softmax(logits)[range(5), tokens].mean(), 1e-4)
