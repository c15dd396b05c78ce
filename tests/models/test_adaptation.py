import keras
import numpy as np
import pytest

import keras_pe as pe
from tests import reference
from tests.helpers import SIZE, array, close, differ, documented_scheme, randomize

pytestmark = pytest.mark.filterwarnings("error:.*mask:UserWarning")
IDS = np.array([[1, 8, 3, 5, 2], [1, 9, 4, 2, 0]], "int32")


def sequential():
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            pe.layers.TokenAndPositionEmbedding(12, 5, 8, mask_zero=True),
            pe.layers.TransformerEncoder(16, 2),
            pe.layers.TransformerDecoder(16, 2, gated=True, position="relative"),
        ]
    )


def language_model():
    return pe.models.CausalLM(**SIZE)


def reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    return keras.saving.load_model(tmp_path / "model.keras")


def own_score(model, prompt, tokens):
    steps = reference.log_softmax(array(model(np.array([[*prompt, *tokens[:-1]]])))[0])
    return steps[np.arange(len(tokens)) + len(prompt) - 1, tokens].mean()


@pytest.mark.parametrize("make", [sequential, language_model])
def test_int8_survives_saving(make, tmp_path):
    model = randomize(make())
    before = array(model(IDS))
    model.quantize("int8")
    loaded = reloaded(model, tmp_path)
    assert all(w.dtype == "int8" for w in loaded.weights if w.name == "kernel")
    close(loaded(IDS), model(IDS), 0)
    close(loaded(IDS), before, 0.2)
    differ(loaded(IDS), before)
    close(reloaded(loaded, tmp_path)(IDS), model(IDS), 0)


@pytest.mark.parametrize("make", [sequential, language_model])
def test_lora_trains_only_its_updates(make, tmp_path):
    model = randomize(make())
    before, frozen = array(model(IDS)), [(w, array(w).copy()) for w in model.weights]
    pe.layers.enable_lora(model, rank=2)
    close(model(IDS), before)
    assert model.trainable_weights and all("lora" in w.name for w in model.trainable_weights)
    model.compile(keras.optimizers.Adam(0.05), "mse")
    model.fit(IDS, before + 1, epochs=3, verbose=0)
    differ(model(IDS), before)
    assert all((array(weight) == value).all() for weight, value in frozen)
    close(reloaded(model, tmp_path)(IDS), model(IDS))


def test_generate_follows_lora_and_quantization():
    model = randomize(language_model())
    model.generate([[1, 8]], 3, end_token_id=None, return_scores=True)
    for change in (
        lambda: (pe.layers.enable_lora(model, 2), randomize(model, 1)),
        lambda: model.quantize("int8"),
    ):
        change()
        tokens, scores = model.generate([[1, 8]], 3, end_token_id=None, return_scores=True)
        close(scores[0], own_score(model, [1, 8], tokens[0]), 1e-2)


def test_rotary_scaling_reaches_compiled_functions_and_files(tmp_path):
    model, scaling = randomize(language_model()), {"rope_type": "linear", "scaling_factor": 4}
    expected = randomize(pe.models.CausalLM(**SIZE, position=pe.layers.RotaryEmbedding(**scaling)))
    options = {"end_token_id": None, "return_scores": True}
    differ(model.predict(IDS, verbose=0), expected(IDS))
    model.generate([[1, 8]], 3, **options)
    pe.layers.set_rotary_scaling(model, **scaling)
    close(model.predict(IDS, verbose=0), expected(IDS))
    close(reloaded(model, tmp_path)(IDS), expected(IDS))
    tokens, scores = model.generate([[1, 8]], 3, **options)
    close(scores[0], own_score(expected, [1, 8], tokens[0]))
    with pytest.raises(AttributeError, match="set_rotary_scaling"):
        model.decoder.position.scaling_factor = 2


def test_a_grown_table_keeps_the_trained_outputs():
    short = randomize(pe.models.CausalLM(**SIZE, position="learned", max_length=5))
    long = pe.models.CausalLM(**SIZE, position="learned", max_length=10)
    pe.layers.transfer_weights(short, long, "grow")
    close(long(np.tile(IDS[:1], 2))[0, :5], short(IDS)[0])


def test_the_documented_scheme_fits_generates_and_saves(tmp_path):
    model = pe.models.CausalLM(**SIZE, position=documented_scheme()())
    before = array(model.decoder.position.weights[0]).copy()
    model.compile(keras.optimizers.Adam(0.05))
    model.fit(IDS[:, :-1], IDS[:, 1:], epochs=3, verbose=0)
    differ(model.decoder.position.weights[0], before)
    loaded = reloaded(model, tmp_path)
    close(loaded(IDS), model(IDS), 0)
    tokens, scores = loaded.generate(
        [[0, 0, 1, 8]], 3, num_beams=2, end_token_id=None, return_scores=True
    )
    close(scores[0], own_score(model, [1, 8], tokens[0]))
