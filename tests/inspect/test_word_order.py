"""The table of the second notebook: meaning in dimensions 0 and 1, place in 2 and 3."""

import numpy as np

import keras_pe as pe
from tests.helpers import array, close, differ

DOG, BITES, MAN = [1.0, 0.2, 0, 0], [0.1, 1.0, 0, 0], [0.9, 0.1, 0, 0]


def test_dog_bites_man_differs_from_man_bites_dog_only_with_positions():
    slots = pe.layers.PositionEmbedding(3)
    slots.build((None, 3, 4))
    slots.set_weights([np.array([[0, 0, 0.3, 0.1], [0, 0, 0.0, 0.4], [0, 0, -0.3, 0.7]])])
    tokens = np.array([[DOG, BITES, MAN], [MAN, BITES, DOG]], "float32")
    summed = pe.layers.AddPositions(slots)(tokens)
    table = [
        [[1.0, 0.2, 0.3, 0.1], [0.1, 1.0, 0.0, 0.4], [0.9, 0.1, -0.3, 0.7]],
        [[0.9, 0.1, 0.3, 0.1], [0.1, 1.0, 0.0, 0.4], [1.0, 0.2, -0.3, 0.7]],
    ]
    close(summed, table, 1e-7)
    encoder = pe.layers.TransformerEncoder(16, 2)
    close(*array(encoder(tokens)).mean(axis=1))
    differ(*array(encoder(summed)).mean(axis=1))
