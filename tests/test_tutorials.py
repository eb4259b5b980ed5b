from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"
# What each notebook's text claims, checked in its own kernel after its last cell.
CLAIMS = {
    "01-find-a-subnetwork.ipynb": """
assert scores["these heads alone"] > 0.85 > 0.65 > scores["random heads alone"], scores
assert scores["without these heads"] < scores["without random heads"], scores
""",
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", sorted(file.name for file in TUTORIALS.glob("*.ipynb")))
def test_a_tutorial_runs_and_shows_what_it_says(name, tmp_path):
    notebook = nbformat.read(TUTORIALS / name, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
