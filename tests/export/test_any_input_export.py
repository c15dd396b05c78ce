"""Exports of models that read audio frames, pixels or a dict."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.export.tools import check_same_search, on_tensorflow
from tests.generation.tools import varied
from tests.helpers import BACKEND, SIZE, close, normal, once, randomize
from tests.models.fronts import FRONTS, fields, frames, pixels

TARGET = np.array([[1, 5, 6], [1, 8, 2], [1, 9, 4], [1, 3, 3]], "int32")


def named(data):
    """The inputs of an exported generator."""
    if isinstance(data, dict):
        return {f"encoder_inputs_{name}": value for name, value in data.items()}
    return {"encoder_inputs": data}


@pytest.mark.parametrize("make", FRONTS)
def test_a_classifier_through_model_export(make, tmp_path):
    front, data = make()
    size = {**SIZE, "vocabulary_size": None}
    check_export(randomize(pe.models.SequenceClassifier(**size, embedding=front)), data, tmp_path)


@pytest.mark.parametrize("make", [once(frames), fields])
def test_sequence_to_sequence_through_model_export(make, tmp_path):
    front, data = make()
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front)
    check_export(model, {"decoder_token_ids": TARGET, "encoder_inputs": data}, tmp_path)


def check_export(model, inputs, folder):
    expected = model(inputs)
    if BACKEND == "torch":
        import onnxruntime

        model.export(folder / "model.onnx", "onnx", verbose=False)
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        names = [x.name for x in session.get_inputs()]
        [outputs] = session.run(None, dict(zip(names, keras.tree.flatten(inputs), strict=True)))
    else:
        import tensorflow as tf

        options = {}
        if BACKEND == "jax" and "boxes" in str(model.input):
            # Keras would take the lengths of the words and of the boxes to be unrelated.
            axes = keras.tree.map_structure(
                lambda x: "b, t" if x is TARGET else "b, s, ...", inputs
            )
            options["jax2tf_kwargs"] = {"polymorphic_shapes": [axes]}
        model.export(folder / "model", verbose=False, **options)
        loaded = tf.saved_model.load(str(folder / "model"))
        outputs = loaded.serve(inputs).numpy()
    close(outputs, expected, 1e-4)


@on_tensorflow
@pytest.mark.parametrize("make", [pixels, fields])
def test_the_exported_generator(make, tmp_path, monkeypatch):
    import onnxruntime
    import tensorflow as tf

    front, data = make()
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front, end_token_id=[2, 7])
    pe.generation.export_generator(model, tmp_path, num_beams=3)
    loaded = tf.saved_model.load(str(tmp_path))
    result = loaded.signatures["generate"](**named(data), max_new_tokens=tf.constant(4))
    tokens, scores = model.generate(data, 4, 3, return_scores=True)
    assert result["token_ids"].numpy().tolist() == tokens.tolist()
    close(result["scores"], scores, 1e-4)

    with monkeypatch.context() as patch:  # A source of fixed length is then long, as Whisper's is.
        patch.setattr("keras_pe.layers.attention.kernel.MIN_BLOCK_QUERIES", 2)
        patch.setattr("keras_pe.layers.attention.kernel.CPU_BLOCK", 1)
        pe.generation.export_generator(model, tmp_path, "onnx")
    encoder, step = (
        onnxruntime.InferenceSession(tmp_path / f"{n}.onnx") for n in ("encoder", "decoder_step")
    )
    expected = model({"encoder_inputs": data, "decoder_token_ids": TARGET})
    source, mask = encoder.run(["source_cache", "source_mask"], named(data))
    feed = {"source_cache": source, "source_mask": mask, "cache": source[..., :0, :]}
    for i in range(3):
        feed["token_ids"] = TARGET[:, i : i + 1]
        logits, feed["cache"] = step.run(["logits", "new_cache"], feed)
        close(logits, expected[:, i], 1e-4)
    exported = pe.runtime.load(tmp_path)
    check_same_search(exported, model, data, 4, 3)
    with pytest.raises(ValueError, match=r"must have shape|takes the inputs"):
        exported.generate(np.ones((2, 5, 7), "float32"))


@on_tensorflow
def test_an_embedding_model_that_tensorflow_runs_as_functions(tmp_path):
    layers = keras.layers.Conv1D(3, 2, groups=3), keras.layers.LSTM(8, return_sequences=True)
    front, data = keras.Sequential([keras.Input((None, 3)), *layers]), normal(2, 5, 3)
    model = varied(pe.models.Seq2SeqTransformer, source_embedding=front, position=("shaw", "cope"))
    pe.generation.export_generator(model, tmp_path, "onnx")
    found = pe.runtime.load(tmp_path).generate(data, 4, return_scores=True)
    for actual, expected in zip(found, model.generate(data, 4, return_scores=True), strict=True):
        close(actual, expected, 1e-4)
