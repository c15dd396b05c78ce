"""End tokens, barred tokens and a user's own rule on the logits."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.generation.loop import Loop
from tests import reference
from tests.generation.tools import markov, real, varied
from tests.helpers import BACKEND, close

ROWS = [[5, 6, 7, 8], [9], [3, 4]]


@pytest.fixture(scope="module")
def lm():
    return varied(pe.models.CausalLM)


def test_greedy_search_stops_at_any_end_token(lm):
    free = [reference.greedy(lm, row, 8, end=None) for row in ROWS]
    ends = [free[0][2], free[1][0]]
    stops = [next((i + 1 for i, t in enumerate(row) if t in ends), 8) for row in free]
    assert ends[0] != ends[1]
    expected = [row[:stop] for row, stop in zip(free, stops, strict=True)]
    assert real(lm.generate(ROWS, 8, end_token_id=ends)) == expected
    assert real(lm.generate(ROWS, 8, end_token_id=ends, temperature=0, top_p=0.5)) == expected


def test_beams_with_two_end_tokens_and_a_suppressed_one_equal_exhaustive_search():
    model, prompt = varied(pe.models.CausalLM, vocabulary_size=7, end_token_id=[2, 5]), [1, 3]
    exact = {
        tokens: reference.score(model, prompt, tokens) / length
        for length in (1, 2, 3)
        for tokens in itertools.product([1, 2, 3, 5, 6], repeat=length)
        if not {2, 5} & set(tokens[:-1]) and (length == 3 or tokens[-1] in (2, 5))
    }
    [tokens], [scores] = model.generate(
        [prompt], 3, 45, suppress_tokens=[4], num_return_sequences=45, return_scores=True
    )
    best = sorted(exact, key=exact.get, reverse=True)[:45]
    assert real(tokens) == [list(t) for t in best]
    close(scores, [exact[t] for t in best], 1e-4)


def test_end_tokens_do_not_crowd_live_hypotheses_out_of_a_narrow_beam():
    generator = markov({1: {2: 0.3, 5: 0.3, 3: 0.21, 4: 0.19}, 3: {3: 0.5, 1: 0.5}, 4: {2: 1.0}})
    assert generator.generate([[1]], None, 2, num_beams=2, end_token_id=[2, 5]).tolist() == [[4, 2]]


@pytest.mark.parametrize("beams", [1, 3])
def test_a_row_that_runs_out_of_tokens_keeps_those_so_far(beams):
    generator = markov({1: {3: 1.0}, 3: {4: 1.0}, 4: {5: 1.0}, 5: {2: 1.0}}, end_token_id=None)
    tokens = generator.generate([[1]], max_new_tokens=9, num_beams=beams, no_repeat_ngram_size=1)
    assert tokens.tolist() == [[3, 4, 5, 2]]


@dataclass
class Rule:
    """It reads all of `Progress`. As a plain dataclass it has no hash."""

    bonus: float

    def __call__(self, logits, progress):
        ids = ops.arange(12, dtype="int32")
        history = ops.concatenate([progress.prompt, progress.tokens], axis=1)
        favourite = (ops.sum(ops.maximum(history, 0), axis=1) + progress.step) % 12
        logits = logits + self.bonus * ops.cast(ids == favourite[:, None], "float32")
        return ops.where(ids == progress.last_token[:, None], -np.inf, logits)

    def in_numpy(self, logits, ids, prompt):
        logits[(sum(ids) + len(ids) - len(prompt)) % 12] += self.bonus
        logits[ids[-1]] = -np.inf
        return logits


@pytest.mark.parametrize("beams", [1, 3])
def test_a_logits_processor_matches_a_plain_loop(lm, beams):
    rule = Rule(4.0)
    tokens, scores = lm.generate(
        ROWS, 5, beams, logits_processor=rule, end_token_id=None, return_scores=True
    )
    for prompt, row, score in zip(ROWS, tokens.tolist(), scores, strict=True):
        ids, total = list(prompt), 0.0
        for token in row:
            logits = rule.in_numpy(reference.logits(lm, ids)[-1], ids, prompt)
            assert beams > 1 or token == 1 + logits[1:].argmax()
            ids, total = [*ids, token], total + reference.log_softmax(logits)[token]
        close(score, total / 5, 1e-4)


def test_sampling_ends_a_row_whose_tokens_are_all_barred():
    def two_steps(logits, progress):
        return ops.where(progress.step[:, None] < 2, logits, -np.inf)

    generator = markov({1: {3: 0.1, 4: 0.9}, 3: {5: 1.0}, 5: {1: 1.0}})
    options = {"logits_processor": two_steps, "suppress_tokens": [4], "temperature": 1.0}
    assert generator.generate([[1]] * 4, seed=0, **options).tolist() == [[3, 5]] * 4


def test_new_values_of_the_settings_act_without_compiling_again(monkeypatch):
    traces, start = [], Loop.start
    monkeypatch.setattr(Loop, "start", lambda *a: traces.append(1) or start(*a))
    chances = np.array([0, 0.5, 0.3, 0.2, 0, 0])
    generator = markov({1: {1: 0.5, 2: 0.3, 3: 0.2}, 2: {2: 1.0}, 3: {3: 1.0}}, end_token_id=None)
    for temperature, top_p, repetition, length, kept in [(1, 1, 1, 1, 3), (0.5, 0.7, 2.0, 0, 2)]:
        tokens, scores = generator.generate(
            [[1]],
            max_new_tokens=2,
            seed=0,
            temperature=temperature,
            top_p=top_p,
            repetition_penalty=repetition,
            length_penalty=length,
            num_return_sequences=1024,
            return_scores=True,
        )
        penalized = chances ** np.where(np.arange(6) == 1, repetition, 1)
        weights = np.where(np.arange(6) <= kept, penalized ** (1 / temperature), 0)
        close(np.bincount(tokens[0, :, 0], minlength=6) / 1024, weights / weights.sum(), 0.04)
        score = scores[tokens[..., 0] == 2][0]
        close(score, np.log(0.3 / penalized.sum()) / 2**length, 1e-4)
    assert BACKEND == "torch" or len(traces) == 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"suppress_tokens": [12]}, "suppress_tokens=12"),
        ({"end_token_id": [2, -1]}, "end_token_id"),
        ({"logits_processor": "greedy"}, "a function"),
        ({"logits_processor": lambda logits, _: logits[:, :5]}, "logits_processor"),
    ],
)
def test_bad_rules(lm, options, message):
    with pytest.raises(ValueError, match=message):
        lm.generate([[1]], 2, **options)
