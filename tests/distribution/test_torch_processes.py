"""Two torch processes train as one does, however unequal their numbers of tokens."""

import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import ROOT, SIZE, array, close, differ, normal, randomize

pytestmark = pytest.mark.once
# The first process gets ten tokens and the second three.
IDS = np.array([[1, 5, 6, 7, 8], [1, 9, 4, 3, 5], [1, 0, 0, 0, 0], [1, 7, 0, 0, 0]])
LABELS = np.array([[5, 6, 7, 8, 2], [9, 4, 3, 5, 2], [2, 0, 0, 0, 0], [7, 2, 0, 0, 0]])
REDUCTIONS = ["sum_over_batch_size", "sum"]


def train(rows, reduction):
    model = randomize(pe.models.CausalLM(**SIZE))
    model.compile(keras.optimizers.SGD(0.05), pe.training.TokenCrossEntropy(reduction=reduction))
    losses = [model.train_on_batch(IDS[rows], LABELS[rows]) for _ in range(2)]
    return [losses, *model.get_weights()]


def one_of_two(rank, folder):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", None, 2, rank)
    results = {name: train(slice(2 * rank, 2 * rank + 2), name) for name in REDUCTIONS}
    for rates in ({"dropout": 0.5, "attention_dropout": 0}, {"attention_dropout": 0.5}, {}):
        keras.utils.set_random_seed(0)
        block = pe.layers.TransformerEncoder(16, 2, **rates)
        results[len(rates)] = array(block(normal(2, 5, 8), training=True))
    torch.distributed.destroy_process_group()
    with open(f"{folder}/{rank}.pickle", "wb") as file:
        pickle.dump(results, file)


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {
        "KERAS_BACKEND": "torch",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": loopback,
    }
    programs = [f"import {__name__} as m; m.one_of_two({rank}, {str(folder)!r})" for rank in (0, 1)]
    workers = [
        subprocess.Popen([sys.executable, "-c", program], env=os.environ | settings, cwd=ROOT)
        for program in programs
    ]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_processes_count_by_their_tokens(processes, reduction):
    expected = train(slice(None), reduction)
    for results in processes:
        for actual, wanted in zip(results[reduction], expected, strict=True):
            close(actual, wanted, 1e-4)


def test_processes_draw_their_own_dropout_masks(processes):
    first, second = processes
    close(first[0], second[0], 0)
    differ(first[1], second[1])
    differ(first[2], second[2])
