import itertools

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from keras_pe.generation import candidates, scheduler
from keras_pe.generation.loop import Loop
from tests import reference
from tests.generation.tools import markov, real, varied
from tests.helpers import BACKEND, SIZE, array, close, normal, once, randomize

ROWS = [[5, 6, 7, 8], [9], [3, 4]]
LEFT, RIGHT = (keras.utils.pad_sequences(ROWS, padding=side) for side in ("pre", "post"))


@pytest.fixture(scope="module")
def lm():
    return varied(pe.models.CausalLM, num_layers=2, num_key_value_heads=1, sliding_window=4)


@pytest.fixture(scope="module")
def translator():
    return varied(pe.models.Seq2SeqTransformer)


@pytest.mark.parametrize(
    "position", ["learned", "rotary", "relative", *map(once, ["sine", "alibi", None])]
)
def test_every_scheme_gives_teacher_forced_scores(position):
    translator = varied(pe.models.Seq2SeqTransformer, position=position, max_length=7)
    prefixes = [[4], [], [7, 7]]
    tokens, scores = translator.generate(
        RIGHT, 5, 2, prefix=prefixes, end_token_id=None, return_scores=True
    )
    assert tokens.shape == (3, 5)
    rows = zip(prefixes, tokens, ROWS, strict=True)
    close(scores, [reference.score(translator, [1, *p], t, s) / 5 for p, t, s in rows], 1e-4)


def test_greedy_with_prompts_in_any_form(lm):
    expected = [reference.greedy(lm, row, 8) for row in ROWS]
    for prompts in (ROWS, LEFT, RIGHT, ops.convert_to_tensor(RIGHT)):
        assert real(lm.generate(prompts, 8)) == expected
    assert real(lm.generate(np.where(LEFT, LEFT, 11), 8, padding_mask=LEFT != 0)) == expected
    assert real(lm.generate(ROWS, [1, 8, 2])) == [expected[0][:1], expected[1], expected[2][:2]]
    assert lm.generate([], 8).shape == (0, 0)


def test_rows_are_padded_after_the_end_token_and_streamed(translator):
    free = [reference.greedy(translator, [1], 8, row, end=None) for row in ROWS]
    end = free[0][1]
    expected = [row[: row.index(end) + 1] if end in row else row for row in free]
    tokens = translator.generate(ROWS, 8, end_token_id=end)
    assert tokens.tolist() == keras.utils.pad_sequences(expected, padding="post").tolist()
    assert (
        np.stack(list(translator.stream(ROWS, 8, end_token_id=end)), 1).tolist() == tokens.tolist()
    )


def test_each_source_equals_its_solo_run(translator):
    together = real(translator.generate(ROWS[:2], 6, num_beams=3))
    assert together == [real(translator.generate([row], 6, num_beams=3))[0] for row in ROWS[:2]]


@pytest.mark.parametrize("penalty", [once(0.0), 1.0])
def test_wide_beam_search_equals_exhaustive_search(penalty):
    model = varied(pe.models.CausalLM, vocabulary_size=5)
    everything = [
        tokens
        for length in (1, 2, 3)
        for tokens in itertools.product([1, 2, 3, 4], repeat=length)
        if 2 not in tokens[:-1] and (length == 3 or tokens[-1] == 2)
    ]
    options = {"length_penalty": penalty, "num_return_sequences": 6, "return_scores": True}
    prompts = [[1, 3, 4], [4]]
    for prompt, tokens, scores in zip(
        prompts, *model.generate(prompts, 3, 36, **options), strict=True
    ):
        exact = {t: reference.score(model, prompt, t) / len(t) ** penalty for t in everything}
        best = sorted(exact, key=exact.get, reverse=True)[:6]
        assert real(tokens) == [list(t) for t in best]
        close(scores, [exact[t] for t in best], 1e-4)


def test_an_early_finish_keeps_its_score():
    generator = markov({1: {2: 0.6, 3: 0.4}, 3: {4: 0.9, 2: 0.1}, 4: {2: 1.0}})
    options = {"num_beams": 2, "num_return_sequences": 2, "return_scores": True}
    tokens, scores = generator.generate([[1]], length_penalty=0, **options)
    assert tokens.tolist() == [[[2, 0, 0], [3, 4, 2]]]
    close(np.exp(scores), [[0.6, 0.36]])
    assert generator.generate([[1]], num_beams=2).tolist() == [[3, 4, 2]]


@pytest.mark.parametrize("chance, expected", [(0.6, [2]), (0.3, [3, 4, 2])])
def test_early_stopping_waits_only_for_a_hypothesis_that_is_ahead(chance, expected):
    generator = markov({1: {2: chance, 3: 1 - chance}, 3: {4: 0.8, 2: 0.2}, 4: {2: 1.0}})
    assert generator.generate([[1]], num_beams=2, early_stopping=True).tolist() == [expected]


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"temperature": 1.0}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5, "top_k": 3}, [0, 0.5**2, 0.15**2, 0.25**2]),
        ({"top_p": 0.7}, [0, 0.5, 0, 0.25]),
    ],
)
def test_sampled_frequencies(options, expected):
    generator = markov({1: {2: 0.1, 3: 0.5, 4: 0.15, 5: 0.25}})
    tokens = generator.generate(
        [[1]] * 8, max_new_tokens=1, seed=0, num_return_sequences=512, **options
    )
    frequencies = np.bincount(tokens.ravel(), minlength=6)[2:] / tokens.size
    close(frequencies, np.array(expected) / sum(expected), 0.025)
    assert ((frequencies == 0) == (np.array(expected) == 0)).all()


def test_sampling_is_seeded_and_independent_of_the_batch(lm, monkeypatch):
    def sample(rows, seed):
        return real(lm.generate(rows, 8, temperature=2.0, seed=seed))

    assert sample(ROWS, 1) == sample(ROWS, 1) != sample(ROWS, 2)
    assert sample(ROWS, [4, 5, 6])[2] == sample(ROWS[2:], 6)[0]
    whole = sample(ROWS, 1)
    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)
    assert sample(ROWS, 1) == whole


def test_constraints_match_a_plain_loop(lm):
    end = reference.greedy(lm, ROWS[0], 1)[0]

    def adjust(scores, ids, prompt):
        seen = sorted(set(ids))
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        scores[[b for a, b in itertools.pairwise(ids) if a == ids[-1]]] = -np.inf
        scores[end] -= np.inf if len(ids) - len(prompt) < 6 else 0
        return scores

    options = {"min_new_tokens": 6, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    expected = [
        reference.greedy(lm, row, 12, None, end, lambda *a, p=row: adjust(*a, p)) for row in ROWS
    ]
    assert real(lm.generate(ROWS, 12, end_token_id=end, **options)) == expected


def test_beams_repeat_no_ngram(lm):
    [hypotheses] = lm.generate(
        ROWS[:1], 14, 3, end_token_id=None, no_repeat_ngram_size=3, num_return_sequences=3
    )
    for ids in ([*ROWS[0], *tokens] for tokens in real(hypotheses)):
        assert len({tuple(ids[i : i + 3]) for i in range(16)}) == len(ids) - 2


@pytest.mark.skipif(BACKEND == "torch", reason="torch runs the loop eagerly")
def test_few_compilations_and_fresh_weights(monkeypatch):
    model, traces, start = varied(pe.models.CausalLM), [], Loop.start
    monkeypatch.setattr(Loop, "start", lambda *a: traces.append(1) or start(*a))
    for rows, length, count in itertools.product([4, 3], [2, 7, 16], [2, 16]):
        model.generate(np.full((rows, length), 5), count)
    randomize(model, seed=9)
    assert real(model.generate(ROWS, 8)) == [reference.greedy(model, row, 8) for row in ROWS]
    assert len(traces) == 1


def test_the_source_is_projected_once_per_sentence(monkeypatch):
    model, shapes, project = (
        varied(pe.models.Seq2SeqTransformer),
        [],
        pe.layers.attention.layer.project,
    )
    key_dense = model.decoder.blocks[0]._cross_attention_layer.key_dense

    def recording(layer, x, **options):
        if layer is key_dense:
            shapes.append(x.shape[0])
        return project(layer, x, **options)

    monkeypatch.setattr(pe.layers.attention.layer, "project", recording)
    model.generate(ROWS[:2], 4, num_beams=3, end_token_id=None)
    assert shapes == [2]


@pytest.mark.parametrize(
    "prompts, options, message",
    [
        ([5, 6], {}, "list of lists"),
        ([[0, 0]], {}, "Prompt 0 is empty"),
        ([[12]], {}, "vocabulary size is 12. Received: 12"),
        ([[1.5]], {}, "integers"),
        ([[1]], {"max_new_tokens": 0}, "max_new_tokens=0"),
        ([[1, 3]], {"max_new_tokens": 4}, "at most 3.*holds 4"),
        ([[1]], {"top_p": 1.5}, "top_p=1.5"),
        ([[1]], {"temperature": 1.0, "num_beams": 2}, "num_beams=2"),
        ([[1]], {"num_return_sequences": 2}, "num_return_sequences=2"),
        ([[1]], {"end_token_id": 12}, "end_token_id=12"),
        ([[1]], {"beams": 2}, "'beams'"),
    ],
)
def test_bad_requests(prompts, options, message):
    model = pe.models.CausalLM(**SIZE, position="learned", max_length=4)
    with pytest.raises(ValueError, match=message):
        model.generate(prompts, **{"max_new_tokens": 2, **options})


def test_nan_is_an_error_not_a_token():
    with pytest.raises(ValueError, match="not finite"):
        markov({1: {3: 1.0}, 3: {4: np.nan}}).generate([[1]])


@pytest.mark.parametrize("size, k", [(1280, 5), (3001, 5), (6000, 1), (3001, 1)])
@pytest.mark.parametrize("barred", [None, 0, 71])
def test_the_best_tokens_are_those_of_a_full_sort(size, k, barred):
    scores = normal(32, size)
    scores[0, -3:], scores[1, 70:75], scores[2, 2:] = 9 + normal(3), 9 + normal(5), -np.inf
    scores[3, [0, 71]] = 20
    best, ids = map(array, candidates.best_tokens(ops.convert_to_tensor(scores), k, barred))
    if barred is not None:
        scores[:, barred] = -np.inf
    assert best.tolist() == (-np.sort(-scores)[:, :k]).tolist()
    assert np.take_along_axis(scores, ids, 1).tolist() == best.tolist()


def test_of_equal_logits_the_lowest_id_wins():
    scores = np.zeros((32, 6000), "float32")
    scores[:, [0, 5000, 777, 778]] = 1
    assert (array(candidates.best_tokens(ops.convert_to_tensor(scores), 1, 0)[1]) == 777).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("rows", [1, 16])
def test_one_broken_logit_in_a_large_vocabulary_is_an_error(value, rows):
    model = pe.models.CausalLM(**{**SIZE, "vocabulary_size": 4000})
    spoiled = ops.convert_to_tensor(np.where(np.arange(4000) == 1234, value, 0), "float32")
    generator = pe.generation.Generator(model, model.decode, lambda x: model.logits(x) + spoiled)
    with pytest.raises(ValueError, match="not finite"):
        generator.generate([[1]] * rows, max_new_tokens=1)


def test_a_batch_that_is_split_over_threads_keeps_its_order(lm):
    prompts = [[3 + i % 9, 3 + i // 9] for i in range(36)]
    whole = lm.generate(prompts, 5, num_beams=4, return_scores=True)
    for first in (0, 27):
        tokens, scores = lm.generate(prompts[first : first + 9], 5, 4, return_scores=True)
        assert real(whole[0][first : first + 9]) == real(tokens)
        close(whole[1][first : first + 9], scores, 1e-4)


def test_a_long_output_outgrows_the_first_cache():
    model = varied(pe.models.Seq2SeqTransformer, position="rotary")
    [tokens], [score] = model.generate(ROWS[:1], 40, 2, end_token_id=None, return_scores=True)
    close(score, reference.score(model, [1], tokens, ROWS[0]) / 40, 1e-4)


def test_an_own_model_whose_source_carries_its_mask_and_has_nan_in_its_padding():
    embed = keras.layers.Embedding(12, 8, mask_zero=True)
    block, head = pe.layers.TransformerDecoder(8, 2), keras.layers.Dense(12)
    ids = keras.Input((None,), dtype="int32")
    model = randomize(keras.Model(ids, head(block(embed(ids), embed(ids)))), scale=1.0)
    embed.embeddings.assign(np.where(np.arange(12)[:, None], array(embed.embeddings), np.nan))
    generator = pe.generation.Generator(
        model,
        lambda ids, cache, source: block.decode(embed(ids), cache, source),
        head,
        lambda ids, mask: (embed(ids),),
        end_token_id=None,
    )
    together = generator.generate([[1]] * 3, ROWS, [1, 6, 6], return_scores=True)
    close(together[1][1:2], generator.generate([[1]], ROWS[1:2], 6, return_scores=True)[1])


def test_a_grid_scheme_generates_what_the_full_pass_predicts():
    model = varied(pe.models.CausalLM, position=pe.layers.GridRotaryEmbedding((2, 3)))
    [tokens] = model.generate([[1, 5]], 5, end_token_id=None)
    logits = array(model(np.array([[1, 5, *tokens[:-1]]])))[0, 1:]
    assert tokens.tolist() == (logits[:, 1:].argmax(-1) + 1).tolist()


def test_a_stream_follows_weights_that_change_between_its_steps():
    model = varied(pe.models.CausalLM)
    steps = model.stream(ROWS, 3, end_token_id=None)
    next(steps)
    model.set_weights([np.full_like(weight, np.nan) for weight in model.get_weights()])
    with pytest.raises(ValueError, match="not finite"):
        next(steps)
