"""In a functional model the padding mask reaches a block through plain operations."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_pe import layers
from tests.helpers import array, close, randomize

SHORT, PADDED = np.array([[4, 9]]), np.array([[4, 9, 0, 0]])


def sine(x):
    return layers.SinePositionEncoding()(x)


def paper(e, ids):
    e = e * 8**0.5
    return e + sine(e)


RECIPES = {
    "paper": paper,
    "in one line": lambda e, ids: e * 8**0.5 + sine(e),
    "ops": lambda e, ids: ops.add(ops.multiply(e, ops.sqrt(8.0)), sine(e)),
    "merge layer": lambda e, ids: keras.layers.Add()([e * 2, sine(e * 2)]),
    "dropout after": lambda e, ids: keras.layers.Dropout(0.1)(paper(e, ids)),
    "dense after": lambda e, ids: keras.layers.Dense(8)(ops.tanh(e / 2)),
    "AddPositions": lambda e, ids: layers.AddPositions()(2 * e),
    "second table": lambda e, ids: e + keras.layers.Embedding(12, 8)(ids),
    "concatenated": lambda e, ids: ops.concatenate([e, sine(e)], axis=-1),
    "residual": lambda e, ids: e - layers.TransformerEncoder(16, 2)(ops.cast(e, "float32")),
    "nested": lambda e, ids: 2 * keras.Sequential([keras.layers.Dense(8)])(e),
}


def model_of(recipe, last=None):
    ids = keras.Input((None,), dtype="int32")
    x = recipe(keras.layers.Embedding(12, 8, mask_zero=True)(ids), ids)
    return randomize(keras.Model(ids, (last or layers.TransformerEncoder(16, 2))(x)))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.once
def test_padding_does_not_change_the_real_tokens(recipe):
    model = model_of(recipe)
    close(model(PADDED)[:, :2], model(SHORT))


def test_the_papers_recipe_compiled_saved_and_cloned(tmp_path):
    model = model_of(paper, layers.TransformerStack(1, 16, 2))
    expected = array(model(SHORT))
    model.save(tmp_path / "model.keras")
    clone = randomize(keras.models.clone_model(model))
    for copy in (model, keras.saving.load_model(tmp_path / "model.keras"), clone):
        close(copy.predict(PADDED, verbose=0)[:, :2], expected)
        assert len(copy.layers) == len(model.layers)


def test_the_source_of_a_decoder_keeps_its_mask():
    source, target = keras.Input((None,), dtype="int32"), keras.Input((None,), dtype="int32")
    table = keras.layers.Embedding(12, 8, mask_zero=True)
    y = layers.TransformerDecoder(16, 2)(paper(table(target), None), 2 * table(source))
    model = randomize(keras.Model([source, target], y))
    close(model([PADDED, SHORT]), model([SHORT, SHORT]))


def test_stock_layers_after_the_papers_recipe_get_the_mask():
    model = model_of(paper, keras.layers.GlobalAveragePooling1D())
    close(model(PADDED), model(SHORT))


def test_an_operation_that_moves_tokens_does_not_bring_the_mask_along():
    model = model_of(lambda e, ids: ops.flip(e, 1) * 2)
    flipped = 2 * array(model.layers[1].embeddings)[PADDED[:, ::-1]]
    close(model(PADDED), model.layers[-1](flipped))
