"""The structural test over edges, on networks whose wiring is known."""

import functools

import pytest
import torch
import transformers

import compolens as cl

import wired

SHARED = (2, 0)
NETWORKS = {
    "own inputs": [(SHARED, "x", "out", 1), ((1, 1), "y", "b", 1), (SHARED, "b", "out", 1)],
    "own heads": [
        *(((1, 0), "x", "a", 1), ((1, 1), "y", "b", 1)),
        *((SHARED, "a", "out", 1), ((2, 1), "b", "out", 1)),
    ],
    "one input": [((1, 0), "x", "a", 1), ((1, 0), "y", "a", 1), (SHARED, "a", "out", 1)],
}


def data(cue, seed):
    """The other input is positive in one token, and as negative in the other."""
    ids, (own, other) = wired.prompts(64, cue, seed)["input_ids"], (1, 2) if cue == "x" else (2, 1)
    negative = torch.arange(64) % 2
    ids = ids[:, [0, 0]] ^ torch.tensor([0, other]) ^ own * negative[:, None]
    answers = {"correct": 1 - negative, "incorrect": negative}
    return [{"input_ids": ids, "counterfactual": ids ^ own} | answers]


def run(name, **options):
    subroutines = {cue: cl.Subroutine(*(data(cue, seed) for seed in range(3))) for cue in "xy"}
    model = wired.network(NETWORKS[name], noise=0.002)
    options = {"granularity": "edge", "seeds": 2, "progress": False} | options
    return cl.structural_test(model, subroutines, **options)


def edges(result, name):
    table = result.subnetworks[name][0].units()
    return set((table["source"] + ">" + table["target"])[table["effect"] > 0.1])


@functools.cache
def sharing_a_head():
    return run("own inputs")


def test_subroutines_that_share_a_head_come_apart_at_its_inputs():
    result = sharing_a_head()
    assert result.verdict == "specific", str(result)
    assert edges(result, "x") == {"input>a2.h0<v>"}
    assert set() < edges(result, "y") <= {"input>a1.h1<v>", "a1.h1>a2.h0<v>"}
    by_head = run("own inputs", granularity="head", method="attribution", positions=slice(None))
    assert by_head.verdict not in ("modular", "specific", "partial"), str(by_head)


@pytest.mark.parametrize(
    ("name", "truth"), [("own heads", "modular"), ("one input", "inconclusive")]
)
def test_the_nearest_networks_get_other_verdicts(name, truth):
    assert (result := run(name, density=0.02)).verdict == truth, str(result)


def test_the_result_is_saved_and_reported_with_its_circuits(tmp_path):
    sharing_a_head().save(tmp_path / "saved")
    loaded = cl.load(tmp_path / "saved")
    assert (str(loaded), edges(loaded, "x")) == (
        str(sharing_a_head()),
        edges(sharing_a_head(), "x"),
    )
    cl.write_report(loaded, tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count('<div class="circuit">') == 2


@pytest.mark.parametrize(
    "option",
    [{"positions": -1}, {"ablation": "mean"}, {"method": "magnitude"}, {"control": "magnitude"}],
)
def test_what_edges_have_no_use_for_is_refused(option):
    with pytest.raises(ValueError, match=f"Leave out.* {next(iter(option))}="):
        run("own inputs", **option)


def test_a_classifier_with_answers_of_its_own_for_each_subroutine_gets_no_verdict():
    wires = [((1, 0), "x", "a", 1), ((1, 1), "y", "b", 1)]
    source = wired.network(wires, noise=0.002)
    model = transformers.LlamaForSequenceClassification(
        source.config.from_dict(
            source.config.to_dict() | {"pad_token_id": -1, "id2label": dict(enumerate("abcd"))}
        )
    ).eval()
    model.model.load_state_dict(source.model.state_dict())
    model.score.weight.data.zero_()[:, 5:7] = torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def margin(model, batch):
        logits, right = model(batch["input_ids"]).logits, batch["label"][:, None]
        return (logits.gather(1, right) - logits.gather(1, right ^ 1))[:, 0]

    def labelled(cue, seed):
        (batch,) = data(cue, seed)
        inputs = {key: batch[key] for key in ("input_ids", "counterfactual")}
        return [inputs | {"label": batch["incorrect"] + 2 * (cue == "y")}]

    subroutines = {cue: cl.Subroutine(*(labelled(cue, n) for n in range(3))) for cue in "xy"}
    options = {"granularity": "edge", "density": 0.01, "seeds": 2, "progress": False}
    result = cl.structural_test(model, subroutines, metric=margin, **options)
    assert result.verdict == "inconclusive"
    assert "before the readout" in result.explanation, str(result)
