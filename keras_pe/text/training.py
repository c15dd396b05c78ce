"""From corpus files to a model folder."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_pe.text import folder
from keras_pe.text.atomic import new_folder
from keras_pe.text.corpus import Corpus, FilePath, read_pairs
from keras_pe.text.recipe import Recipe
from keras_pe.text.tokenizer import END_ID, START_ID, Tokenizer
from keras_pe.text.translator import Translator
from keras_pe.training.batches import PairBatches
from keras_pe.training.loop import Progress, train_model
from keras_pe.training.schedule import Budget

logger = logging.getLogger("keras_pe")
Encoded = list[tuple[list[int], list[int]]]


def log_validation(progress: Progress) -> None:
    if progress.validation_loss is not None:
        logger.info(
            f"step {progress.step}, epoch {progress.epochs:.1f}: loss {progress.loss:.3f}, "
            f"validation loss {progress.validation_loss:.3f}"
        )


def train(
    source: FilePath,
    target: FilePath | None = None,
    *,
    out: FilePath,
    validation: Sequence[FilePath] | None = None,
    overwrite: bool = False,
    on_progress: Callable[[Progress], None] = log_validation,
    **recipe: Any,
) -> Translator:
    """Trains a translator and writes its model folder.

    The weights with the lowest validation loss are kept, also after Ctrl-C. Messages go to the
    `keras_pe` logger, and skipped pairs are reported there as warnings.

    Args:
        source: Source sentences, one per line; or, without `target`, tab-separated pairs.
        target: Target sentences, line by line.
        out: The model folder. It is checked before training.
        validation: One or two files like the above. Default: 2% of the pairs, at most 1,000.
        overwrite: Whether to replace an existing model folder.
        on_progress: Called after every step.
        **recipe: Fields of `Recipe`, such as `minutes`.
    """
    settings, started = Recipe(**recipe), time.monotonic()
    files = [validation] if isinstance(validation, str | os.PathLike) else validation
    if files is not None and len(files) not in (1, 2):
        raise ValueError(f"`validation` must be one or two files. Received: {validation}")
    with new_folder(out, overwrite, marker=folder.MANIFEST) as staging:
        corpus, held_out = read_pairs(source, target), read_pairs(*files) if files else None
        translator = train_on_corpus(corpus, held_out, settings, on_progress, started)
        translator.write(staging)
    return translator


def train_on_corpus(
    corpus: Corpus,
    validation: Corpus | None,
    recipe: Recipe,
    on_progress: Callable[[Progress], None],
    started: float,
) -> Translator:
    keras.utils.set_random_seed(recipe.seed)
    texts = (text for pair in corpus.pairs for text in pair)
    tokenizer = Tokenizer.train(texts, recipe.vocabulary_size)
    model = recipe.model(tokenizer.vocabulary_size)
    pairs = _encode("training", corpus, tokenizer, recipe.max_tokens)
    if validation is None:
        pairs, held_out = _split(pairs, recipe.seed)
    else:
        held_out = _encode("validation", validation, tokenizer, recipe.max_tokens)
    logger.info(
        f"{len(pairs):,} training and {len(held_out):,} validation pairs, "
        f"{tokenizer.vocabulary_size:,} tokens, {model.count_params():,} weights, "
        f"on {keras.backend.backend()}"
    )
    batches, checks = (PairBatches(part, recipe.batch_tokens) for part in (pairs, held_out))
    steps = recipe.steps or max(100 * batches.target_tokens // recipe.batch_tokens, 1000)
    budget = Budget(steps, None if recipe.seconds is None else started + recipe.seconds)
    stopped = train_model(
        model,
        batches,
        checks,
        budget,
        recipe.learning_rate,
        recipe.label_smoothing,
        recipe.seed,
        on_progress,
    )
    if stopped:
        logger.warning(f"Training stopped early: {stopped}. The best weights so far are kept.")
    # A twin that was never compiled leaves out the optimizer, which is twice the model's size.
    twin = recipe.model(tokenizer.vocabulary_size)
    twin.set_weights(model.get_weights())
    lengths = [len(source) for source, _ in pairs]
    return Translator(twin, tokenizer, max(lengths), round(batches.target_tokens / sum(lengths), 3))


def _encode(role: str, corpus: Corpus, tokenizer: Tokenizer, max_tokens: int) -> Encoded:
    sides = (tokenizer.encode(side) for side in zip(*corpus.pairs, strict=True))
    pairs = [
        (source, [START_ID, *target, END_ID])
        for source, target in zip(*sides, strict=True)
        if max(len(source), len(target)) <= max_tokens
    ]
    too_long = len(corpus.pairs) - len(pairs)
    if not pairs:
        raise ValueError(
            f"All {too_long:,} {role} pairs are longer than {max_tokens} tokens. "
            "Put one sentence on each line."
        )
    if too_long or corpus.skipped_empty:
        logger.warning(
            f"Skipped {role} pairs: {corpus.skipped_empty:,} with an empty side, "
            f"{too_long:,} longer than {max_tokens} tokens."
        )
    return pairs


def _split(pairs: Encoded, seed: int) -> tuple[Encoded, Encoded]:
    count = min(len(pairs) // 50, 1000)
    if not count:
        logger.warning("With fewer than 50 pairs none is held out: validation uses them all.")
        return pairs, pairs
    order = np.random.default_rng(seed).permutation(len(pairs))
    return [pairs[i] for i in order[count:]], [pairs[i] for i in order[:count]]
