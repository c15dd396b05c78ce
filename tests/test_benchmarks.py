"""The benchmarks run, and their contenders agree. No time is looked at."""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.runner import agreement
from tests.helpers import BACKEND, ROOT

pytestmark = [pytest.mark.parity, pytest.mark.skipif(BACKEND != "jax", reason="One is enough.")]


def test_a_quick_run_reports_contenders_that_agree(tmp_path):
    pytest.importorskip("keras_hub")
    command = "benchmarks block decode --quick --backend jax --peers KerasHub"
    command += " --only mode=train kind=decoder beams=4 --set steps=6 --json"
    done = subprocess.run(
        [sys.executable, "-m", *command.split(), tmp_path / "results.json"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    block, decode = json.loads((tmp_path / "results.json").read_text())["rows"]
    for row in (block, decode):
        ours, theirs = row["results"]
        assert (ours["side"], theirs["side"]) == ("keras_pe", "KerasHub")
        assert theirs["ratios"] == [theirs["seconds"][0] / ours["seconds"][0]]
        assert f"## {row['case']} on jax" in done.stdout
    assert float(block["results"][1]["agreement"]) < 1e-4
    assert decode["results"][1]["agreement"] == "2/2"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([np.ones(3)], [np.array([1, 1, 1.01])]),
        ([np.ones(3)], [np.array([1, 1, np.nan])]),
        ([np.ones(3)], [np.ones(1)]),
        ([[4, 5], [6, 7]], [[4, 5], [7, 6]]),
        (["der Hund", "der Mann"], ["der Hund", "den Mann"]),
    ],
)
def test_different_outputs_are_noticed(ours, theirs):
    assert agreement(ours, ours, identical=0.95)[0]
    assert not agreement(ours, theirs, identical=0.95)[0]
