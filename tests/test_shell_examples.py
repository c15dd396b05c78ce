"""The shell examples of the README and the manual run, on tiny corpora and models."""

import gzip
from dataclasses import replace

import pytest

from keras_pe.cli.parser import parse
from keras_pe.text import demonstration
from keras_pe.text.data.demo_corpus import demo_pairs
from tests.helpers import ROOT
from tests.shell import run_command, shell_commands
from tests.text.runs import RECIPE

pytestmark = pytest.mark.once
# The export page's commands run in tests/export, which also checks what they write.
PAGES = [
    path.relative_to(ROOT)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if path.name != "export.md" and shell_commands(path)
]
#: A command with one of these words needs a second machine, so it is only parsed.
NEEDS_OTHER_MACHINES = {"--coordinator", "torchrun"}
SMALL = [word for name, n in RECIPE.items() for word in (f"--{name.replace('_', '-')}", str(n))]


@pytest.fixture
def corpora(tmp_path, monkeypatch):
    """A working folder with every file that the examples read."""
    monkeypatch.chdir(tmp_path)
    pairs = demo_pairs()[0]
    for name, part in {"train": pairs[:60], "val": pairs[60:64], "test2016": pairs[64:68]}.items():
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            text = "".join(f"{line}\n" for line in lines)
            (tmp_path / f"{name}.{language}.gz").write_bytes(gzip.compress(text.encode()))
    rows = "".join(f"{source},{target}\n" for source, target in [("en", "de"), *pairs[:60]])
    (tmp_path / "pairs.csv").write_text(rows, "utf-8")


@pytest.fixture
def small_demo(monkeypatch):
    """`demo` has no options for its size. The whole of it runs in tests/text/test_cli.py."""
    seen, unseen = demo_pairs()
    monkeypatch.setattr(demonstration, "RECIPE", replace(demonstration.RECIPE, **RECIPE))
    monkeypatch.setattr(demonstration, "demo_pairs", lambda: (seen[:60], unseen[:2]))
    monkeypatch.setattr(demonstration, "export", lambda *args, **kwargs: None)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_page(page, corpora, small_demo):
    for words in shell_commands(page):
        if NEEDS_OTHER_MACHINES & set(words):
            assert parse(words[words.index("train") :])["out"]
        else:
            run_command(words + SMALL * (words[1] == "train"))
