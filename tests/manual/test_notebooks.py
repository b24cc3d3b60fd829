import nbformat
import pytest
from nbclient import NotebookClient
from paths import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def test_all_install_alike_and_are_saved_without_output():
    notebooks = [nbformat.read(path, 4) for path in NOTEBOOKS]
    assert len(notebooks) == 5 and len({each.cells[1].source for each in notebooks}) == 1
    assert not any(cell.get("outputs") for each in notebooks for cell in each.cells)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SCHED_JAX_SMALL", "1")
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    assert any("mean JCT (s)" in each.get("text/plain", "") for each in shown)
    assert any("image/png" in each for each in shown) == (path.stem != "own_scheduler")
