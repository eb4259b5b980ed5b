"""The vision study from its command line, with small sizes."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.studies.common.subroutines import Case, late_blocks
from compolens.studies.shapes import channels, models
from compolens.studies.shapes import run as shapes
from compolens.tasks.shapes import ShapeTask

from small_studies import run_study, small_shapes


def test_the_subroutines_study_tests_each_kind_of_model(tmp_path, monkeypatch, browse):
    name, rule = "subroutines-vision", ("--rule", "number-contact")
    tests = run_study(name, small_shapes(), tmp_path, *rule)["tests"]
    kinds = [(test["pretrained"], test["pruned"], test["verdict"]) for test in tests]
    assert kinds == [(*k, "inconclusive") for k in ((False, False), (False, True), (True, False))]
    saved = cl.StructuralTest.load(tmp_path / "tests" / "number-contact-from-scratch-pruned-0")
    assert list(saved.verdicts) == ["number", "contact"]
    assert "0.55 / 0.87" in browse(tmp_path / "report.html").inner_text("body")


@pytest.mark.pretrained
@pytest.mark.release
def test_the_subroutines_study_takes_a_pretrained_resnet(tmp_path):
    conditions = shapes.PRESETS["quick"].conditions[2:]
    preset = small_shapes(conditions=conditions, masked_shares=(0.1,), mask_seeds=1)
    model = ("--model", "timm/resnet18.a1_in1k")
    (test,) = run_study("subroutines-vision", preset, tmp_path, *model)["tests"]
    assert {row["site"] for row in test["channels"]["formulas"]} == {"blocks.7.hook_resid_post"}


@pytest.mark.parametrize(("architecture", "blocks"), [("resnet50", 3), ("vit", 2)])
def test_the_published_models_embed_and_can_be_masked(architecture, blocks):
    model, images = models.build(architecture, 64), ShapeTask("inside-number", 64, 0).base(1)
    assert models.embed(model, images.images[0]).shape == (4, 128)
    assert len(late_blocks(model, 3 / 16)) == blocks
    weights = shapes._weights(model, 3 / 16)
    assert (
        len(cl.find_subnetwork(model, [0], weights=weights, method="magnitude", density=1).masks)
        > 8
    )


def test_an_ablation_removes_the_channels_that_it_feeds(monkeypatch):
    """Channels 0 and 1 are built to be `inside` and `contact`, and each mask feeds one."""
    task, preset = ShapeTask("inside-contact", 32, 0), small_shapes(explained=100, batch_size=100)
    truth = task.mixed(100, "channels").has.flatten(0, 1).float()
    truth += 0.1 * torch.randn(truth.shape, generator=torch.Generator().manual_seed(0))
    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(2, 2, bias=False))})
    nn.init.eye_(model.blocks[0].weight)
    monkeypatch.setattr(models, "embed", lambda model, _: model.blocks(truth[:, None]))
    masks = {
        name: [cl.Subnetwork({"blocks.0.weight": torch.diag(torch.arange(2) == index)})]
        for index, name in enumerate(task.subroutines)
    }
    case = Case(task, None, 0)
    found = channels.analyse(model, SimpleNamespace(subnetworks=masks), case, preset=preset)
    kept = {(r["subroutine"], r["names"]): r["kept"] for r in found["kept"] if not r["random"]}
    assert kept == {(a, b): float(a != b) for a in masks for b in masks}
    alone = [r["names"] for r in found["formulas"] if r["state"] == "contact: subnetwork"]
    assert alone == ["contact"]

    # A structural test that stopped early has no masks.
    stopped = SimpleNamespace(subnetworks={name: [] for name in masks})
    found = channels.analyse(model, stopped, case, preset=preset)
    assert ([r["names"] for r in found["formulas"]], found["kept"]) == (task.subroutines, [])
