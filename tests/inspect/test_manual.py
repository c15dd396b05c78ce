import inspect
import subprocess
import sys

import pytest

import keras_pe as pe
from tests.helpers import ROOT


@pytest.mark.once
def test_the_manual_builds_strictly_and_lists_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    reference = (tmp_path / "api" / "index.html").read_text("utf-8")
    modules = [m for name in (*pe.__all__, "text") if inspect.ismodule(m := getattr(pe, name))]
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    assert names and not [name for name in names if f'id="{name}"' not in reference]
