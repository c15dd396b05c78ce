"""Each script in examples/ beats its baseline on a little generated data."""

import gzip
import runpy
from types import SimpleNamespace

import numpy as np
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.once


def script(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / f"{name}.py")))


def test_pretraining_and_classification(tmp_path):
    random = np.random.default_rng(0)
    for name, count in (("train", 320), ("dev", 100)):
        # A sentence keeps to one of four topics, which tells both its label and its hidden words.
        lines = [
            f"{topic % 2} " + " ".join(f"w{topic}{i}" for i in random.integers(3, size=length))
            for topic, length in random.integers((0, 4), (4, 9), (count, 2))
        ]
        (tmp_path / f"{name}.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    figures = script("masked_lm").main(tmp_path, pretraining_epochs=5, epochs=1)
    assert figures["perplexity"] < 0.5 * figures["perplexity of word frequencies"]
    assert figures["accuracy"] > figures["accuracy of the majority class"] + 0.3


def test_a_vision_transformer_reads_resolutions_that_it_never_saw(tmp_path):
    random = np.random.default_rng(0)
    # The label is the bright corner, so a model without positions could only guess.
    labels = random.integers(4, size=300)
    images = np.kron(np.eye(4)[labels].reshape(-1, 2, 2), np.full((4, 4), 12)).reshape(-1, 64)
    rows = np.column_stack([images + random.integers(5, size=images.shape), labels])
    np.savetxt(tmp_path / "digits.csv.gz", rows, "%d", ",")
    figures = script("vision_transformer").main(tmp_path / "digits.csv.gz", steps=60)
    for name in ("10 x 10, unseen", "16 x 16, unseen"):
        assert figures[name] > figures["majority class"] + 0.5


def test_timestamps_beat_indices_and_the_last_value(tmp_path):
    forecaster = script("forecaster")
    forecaster.generate(tmp_path / "series.npz", series=1500, readings=10)
    errors = forecaster.main(tmp_path / "series.npz", steps=150)
    assert errors["timestamps"] < 0.6 * min(errors["indices"], errors["last value"])
