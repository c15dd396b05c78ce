"""The code in docstrings, the README and the manual runs."""

import doctest
import importlib
import pkgutil

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import ROOT, code_blocks

pytestmark = pytest.mark.once
MODULES = [
    module.name
    for module in pkgutil.walk_packages(pe.__path__, "keras_pe.")
    if not module.ispkg
    and ">>>" in (ROOT / (module.name.replace(".", "/") + ".py")).read_text("utf-8")
]
# The export page's examples run in tests/export, in processes without keras_pe.
PAGES = [
    p.relative_to(ROOT)
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if p.name != "export.md"
]


@pytest.mark.parametrize("name", MODULES)
def test_docstring(name):
    names = {"pe": pe, "keras": keras, "np": np}
    result = doctest.testmod(importlib.import_module(name), extraglobs=names)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page)], ids=str)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "docs"}
    for block in code_blocks(page):
        exec(compile(block, str(page), "exec"), names)
    assert "pe" in names or "layers" in names
