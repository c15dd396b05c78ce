"""The commands' arguments. One that is left out takes the Python function's default."""

import argparse
from typing import Any

from keras_pe import __version__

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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-pe", description="Train, run and export a Transformer translator."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Any:
        return commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )

    demo = command("demo", "train on a toy corpus, translate, save, reload and export")
    demo.add_argument("--out", metavar="DIR", help="keep the model in this folder")

    train = command("train", "train a translator and write its model folder")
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

    translate = command("translate", "write one translated line for each line read")
    evaluate = command("evaluate", "print BLEU and chrF on a test set")
    export = command("export", "write an artifact that runs without keras_pe")
    for user in (translate, evaluate, export):
        user.add_argument("model_folder", metavar="DIR", help="the model folder")
        user.add_argument("--num-beams", type=int, metavar="N", help="1 is greedy (default: 4)")
    translate.add_argument("file", metavar="FILE", nargs="?", help="default: standard input")
    evaluate.add_argument("source", metavar="SOURCE_FILE")
    evaluate.add_argument("reference", metavar="REFERENCE_FILE")
    evaluate.add_argument(
        "--tokenize", metavar="NAME", help="BLEU's tokenizer: 13a (default), none, intl, char or zh"
    )
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--format", metavar="NAME", help="saved_model (default) or onnx")

    for writer in (demo, train, export):
        writer.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    return parser
