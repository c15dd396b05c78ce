"""Embedding models for inputs other than tokens, each with a batch of four rows."""

import keras
import numpy as np

from tests.helpers import normal

LENGTHS = [6, 2, 4, 6]


def frames():
    front = keras.Sequential(
        [keras.Input((None, 3)), keras.layers.Masking(), keras.layers.Dense(8)]
    )
    return front, normal(4, 6, 3) * (np.arange(6) < np.array(LENGTHS)[:, None])[..., None]


def pixels():
    image = keras.Input((4, 6, 1), dtype="uint8")
    patches = keras.layers.Conv2D(8, 2, strides=2)(keras.layers.Rescaling(1 / 255)(image))
    front = keras.Model(image, keras.layers.Reshape((6, 8))(patches))
    return front, np.random.default_rng(0).integers(0, 256, (4, 4, 6, 1), "uint8")


def fields():
    inputs = {
        "words": keras.Input((None,), dtype="int32", name="words"),
        "boxes": keras.Input((None, 2), name="boxes"),
    }
    words = keras.layers.Embedding(9, 8, mask_zero=True)(inputs["words"])
    front = keras.Model(inputs, words + keras.layers.Dense(8)(inputs["boxes"]))
    ids = np.random.default_rng(0).integers(1, 9, (4, 6), "int32")
    return front, {"words": ids * (np.arange(6) < np.c_[LENGTHS]), "boxes": normal(4, 6, 2)}


FRONTS = [frames, pixels, fields]
