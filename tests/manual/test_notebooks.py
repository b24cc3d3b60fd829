import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from paths import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
INSTALL = (ROOT / "notebooks/install.py").read_text().strip()


def check_outputs(notebook, name):
    outputs = [out for cell in notebook.cells for out in cell.get("outputs", [])]
    shown = [out.get("data", {}) for out in outputs]
    assert not any(out["output_type"] == "error" for out in outputs)
    assert any("mean JCT (s)" in each.get("text/plain", "") for each in shown)
    assert any("image/png" in each for each in shown) == (name != "own_scheduler")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_installs_alike_and_is_saved_with_small_outputs(path):
    notebook = nbformat.read(path, 4)
    assert notebook.cells[1].source == INSTALL and path.stat().st_size < 400_000
    check_outputs(notebook, path.stem)


def test_on_colab_it_installs_a_wheel_keeps_the_loaded_numpy_and_renews_chardet(monkeypatch):
    commands = []

    def run(command, **_):
        commands.append(command)
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    monkeypatch.setattr(subprocess, "run", run)
    with pytest.raises(SystemExit, match="set SOURCE above"):
        exec(INSTALL, {})
    files = SimpleNamespace(upload=lambda: {"it.whl": b""})
    for name in ("google.colab", "google.colab.files"):
        monkeypatch.setitem(sys.modules, name, files)
    for name in ("chardet", "chardet.enums"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__="5.2.0"))
    exec(INSTALL, {})
    assert importlib.import_module("chardet").detect(b"a", max_bytes=2)["encoding"]
    (command,) = commands
    assert f"numpy=={np.__version__}" in command and command[5].endswith("/it.whl")


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    monkeypatch.setenv("SCHED_JAX_SMALL", "1")
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    check_outputs(notebook, path.stem)
