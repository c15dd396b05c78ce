"""English to German on Multi30k: training speed, translation speed and time to quality."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import sacrebleu

import keras_pe as pe
from benchmarks.cases import CT2, HUB, OURS
from benchmarks.work import ctranslate, hub, hub_search, tools
from benchmarks.worker import Job

#: A source, the decoder's inputs, and its labels.
Example = tuple[list[int], list[int], list[int]]
#: The widths of KerasHub's batches. Longer pairs are left out for every contender.
BUCKETS = (12, 16, 20, 26, 40)
PACKED_WIDTH, SMOOTHING = 64, 0.1
#: The sentences in a peer's batch when it translates.
SENTENCES = 64


def _lines(folder: str, name: str) -> list[str]:
    path = Path(folder, name)
    return list(pe.text.read_lines(path if path.exists() else f"{path}.gz"))


@cache
def _corpus(folder: str, vocabulary: int) -> tuple[Any, list[Example]]:
    english, german = _lines(folder, "train.en"), _lines(folder, "train.de")
    tokenizer = pe.text.Tokenizer.train(english + german, vocabulary)
    examples = [
        (source, [tools.START, *target], [*target, tools.END])
        for source, target in zip(tokenizer.encode(english), tokenizer.encode(german), strict=True)
        if source and max(len(source), len(target) + 1) <= BUCKETS[-1]
    ]
    return tokenizer, [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]


def _padded(examples: list[Example], width: int) -> tools.Batch:
    source, inputs, labels = (
        keras.utils.pad_sequences(side, width, padding="post")
        for side in zip(*examples, strict=True)
    )
    return (source, inputs), labels


def _bucketed(examples: list[Example], widths: tuple[int, ...], tokens: int) -> list[tools.Batch]:
    """The full batches of an epoch, narrowest first."""
    buckets = np.searchsorted(widths, [max(map(len, example)) for example in examples])
    batches = []
    for index, width in enumerate(widths):
        members, rows = [examples[i] for i in np.flatnonzero(buckets == index)], tokens // width
        starts = range(0, len(members) - rows + 1, rows)
        batches += [_padded(members[start : start + rows], width) for start in starts]
    return batches


def _packed(examples: list[Example], rows: int) -> list[tools.Batch]:
    source, target, (labels, _) = pe.training.pack(
        *zip(*examples, strict=True), length=PACKED_WIDTH
    )
    names = [
        f"{side}_{kind}_ids" for side in ("encoder", "decoder") for kind in ("token", "segment")
    ]
    inputs = dict(zip(names, (*source, *target), strict=True))
    return [
        ({name: x[i : i + rows] for name, x in inputs.items()}, labels[i : i + rows])
        for i in range(0, len(labels), rows)
    ]


def _spread(batches: list[tools.Batch], count: int) -> list[tools.Batch]:
    """Evenly spaced batches, so that each width has its share of the epoch."""
    chosen = [batches[int((i + 0.5) * len(batches) / count)] for i in range(count)]
    # Keras takes the shapes that can vary from the first two batches.
    return [chosen[-1], *chosen[:-1]]


def train(side: str, p: SimpleNamespace) -> Job:
    _, examples = _corpus(p.data, p.vocabulary)
    model, probe = tools.reference_model(pe.models.Seq2SeqTransformer, p), examples[:16]
    tools.randomize(model)
    if side == OURS:
        loss, batches = pe.training.TokenCrossEntropy(SMOOTHING), _packed(probe, len(probe))
        probe, batches = batches[0], _packed(examples, p.tokens // PACKED_WIDTH)
    else:
        model, loss = hub.Twin(model, tools.DROPOUT).model, hub.token_loss(SMOOTHING)
        probe = _padded(probe, BUCKETS[-1])
        batches = _bucketed(examples, BUCKETS if side == HUB else BUCKETS[-1:], p.tokens)
    filled = np.concatenate([labels.ravel() != tools.PAD for _, labels in batches]).mean()
    batches = _spread(batches, p.steps)
    labels = np.concatenate([labels.ravel() != tools.PAD for _, labels in batches])
    shapes = len({labels.shape for _, labels in batches})
    note = f"{labels.mean():.0%} real targets ({filled:.0%} in an epoch), {shapes} shapes"
    job = tools.fit_job(model, loss, batches, probe, p.xla)
    return replace(job, tokens=int(labels.sum()), note=lambda _: note)


def _translate(search: Any, tokenizer: Any, length_ratio: float, lines: list[str]) -> list[str]:
    """A peer's text to text, in batches of nearly one length and with keras_pe's limits."""
    sources = tokenizer.encode(lines)
    order = sorted(range(len(lines)), key=lambda i: -len(sources[i]))
    batches = []
    for start in range(0, len(order), SENTENCES):
        rows = [sources[i] for i in order[start : start + SENTENCES]]
        batches.append((rows, [math.ceil(2 * max(length_ratio, 1) * len(r)) + 16 for r in rows]))
    texts = dict(zip(order, tokenizer.decode(search(batches)), strict=True))
    return [texts[i] for i in range(len(lines))]


def _in_few_shapes(search: hub_search.Search, batches: list[Any]) -> Iterator[np.ndarray]:
    size = len(batches[0][0])
    for rows, limits in batches:
        width = max(math.ceil(len(rows[0]) / 8) * 8, 16)
        # KerasHub pays for the whole cache at every step, so it is kept short.
        steps, spare = width * 3 // 2 + 8, size - len(rows)
        ids = keras.utils.pad_sequences(rows + rows[:1] * spare, width, padding="post")
        yield from search(ids, [min(n, steps) for n in limits] + [1] * spare, steps)[: len(rows)]


def _test_set(p: SimpleNamespace) -> tuple[list[str], Callable[[list[str]], str]]:
    lines, references = (_lines(p.data, f"test2016.{x}")[: p.sentences] for x in ("en", "de"))
    bleu = sacrebleu.BLEU(tokenize="none", force=True)
    return lines, lambda outputs: f"BLEU {bleu.corpus_score(outputs, [references]).score:.1f}"


def translate(side: str, p: SimpleNamespace) -> Job:
    translator, (lines, bleu) = pe.text.Translator.load(p.model), _test_set(p)
    if side == OURS:
        warnings.simplefilter("ignore", pe.text.TranslationWarning)
        run = partial(translator.translate, lines, num_beams=p.beams)
        return Job(run, note=bleu, tunable=False)
    if side == CT2:
        search = ctranslate.Search(translator.model, p.beams, tools.END, p.parallel)
    else:
        twin = hub.Twin(translator.model, hub.inference_dropout(p.fused))
        search = partial(_in_few_shapes, hub_search.Search(twin, p.beams, tools.END, p.xla))
    run = partial(_translate, search, translator.tokenizer, translator.length_ratio, lines)
    return Job(run, note=bleu, identical=0.95 if p.beams == 1 else 0.7)


class _Schedule(keras.callbacks.Callback):
    """Warms up over a tenth of the time left after the first step, then decays to the deadline."""

    def __init__(self, peak: float, deadline: float) -> None:
        super().__init__()
        self.peak, self.deadline, self.steps = peak, deadline, 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now, self.steps = time.monotonic(), batch + 1
        if batch == 0:
            self.began = now
        done = 1.0 if now >= self.deadline else (now - self.began) / (self.deadline - self.began)
        self.model.optimizer.learning_rate = self.peak * min(done / 0.1, (1 - done) / 0.9)
        self.model.stop_training = done >= 1


def quality(_: str, p: SimpleNamespace) -> Job:
    """KerasHub alone. `keras-pe train` and `keras-pe evaluate` give the figure to compare."""
    lines, bleu = _test_set(p)

    def run() -> str:
        schedule = _Schedule(0.005, time.monotonic() + 60 * p.minutes)
        keras.utils.set_random_seed(0)
        tokenizer, examples = _corpus(p.data, p.vocabulary)
        sizes = SimpleNamespace(**vars(p) | {"vocabulary": tokenizer.vocabulary_size})
        twin = hub.Twin(tools.reference_model(pe.models.Seq2SeqTransformer, sizes), tools.DROPOUT)
        random = np.random.default_rng(0)

        def epoch() -> list[tools.Batch]:
            shuffled = [examples[i] for i in random.permutation(len(examples))]
            batches = _bucketed(shuffled, BUCKETS, p.tokens)
            return [batches[i] for i in (0, -1, *random.permutation(range(1, len(batches) - 1)))]

        tools.compile_model(twin.model, hub.token_loss(SMOOTHING), p.xla, rate=0.0)
        stream = (batch for _ in itertools.count() for batch in epoch())
        twin.model.fit(stream, callbacks=[schedule], shuffle=False, verbose=0)
        search = partial(_in_few_shapes, hub_search.Search(twin, 1, tools.END, p.xla))
        return f"{bleu(_translate(search, tokenizer, 1.0, lines))} after {schedule.steps} steps"

    return Job(run, note=str)
