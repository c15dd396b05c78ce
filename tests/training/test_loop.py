import os
import signal
import types

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import backend
from keras_pe.text.trainer import loop
from keras_pe.text.trainer.batches import PairBatches
from keras_pe.text.trainer.checkpoint import Checkpoint
from keras_pe.text.trainer.loop import Plan, train_model
from tests.helpers import SIZE, array, close
from tests.training.test_training import random_pairs, token_pairs

BATCHES = PairBatches(token_pairs(random_pairs(40, 6)), 64)
once = pytest.mark.once


def compiled():
    model = pe.models.Seq2SeqTransformer(**SIZE, dropout=0.1)
    model.compile(keras.optimizers.Adam(0.0), jit_compile=backend.COMPILES)
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, plan, at=None, then=None, **options):
    """Returns why the run stopped and its progress. `then` is called after step `at`."""
    seen = []

    def on_progress(progress):
        seen.append(progress)
        if progress.step == at:
            then()

    return train_model(model, BATCHES, BATCHES, plan, on_progress, **options), seen


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def test_a_resumed_run_ends_at_the_weights_of_an_unbroken_one(tmp_path):
    """With dropout and loss scaling, each of which has state."""
    keras.config.set_dtype_policy("mixed_float16")
    model, plan = compiled(), Plan(20, 0.02)
    assert isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    variables = [*model.variables, *model.optimizer.variables]
    initial = [array(variable).copy() for variable in variables]

    def afresh():
        for variable, value in zip(variables, initial, strict=True):
            variable.assign(value)
        return model

    _, unbroken = train(model, plan)
    expected = model.get_weights()
    assert unbroken[-1].epochs > 2
    assert unbroken[-1].validation_loss < 0.9 * unbroken[1].validation_loss
    checkpoint = Checkpoint(tmp_path / "state.npz", {})
    stopped, first = train(afresh(), plan, 8, ctrl_c, checkpoint=checkpoint)
    assert "interrupted at step 9" in str(stopped) and first[-1].validation_loss
    assert train(afresh(), plan, checkpoint=checkpoint) == (None, unbroken[9:])
    np.testing.assert_equal(model.get_weights(), expected)


@once
def test_nan_leaves_the_best_weights_and_the_last_good_checkpoint(tmp_path):
    model, checkpoint = compiled(), Checkpoint(tmp_path / "state.npz", {})

    def spoil(batch, logs):  # After the loss of step 4, which is therefore finite.
        if int(array(model.optimizer.iterations)) == 4:
            model.weights[0].assign(model.weights[0] * np.nan)

    spoiler = keras.callbacks.LambdaCallback(on_train_batch_end=spoil)
    stopped, seen = train(model, Plan(5, 0.01), callbacks=[spoiler], checkpoint=checkpoint)
    assert "was nan at step 5" in str(stopped)
    total = sum(model.test_on_batch(x, y) * tokens for x, y, tokens in BATCHES.once())
    close(total / BATCHES.target_tokens, min(progress.validation_loss for progress in seen[:3]))
    stopped, seen = train(compiled(), Plan(5, 0.01), checkpoint=checkpoint)
    assert stopped is None and [progress.step for progress in seen] == [4, 5]


@once
def test_time_already_spent_counts_and_the_pause_does_not(tmp_path, monkeypatch):
    now, checkpoint = [0.0], Checkpoint(tmp_path / "state.npz", {})
    monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    tick = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: now.append(now.pop() + 1)
    )
    options = {"callbacks": [tick], "checkpoint": checkpoint}
    _, seen = train(compiled(), Plan(1000, 0.01, 6.0, started=0.0), 2, ctrl_c, **options)
    close(seen[-1].fraction, 0.4)
    now[0] = 500.0
    _, seen = train(compiled(), Plan(1000, 0.01, 6.0, started=400.0), **options)
    close([progress.fraction for progress in seen], [0.4, 0.6, 0.8, 1.0])


@once
def test_a_callback_can_end_the_run():
    history, stopper = keras.callbacks.History(), keras.callbacks.EarlyStopping(min_delta=9)
    stopped, seen = train(compiled(), Plan(30, 0.01), callbacks=[history, stopper])
    assert stopped is None and seen[-1].step == 6
    assert history.history["val_loss"] == [seen[2].validation_loss, seen[5].validation_loss]
    close(history.history["loss"][1], np.mean([progress.loss for progress in seen[3:]]))
