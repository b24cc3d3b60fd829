"""Copies install.py into each notebook, runs it, and saves it with its outputs.

Run it as `python notebooks/refresh.py [NAME ...]`. Without names, it does all of them.
"""

import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

HERE = Path(__file__).parent


def refresh(path: Path) -> None:
    notebook, began = nbformat.read(path, 4), time.perf_counter()
    notebook.cells[1].source = (HERE / "install.py").read_text(encoding="utf-8").strip()
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, resources=resources, record_timing=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress goes to standard error
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)
    print(f"{path.name}: {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(path.stem for path in HERE.glob("*.ipynb")):
        refresh(HERE / f"{name}.ipynb")
