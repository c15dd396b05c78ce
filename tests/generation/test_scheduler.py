"""However rows are sorted, batched and replaced, each gives what it gives alone."""

import threading

import numpy as np
import pytest

import keras_pe as pe
from keras_pe import backend
from keras_pe.generation import scheduler
from keras_pe.generation.running import RunningBatch
from tests import reference
from tests.generation.tools import real, varied
from tests.helpers import BACKEND, close

RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(3, 12, length).tolist() for length in RANDOM.integers(1, 7, 14)]
LIMITS = [2, 12, 1, 3, 2, 11, 1, 2, 9, 3, 2, 14, 1, 4]


def test_results_come_in_the_order_of_the_prompts_from_any_thread(monkeypatch):
    model, threads, request = varied(pe.models.CausalLM), set(), scheduler.Scheduler.request

    def recording(*arguments):
        threads.add(threading.current_thread())
        return request(*arguments)

    monkeypatch.setattr(scheduler.Scheduler, "request", recording)
    monkeypatch.setattr(scheduler, "MAX_ROWS", 4)
    expected = [reference.greedy(model, *pair) for pair in zip(ROWS, LIMITS, strict=True)]
    assert real(model.generate(ROWS, LIMITS)) == expected
    assert (threads == {threading.current_thread()}) != backend.COMPILES
    assert real(np.stack(list(model.stream(ROWS, LIMITS)), axis=1)) == expected


@pytest.mark.skipif(BACKEND != "torch", reason="only an eager loop replaces rows")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"temperature": 1.5, "top_k": 6, "min_new_tokens": 2},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 1, "num_beams": 2},
    ],
    ids=["greedy", "beams", "sampling", "n-grams", "n-grams and beams"],
)
@pytest.mark.parametrize("kind", ["prompts", "positions", "sources"])
def test_waiting_rows_replace_finished_ones(kind, options, monkeypatch):
    joins, add_rows = [], RunningBatch.add_rows
    monkeypatch.setattr(RunningBatch, "add_rows", lambda *a: joins.append(1) or add_rows(*a))
    monkeypatch.setattr(scheduler, "MAX_ROWS", 4)
    per_row = {"token_ids": ROWS, "max_new_tokens": LIMITS, "seed": list(range(14))}
    if kind == "sources":
        model = varied(pe.models.Seq2SeqTransformer, position="relative")
        # Only batches whose longest sources are equally long can join.
        per_row["token_ids"] = [(row * 5)[: 5 - 2 * (i % 7 == 1)] for i, row in enumerate(ROWS)]
        per_row["prefix"] = [row[:2] * (i % 3 == 0) for i, row in enumerate(ROWS)]
    else:
        model = varied(pe.models.CausalLM, position="alibi", sliding_window=5, num_layers=2)
    if kind == "positions":
        per_row["positions"] = [np.cumsum(row) / 4 for row in ROWS]
    options = {**options, "return_scores": True, "end_token_id": None}
    tokens, scores = model.generate(**per_row, **options)
    assert joins
    for i in range(14):
        alone = model.generate(**{k: v[i : i + 1] for k, v in per_row.items()}, **options)
        assert real(tokens[i : i + 1]) == real(alone[0])
        close(scores[i : i + 1], alone[1], 1e-4)
