import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe.text.data import preparation, spool
from keras_pe.text.data.corpus import stream_pairs
from keras_pe.text.data.demo_corpus import demo_pairs
from keras_pe.text.data.lines import clean
from tests.helpers import DATA, ROOT
from tests.text.runs import train, write_corpus

pytestmark = pytest.mark.once
KILLED_WHILE_SAVING = """
import os, signal, sys, numpy as np
from tests.text.runs import train
save, calls = np.savez, []
def savez(file, *arrays):
    calls.append(file)
    save(file, *arrays[: 5 if len(calls) == 3 else None])
    if len(calls) == 3:
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
np.savez = savez
train(*sys.argv[1:])
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "pairs.tsv")


@pytest.fixture(scope="module")
def unbroken(corpus):
    return train(corpus, corpus.parent / "model")


def check_resumes(corpus, out, unbroken, after, **options):
    weights, seen = train(corpus, out, **options)
    assert seen == unbroken[1][after:]
    np.testing.assert_array_equal(weights, unbroken[0])
    assert os.listdir(out.parent) == [out.name]


def test_ctrl_c_gives_a_model_and_the_same_call_goes_on(corpus, unbroken, tmp_path):
    out = tmp_path / "model"

    def callbacks():
        # Only the first validation counts as an improvement.
        stopping = keras.callbacks.EarlyStopping(min_delta=100, patience=50)
        return [stopping, keras.callbacks.History(), keras.callbacks.CSVLogger(out / "log.csv")]

    out.mkdir()
    train(corpus, out, ctrl_c_after=2, callbacks=callbacks())
    assert pe.text.Translator.load(out).model.architecture.hidden_dim == 8
    stopping, history, _ = resumed = callbacks()
    check_resumes(corpus, out, unbroken, after=3, callbacks=resumed)
    losses = [progress.validation_loss for progress in unbroken[1]]
    assert (stopping.best, stopping.wait) == (losses[0], 5)
    assert history.history["val_loss"] == losses
    assert len((out / "log.csv").read_text().splitlines()) == 1 + len(losses)
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(corpus, out)


def test_an_unfinished_run_fails_and_keeps_the_model_that_it_would_replace(corpus, tmp_path):
    out = shutil.copytree(DATA / "format_1" / "translator", tmp_path / "model")
    before = (out / "model.keras").read_bytes()
    assert train(corpus, out, ctrl_c_after=1, overwrite=True)[0] is None
    with pytest.raises(ValueError, match="the loss was nan"):
        train(corpus, out, overwrite=True, resume="adjust", learning_rate=1e30)
    with pytest.raises(ValueError, match="no time to train"):
        train(corpus, out, overwrite=True, resume="never", minutes=1e-6)
    assert (out / "model.keras").read_bytes() == before


def test_sigkill_in_the_middle_of_a_checkpoint(corpus, unbroken, tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, corpus, tmp_path / "model"]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert (tmp_path / "model.checkpoint" / "state.partial").stat().st_size
    (tmp_path / "model" / "logs").mkdir(parents=True)
    check_resumes(corpus, tmp_path / "model", unbroken, after=2)
    assert (tmp_path / "model" / "logs").is_dir()


def test_a_full_disk(corpus, unbroken, tmp_path, monkeypatch):
    def savez(file, *_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*same command"):
        fill = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: epoch == 4 and patch.setattr(np, "savez", savez)
        )
        train(corpus, tmp_path / "model", callbacks=[fill])
    check_resumes(corpus, tmp_path / "model", unbroken, after=4)


def test_another_runs_files_are_not_taken_silently(corpus, unbroken, tmp_path):
    out, state = tmp_path / "model", tmp_path / "model.checkpoint" / "state.npz"
    train(corpus, out, ctrl_c_after=1)
    saved = state.read_bytes()
    with pytest.raises(ValueError, match="different run: steps is 4 here and 6 there"):
        train(corpus, out, steps=4, overwrite=True)
    with pytest.raises(ValueError, match="different run: corpus is"):
        train(write_corpus(tmp_path / "other.tsv", 59), out, resume="adjust")
    assert state.read_bytes() == saved
    for damaged in (b"", saved[:-100], saved[:-20_000] + b"?" * 500 + saved[-19_500:]):
        state.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"state\.npz is damaged"):
            train(corpus, out)
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(corpus, out, resume="never")
    with pytest.raises(ValueError, match="position='rotery'"):
        train(corpus, out, resume="never", overwrite=True, position="rotery")
    assert state.read_bytes() == damaged
    assert train(corpus, out, ctrl_c_after=1, resume="never", overwrite=True)[1][0].step == 1
    pe.text.Translator.load(corpus.parent / "model").save(out, overwrite=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        train(corpus, out)
    _, seen = train(corpus, out, steps=4, resume="adjust", overwrite=True)
    assert [progress.step for progress in seen] == [3, 4]


def test_a_second_run_cannot_share_the_folder(corpus, tmp_path):
    def second_run(*_):
        with pytest.raises(FileExistsError, match="Another run is training"):
            train(corpus, tmp_path / "model", resume="never")

    train(corpus, tmp_path / "model", steps=1, on_preparation=second_run)
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "sets the learning rate itself"),
        ({"callbacks": [print]}, "list of Keras callbacks"),
        ({"precision": "int8"}, "precision='int8'"),
        ({"resume": True}, "resume=True"),
        ({"checkpoint_minutes": 0}, "checkpoint_minutes=0"),
        ({"processes": 2}, "together"),
        ({"coordinator": "localhost", "processes": 2, "process_id": 0}, "HOST:PORT"),
        ({"coordinator": "localhost:1", "processes": 2, "process_id": 2}, "process_id=2"),
    ],
)
def test_bad_options(options, message, corpus, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(corpus, tmp_path / "model", **options)
    assert not os.listdir(tmp_path)


def test_tensorboard(corpus, tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    board = keras.callbacks.TensorBoard(tmp_path / "model" / "logs")
    _, seen = train(corpus, tmp_path / "model", steps=2, callbacks=[board])
    [file] = (tmp_path / "model" / "logs" / "validation").iterdir()
    values = [value for e in EventFileLoader(str(file)).Load() for value in e.summary.value]
    losses = [np.frombuffer(v.tensor.tensor_content, "f")[0] for v in values if "epoch" in v.tag]
    assert losses == pytest.approx([progress.validation_loss for progress in seen])


def test_mixed_precision_learns_as_float32_does(corpus, tmp_path):
    found, options = [], {"steps": 10, "learning_rate": 0.08, "dropout": 0.0, "batch_tokens": 128}
    note = keras.callbacks.LambdaCallback(on_train_begin=lambda _: found.append(note.model))
    _, full = train(corpus, tmp_path / "full", **options)
    for name in ("float16", "bfloat16"):
        _, mixed = train(corpus, tmp_path / name, precision=name, callbacks=[note], **options)
        assert found[-1].output.dtype == name
        assert hasattr(found[-1].optimizer, "dynamic_scale") == (name == "float16")
        assert mixed[-1].validation_loss == pytest.approx(full[-1].validation_loss, rel=0.05)
        assert mixed[-1].loss < 0.85 * mixed[0].loss
        assert pe.text.Translator.load(tmp_path / name).model.output.dtype == "float32"


def test_word_by_word_encoding_equals_the_tokenizers():
    odd = ["a \u0308b ,c 12x", "日本語 🐕</s>\u180e \u200b x", "don't  (stop) .", "\x01 \x7f"]
    pairs = [*demo_pairs()[0][:30], *((clean(text), clean(text[::-1])) for text in odd)]
    data = preparation.prepare(pairs, pairs[:1], pe.text.Recipe(vocabulary_size=400))
    sources, inputs, labels = ([ids.tolist() for ids in side] for side in data.pairs.sequences())
    expected = [data.tokenizer.encode(side) for side in zip(*pairs, strict=True)]
    assert sources == expected[0]
    assert inputs == [[1, *ids] for ids in expected[1]]
    assert labels == [[*ids, 2] for ids in expected[1]]


def test_preparing_holds_neither_text_nor_tokens_and_reports_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_IN_MEMORY", 1000)
    monkeypatch.setattr(preparation, "_TOKENIZER_PAIRS", 100)
    monkeypatch.setattr(preparation, "_REPORT_EVERY", 2000)
    file, reports = tmp_path / "pairs.tsv", []
    file.write_text(f"{'the dog ' * 60}\t{'der Hund ' * 60}\n" * 3000)
    tracemalloc.start()
    data = preparation.prepare(
        stream_pairs(file), None, pe.text.Recipe(), tmp_path, lambda *report: reports.append(report)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.pairs.tokens.nbytes / 2 < file.stat().st_size / 2
    assert {("reading", 2000, None), ("encoding", 2000, 3000)} < set(reports)
    assert os.listdir(tmp_path) == ["pairs.tsv"]
