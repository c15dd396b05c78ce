"""Pretrains a `MaskedLM` on sentences, then fine-tunes its encoder to classify them.

    python examples/masked_lm.py sst2

The folder holds `train.txt.gz` and `dev.txt.gz`. Each line is a label, a space and a sentence.
"""

import argparse
import gzip
from collections import Counter
from pathlib import Path

import keras
import numpy as np

import keras_pe as pe

UNKNOWN, MASK, FIRST_WORD = 1, 2, 3  # Id 0 pads.
MOST_WORDS, LENGTH, BATCH = 4000, 32, 32


def read(path: Path) -> tuple[list[list[str]], np.ndarray]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        rows = [line.split() for line in file]
    return [row[1:] for row in rows], np.array([int(row[0]) for row in rows])


def encode(sentences: list[list[str]], vocabulary: dict[str, int]) -> np.ndarray:
    ids = [[vocabulary.get(word, UNKNOWN) for word in words[:LENGTH]] for words in sentences]
    return keras.utils.pad_sequences(ids, padding="post")


def optimizer(rate: float, rows: int, epochs: int) -> keras.Optimizer:
    steps = max(epochs, 1) * -(-rows // BATCH)
    return keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))


def main(folder: str | Path, pretraining_epochs: int = 8, epochs: int = 2) -> dict[str, float]:
    """Returns figures on the dev split, each beside that of a baseline which reads no input."""
    keras.utils.set_random_seed(0)
    sentences, labels = read(Path(folder, "train.txt.gz"))
    dev_sentences, dev_labels = read(Path(folder, "dev.txt.gz"))
    common = Counter(word for words in sentences for word in words).most_common(MOST_WORDS)
    vocabulary = {word: index for index, (word, _) in enumerate(common, FIRST_WORD)}
    ids, dev_ids = encode(sentences, vocabulary), encode(dev_sentences, vocabulary)
    size = FIRST_WORD + len(vocabulary)
    sizes = {"num_layers": 2, "num_heads": 4, "hidden_dim": 64, "intermediate_dim": 128}

    pretrained = pe.models.MaskedLM(size, **sizes, position="rotary")
    pretrained.compile(
        optimizer(3e-3, len(ids), pretraining_epochs), metrics=[pe.training.Perplexity()]
    )
    for _ in range(pretraining_epochs):  # Each epoch hides other words.
        pretrained.fit(*pe.training.mask_tokens(ids, MASK, size), BATCH, verbose=0)
    masked, hidden = pe.training.mask_tokens(dev_ids, MASK, size, seed=0)
    _, perplexity = pretrained.evaluate(masked, hidden, BATCH, verbose=0)

    # The classifier goes on training the same two layers, under a new head.
    parts = {"embedding": pretrained.embedding, "encoder": pretrained.encoder}
    classifier = pe.models.SequenceClassifier(size, **sizes, **parts, num_classes=labels.max() + 1)
    classifier.compile(optimizer(2e-3, len(ids), epochs), metrics=["accuracy"])
    classifier.fit(ids, labels, BATCH, epochs, verbose=0)
    _, accuracy = classifier.evaluate(dev_ids, dev_labels, BATCH, verbose=0)

    counts = np.array([count for _, count in common])
    frequencies = counts[hidden[hidden >= 0] - FIRST_WORD] / counts.sum()
    return {
        "perplexity": perplexity,
        "perplexity of word frequencies": float(np.exp(-np.log(frequencies).mean())),
        "accuracy": accuracy,
        "accuracy of the majority class": float(
            np.mean(dev_labels == np.bincount(labels).argmax())
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds train.txt.gz and dev.txt.gz")
    parser.add_argument("--pretraining-epochs", type=int, default=8)
    for name, figure in main(**vars(parser.parse_args())).items():
        print(f"{name}: {figure:.3f}")
