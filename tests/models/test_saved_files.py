"""Files in tests/data were saved by released versions. Never regenerate them."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import DATA, SIZE, close, once, python

IDS = np.array([[1, 8, 3, 5, 7, 2], [1, 9, 4, 2, 0, 0]], "int32")
FORMAT_1 = DATA / "format_1"
EXPECTED = np.load(FORMAT_1 / "more_outputs.npz")
PAIR = {"encoder_token_ids": IDS[:, ::-1].copy(), "decoder_token_ids": IDS}
NEXT_IDS = np.roll(IDS, -1, 1)
# The class, its options and a batch, for the models that were saved after one training step.
TRAINED = {
    "trained_seq2seq": (
        pe.models.Seq2SeqTransformer,
        {"position": "learned", "source_vocabulary_size": 12, "tie_output": False},
        (PAIR, NEXT_IDS),
    ),
    "trained_post_norm": (
        pe.models.Seq2SeqTransformer,
        {"position": ("relative", "learned"), "normalize_first": False},
        (PAIR, NEXT_IDS),
    ),
    "trained_causal_lm": (
        pe.models.CausalLM,
        {"position": "relative", "normalization": "rms"},
        (IDS, NEXT_IDS),
    ),
    "trained_classifier": (
        pe.models.SequenceClassifier,
        {"position": "learned"},
        (IDS, np.array([0, 1])),
    ),
}


@pytest.mark.parametrize("name", ["layers", "causal_lm", "classifier"])
def test_released_keras_files_open(name):
    model = keras.saving.load_model(FORMAT_1 / f"{name}.keras")
    close(model(IDS), np.load(FORMAT_1 / "outputs.npz")[name], 1e-4)


@pytest.mark.parametrize("suffix", [".keras", once(".weights.h5")])
@pytest.mark.parametrize("name", [name if "lm" in name else once(name) for name in TRAINED])
def test_released_models_train_on_with_their_optimizer_state(name, suffix):
    kind, options, (x, y) = TRAINED[name]
    if suffix == ".keras":
        model = keras.saving.load_model(FORMAT_1 / f"{name}.keras")
    else:
        model = kind(**SIZE | {"num_layers": 2}, dropout=0.0, max_length=6, **options)
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
        model.optimizer.build(model.trainable_variables)
        model.load_weights(FORMAT_1 / f"{name}.weights.h5")
    close(model(x), EXPECTED[name], 1e-4)
    model.train_on_batch(x, y)
    close(model(x), EXPECTED[f"{name}_next"], 1e-4)


@pytest.mark.parametrize("name", ["int8_causal_lm", "int8_layers", "lora", "lost_mask", "cut"])
def test_released_files_keep_their_outputs_when_saved_again(name, tmp_path):
    model = keras.saving.load_model(FORMAT_1 / f"{name}.keras")
    close(model(IDS), EXPECTED[name], 1e-4)
    model.save(tmp_path / "again.keras")
    close(keras.saving.load_model(tmp_path / "again.keras")(IDS), EXPECTED[name], 1e-4)


def test_a_released_file_that_lost_its_mask_is_cloned_as_it_is():
    model = keras.saving.load_model(FORMAT_1 / "lost_mask.keras")
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    close(clone(IDS), EXPECTED["lost_mask"], 1e-4)


def test_released_weights_of_layers_open():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            pe.layers.TokenAndPositionEmbedding(12, 6, 8, mask_zero=True),
            pe.layers.TransformerEncoder(16, 2),
            pe.layers.TransformerDecoder(16, 2, gated=True, position="relative"),
        ]
    )
    model.load_weights(FORMAT_1 / "layers.weights.h5")
    close(model(IDS), EXPECTED["layers_weights"], 1e-4)


def test_a_released_model_folder_opens():
    translator = pe.text.Translator.load(FORMAT_1 / "translator")
    logits = translator.model({"encoder_token_ids": IDS, "decoder_token_ids": IDS})
    close(logits, np.load(FORMAT_1 / "outputs.npz")["translator"], 1e-4)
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
