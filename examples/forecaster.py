"""Forecasts irregularly sampled series, with Unix timestamps as positions and with indices.

    python examples/forecaster.py series.npz --generate

The file holds `seconds` (float64 or int64) and `values`, both `(series, readings)`, oldest first.
The task is each series' last value, given the time at which it is read.
"""

import argparse
from pathlib import Path

import keras
import numpy as np

import keras_pe as pe

HOUR, WIDTH, BATCH = 3600, 32, 64


def generate(path: str | Path, series: int = 10_000, readings: int = 24) -> None:
    """Writes noisy daily cycles, each with its own level and phase, read every 4 hours or so."""
    random = np.random.default_rng(0)
    gaps = random.exponential(4 * HOUR, (series, readings))
    seconds = random.uniform(1.6e9, 1.7e9, (series, 1)) + gaps.cumsum(axis=1)
    level, phase = random.normal(0, 0.5, (series, 1)), random.uniform(size=(series, 1))
    cycle = np.sin(2 * np.pi * (seconds / (24 * HOUR) + phase))
    with open(path, "wb") as file:
        np.savez(file, seconds=seconds, values=level + cycle + random.normal(0, 0.1, cycle.shape))


def forecast(inputs: dict[str, np.ndarray], targets: np.ndarray, steps: int) -> np.ndarray:
    """Trains on the first rows, which have targets, and returns forecasts for the others."""
    keras.utils.set_random_seed(0)
    time_unit = HOUR if "positions" in inputs else None
    model = pe.models.SequenceClassifier(
        vocabulary_size=None,
        num_layers=2,
        num_heads=2,
        hidden_dim=WIDTH,
        intermediate_dim=2 * WIDTH,
        dropout=0.0,
        position=pe.layers.RotaryEmbedding(max_wavelength=100, time_unit=time_unit),
        num_classes=1,
        pooling="first",
        embedding=keras.Sequential([keras.Input((None, 2)), keras.layers.Dense(WIDTH)]),
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.01, steps)), "mse")
    rows = np.random.default_rng(0).integers(len(targets), size=steps * BATCH)
    model.fit({name: x[rows] for name, x in inputs.items()}, targets[rows], BATCH, verbose=0)
    return model.predict({name: x[len(targets) :] for name, x in inputs.items()}, verbose=0)[:, 0]


def main(path: str | Path, steps: int = 1500) -> dict[str, float]:
    """Returns mean squared errors on the last fifth of the series, beside the last value's."""
    with np.load(path) as file:  # Newest first, so that the first token is the one to forecast.
        seconds, values = file["seconds"][:, ::-1], file["values"][:, ::-1].astype("float32")
    targets, split = values[:, 0], len(values) * 4 // 5

    # A token is a value and a flag. The first has the flag in place of its value.
    tokens = np.stack([values, np.zeros_like(values)], axis=-1)
    tokens[:, 0] = 0, 1
    forecasts = {
        "timestamps": forecast({"inputs": tokens, "positions": seconds}, targets[:split], steps),
        "indices": forecast({"inputs": tokens}, targets[:split], steps),
        "last value": values[split:, 1],
    }
    return {name: float(np.mean((x - targets[split:]) ** 2)) for name, x in forecasts.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="an .npz file of `seconds` and `values`")
    parser.add_argument("--generate", action="store_true", help="write that file first")
    options = parser.parse_args()
    if options.generate:
        generate(options.path)
    for name, error in main(options.path).items():
        print(f"{name}: mean squared error {error:.3f}")
