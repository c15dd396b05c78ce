"""Each notebook runs, and the assertions in it, which back its text, hold."""

from pydoc_data.topics import topics

import nbformat
import pytest
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

from tests.helpers import ROOT

pytestmark = pytest.mark.once
#: Replaces the parameters of the notebook that fine-tunes a real model.
SMALL_RUN = "\nTEXT, LENGTHS, WINDOWS, STEPS = {text!r}, [1200], 1, 1"


@pytest.fixture
def text(tmp_path):
    """A passage of Python's manual. It repeats, so that one step surely helps on the last tenth."""
    passage = " ".join(topics["execmodel"].split()[:1200])
    (tmp_path / "text.txt").write_text(f"{passage}\n" * 10, "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all, since importing the backend takes longer than most notebooks do."""
    manager = AsyncKernelManager()
    run_sync(manager.start_kernel)(cwd=str(ROOT))
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, kernel, text):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs."
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += SMALL_RUN.format(text=str(text))
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f\n%matplotlib inline"))
    client = NotebookClient(notebook, km=kernel)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
    for cell in notebook.cells:
        if "pe.inspect.plot_" in cell.source:
            assert any("image/png" in output.get("data", {}) for output in cell.outputs)
