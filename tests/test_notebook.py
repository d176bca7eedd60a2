from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.engines import TINY, flags


def test_the_notebook_runs_top_to_bottom_and_draws_five_pictures(tiny_model, monkeypatch):
    monkeypatch.setenv("BENCHMARK_SHORT", "1")
    monkeypatch.setenv("BENCHMARK_MODEL", tiny_model)
    monkeypatch.setenv("BENCHMARK_FLAGS", " ".join(flags(TINY)))
    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks/benchmark.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 5
