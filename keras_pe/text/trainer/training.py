"""From corpus files to a model folder."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

import keras
import numpy as np

from keras_pe import arguments, backend
from keras_pe.text.data.columns import Columns
from keras_pe.text.data.corpus import layout_for, skip_reason, stream_pairs
from keras_pe.text.data.lines import FilePath
from keras_pe.text.data.preparation import OnPreparation, Prepared, log_preparation, prepare
from keras_pe.text.storage.workspace import CALLBACKS, CHECKPOINT, Workspace
from keras_pe.text.trainer.batches import PairBatches
from keras_pe.text.trainer.callback_state import resumable
from keras_pe.text.trainer.checkpoint import Checkpoint
from keras_pe.text.trainer.devices import Devices, find_devices
from keras_pe.text.trainer.loop import Plan, Progress, check_callbacks, train_model
from keras_pe.text.trainer.recipe import Recipe
from keras_pe.text.translator import Translator
from keras_pe.training.loss import TokenCrossEntropy

logger = logging.getLogger("keras_pe")
#: What `resume="adjust"` lets a run change: neither the variables nor the batches depend on it.
_ADJUSTABLE = ("minutes", "steps", "learning_rate")
_UNSCALED = ("float32", "bfloat16", "mixed_bfloat16")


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
    columns: Columns | None = None,
    header: bool | None = None,
    overwrite: bool = False,
    on_progress: Callable[[Progress], None] = log_validation,
    on_preparation: OnPreparation = log_preparation,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    resume: str = "same",
    checkpoint_minutes: float = 5.0,
    coordinator: str | None = None,
    processes: int | None = None,
    process_id: int | None = None,
    **recipe: Any,
) -> Translator:
    """Trains a translator on all local accelerators, and writes its model folder.

    The weights with the lowest validation loss are kept, also after Ctrl-C. An unfinished run
    leaves a checkpoint in `OUT.checkpoint`, from which the same call goes on. Messages go to the
    `keras_pe` logger: the first pair as it was read, and skipped pairs as warnings.

    Args:
        source: Source sentences, one per line; or, without `target`, a file of pairs:
            tab-separated, CSV or JSON Lines.
        target: Target sentences, line by line.
        out: The model folder. It is checked before training.
        validation: One or two files like the above. Default: 2% of the pairs, at most 1,000.
        columns: The source and target columns of each file of pairs, by name or by number from 1.
            Not needed for two columns, or for Tatoeba's three.
        header: Whether those files begin with a header. Needed only where an error asks for it.
        overwrite: Whether to replace an existing model folder.
        on_progress: Called after every step.
        on_preparation: Called before training with a stage, the pairs done and their total or None.
        callbacks: Keras callbacks. Their epoch is a tenth of the run, ending in a validation.
        resume: `"same"` goes on from a checkpoint of the same corpus and recipe, and refuses any
            other. `"adjust"` also allows new `minutes`, `steps` and `learning_rate`.
            `"never"` starts afresh, and replaces the checkpoint with its own first one.
        checkpoint_minutes: The longest time between checkpoints. Each validation writes one too.
        coordinator: For several processes, the `HOST:PORT` of process 0, which writes the files.
        processes: How many processes there are.
        process_id: The number of this one, from 0.
        **recipe: Fields of `Recipe`, such as `minutes`.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once the checkpoint and the folder are written.
        ValueError: In the same way if the loss turns NaN, and for bad input.
    """
    settings, started = Recipe(**recipe), time.monotonic()
    files = [validation] if isinstance(validation, str | os.PathLike) else validation
    if files is not None and len(files) not in (1, 2):
        raise ValueError(f"`validation` must be one or two files. Received: {validation}")
    layout = layout_for(columns, header, target is None or len(files or ()) == 1)
    check_callbacks(callbacks)
    may_differ = arguments.choice("resume", resume, ("same", "adjust", "never")) == "adjust"
    interval = 60 * arguments.positive("checkpoint_minutes", checkpoint_minutes)
    devices, workspace = find_devices(coordinator, processes, process_id), Workspace(out)
    scratch = workspace.path if devices.process == 0 else None
    with ExitStack() as stack:
        with devices.together():
            if devices.process == 0:
                stack.enter_context(workspace.claim(overwrite, restart=resume == "never"))
            read = partial(stream_pairs, layout=layout, scratch=scratch)
            rows = _log_first_pair("training", read(source, target))
            held_out = _log_first_pair("validation", read(*files)) if files else None
            data = prepare(rows, held_out, settings, scratch, on_preparation)
        identity = {field.name: getattr(settings, field.name) for field in fields(settings)}
        identity.update(corpus=data.digest, backend=keras.backend.backend())
        checkpoint = Checkpoint(
            workspace.path / CHECKPOINT,
            identity,
            interval,
            _ADJUSTABLE * may_differ,
            devices,
            resumes=resume != "never",
        )
        checkpoint.check_processes()
        if devices.process == 0:
            resumes = checkpoint.resumes and checkpoint.path.exists()
            callbacks = resumable(callbacks, workspace.path / CALLBACKS, resumes)
        translator, stopped = train_prepared(
            data, settings, on_progress, started, callbacks, checkpoint, devices
        )
        if stopped and checkpoint.path.exists():
            logger.warning(
                f"The same command resumes from the checkpoint in {workspace.path}. To go on with "
                'another learning rate or budget, add resume="adjust" (--resume adjust).'
            )
        if devices.process == 0:
            if stopped and workspace.holds_other_model():
                logger.warning(f"{out} is left as it was until the run finishes.")
                raise stopped
            workspace.deliver(translator, finished=not stopped)
    if stopped:
        raise stopped
    return translator


def _log_first_pair(role: str, pairs: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for source, target in pairs:
        yield source, target
        if not skip_reason(source, target):
            logger.info(f"First {role} pair: {source!r} -> {target!r}")
            break
    yield from pairs


def train_prepared(
    data: Prepared,
    recipe: Recipe,
    on_progress: Callable[[Progress], None],
    started: float,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    checkpoint: Checkpoint | None = None,
    devices: Devices | None = None,
) -> tuple[Translator, BaseException | None]:
    """Returns the translator, and why training was broken off if it was."""
    devices, size = devices or Devices(), data.tokenizer.vocabulary_size
    if backend.NAME == "tensorflow" and devices.count > 1:
        # Keras's loss scaling looks for an overflow on the first replica only.
        arguments.choice("precision on several TensorFlow devices", recipe.precision, _UNSCALED)
    batches = PairBatches(data.pairs, recipe.batch_tokens, devices)
    checks = PairBatches(data.held_out, recipe.batch_tokens, devices)
    steps = recipe.steps or max(100 * batches.target_tokens // recipe.batch_tokens, 1000)
    plan = Plan(steps, recipe.learning_rate, recipe.seconds, recipe.seed, started)
    keras.utils.set_random_seed(recipe.seed)
    with devices.scope():
        with _precision(recipe.precision):
            model = recipe.model(size)
        loss = TokenCrossEntropy(recipe.label_smoothing)
        # For float16, `compile` adds Keras's dynamic loss scaling.
        model.compile(recipe.optimizer(model), loss, jit_compile=devices.compiles)
        logger.info(
            f"{len(data.pairs):,} training and {len(data.held_out):,} validation pairs, "
            f"{size:,} tokens, {model.count_params():,} weights, on {keras.backend.backend()}"
            + (f" with {devices.count} devices" if devices.count > 1 else "")
        )
        stopped = train_model(
            model, batches, checks, plan, on_progress, callbacks, checkpoint, devices
        )
        weights = model.get_weights()
    if stopped:
        logger.warning(f"Training stopped early: {stopped}. The best weights so far are kept.")
    # The saved copy is float32, on one device, and without the optimizer's large state.
    with _precision("float32"):
        copy = recipe.model(size)
    copy.set_weights(weights)
    lengths = data.pairs.lengths[:, 0]
    ratio = round(batches.target_tokens / int(np.sum(lengths, dtype="int64")), 3)
    return Translator(copy, data.tokenizer, int(lengths.max()), ratio), stopped


@contextmanager
def _precision(name: str) -> Iterator[None]:
    previous = keras.config.dtype_policy()
    keras.config.set_dtype_policy(f"mixed_{name}" if name in ("float16", "bfloat16") else name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(previous)
