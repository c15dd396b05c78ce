"""The `train` command and its arguments."""

import argparse
from typing import Any

import keras_pe as pe
from keras_pe.cli.display import progress_bar

_RECIPE = {
    "minutes": (float, "time for the whole run (default: 20, unless --steps is given)"),
    "steps": (int, "the most steps to take"),
    "vocabulary-size": (int, "the most BPE tokens"),
    "num-layers": (int, "blocks in the encoder, and in the decoder"),
    "num-heads": (int, "attention heads"),
    "hidden-dim": (int, "width of the model"),
    "intermediate-dim": (int, "width of the feed-forward networks"),
    "dropout": (float, "dropout rate"),
    "position": (
        lambda name: None if name == "none" else name,
        "sine, learned, rotary, alibi, relative or none",
    ),
    "learning-rate": (float, "peak learning rate"),
    "label-smoothing": (float, "share of probability spread over the vocabulary"),
    "batch-tokens": (int, "size of a batch"),
    "max-tokens": (int, "skip pairs with a longer side"),
    "seed": (int, "random seed"),
}


def add_arguments(train: argparse.ArgumentParser) -> None:
    train.add_argument("source", metavar="SOURCE_FILE", help="sentences, or tab-separated pairs")
    train.add_argument("target", metavar="TARGET_FILE", nargs="?", help="their translations")
    train.add_argument("--out", metavar="DIR", required=True, help="the model folder")
    train.add_argument(
        "--validation", metavar="FILE", nargs="+", help="one or two files (default: hold out 2%%)"
    )
    for name, (kind, summary) in _RECIPE.items():
        train.add_argument(
            f"--{name}", type=kind, metavar="NAME" if name == "position" else "N", help=summary
        )


def train(**options: Any) -> None:
    with progress_bar(pe.text.training.log_validation) as on_progress:
        pe.text.train(on_progress=on_progress, **options)
    print(f"The model is in {options['out']}.")
