"""Tiny models for the generation tests, and checks against a model's full forward pass."""

import keras
import numpy as np

import keras_pe as pe
from tests import reference
from tests.helpers import SIZE, array, close, randomize


def varied(kind, **options):
    """A model whose next token depends on its context, and is now and then the end token."""
    return randomize(kind(**{**SIZE, "tie_output": False, **options}), seed=3, scale=0.7)


def real(tokens):
    return [[int(token) for token in row if token] for row in tokens]


def markov(transitions, **options):
    """A generator over a hand-made model: `transitions[last][next]` is a probability."""
    table = np.full((6, 6), 1e-9)
    for last, row in transitions.items():
        table[last, list(row)] = list(row.values())
    embedding, block = (
        keras.layers.Embedding(6, 6),
        pe.layers.TransformerDecoder(4, 1, kernel_initializer="zeros", normalize_first=True),
    )
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, block])
    embedding.set_weights([np.log(table)])
    return pe.generation.Generator(
        model, lambda ids, cache: block.decode(embedding(ids), cache), **options
    )


def fed(prompts, tokens):
    """The decoder's input when it is teacher-forced to continue `prompts` with `tokens`."""
    return np.concatenate([prompts, tokens[:, :-1]], axis=1).astype("int32")


def check_scores(logits, tokens, scores):
    """The scores are the mean log-probabilities of `tokens` in the last steps of `logits`."""
    steps = reference.log_softmax(array(logits).astype("float64"))[:, -tokens.shape[1] :]
    close(scores, np.take_along_axis(steps, tokens[..., None], -1).mean((1, 2)), 1e-4)


def check_greedy(logits, tokens):
    """Each token is the best one other than padding."""
    best = array(logits)[:, -tokens.shape[1] :, 1:].argmax(-1) + 1
    assert tokens.tolist() == best.tolist()
