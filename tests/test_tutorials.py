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
    "02-explain-a-resnet.ipynb": """
table = found.to_frame()
assert (table["q_value"] <= 0.05).sum() > 100
assert table["held_out_iou"].mean() > 3 * table["chance_iou"].mean()
assert after < before
centres = ((np.arange(106) + 0.5) * 224 / 106).astype(int)
framed = model.preprocess(pictures[0]).numpy()[:, centres][:, :, centres]
background = (framed == framed[:, :1, :1]).all(0)
assert (background == (layers[0][0] == -1)).mean() > 0.95
""",
    "03-explain-language-neurons.ipynb": """
assert (found.to_frame()["q_value"] <= 0.05).mean() > 0.9
assert found_in_pairs.to_frame()["held_out_iou"].max() > 0.8
assert set(pair_concepts.neighbors["hyp:tok:red"]) == {"hyp:tok:blue", "hyp:tok:green"}
""",
    "04-erase-syntax.ipynb": """
assert (scrubber.verified, result.verdict) == (True, "relies on it"), str(result)
plain, pushed, at_random, swapped = logit_differences.values()
assert max(plain, at_random) < 0 < min(pushed, swapped), logit_differences
""",
    "05-recover-modules.ipynb": """
assert (good.converged, bad.converged, support.connected) == (True, True, False)
assert alignment > 0.99 and connected.unseen_loss < 1e-5
assert result.scores["composed"] > 0.4 and result.verdict == "inconclusive", str(result)
""",
    "06-check-a-training-set.ipynb": """
assert covered.compositional and not holed.compositional
assert cl.check_latent_support(train[~hole].view(-1, 4, 1)).compositional
assert in_a_sum.sufficient and not hidden.sufficient
assert r2["compositional", "all"] > 0.95 and r2["monolithic", "training"] > 0.95, r2
assert r2["monolithic", "all"] < 0.5, r2
""",
    "07-subroutines-in-a-resnet.ipynb": """
scores = result.to_frame().groupby("condition")["score"].mean()
assert scores["intact"] > 0.9 and scores["subnetwork"] > scores["random subnetwork"], scores
""",
}
# These take the place of a notebook's cell tagged "parameters".
REDUCED = {
    "01-find-a-subnetwork.ipynb": "steps, rerun_steps = 40, 3",
    "02-explain-a-resnet.ipynb": "picture_count, trials = 120, 8",
    "03-explain-language-neurons.ipynb": "sentence_count, neuron_count = 300, 100",
    "06-check-a-training-set.ipynb": "steps = 800",
    "07-subroutines-in-a-resnet.ipynb": "base_steps, mask_steps, seeds = 300, 40, 1",
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", sorted(file.name for file in TUTORIALS.glob("*.ipynb")))
def test_a_tutorial_runs_and_shows_what_it_says(name, tmp_path):
    notebook = nbformat.read(TUTORIALS / name, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source = REDUCED[name]
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
