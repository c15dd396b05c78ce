"""Plain `model.export`, run at other sizes in a process without Keras or keras_pe."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import layers
from keras_pe.keras_compat import callers
from tests.helpers import BACKEND, SIZE, close, documented_scheme, python, randomize

FORMATS = {
    "tensorflow": ["tf_saved_model", "onnx", "litert"],
    "jax": ["tf_saved_model", "onnx"],
    "torch": ["onnx", "torch"],
}
FILES = {
    "tf_saved_model": "model",
    "onnx": "model.onnx",
    "litert": "model.tflite",
    "torch": "model.pt2",
}
RUNNERS = {
    "tf_saved_model": """
import tensorflow as tf
loaded = tf.saved_model.load(path)
def run(x):
    return loaded.serve(x).numpy()
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
def run(x):
    values = [x[name] for name in sorted(x)] if isinstance(x, dict) else [x]
    return session.run(None, {i.name: v for i, v in zip(session.get_inputs(), values)})[0]
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
runner = Interpreter(path).get_signature_runner()
def run(x):
    values = [x[name] for name in sorted(x)] if isinstance(x, dict) else [x]
    return next(iter(runner(**dict(zip(sorted(runner.get_input_details()), values))).values()))
""",
    "torch": """
import torch
module = torch.export.load(path).module()
def run(x):
    x = {k: torch.tensor(v) for k, v in x.items()} if isinstance(x, dict) else torch.tensor(x)
    return module(x).detach().numpy()
""",
}


def padded_ids(batch, length):
    ids = np.random.default_rng(length).integers(1, 12, (batch, length), "int32")
    ids[-1, :1], ids[0, -2:] = 0, 0
    return ids


def check(model, format, samples, tmp_path):
    options = {}
    if format == "torch":
        import torch

        shape = keras.tree.flatten(model.input)[0].shape
        axes = {i: torch.export.Dim.DYNAMIC for i, size in enumerate(shape) if size is None}
        options["dynamic_shapes"] = [(keras.tree.map_structure(lambda _: axes, samples[0]),)]
    path = tmp_path / FILES[format]
    # Eager calls are the quicker way on TensorFlow, and one compiled call on JAX.
    expected = [model.predict(x, verbose=0) if BACKEND == "jax" else model(x) for x in samples]
    model(
        keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype="int32"), samples[0])
    )  # Keras wants a call before ONNX export.
    model.export(str(path), format=format, verbose=False, **options)
    np.save(tmp_path / "inputs.npy", np.array([samples, None], object))
    program = f"""
import numpy as np
path = sys.argv[1]
{RUNNERS[format]}
np.savez(sys.argv[3], *map(run, np.load(sys.argv[2], allow_pickle=True)[0]))
"""
    python(program, path, tmp_path / "inputs.npy", tmp_path / "out.npz", without=["keras_pe"])
    for output, right in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True):
        close(output, right, 2e-4)


@pytest.fixture
def one_loop(format, monkeypatch):
    """Converting the loop for long rows takes most of the time. LiteRT converts the same graph."""
    if (BACKEND, format) == ("tensorflow", "tf_saved_model"):
        monkeypatch.setattr("keras_pe.layers.attention.kernel._has_open_length", lambda *_: False)


def every_scheme():
    ids = keras.Input((None,), dtype="int32")
    x = layers.TokenAndPositionEmbedding(12, 30, 8, mask_zero=True)(ids)
    x = x + layers.SinePositionEncoding()(x)
    x = layers.AddPositions(layers.GridSinePositionEncoding((5, 6)))(x, start_index=1)
    x = layers.AddPositions(layers.GridPositionEmbedding((5, 6)))(x, start_index=2)
    x = layers.TransformerEncoder(16, 2, activation="gelu", position="rotary")(x)
    x = layers.TransformerEncoder(16, 2, activation="tanh", position="alibi", dropout=0.1)(
        x, segment_ids=ids > 4
    )
    x = layers.TransformerDecoder(
        16, 2, position=layers.GridRotaryEmbedding((5, 6), pairing="adjacent")
    )(x)
    x = layers.TransformerDecoder(16, 2, position=documented_scheme()())(x)
    modern = {"num_key_value_heads": 1, "normalization": "rms", "gated": True, "use_bias": False}
    y = layers.TransformerDecoder(
        16, 2, activation="silu", position="relative", sliding_window=4, **modern
    )(x, x)
    return randomize(keras.Model(ids, keras.layers.GlobalAveragePooling1D()(y)))


@pytest.mark.parametrize("format", FORMATS[BACKEND])
def test_a_model_with_every_scheme(format, tmp_path, one_loop):
    check(every_scheme(), format, [padded_ids(3, 7), padded_ids(1, 21)], tmp_path)


def the_other_layers():
    ids = keras.Input((None,), dtype="int32")
    table = layers.ReversibleEmbedding(12, 8, mask_zero=True)
    x = layers.RMSNormalization()(layers.FNetEncoder(16)(table(ids)))
    scalings = {
        "longrope": {"short_factor": [1, 2], "long_factor": [3, 4]},
        "dynamic_ntk": {"scaling_factor": 2},
    }
    schemes = [
        layers.RotaryEmbedding(rope_type=name, original_max_position_embeddings=8, **options)
        for name, options in scalings.items()
    ]
    for position in ("shaw", "xpos", "fire", "cope", *schemes):
        x = layers.MultiHeadAttention(2, 4, position=position)(x, x, use_causal_mask=True) + x
    options = {"query_key_norm": True, "attention_soft_cap": 2.0, "stochastic_depth": 0.1}
    x = layers.TransformerEncoder(16, 2, head_dim=3, **options)(x)
    logits = layers.MaskedLMHead(token_embedding=table)(x, ids // 3)
    return randomize(keras.Model(ids, logits), scale=0.3)


@pytest.mark.parametrize("format", FORMATS[BACKEND])
def test_a_model_with_the_other_layers(format, tmp_path, one_loop):
    check(the_other_layers(), format, [padded_ids(3, 7), padded_ids(1, 21)], tmp_path)


@pytest.mark.parametrize("format", FORMATS[BACKEND])
def test_grids_of_any_size_and_timestamps(format, tmp_path, one_loop):
    is_open = (BACKEND, format) != ("jax", "onnx")  # jax2onnx cannot join two open axes.
    ids = keras.Input((None, None) if is_open else (2, 4), dtype="int32")
    x = keras.layers.Embedding(12, 8)(ids)
    x = layers.AddPositions(layers.GridPositionEmbedding((2, 3), resize=True))(x)
    x, cells = layers.FlattenGrid(1)(x, return_positions=True)
    rotary = layers.GridRotaryEmbedding((2, 3), num_extra_tokens=1)
    x = layers.TransformerEncoder(16, 2, position=rotary)(x, positions=cells)
    for scheme in (layers.RotaryEmbedding(time_unit=2), layers.AlibiBias(time_unit=2)):
        x = layers.TransformerEncoder(16, 2, position=scheme)(x, positions=cells[..., 1])
    samples = [padded_ids(6, 4).reshape(3, 2, 4), padded_ids(5, 3)[None]]
    check(randomize(keras.Model(ids, x)), format, samples[: 1 + is_open], tmp_path)


@pytest.mark.parametrize("format", FORMATS[BACKEND])
def test_the_translation_model(format, tmp_path):
    samples = [
        {
            "encoder_token_ids": padded_ids(batch, source),
            "decoder_token_ids": padded_ids(batch, target),
        }
        for batch, source, target in (
            (3, 7, 5),
            (1, 4, 19),
            (2, 1500, 1300),
        )  # The last takes blocks.
    ]
    check(randomize(pe.models.Seq2SeqTransformer(**SIZE)), format, samples, tmp_path)


@pytest.mark.parametrize("format", FORMATS[BACKEND])
def test_a_fixed_length_long_enough_for_blocks(format, tmp_path):
    ids = keras.Input((600,), dtype="int32")
    x = keras.layers.Embedding(12, 8, mask_zero=True)(ids)
    model = randomize(keras.Model(ids, layers.TransformerDecoder(8, 2, position="relative")(x)))
    check(model, format, [padded_ids(3, 600)], tmp_path)


@pytest.mark.parametrize(
    "format", {"tensorflow": ["torch"], "jax": ["litert", "torch"], "torch": []}[BACKEND]
)
def test_the_pairs_that_keras_itself_cannot_do(format, tmp_path):
    plain = [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(9, 4),
        keras.layers.Dense(2),
    ]
    with pytest.raises((ValueError, RuntimeError, NotImplementedError), match=r"(?i)backend"):
        keras.Sequential(plain).export(str(tmp_path / FILES[format]), format=format)


@pytest.mark.skipif(BACKEND == "torch", reason="torch's exports never loop")
def test_is_exporting_to_onnx(tmp_path):
    class Traced(Exception):
        """Ends the export, whose rest is slow."""

    def look(x):
        if callers.is_exporting_to_onnx():
            raise Traced
        return x

    model = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(look)])
    model(np.ones((1, 4)))
    with pytest.raises(Traced):
        model.export(str(tmp_path / "model.onnx"), format="onnx", verbose=False)
