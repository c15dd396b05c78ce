from typing import Any

import numpy as np

from keras_pe import arguments
from keras_pe.layers.checks import check_indices
from keras_pe.training.loss import IGNORED_LABEL


def mask_tokens(
    token_ids: Any,
    mask_token_id: int,
    vocabulary_size: int,
    rate: float = 0.15,
    special_token_ids: Any = (0, 1, 2),
    seed: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Hides tokens as BERT does, and returns the inputs and the labels for a `MaskedLM`.

    Of the chosen tokens, 80% become the mask token, 10% a random one, and 10% stay. The labels
    are the original ids there, and -100 elsewhere. Call it anew for each epoch.

    Args:
        token_ids: A padded `(batch, length)` array.
        mask_token_id: The id that stands for a hidden token.
        vocabulary_size: Number of token ids.
        rate: The share of each row's ordinary tokens to choose. A row that has any gets one.
        special_token_ids: Ids that are never chosen or drawn: those of padding, start and end.
        seed: An integer or a NumPy generator. Default: follows `keras.utils.set_random_seed`.

    Example:

    >>> ids, labels = pe.training.mask_tokens([[1, 7, 2, 0]], 3, vocabulary_size=50, seed=0)
    >>> labels.tolist()
    [[-100, 7, -100, -100]]
    """
    size, ids = arguments.integer("vocabulary_size", vocabulary_size), np.asarray(token_ids)
    mask_id = arguments.integer("mask_token_id", mask_token_id, 0, size - 1)
    arguments.number("rate", rate, "above 0 and at most 1", lambda share: 0 < share <= 1)
    arguments.shape("token_ids", ids.shape, batch=None, length=None)
    check_indices(ids, size, "token id", "the vocabulary size")
    special = (*arguments.token_ids("special_token_ids", special_token_ids), mask_id)
    ordinary = np.setdiff1d(np.arange(size), special)
    if not len(ordinary):
        arguments.refuse("vocabulary_size", size, "more than the number of special tokens")
    random = np.random.default_rng(np.random.randint(2**31) if seed is None else seed)

    eligible = ~np.isin(ids, special)
    # Rounding at random keeps the mean share at `rate` for short rows too.
    counts = np.maximum(np.floor(rate * eligible.sum(1) + random.random(len(ids))), 1)
    ranks = np.where(eligible, random.random(ids.shape), 2).argsort(1).argsort(1)
    chosen, action = eligible & (ranks < counts[:, None]), random.random(ids.shape)
    inputs = np.where(chosen & (action < 0.9), random.choice(ordinary, ids.shape), ids)
    inputs = np.where(chosen & (action < 0.8), mask_id, inputs)
    return inputs.astype("int32"), np.where(chosen, ids.astype("int32"), np.int32(IGNORED_LABEL))
