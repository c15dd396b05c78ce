"""Files in tests/data were saved by released versions. Never regenerate them."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import DATA, SIZE, close, python

IDS = np.array([[1, 8, 3, 5, 7, 2], [1, 9, 4, 2, 0, 0]], "int32")


@pytest.mark.parametrize("name", ["layers", "causal_lm", "classifier"])
def test_released_keras_files_open(name):
    model = keras.saving.load_model(DATA / "format_1" / f"{name}.keras")
    close(model(IDS), np.load(DATA / "format_1" / "outputs.npz")[name], 1e-4)


def test_a_released_model_folder_opens():
    translator = pe.text.Translator.load(DATA / "format_1" / "translator")
    logits = translator.model({"encoder_token_ids": IDS, "decoder_token_ids": IDS})
    close(logits, np.load(DATA / "format_1" / "outputs.npz")["translator"], 1e-4)
    assert translator.translate(["the dog bites the man"]) == ["der Hund beißt den Mann"]


def test_a_kerashub_file_opens():
    outputs = pe.load_keras_hub_model(DATA / "keras_hub" / "model.keras")(IDS[:1])
    close(outputs, np.load(DATA / "keras_hub" / "outputs.npy"), 1e-5)


def test_a_trained_model_opens_in_a_new_process_without_warnings(tmp_path):
    model = pe.models.CausalLM(**SIZE, dropout=0.1, position="relative")
    model.compile("adam", pe.training.TokenCrossEntropy(0.1), metrics=["accuracy"])
    model.train_on_batch(IDS, IDS)
    model.save(tmp_path / "model.keras")
    program = f"""
import warnings, numpy as np, keras_pe, keras
warnings.simplefilter("error", UserWarning)
model = keras.saving.load_model(sys.argv[1])
assert int(model.optimizer.iterations.numpy()) == 1 and model.loss.label_smoothing == 0.1
np.save(sys.argv[2], model.predict(np.array({IDS.tolist()}), verbose=0))
"""
    python(program, tmp_path / "model.keras", tmp_path / "out.npy")
    close(np.load(tmp_path / "out.npy"), model(IDS))
