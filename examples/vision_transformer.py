"""Trains a vision Transformer on digits at two resolutions, and tests it at two others.

    python examples/vision_transformer.py digits.csv.gz

The file is scikit-learn's. Each line is 8 x 8 pixels from 0 to 16, then the label.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

import keras_pe as pe

TRAINED_SIDES, UNSEEN_SIDES = (8, 12), (10, 16)
PATCH, WIDTH, BATCH = 2, 48, 32


def new_model(num_classes: int) -> keras.Model:
    images = keras.Input((None, None, 1))
    patches = keras.layers.Conv2D(WIDTH, PATCH, strides=PATCH)(images)
    # The table has 4 x 4 cells, and is interpolated for any other grid of patches.
    table = pe.layers.GridPositionEmbedding(
        (4, 4), keras.initializers.RandomNormal(stddev=0.5), resize=True
    )
    tokens = pe.layers.FlattenGrid(num_extra_tokens=1)(pe.layers.AddPositions(table)(patches))
    stack = pe.layers.TransformerStack(2, 2 * WIDTH, 4, activation="gelu", normalize_first=True)
    class_token = stack(tokens)[:, 0]
    return keras.Model(images, keras.layers.Dense(num_classes)(class_token))


def resized(images: np.ndarray, side: int) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.image.resize(images, (side, side)))


def batches(images: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random batches without end, which take turns at the resolutions."""
    random, versions = np.random.default_rng(0), [resized(images, n) for n in TRAINED_SIDES]
    while True:
        for version in versions:
            rows = random.integers(len(labels), size=BATCH)
            yield version[rows], labels[rows]


def main(path: str | Path, steps: int = 2000) -> dict[str, float]:
    """Returns the accuracy on the last fifth of the images, beside that of the majority class."""
    keras.utils.set_random_seed(0)
    rows = np.loadtxt(path, "float32", delimiter=",")
    images, labels = rows[:, :-1].reshape(-1, 8, 8, 1) / 8 - 1, rows[:, -1].astype("int32")
    split = len(rows) * 4 // 5

    model = new_model(int(labels.max()) + 1)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    data = batches(images[:split], labels[:split])
    model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)

    figures = {}
    for side in (*TRAINED_SIDES, *UNSEEN_SIDES):
        name = f"{side} x {side}, {'trained' if side in TRAINED_SIDES else 'unseen'}"
        _, figures[name] = model.evaluate(resized(images[split:], side), labels[split:], verbose=0)
    majority = np.bincount(labels[:split]).argmax()
    return {**figures, "majority class": float(np.mean(labels[split:] == majority))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="scikit-learn's digits.csv.gz")
    for name, accuracy in main(parser.parse_args().path).items():
        print(f"{name}: accuracy {accuracy:.3f}")
