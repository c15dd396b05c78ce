"""Trains `SequenceClassifier` from scratch on SST-2, and prints its accuracy on the dev set.

    python benchmarks/classifier.py sst2/train.txt sst2/dev.txt

Each line of a file is a label (0 or 1), a space and the text.
"""

import argparse
import time

import keras
import numpy as np

import keras_pe as pe

EPOCHS, BATCH = 3, 32


def read(path: str) -> tuple[list[str], np.ndarray]:
    rows = [line.split(" ", 1) for line in pe.text.read_lines(path) if line.strip()]
    return [text for _, text in rows], np.array([int(label) for label, _ in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("dev")
    options = parser.parse_args()
    (texts, labels), (dev_texts, dev_labels) = read(options.train), read(options.dev)
    keras.utils.set_random_seed(0)
    tokenizer, start = pe.text.Tokenizer.train(texts, 8000), time.monotonic()
    x, dev_x = (
        keras.utils.pad_sequences(tokenizer.encode(t), padding="post") for t in (texts, dev_texts)
    )
    model = pe.models.SequenceClassifier(
        tokenizer.vocabulary_size, 2, 4, 64, 128, dropout=0.3, position="rotary"
    )
    rate = keras.optimizers.schedules.CosineDecay(3e-3, EPOCHS * len(x) // BATCH)
    model.compile(keras.optimizers.Adam(rate), metrics=["accuracy"])
    model.fit(x, labels, BATCH, EPOCHS, verbose=0)
    _, accuracy = model.evaluate(dev_x, dev_labels, verbose=0)
    print(f"accuracy {accuracy:.1%} on {len(dev_x)} sentences, {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
