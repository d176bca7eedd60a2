import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.engines import TINY, flags

NOTEBOOK = Path(__file__).parents[1] / "notebooks/benchmark.ipynb"


def outputs_of(notebook):
    """The number of pictures, and all the text."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs]
    return sum("image/png" in output.get("data", ()) for output in outputs), "\n".join(texts)


def test_the_notebook_runs_top_to_bottom_and_writes_its_report(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setenv("BENCHMARK_SHORT", "1")
    monkeypatch.setenv("BENCHMARK_MODEL", tiny_model)
    monkeypatch.setenv("BENCHMARK_FLAGS", " ".join(flags(TINY)))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    pictures, text = outputs_of(notebook)
    assert pictures == 4 and "1,024 of 1,024 tokens arrive" in text and "failed" not in text
    [page] = tmp_path.glob("benchmark-*.html")
    assert page.read_text().count("<img") == 4


def test_the_notebook_is_saved_with_a_whole_sweep_and_no_path():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    pictures, text = outputs_of(notebook)
    assert pictures and "jaxserve meets it" in text
    assert "Round 3 of 3" in text and not re.search(r"(?<!\w)/\w+/", text)
