import threading

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.layers import probe
from keras_pe.layers.sublayers import layers_in
from tests.helpers import SIZE, array, close, differ, normal, python, randomize
from tests.models.fronts import frames

once = pytest.mark.once
PADDED = np.array([[3, 4, 5, 6], [7, 8, 0, 0]])
FULL = np.array([[3, 4, 5, 6], [7, 8, 9, 1]])


def embedding(mask_zero=True, name="words"):
    return keras.layers.Embedding(12, 8, mask_zero=mask_zero, name=name)


def encoder(name="block", **options):
    return pe.layers.TransformerEncoder(16, 2, name=name, **options)


class Custom(keras.Model):
    """A subclassed model that runs `forward(inputs, *parts)`."""

    def __init__(self, forward, *parts):
        super().__init__()
        self.run, self.parts = forward, list(parts)

    def call(self, inputs):
        return self.run(inputs, *self.parts)


def test_the_example_has_the_textbook_shapes_and_masks():
    steps = pe.inspect.trace_example()
    wide, heads, square = (2, 4, 4), (2, 2, 4, 2), (2, 2, 4, 4)
    attention = [(2, 4), *[wide] * 3, *[heads] * 3, *[square] * 3, heads, wide, wide, wide]
    feed_forward = [(2, 4, 16), wide, wide]
    assert [step.shape for step in steps] == [
        *[(2, 4)] * 2,
        *[wide] * 3 + attention + feed_forward,
        *[wide] * 3 + attention * 2 + feed_forward,
        *[(2, 4, 14)] * 2,
        (2, 4),
    ]
    assert len({step.name for step in steps}) == len(steps) and not steps.problems
    real = np.array([[1, 1, 1, 1], [1, 1, 1, 0]], bool)[:, None, None, :]
    for name, visible in [
        ("encoder_0/self_attention", real),
        ("decoder_0/self_attention", real & np.tri(4, dtype=bool)),
        ("decoder_0/cross_attention", real),
    ]:
        q, k, v = (
            steps[f"{name}/{label}"].value.reshape(2, 4, 2, 2).swapaxes(1, 2)
            for label in ("queries", "keys", "values")
        )
        scores = q @ k.swapaxes(2, 3) / 2**0.5
        weights = np.exp(scores) * visible
        weights /= weights.sum(-1, keepdims=True)
        close(steps[f"{name}/scores"].value * real, scores * real)
        close(steps[f"{name}/weights"].value, weights)
        assert ((steps[f"{name}/weights"].value > 0) == visible).all()
        close(steps[f"{name}/joined heads"].value, (weights @ v).swapaxes(1, 2).reshape(wide))
    logits = steps["token_embedding/logits"].value
    close(steps[-2].value, np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    assert (steps[-1].value == logits.argmax(-1)).all()


def functional():
    ids = keras.Input((None,), dtype="int32")
    x = embedding()(ids)
    x = keras.layers.Dense(8, name="between")(x + pe.layers.SinePositionEncoding()(x))
    return keras.Model(ids, encoder()(x) * 2)


def sequential():
    first = pe.layers.TokenAndPositionEmbedding(12, 4, 8, mask_zero=True)
    return keras.Sequential([first, keras.layers.Dense(8, name="between"), encoder()])


def subclassed():
    parts = embedding(), pe.layers.AddPositions(), keras.layers.Dense(8, name="between"), encoder()
    return Custom(lambda ids, a, b, c, d: d(c(b(a(ids)))), *parts)


@pytest.mark.parametrize("make", [functional, sequential, subclassed])
def test_any_kind_of_model_with_its_other_layers(make):
    model = make()
    steps = pe.trace(model, PADDED.tolist())
    close(steps[-1].value, model(PADDED))
    index = steps.index(steps["between/output"])
    [dense] = [layer for layer in model.layers if layer.name == "between"]
    close(steps[index].value, steps[index - 1].value @ array(dense.kernel))
    assert "block/self_attention/padding mask" in steps[index:]
    assert (steps[0].value == PADDED).all() and not steps.problems


def test_a_single_layer_with_call_arguments_in_half_precision():
    block, x = encoder(dtype="mixed_bfloat16", position="rotary"), normal(2, 4, 8)
    steps = pe.trace(block, x, padding_mask=PADDED != 0)
    assert not steps["block/self_attention/weights"].value[1, :, :, 2:].any()
    close(steps[-1].value, block(x, padding_mask=PADDED != 0), 0.1)


def test_nested_models_recurrent_layers_and_several_outputs():
    ids = keras.Input((None,), dtype="int32")
    x = keras.Sequential([embedding(), encoder()], name="inner")(ids)
    x = keras.layers.GRU(8, return_sequences=True, name="gru")(x)
    model = keras.Model(ids, encoder("last")(x, return_attention_scores=True))
    steps, (outputs, weights) = pe.trace(model, PADDED), model(PADDED)
    close(steps["last/add and norm #2"].value, outputs)
    close(steps["last/self_attention/weights"].value, weights)
    assert "inner/words/output" in steps and "gru/output" in steps and not steps.problems
    assert steps[-1].name == "last/add and norm #2"


@once
def test_a_quantized_model_has_the_same_steps():
    model = pe.models.CausalLM(**SIZE)
    names = [step.name for step in pe.trace(model, FULL)]
    model.quantize("int8")
    steps = pe.trace(model, FULL)
    assert [step.name for step in steps] == names
    close(steps[-1].value, model(FULL), 1e-2)


def test_nothing_changes_even_in_training_or_after_an_error():
    parts = [pe.layers.TokenAndPositionEmbedding(12, 4, 8), keras.layers.BatchNormalization()]
    model = keras.Sequential([*parts, encoder(dropout=0.5)])
    plain = array(model(FULL))

    def state():
        values = [array(variable).tolist() for variable in model.variables]
        hooks = keras.Layer.__call__, keras.Operation.__call__, probe.active()
        classes = [type(layer) for layer in layers_in(model)]
        return values, hooks, classes, [sorted(vars(layer)) for layer in model.layers]

    before = state()
    differ(pe.trace(model, FULL, training=True)[-1].value, plain)
    assert state() == before
    with pytest.raises(ValueError, match="token id") as error:
        pe.trace(model, FULL + 20)
    assert "inputs/input" in error.value.__notes__[-1] and state() == before
    close(model(FULL), plain)


@once
def test_other_threads_are_not_recorded():
    other, results = encoder("other"), []

    def forward(x, block):
        thread = threading.Thread(target=lambda: results.append(other(x)))
        thread.start()
        thread.join()
        return block(x)

    steps = pe.trace(Custom(forward, encoder()), normal(2, 4, 8))
    assert results and {step.layer.split("/")[0] for step in steps} == {"inputs", "block"}


def test_a_trace_leaves_keras_and_other_layers_alone():
    def state():
        return keras.Layer.__call__, keras.Operation.__call__, type(stranger).__call__

    def forward(x, dense):
        during.append(state())
        return stranger(dense(x))

    stranger, during = keras.layers.Dense(8, name="stranger"), []
    steps = pe.trace(Custom(forward, keras.layers.Dense(8, name="own")), normal(2, 4, 8))
    assert set(during) == {state()} and "own/output" in steps and "stranger/output" not in steps


def test_a_model_with_an_embedding_and_a_stack_of_the_users():
    (front, data), stack = frames(), pe.layers.TransformerStack(2, 8, 2, name="own")
    model = pe.models.Seq2SeqTransformer(**SIZE, source_embedding=front, encoder=stack)
    inputs = {"encoder_inputs": data[:2], "decoder_token_ids": FULL}
    steps = pe.trace(model, inputs)
    close(steps[-1].value, model(inputs))
    assert not steps["own/own_1/self_attention/weights"].value[1, :, :, 2:].any()
    assert steps.index(steps["own/own_1/add and norm #2"]) + 1 == steps.index(
        steps["token_embedding/embedding"]
    )
    assert not steps.problems


def test_the_first_nan_is_named():
    model = pe.models.SequenceClassifier(**SIZE)
    [kernel] = [w for w in model.weights if w.path.endswith("value/kernel")]
    kernel.assign(np.full(kernel.shape, np.nan, "float32"))
    steps = pe.trace(model, PADDED)
    assert steps.problems == ("The first NaN is in encoder_0/self_attention/values.",)
    assert steps.problems[0] in str(steps) and steps.problems[0] in steps._repr_html_()
    [problem] = pe.trace(encoder(), normal(1, 4, 8) * np.inf).problems
    assert "inputs/input holds an infinity" in problem


def with_a_class_token(ids, words, block):
    return block(ops.concatenate([ops.ones((2, 1, 8)), words(ids)], axis=1))


LOSING = {
    "bare product": (lambda ids, words, block: block(words(ids) * 2), encoder),
    "class token": (with_a_class_token, encoder),
    "causal": (
        lambda ids, words, block: block(words(ids) * 2),
        lambda: pe.layers.TransformerDecoder(16, 2, name="block"),
    ),
}


@pytest.mark.parametrize("case", LOSING)
def test_a_lost_mask_is_named_only_if_there_is_padding(case):
    forward, block = LOSING[case]
    model = Custom(forward, embedding(), block())
    [problem] = pe.trace(model, PADDED).problems
    assert "lost before block/self_attention" in problem and "words/output" in problem
    assert not pe.trace(model, FULL).problems


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_lost_in_a_layer_between_two_blocks():
    between = keras.layers.Conv1D(8, 3, padding="same")
    model = keras.Sequential([embedding(), encoder("first"), between, encoder("second")])
    [problem] = pe.trace(model, PADDED).problems
    assert "before second/" in problem and "is first/add and norm #2" in problem


@pytest.mark.parametrize("lose", [False, True])
def test_an_unpadded_target_needs_no_mask_but_its_source_does(lose):
    def forward(inputs, source_words, target_words, block, first, second):
        source, target = block(source_words(inputs[0])), target_words(inputs[1]) * 2
        return second(first(target, source), source * 2 if lose else source)

    decoders = (pe.layers.TransformerDecoder(16, 2, name=name) for name in ("first", "second"))
    model = Custom(forward, embedding(), embedding(False, "target"), encoder(), *decoders)
    model((PADDED, FULL))
    problems = pe.trace(randomize(model), (PADDED, FULL)).problems
    assert ["second/cross_attention" in problem for problem in problems] == [True] * lose


@pytest.mark.parametrize(
    "hiding",
    [
        {"padding_mask": PADDED != 0},
        {"attention_mask": (PADDED != 0)[:, None, :]},
        {"attention_bias": np.where(PADDED, 0, -1e9).astype("float32")[:, None, None, :]},
        {"segment_ids": np.sign(PADDED)},
    ],
    ids=lambda hiding: next(iter(hiding)),
)
def test_padding_hidden_in_another_way_is_no_problem(hiding):
    def forward(ids, words, first, second):
        return second(first(words(ids) * 2, **hiding) * 2, **hiding)

    assert not pe.trace(Custom(forward, embedding(), encoder(), encoder("next")), PADDED).problems


@once
def test_names_stay_text_in_both_tables():
    name = "<script>[bold]:dog:" + "x" * 100
    steps = pe.trace(keras.layers.ReLU(name=name), np.array([[-1.0, 2.5]]))
    assert str(steps).splitlines()[-1].split() == [name, "output", "(1,", "2)", "0", "to", "2.5"]
    assert "<script>" not in steps._repr_html_() and "&lt;script&gt;" in steps._repr_html_()
    assert f"{name}/output" in steps and list(steps[1:]) == [steps[1]]
    with pytest.raises(KeyError, match=r"nearest names are \['inputs/input'"):
        steps["input"]
    with pytest.raises(ValueError, match="Keras model or layer"):
        pe.trace("model.keras", FULL)


@once
def test_only_plots_need_matplotlib():
    program = """
import sys, keras_pe as pe
assert "keras_pe.inspect" not in sys.modules
print(pe.inspect.trace_example()[-1])
try:
    pe.inspect.plot_encoding("sine")
except ImportError as error:
    print(error)
"""
    absent = ["matplotlib", "tokenizers", "tensorflow", "jax"]
    output = python(program, without=absent, KERAS_BACKEND="torch")
    assert "prediction/argmax" in output and '".[plot]"' in output
