"""Files that a release wrote. They are never rewritten: a new format gets a new folder."""

import json
import shutil

import pandas
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.core.results import saved
from compolens.core.results.migrations import migrate

import released
from toys import TwoQuestions, cross_entropy, questions

VERSION_1 = released.FOLDER / "version-1"


@pytest.mark.parametrize("kind", released.KINDS)
def test_each_kind_from_its_first_release_opens_with_the_table_and_settings_it_had(kind):
    result = released.result(kind)
    was = json.loads((released.folder(kind) / "expected.json").read_bytes())
    table = pandas.DataFrame(json.loads(result.to_frame().to_json(orient="records")))
    expected = pandas.DataFrame(was["table"])
    pandas.testing.assert_frame_equal(table[expected.columns], expected)
    assert was["settings"].items() <= result.settings.items()


def test_a_subnetwork_of_version_1_opens_whole():
    subnet = cl.Subnetwork.load(VERSION_1 / "subnetwork")
    assert subnet.masks["hidden.weight"].tolist() == [[True, True], [False, False]] * 2
    assert list(subnet.units()["neuron"]) == [0, 2]
    assert (len(subnet.history), subnet.settings["learning_rate"]) == (20, 0.3)
    pruned = subnet.pruned_copy(TwoQuestions("separate", 1))
    assert pruned.hidden.weight.tolist() == [[1, 0], [0, 0], [-1, 0], [0, 0]]


def test_a_structural_test_of_version_1_opens_whole():
    result = cl.StructuralTest.load(VERSION_1 / "structural-test")
    assert result.verdicts == {"first": "modular", "second": "modular"}
    assert result.subnetworks["first"] == [cl.Subnetwork.load(VERSION_1 / "subnetwork")]
    scores = result.to_frame().query("subroutine == 'first' and condition == 'ablated'")
    assert list(scores["score"].round(2)) == [0.53, 1.0]


def test_explanations_of_version_1_open_whole():
    found = cl.Explanations.load(VERSION_1 / "explanations")
    table = found.to_frame()
    assert [str(found.formula(0)), str(found.formula(0, length=1))] == ['a OR "b c"', "a"]
    assert list(table["status"]) == ["explained", "dead"]
    assert (table["held_out_iou"][0], table["q_value"][0] < 0.01) == (1, True)
    assert len(found.top_samples()) == 8


def test_a_paste_test_of_version_1_opens_whole():
    test = cl.PasteTest.load(VERSION_1 / "paste-test")
    assert (test.settings["formula"], len(test.trials)) == ("hyp:tok:not", 6)
    assert test.to_frame()["success"][0] == 1
    assert "not" in str(test.examples[0])


def test_a_scrubber_and_an_interchange_of_version_1_open_whole():
    model, x = nn.Sequential(nn.Identity()), torch.tensor([[[1.0, 5, 5], [-1, 5, 5]]])
    scrubber = cl.Scrubber.load(VERSION_1 / "scrubber")
    assert (scrubber.names, scrubber.verified) == (["Plur", "Sing"], True)
    changes = [scrubber, scrubber.counterfactual("Sing"), scrubber.control()]
    firsts = []
    for change in [*changes, cl.Intervention.load(VERSION_1 / "interchange")]:
        with change.applied(model):
            firsts.append(model(x)[0, :, 0].round().tolist())
    assert [firsts[0], firsts[1], firsts[3]] == [[0, 0], [1, 1], [-1, 1]]
    assert firsts[2] != firsts[0]


def test_a_causal_test_of_version_1_opens_whole():
    sweep = cl.CausalTest.load(VERSION_1 / "causal-test")
    assert sweep.at("0").verdicts == {"number": "relies on it"}
    assert list(sweep.to_frame()["score"].round(1)[:2]) == [1, 0.5]
    assert list(sweep.checks["rank"]) == [1]


def test_a_recovery_of_version_1_opens_whole():
    learned = cl.RecoveredModules.load(VERSION_1 / "recovered-modules")
    assert (learned.n_modules, learned.converged) == (2, True)
    x = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    y = (x @ torch.tensordot(learned.codes[2], learned.modules, 1) / 2).relu() @ learned.readout
    torch.testing.assert_close(learned.adapt(x, y)(x), y, atol=1e-4, rtol=0)
    alignment = cl.Alignment.load(VERSION_1 / "alignment")
    assert (round(alignment, 3), round(alignment.chance, 2)) == (1, 0.34)
    test = cl.CombinationTest.load(VERSION_1 / "combination-test")
    assert (len(test.losses), test.unseen_loss < 1e-12) == (4, True)
    assert cl.Decodability.load(VERSION_1 / "decodability").p_value == 0.01
    assert cl.MetaTraining.load(VERSION_1 / "meta-training").codes.shape == (4, 2)


def test_the_transformer_probes_of_version_1_open_whole():
    assert cl.AttentionProbe.load(VERSION_1 / "attention-probe").decodable == ["hook_pattern"]
    assert cl.TaskVectorTest.load(VERSION_1 / "task-vector-test").verdict == "composes"
    vectors, model = cl.TaskVectors.load(VERSION_1 / "task-vectors"), nn.Sequential(nn.Identity())
    with vectors.applied(model, [1, 1]):
        assert model(torch.zeros(1, 1, 2)).round().tolist() == [[[3, 4]]]
    assert vectors.control().vectors.shape == (2, 2)


def test_the_support_checks_of_version_1_open_whole():
    codes = cl.SupportReport.load(VERSION_1 / "support-report")
    assert (codes.components, codes.repair.tolist()) == ([[0, 1], [2]], [[1, 0, 0], [0, 1, 1]])
    latents = cl.LatentSupport.load(VERSION_1 / "latent-support")
    assert list(latents.to_frame()["interval"]) == ["(0.3, 0.7)"]
    rank = cl.SufficientSupport.load(VERSION_1 / "sufficient-support")
    assert (list(rank.to_frame()["failing"]), len(rank.failures(1))) == ([0, 1], 4)
    assert all(ax.has_data() for ax in (codes.plot(), latents.plot(gap=0), rank.plot()))


def test_the_checkpoint_of_a_mask_from_version_0_1_resumes(tmp_path):
    shutil.copytree(released.FOLDER / "0.1.0-checkpoints" / "mask", tmp_path / "run")
    model, data, rows = TwoQuestions("separate"), questions()["first"].train, []
    options = {"loss": cross_entropy, "steps": 30, "progress": False}
    other = TwoQuestions("separate")
    other.hidden.weight.data[0, 0] += 1e-5
    with pytest.raises(ValueError, match="another run"):
        cl.find_subnetwork(other, data, checkpoint=tmp_path / "run", **options)
    with pytest.warns(match="did not record open interventions"):
        found = cl.find_subnetwork(
            model, data, checkpoint=tmp_path / "run", callback=rows.append, **options
        )
    assert (rows[0]["step"], found) == (16, cl.find_subnetwork(model, data, **options))


def test_the_checkpoint_of_a_meta_training_from_version_0_1_resumes(tmp_path):
    folder = shutil.copytree(released.FOLDER / "0.1.0-checkpoints" / "meta", tmp_path / "run")
    log = released.meta_training(folder)
    was = json.loads((folder / "compolens.json").read_bytes())
    assert ("losses" in was, log.to_frame().to_dict("records")) == (False, was["rows"])


def test_the_subnetworks_of_version_2_open_whole():
    hidden, at_site = (cl.load(released.FOLDER / "version-2" / name) for name in ("hidden", "site"))
    assert hidden.masks["2.weight"].tolist() == [[False, True, True]] * 2
    assert hidden.units()["neuron"].tolist() == at_site.units()["neuron"].tolist() == [1, 2]
    model = nn.Sequential(nn.Linear(1, 3, bias=False), nn.ReLU(), nn.Linear(3, 2, bias=False))
    model[0].weight.data, model[2].weight.data = torch.tensor([[1.0], [2], [3]]), torch.ones(2, 3)
    for subnetwork in (hidden, at_site):
        with subnetwork.only(model):
            assert model(torch.ones(1, 1)).tolist() == [[5, 5]]


def test_the_first_explanations_take_their_longest_formula_for_the_short_one(tmp_path):
    released.result("Explanations").save(tmp_path)
    table = cl.load(tmp_path).to_frame()
    assert table["short_formula"].equals(table["formula"])
    assert table["short_held_out_iou"].equals(table["held_out_iou"])


def test_a_report_on_one_hot_codes_keeps_its_caveat(tmp_path):
    record, tensors = saved.load(VERSION_1 / "support-report", "SupportReport")
    record["result"]["one_hot"] = [["red", "blue"], ["ball", "cube"]]
    report = cl.SupportReport._unpacked(*migrate("SupportReport", 1, record, tensors))
    report.save(tmp_path)
    assert cl.load(tmp_path).explanation.startswith("These codes look like 2 factors")
