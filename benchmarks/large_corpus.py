"""Time and peak memory of `keras-pe train` as the corpus grows.

    python benchmarks/large_corpus.py MULTI30K_FOLDER [--pairs 29000 290000 5000000]

The folder holds `train.en.gz` and `train.de.gz`. A larger corpus repeats them. From the second
round on, each sentence gets a made-up word from a stock of a million, since real corpora have many
rare words and these cost the most to encode. Each size trains for a few steps, in a new process.
"""

import argparse
import gzip
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_corpus(data: Path, pairs: int, folder: Path) -> None:
    for language in ("en", "de"):
        lines = gzip.decompress((data / f"train.{language}.gz").read_bytes()).decode().splitlines()
        draw = random.Random(language)
        with (folder / language).open("w", encoding="utf-8") as file:
            for index in range(pairs):
                rare = f" x{int(10 ** draw.uniform(0, 6)):x}" if index >= len(lines) else ""
                file.write(f"{lines[index % len(lines)]}{rare}\n")


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(folder: Path, steps: int) -> dict[str, float]:
    """Preparation ends when the model is built and training is about to begin."""
    import keras

    from keras_pe.cli.process import keep_freed_memory
    from keras_pe.text import train

    keep_freed_memory()  # As the command line does.
    started, seen = time.monotonic(), {}
    ready = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.update(
            seconds=time.monotonic() - started, prepared=peak_bytes()
        )
    )
    train(folder / "en", folder / "de", out=folder / "model", steps=steps, callbacks=[ready])
    return {**seen, "trained": peak_bytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, nargs="+", default=[29_000, 290_000, 5_000_000])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.data, options.steps)))
        return
    print("| Pairs | Text | Preparation | Peak memory by then | Peak memory in training |")
    print("|---|---|---|---|---|")
    for pairs in options.pairs:
        with tempfile.TemporaryDirectory() as folder:
            write_corpus(options.data, pairs, Path(folder))
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            command = [sys.executable, __file__, folder, "--measure", f"--steps={options.steps}"]
            found = json.loads(subprocess.check_output(command))
        print(
            f"| {pairs:,} | {size / 1e6:.0f} MB | {found['seconds']:.1f} s "
            f"| {found['prepared'] / 1e9:.2f} GB | {found['trained'] / 1e9:.2f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
