import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.keras_compat.masks import get_mask
from tests import reference
from tests.helpers import array, built, close, normal, randomize

X, SOURCE = normal(2, 5, 8), normal(2, 3, 6, seed=1)
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1]], bool)


def by_hand(stack, x, source=None):
    """One unpadded row, through NumPy blocks."""
    if isinstance(stack.position, pe.layers.SinePositionEncoding):
        x = x + reference.sine(range(len(x)), 8)
    for block in stack.blocks:
        x = reference.block(block, x, source)
    return reference.norm(stack.norm, x) if stack.options.normalize_first else x


@pytest.mark.parametrize(
    "options",
    [
        {"position": "sine"},
        {"position": "relative", "normalize_first": True, "gated": True},
        {"position": "rotary", "causal": True, "normalize_first": True, "sliding_window": 2},
    ],
    ids=lambda options: options["position"],
)
def test_a_stack_equals_its_blocks_in_numpy(options):
    stack = pe.layers.TransformerStack(2, 16, 2, **options)
    sources = [SOURCE] * stack.causal
    built(stack, X.shape, *[SOURCE.shape] * stack.causal)
    outputs = stack(X, *sources, MASK)
    assert array(get_mask(outputs)).tolist() == MASK.tolist()
    close(stack(X, *sources, mask=MASK), outputs)
    for row, real in enumerate(MASK):
        expected = by_hand(stack, X[row, real], *(source[row] for source in sources))
        close(array(outputs)[row, real], expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("explicit", [False, True])
def test_the_mask_reaches_the_next_layer_in_a_saved_model(causal, explicit, tmp_path):
    frames, mask = keras.Input((None, 8)), keras.Input((None,), dtype="bool")
    stack = pe.layers.TransformerStack(2, 16, 2, causal=causal, position="sine")
    if explicit:
        inputs, data = [frames, mask], [X, MASK]
        hidden = stack(frames, **{stack.padding_name: mask})
    else:
        inputs, data = frames, X * MASK[..., None]
        hidden = stack(keras.layers.Masking()(frames))
    randomize(keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(hidden))).save(
        tmp_path / "model.keras"
    )
    expected = [by_hand(stack, x[real]).mean(0) for x, real in zip(X, MASK, strict=True)]
    close(keras.saving.load_model(tmp_path / "model.keras")(data), expected)


@pytest.mark.parametrize("position", ["sine", "rotary"])
def test_cached_steps_equal_the_full_pass(position):
    stack = pe.layers.TransformerStack(2, 16, 2, causal=True, position=position)
    expected = array(built(stack, X.shape, SOURCE.shape)(X, SOURCE))
    own, cross = ops.zeros((2, 2, 2, 5, 2, 4)), ops.zeros((2, 2, 2, 3, 2, 4))
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        outputs, own, cross = stack(
            X[:, start:end],
            SOURCE,
            self_attention_cache=own,
            self_attention_cache_update_index=start,
            cross_attention_cache=cross,
            cross_attention_cache_update_index=None if start else 0,
            positions=np.arange(start, end),
        )
        close(outputs, expected[:, start:end])


def test_the_scores_have_an_axis_for_the_blocks():
    stack = built(pe.layers.TransformerStack(2, 16, 2), X.shape)
    symbolic = stack(keras.Input((5, 8)), return_attention_scores=True)
    assert [y.shape for y in symbolic] == [(None, 5, 8), (None, 2, 2, 5, 5)]
    x, (outputs, scores) = X, stack(X, return_attention_scores=True)
    for index, block in enumerate(stack.blocks):
        x, expected = block(x, return_attention_scores=True)
        close(scores[:, index], expected)
    close(outputs, x)


def test_dropout_follows_the_training_flag_of_a_model():
    stack = pe.layers.TransformerStack(1, 16, 2, dropout=0.5)
    model = keras.Sequential([keras.Input((None, 8)), stack])
    close(array(model(X))[0], by_hand(stack, X[0]))
    assert not np.allclose(array(model(X, training=True)), array(model(X)))


def test_calls_that_would_give_a_wrong_result_are_refused():
    stack = pe.layers.TransformerStack(2, 16, 2, causal=True, position="sine")
    cache = {"self_attention_cache_update_index": 0}
    with pytest.raises(ValueError, match="needs the `positions`"):
        stack(X, self_attention_cache=np.zeros((2, 2, 2, 5, 2, 4), "float32"), **cache)
    with pytest.raises(ValueError, match="self_attention_cache"):
        layers = np.zeros((2, 3, 2, 5, 2, 4), "float32")
        stack(X, self_attention_cache=layers, positions=np.arange(5), **cache)
    with pytest.raises(ValueError, match="causal"):
        pe.layers.TransformerStack(1, 16, 2).decode(X, None)
