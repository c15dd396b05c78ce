import keras
import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests import reference
from tests.helpers import (
    BLOCK_SCHEMES,
    array,
    built,
    close,
    normal,
    randomize,
    run,
)


def empty(batch, slots, heads=2):
    return np.zeros((batch, 2, slots, heads, 4), "float32")


def in_chunks(decoder, x, chunks, cache, options=lambda start, end: {}):
    outputs, start = [], 0
    for size in chunks:
        y, cache = decoder(
            x[:, start : start + size],
            self_attention_cache=cache,
            self_attention_cache_update_index=ops.convert_to_tensor(start),
            **options(start, start + size),
        )
        outputs.append(y)
        start += size
    return ops.concatenate(outputs, axis=1)


@pytest.mark.parametrize("position", BLOCK_SCHEMES)
def test_any_chunking_equals_the_full_pass(position):
    decoder, x = (
        built(layers.TransformerDecoder(16, 2, position=position), (1, 4, 8)),
        normal(1, 4, 8),
    )
    for chunks in ([4], [2, 2], [1, 1, 1, 1]):
        close(in_chunks(decoder, x, chunks, empty(1, 6))[0], reference.block(decoder, x[0]))


@pytest.mark.parametrize("position", ["sine", "learned"])
def test_absolute_schemes_follow_start_index(position):
    layer, x = built(layers.AddPositions(position, max_length=4), (1, 4, 8)), normal(1, 4, 8)
    close(ops.concatenate([layer(x[:, :2]), layer(x[:, 2:], start_index=2)], axis=1), layer(x))


@pytest.mark.parametrize("whole, compile_it", [(False, False), (True, False), (False, True)])
def test_left_padding_step_by_step(whole, compile_it):
    decoder = built(layers.TransformerDecoder(16, 2, position="alibi"), (1, 5, 8))
    x, mask = normal(1, 5, 8), np.array([[0, 0, 1, 1, 1]], bool)

    def decode(x, mask, cache):
        def options(start, end):
            return {"decoder_padding_mask": mask if whole else mask[:, start:end]}

        return in_chunks(decoder, x, [1] * 5, cache, options)

    y = run(decode, x, mask, empty(1, 5), compile_it=compile_it)
    close(y[0, 2:], reference.block(decoder, x[0, 2:]))


def test_the_cache_remembers_padding_from_mask_zero():
    embed = layers.TokenAndPositionEmbedding(10, 5, 8, mask_zero=True)
    decoder, ids = built(layers.TransformerDecoder(16, 2), (1, 5, 8)), np.array([[0, 0, 3, 4, 5]])
    full, cache = array(decoder(embed(ids))), empty(1, 5)
    for start, end in ((0, 3), (3, 4), (4, 5)):
        x = embed(ids[:, start:end], start_index=start)
        y, cache = decoder(x, self_attention_cache=cache, self_attention_cache_update_index=start)
        close(y[:, -1], full[:, end - 1])


def test_empty_slots_are_skipped_without_the_causal_mask():
    decoder, x = built(layers.TransformerDecoder(16, 2), (1, 3, 8)), normal(1, 3, 8)
    expected = decoder(x, use_causal_mask=False)
    options = {"use_causal_mask": False, "self_attention_cache_update_index": 0}
    y, cache = decoder(x, self_attention_cache=empty(1, 5), **options)
    close(y, expected)
    close(decoder(x, self_attention_cache=cache, use_causal_mask=False)[0], expected)


@pytest.mark.parametrize("source_slots", [3, 5])
def test_both_caches(source_slots):
    decoder = built(layers.TransformerDecoder(16, 2, num_key_value_heads=1), (1, 4, 8), (1, 3, 6))
    x, source = normal(1, 4, 8), normal(1, 3, 6, seed=1)
    expected, caches = (
        reference.block(decoder, x[0], source[0, :2]),
        (empty(1, 4, 1), empty(1, source_slots, 1)),
    )
    for step in range(4):
        y, *caches = decoder(
            x[:, step : step + 1],
            source * (step == 0),  # Later steps must read the cache.
            encoder_padding_mask=np.array([[1, 1, 0]]),
            self_attention_cache=caches[0],
            self_attention_cache_update_index=step,
            cross_attention_cache=caches[1],
            cross_attention_cache_update_index=0 if step == 0 else None,
        )
        close(y[0, 0], expected[step])


def test_segments_and_positions_cover_the_cache():
    decoder, x = (
        built(layers.TransformerDecoder(16, 2, position="relative"), (1, 4, 8)),
        normal(1, 4, 8),
    )
    for name, values in (("segment_ids", [[1, 1, 2, 2]]), ("positions", [[0, 3, 4, 9]])):
        whole = {name: np.array(values)}
        close(
            in_chunks(decoder, x, [1, 3], empty(1, 4), lambda *_, w=whole: w), decoder(x, **whole)
        )
    with pytest.raises(ValueError, match=r"positions.*cover all 4 slots"):
        in_chunks(decoder, x, [1], empty(1, 4), lambda *_: {"positions": np.array([0])})


def test_symbolic_caches_and_scores():
    inputs = [keras.Input(shape) for shape in [(None, 8), (3, 8), (2, None, 2, 4), (2, 3, 2, 4)]]
    decoder = layers.TransformerDecoder(16, 2)
    outputs = decoder(
        *inputs[:2],
        self_attention_cache=inputs[2],
        self_attention_cache_update_index=0,
        cross_attention_cache=inputs[3],
        cross_attention_cache_update_index=0,
        return_attention_scores=True,
    )
    shapes = [(None, 8), (2, None, 2, 4), (2, 3, 2, 4), (2, None, None), (2, None, 3)]
    assert [output.shape[1:] for output in outputs] == shapes
    model, x, source = randomize(keras.Model(inputs, outputs)), normal(1, 2, 8), normal(1, 3, 8)
    y, *_, own, cross = model.predict([x, source, empty(1, 5), empty(1, 3)], verbose=0)
    close(y[0], reference.block(decoder, x[0], source[0]))
    assert ((own[0, 0] > 0) == np.tri(2, 5)).all()
    close(cross.sum(-1), np.ones((1, 2, 2)))
