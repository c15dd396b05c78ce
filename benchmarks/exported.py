"""Times ONNX exports against CTranslate2, on the same weights.

    python -m benchmarks.exported smollm2 distilgpt2 t5 whisper multi30k --work FOLDER

The first run writes the exports and CTranslate2's models into the folder, and later runs reuse
them. CTranslate2 tries each of its thread settings and keeps the fastest. The two sides then run
in alternation, and each figure is a median. `multi30k` needs `--data` and `--model`.
"""

import argparse
import json
import math
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np

import keras_pe as pe
from benchmarks.cases import CHECKPOINTS

#: Rows, their length, and new tokens.
SIZES = {
    "smollm2": [(1, 20, 32), (1, 600, 16), (9, 40, 32)],
    "distilgpt2": [(1, 20, 32), (1, 600, 16), (9, 40, 32)],
    "t5": [(1, 30, 32), (16, 30, 32)],
    "whisper": [(1, 3000, 32)],
}
WHISPER_PREFIX = [50259, 50359, 50363]  # English, transcribe, no timestamps.
CORES = len(os.sched_getaffinity(0))

#: A label, our work, and the peer's work under each of its settings.
Row = tuple[str, Callable[[], Any], list[Callable[[], Any]]]


def peers(kind: Any, folder: Path, precision: str) -> Iterator[tuple[Any, int]]:
    """The peer with all cores on one batch, and with a batch for each core."""
    for across in sorted({1, CORES}):
        threads = {"inter_threads": across, "intra_threads": CORES // across}
        yield kind(str(folder), compute_type=precision, **threads), across


def exported(name: str, precision: str, work: Path) -> Path:
    if not (folder := work / f"{name}-{precision}").exists():
        quantize = None if precision == "float32" else precision
        model = pe.from_pretrained(CHECKPOINTS[name])
        pe.generation.export_generator(model, folder, "onnx", quantize=quantize)
    return folder


def converted(name: str, precision: str, work: Path) -> Path:
    if not (folder := work / f"{name}-{precision}-peer").exists():
        converter = ctranslate2.converters.TransformersConverter(CHECKPOINTS[name])
        converter.convert(str(folder), quantization=precision)
    return folder


def pretrained(name: str, precision: str, work: Path) -> Iterator[Row]:
    ours, theirs = exported(name, precision, work), converted(name, precision, work)
    kinds = {"t5": ctranslate2.Translator, "whisper": ctranslate2.models.Whisper}
    engines = list(peers(kinds.get(name, ctranslate2.Generator), theirs, precision))
    generate = partial(pe.runtime.load(ours).generate, end_token_id=None)
    random = np.random.default_rng(0)
    for rows, length, steps in SIZES[name]:
        label, usable = f"{name} {precision} {rows} x {length} + {steps}", engines[:rows]
        if name == "whisper":
            frames = random.normal(size=(rows, length, 80)).astype("float32")
            run = partial(generate, frames, steps, prefix=[WHISPER_PREFIX] * rows)
            yield label, run, [partial(transcribe, peer, frames, steps) for peer, _ in usable]
            continue
        ids = random.integers(100, 30000, (rows, length))
        words = np.array(vocabulary(theirs))[ids].tolist()
        runs = [partial(continued, peer, words, steps, -(-rows // n)) for peer, n in usable]
        yield label, partial(generate, ids, steps), runs


def vocabulary(folder: Path) -> list[str]:
    return json.loads(next(folder.glob("*vocabulary.json")).read_bytes())


def continued(peer: Any, words: list[list[str]], steps: int, batch: int) -> None:
    options = {"beam_size": 1, "max_batch_size": batch}
    if isinstance(peer, ctranslate2.Translator):
        lengths = {"min_decoding_length": steps, "max_decoding_length": steps}
        found = [x.hypotheses[0] for x in peer.translate_batch(words, **lengths, **options)]
    else:
        options |= {"min_length": steps, "max_length": steps, "include_prompt_in_result": False}
        found = [x.sequences_ids[0] for x in peer.generate_batch(words, **options)]
    assert {len(row) for row in found} == {steps}


def transcribe(peer: Any, frames: np.ndarray, steps: int) -> None:
    features = ctranslate2.StorageView.from_array(np.ascontiguousarray(frames.swapaxes(1, 2)))
    prompts, end = [[50258, *WHISPER_PREFIX]] * len(frames), 50257
    # It generates half of `max_length`.
    found = peer.generate(
        features, prompts, beam_size=1, max_length=2 * steps, suppress_tokens=[end]
    )
    assert {len(x.sequences_ids[0]) for x in found} == {steps}


def multi30k(precision: str, work: Path, data: Path, model: Path) -> Iterator[Row]:
    import sacrebleu

    ours, theirs = work / f"multi30k-{precision}", work / "multi30k-peer"
    if not ours.exists():
        pe.text.export(model, ours, "onnx", quantize=None if precision == "float32" else precision)
    if not theirs.exists():
        from benchmarks.work.ctranslate import _spec

        theirs.mkdir()
        _spec(ctranslate2.specs, pe.text.Translator.load(model).model).save(str(theirs))
    translator = pe.runtime.load(ours).translator
    lines, references = (list(pe.text.read_lines(data / f"test2016.{x}.gz")) for x in ("en", "de"))
    bleu = sacrebleu.BLEU(tokenize="none", force=True, references=[references])

    def translate(peer: Any, beams: int, batch: int) -> list[str]:
        words = [list(map(str, ids)) for ids in translator.tokenizer.encode(lines)]
        limit = math.ceil(2 * max(translator.length_ratio, 1) * max(map(len, words))) + 16
        options = {"max_batch_size": batch, "max_decoding_length": limit, "disable_unk": True}
        found = peer.translate_batch(words, beam_size=beams, **options)
        return translator.tokenizer.decode(map(int, x.hypotheses[0]) for x in found)

    engines = list(peers(ctranslate2.Translator, theirs, precision))
    for beams in (1, 4):
        run = partial(translator.translate, lines, beams)
        runs = [partial(translate, peer, beams, n) for peer, _ in engines for n in (32, 128)]
        scores = (f"{bleu.corpus_score(f(), None).score:.2f}" for f in (run, runs[-1]))
        yield f"multi30k {precision}, {beams} beams, BLEU {' / '.join(scores)}", run, runs


def seconds(run: Callable[[], Any]) -> float:
    time.sleep(0.05)  # The other side's threads spin for a while after their work.
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="+", choices=[*SIZES, "multi30k"])
    parser.add_argument("--work", type=Path, required=True, help="where the models are kept")
    parser.add_argument("--precision", nargs="+", choices=("int8", "float32"), default=["int8"])
    parser.add_argument("--data", type=Path, help="the folder of test2016.en.gz and test2016.de.gz")
    parser.add_argument("--model", type=Path, help="a translator trained on Multi30k")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", pe.text.TranslationWarning)
    for name in given.names:
        corpus = partial(multi30k, data=given.data, model=given.model)
        rows = corpus if name == "multi30k" else partial(pretrained, name)
        for precision in given.precision:
            for label, ours, settings in rows(precision, given.work):
                first, peer = seconds(ours), min(settings, key=seconds)
                rounds = [(seconds(ours), seconds(peer)) for _ in range(given.rounds)]
                mine, theirs = map(statistics.median, zip(*rounds, strict=True))
                times = f"{mine:.3f} s (first call {first:.3f}), CTranslate2 {theirs:.3f} s"
                print(f"{label}: {times}, ratio {theirs / mine:.2f}", flush=True)


if __name__ == "__main__":
    main()
