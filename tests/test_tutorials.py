from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"
# What each notebook's text claims, checked in its own kernel after its last cell.
CLAIMS = {
    1: """
assert (result.verdict, list(chosen.values())) == ("additive", [" are", " were"]), str(result)
effects = route.to_frame().pivot(index="layer", columns="position", values="effect")
assert effects.idxmax(axis=1).tolist() == ["subject"] * 2 + ["place"] * 4, effects
assert units.verdict == "specific", str(units)
""",
    2: """
assert len(found.heads) == len(ranked.heads) == 26
assert len(set(ranked.heads) & set(every)) >= 15
assert accuracies.loc["published", "alone"] > 0.9 > accuracies.loc["published", "removed"]
assert wiring.loc["S-inhibition"].idxmax() == "name mover<q>", wiring
assert wiring["logits"].idxmax() == "name mover" and paths.to_frame()["effect"][1] > 0, wiring
""",
    3: """
assert (scrubber.verified, result.verdict) == (True, "relies on it"), str(result)
plain, pushed, at_random, swapped = logit_differences.values()
assert max(plain, at_random) < 0 < min(pushed, swapped), logit_differences
""",
    4: """
assert (found.to_frame()["q_value"].dropna() <= 0.05).mean() > 0.9
assert found_in_pairs.to_frame()["held_out_iou"].max() > 0.8
assert set(pair_concepts.neighbors["hyp:tok:red"]) == {"hyp:tok:blue", "hyp:tok:green"}
assert list(prepositions.units()["neuron"]) == test.settings["units"]
""",
    5: """
moved_ones, random_ones, erased, controlled = counts.values()
assert min(moved_ones, controlled) >= 14 and max(random_ones, erased) <= 6, counts
assert change.max() > 3 * by_chance.max()
""",
    6: """
table = found.to_frame()
assert (table["q_value"] <= 0.05).sum() > 100
assert table["held_out_iou"].mean() > 3 * table["chance_iou"].mean()
assert after < before and unit in test.settings["units"]
assert pasted.through_unit()["change"][2] > 0
""",
    7: """
vit_scores, resnet_scores = (own.to_frame().iloc[-1] for own in (in_vit, in_resnet))
assert vit_scores["recombined"] > 0.5 > max(vit_scores["control"], resnet_scores["recombined"])
assert resnet_scores["whole"] == 1
""",
    8: """
assert (good.converged, bad.converged, support.connected) == (True, True, False)
assert alignment > 0.99 and connected.unseen_loss < 1e-5
assert result.scores["composed"] > 0.4 and result.verdict == "composes", str(result)
""",
    9: """
assert covered.compositional and not holed.compositional
assert cl.check_latent_support(train[~hole].view(-1, 4, 1)).compositional
assert in_a_sum.sufficient and not hidden.sufficient
assert r2["compositional", "all"] > 0.95 and r2["monolithic", "training"] > 0.95, r2
assert r2["monolithic", "all"] < 0.5, r2
""",
    10: """
assert result.verdict == at_the_adjective.verdict == "joint", str(result)
assert result.to_frame()["interaction"].iloc[-1] > 0.8
effects = route.to_frame().pivot(index="layer", columns="position", values="effect")
assert effects["adjective"].idxmax() == 3 and effects["adverb"][2] > 10 * effects["adjective"][2]
""",
    11: """
assert report.connected and match.score > max(0.9, spread.score + 0.05), (str(match), str(spread))
assert "merely span" in spread.explanation and max(losses.values()) < 0.01, losses
links = probe.to_frame().query("damage_linked")
linked = set(zip(links["factor"] + "_" + links["level"], links["expert"]))
assert len(linked & set(zip(*map(match.to_frame().get, ["module", "expert"])))) >= 7, linked
""",
}
CLAIMS_AT_FULL_SIZE = {
    2: """
assert len(set(ranked.heads) & set(every)) >= 21 and {(10, 7), (11, 10)} < set(ranked.heads)
assert len(set(found.heads) & set(every)) >= 15 and not set(found.heads) & {(10, 7), (11, 10)}
assert accuracies.loc["found", "alone"] > 0.9 > 0.8 > accuracies.loc["random", "alone"]
assert paths.verdict == "acts through", str(paths)
assert wiring.loc["induction"].idxmax() == "S-inhibition<v>", wiring
""",
    6: """
assert test.verdict == "specific" and "that part goes through" in pasted.explanation
""",
    7: """
assert (in_vit.verdict, in_resnet.verdict) == ("additive", "inconclusive"), str(in_resnet)
""",
}
SLOW = {2, 4, 5, 6, 7}
# These take the place of a notebook's cell tagged "parameters", unless --release is given.
REDUCED = {
    1: "noun_count, seeds = 14, 1",
    2: "steps, mean_batches, edge_batches, test_size, control_count = 2, 3, 1, 8, 2",
    4: "sentence_count, neuron_count, test_size, controls = 300, 500, 48, 2",
    5: "sentence_count = 450",
    6: "picture_count, test_count, controls, trials = 64, 8, 2, 4",
    7: 'copies, resnet_sites, vit_sites = 10, "layer4", "encoder.layer.11"',
    9: "steps = 800",
    10: 'sites = "distilbert.transformer.layer.4"',
    11: "steps = 1000",
}


@pytest.mark.pretrained
@pytest.mark.parametrize("name", sorted(file.name for file in TUTORIALS.glob("*.ipynb")))
def test_a_tutorial_runs_and_shows_what_it_says(name, tmp_path, request):
    notebook, number = nbformat.read(TUTORIALS / name, as_version=4), int(name[:2])
    claims = CLAIMS[number]
    if request.config.getoption("--release"):
        claims += CLAIMS_AT_FULL_SIZE.get(number, "")
    elif number in SLOW and not request.config.getoption("keyword"):
        pytest.skip("it runs with --release, or if -k chooses it")
    else:
        # Collecting takes a good part of the imports' time, and these runs are short.
        notebook.cells.insert(0, nbformat.v4.new_code_cell("import gc; gc.disable()"))
        for cell in notebook.cells:
            if "parameters" in cell.metadata.get("tags", []):
                cell.source = REDUCED[number]
    notebook.cells.append(nbformat.v4.new_code_cell(claims))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert (TUTORIALS / name).stat().st_size < 100_000
