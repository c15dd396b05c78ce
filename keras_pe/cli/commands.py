"""One function per command. `keras_pe.text` loads on first use, so `--help` needs no extra."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import keras_pe as pe
from keras_pe.cli.display import progress_bar
from keras_pe.cli.training import train as train


def demo(out: str | None = None, **options: Any) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        progress_bar(pe.text.training.log_validation) as on_progress,
    ):
        result = pe.text.demo(out or Path(scratch, "model"), on_progress=on_progress, **options)
    for source, output in result.translations[:6]:
        print(f"{source}  ->  {output}")
    print(f"Exact match on {len(result.translations)} unseen sentences: {result.exact_match:.1%}")
    if result.not_exported:
        print(f"Saved and reloaded, but not exported. {result.not_exported}")
    else:
        print("Saved, reloaded and exported as a SavedModel.")
    print(f"The model is in {out}." if out else "Pass --out DIR to keep the model.")


def translate(model_folder: str, file: str | None = None, **options: Any) -> None:
    translator = pe.text.Translator.load(model_folder)
    if file in (None, "-"):
        lines = pe.text.read_lines(sys.stdin.buffer, "standard input")
        if sys.stdin.isatty():
            options["read_ahead"] = 1
    else:
        lines = pe.text.read_lines(file)
    for line in translator.translate_stream(lines, **options):
        print(line, flush=True)


def evaluate(**options: Any) -> None:
    scores = pe.text.evaluate(**options)
    print(f"BLEU {scores.bleu:.2f}\nchrF {scores.chrf:.2f}")
    print(f"{scores.sentences:,} sentences, {scores.bleu_signature}")


def export(**options: Any) -> None:
    pe.text.export(**options)
    print(f"The export is in {options['out']}.")
