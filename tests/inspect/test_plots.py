import io
from xml.etree import ElementTree

import keras
import matplotlib as mpl
import numpy as np
import pytest
from matplotlib import pyplot

import keras_pe as pe
from keras_pe.text.trainer.loop import Progress
from tests.helpers import built, close, documented_scheme
from tests.schemes import Distance, Relative

once = pytest.mark.once
mpl.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def image(ax):
    assert ax.get_xlabel() and ax.get_ylabel()
    return np.asarray(ax.images[0].get_array())


def test_the_sine_pictures_show_the_formula():
    angles = np.arange(100)[:, None] / 10000 ** (np.arange(0, 512, 2) / 512)
    table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(100, 512)
    ax = pyplot.subplots()[1]
    assert pe.inspect.plot_encoding("sine", ax=ax) is ax and ax.images[0].colorbar
    close(image(ax), table)
    waves = pe.inspect.plot_waves("sine", [4, 101]).lines
    close([line.get_ydata() for line in waves], table[:, [4, 101]].T)
    close(image(pe.inspect.plot_similarity("sine")), table @ table.T / 256)


def test_decay_by_distance():
    offsets = np.arange(-10, 11)
    lines = pe.inspect.plot_decay("alibi", 21, 2).lines
    close([line.get_ydata() for line in lines], -abs(offsets) * np.array([[2**-4], [2**-8]]))
    [line] = pe.inspect.plot_decay("rotary", 21, 8).lines
    close(line.get_xdata(), offsets)
    close(line.get_ydata(), np.cos(offsets[:, None] * [1, 0.1, 0.01, 0.001]).mean(1))


def test_schemes_that_must_be_causal_are_drawn_for_earlier_keys():
    distances, pairs = np.arange(10, -1, -1)[:, None], np.arange(4)
    [line] = pe.inspect.plot_decay(pe.layers.XPosEmbedding(scale_base=8), 21, 8).lines
    decay = ((pairs / 4 + 0.4) / 1.4) ** (distances / 8)
    close(line.get_xdata(), -distances[:, 0])
    close(line.get_ydata(), (decay * np.cos(distances * 0.1**pairs)).mean(1), 1e-4)
    assert [len(line.get_xdata()) for line in pe.inspect.plot_decay("fire", 21, 2).lines] == [
        11
    ] * 2


@pytest.mark.parametrize(
    "kind", [pe.layers.SinePositionEncoding, pe.layers.RotaryEmbedding, pe.layers.AlibiBias]
)
def test_timestamps_are_drawn_one_unit_apart(kind):
    close(*(image(pe.inspect.plot_encoding(kind(time_unit=unit), 9, 4)) for unit in (60, None)))


def test_a_trained_table_is_drawn_whole_and_an_unbuilt_one_stays_unbuilt():
    trained = built(pe.layers.PositionEmbedding(7), (None, None, 6))
    close(image(pe.inspect.plot_encoding(trained)), trained.weights[0])
    fresh = pe.layers.PositionEmbedding(7)
    assert image(pe.inspect.plot_encoding(fresh)).shape == (7, 512) and not fresh.built


@once
def test_every_scheme_has_a_heat_map():
    for scheme, shape in [
        ("learned", (100, 512)),
        ("rotary", (100, 64)),
        ("alibi", (100, 8)),
        ("fire", (100, 8)),
        (pe.layers.RotaryEmbedding(rope_type="dynamic_ntk"), (100, 64)),
        (pe.layers.RotaryEmbedding(sections=(8, 24)), (100, 64)),
        (pe.layers.RelativePositionBias(3), (100, 3)),
        (pe.layers.GridSinePositionEncoding((2, 3)), (6, 512)),
        (pe.layers.GridPositionEmbedding((2, 3)), (6, 512)),
        (pe.layers.GridRotaryEmbedding((2, 3)), (6, 64)),
        (documented_scheme()(), (100, 8)),
    ]:
        assert image(pe.inspect.plot_encoding(scheme)).shape == shape


@once
def test_attention_shows_each_head_and_tokens_as_text():
    tokens, keys = ["$x^$", "<s>", r"\$ & a_b"], ["$5 or $6", "a\nb"]
    weights = np.random.default_rng(0).random((1, 5, 3, 2))
    panels = pe.inspect.plot_attention(weights, tokens, keys)
    close([image(panel) for panel in panels], weights[0])
    file = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        panels[0].figure.savefig(file, format="svg")
    drawn = list(ElementTree.fromstring(file.getvalue()).itertext())
    assert [drawn.count(text) for text in (*tokens, "$5 or $6", r"a\nb")] == [5] * 5
    assert "attention weight" in drawn


@once
def test_training_curves_from_fit_and_from_progress():
    def points(history):
        return [line.get_xydata().tolist() for line in pe.inspect.plot_training(history).lines]

    model, x = keras.Sequential([keras.layers.Dense(1)]), np.ones((2, 1))
    model.compile("sgd", "mse")
    history = model.fit(
        x, x, validation_data=(x, x), initial_epoch=1, epochs=6, validation_freq=2, verbose=0
    )
    logs = history.history
    assert points(history) == [
        [list(pair) for pair in zip(epochs, logs[name], strict=True)]
        for epochs, name in (([2, 3, 4, 5, 6], "loss"), ([2, 4, 6], "val_loss"))
    ]
    assert points({"loss": [3, 2]}) == [[[1, 3], [2, 2]]]
    run = [Progress(1, 0.5, 0.1, 3.0), Progress(2, 1.0, 0.2, 2.0, validation_loss=2.5)]
    assert points(run) == [[[1, 3], [2, 2]], [[2, 2.5]]]


@once
@pytest.mark.parametrize(
    ("plot", "arguments", "message"),
    [
        ("plot_encoding", ["rope"], "'rotary'"),
        ("plot_encoding", [None], "position scheme"),
        ("plot_encoding", ["sine", 0], "length=0"),
        ("plot_encoding", [pe.layers.PositionEmbedding(4), 5], "sequence_length"),
        ("plot_waves", ["sine", [512]], "from 0 to 511"),
        ("plot_similarity", ["alibi"], "plot_decay"),
        ("plot_encoding", ["xpos"], "plot_decay"),
        ("plot_decay", ["shaw"], "plot_attention"),
        ("plot_encoding", ["cope"], "plot_attention"),
        ("plot_attention", [np.ones((2, 2, 3, 3))], "pick one row"),
        ("plot_attention", [np.ones((3, 3)), ["a", "b"]], "3 tokens"),
        ("plot_attention", [np.ones((3, 3)), "dog"], "3 tokens"),
        ("plot_training", [[]], "History"),
        ("plot_training", [{"loss": [1]}, "accuracy"], "one of 'loss'"),
        ("plot_training", [{"loss": [1] * 5, "val_loss": [1]}], "does not tell their epochs"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(plot, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(pe.inspect, plot)(*arguments)
    assert not pyplot.get_fignums()


def test_schemes_with_several_axes_or_with_hooks_that_need_data():
    [line] = pe.inspect.plot_decay(Distance(), length=5).lines
    assert line.get_ydata().tolist() == [-4, -2, 0, -2, -4]
    with pytest.raises(ValueError, match="plot_attention"):
        pe.inspect.plot_decay(Relative())
