"""From explanations to a subnetwork, and the test of what their units do."""

import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl

import cases
from checks import assert_same, untouched
from dense import randn, random_masks

QUIET = {"progress": False}
MASKS = random_masks(12, (500,))
CONCEPTS, INPUTS = cl.Concepts.from_masks(MASKS), torch.stack(list(MASKS.values()), 1).float()


def detectors(use):
    """A unit for each concept. The first one's votes for class 1 with this weight."""
    model = nn.Sequential(nn.Linear(12, 12), nn.ReLU(), nn.Linear(12, 2))
    for parameter in model.parameters():
        parameter.data.zero_()
    model[0].weight.data += torch.eye(12)
    model[2].weight.data[1, 0], model[2].bias.data[0] = use, 2
    return model


def explained(model, threshold=0.5):
    options = {"site": "1", "threshold": threshold, "batch_size": 100} | QUIET
    return cl.explain_neurons(model, INPUTS, CONCEPTS, **options)


def run(model, found, data=INPUTS, concepts=CONCEPTS, **options):
    options = {"concept": "c0", "batch_size": 100} | QUIET | options
    return cl.concept_test(model, data, concepts, explanations=found, **options)


def test_units_that_the_model_uses_for_their_concept_are_specific():
    model = detectors(4).train()
    with untouched(model):
        result = run(model, explained(model))
    assert (result.verdict, result.settings["units"]) == ("specific", [0])
    scores = result.to_frame().query("condition == 'its units silenced'")["score"]
    assert list(scores) == pytest.approx([2 * torch.tensor(-2.0).sigmoid().item(), 1])


def test_units_that_nothing_reads_do_not_matter_and_those_always_read_are_not_specific():
    unread, always = detectors(0), detectors(0.1)
    new = random_masks(12, (1500,), seed=1)
    data = torch.stack(list(new.values()), 1).float(), cl.Concepts.from_masks(new)
    assert run(unread, explained(unread), *data, margin=0.05).verdict == "does not"
    always[0].bias.data[0] = 40
    found = explained(always, [40.5] + [0.5] * 11)
    assert run(always, found, margin=0.1).verdict == "not specific"


def test_only_samples_that_no_formula_was_fitted_on_count_and_in_their_groups():
    model = detectors(4)
    found = explained(model)
    result = run(model, found)
    assert (
        result.to_frame().query("condition == 'intact'")["examples"].sum() == found.held_out.sum()
    )
    grouped = run(model, found, groups=(INPUTS[:, 1] + INPUTS[:, 2]).long())
    assert "in 3 groups" in grouped.explanation
    assert (result.verdict, grouped.verdict) == ("specific", "inconclusive")
    fit = ~found.held_out
    concepts = cl.Concepts.from_masks({name: mask[fit] for name, mask in MASKS.items()})
    with pytest.raises(ValueError, match="fitted on all of these samples"):
        run(model, found, INPUTS[fit], concepts)


def test_a_score_of_ones_own_is_split_by_the_concept():
    model, data = detectors(4), [(INPUTS, MASKS["c0"].long())]

    def score(model, batch):
        return model(batch[0]).argmax(1) == batch[1]

    result = run(model, explained(model), data, score=score, batch_size=None)
    assert (result.verdict, list(result.to_frame()["score"])) == ("specific", [1, 0, 1, 1, 1, 1])
    with pytest.raises(ValueError, match="not a batch's mean"):
        run(
            model,
            explained(model),
            data,
            score=lambda *a: score(*a).float().mean(),
            batch_size=None,
        )


def test_too_few_samples_are_named_before_the_model_runs():
    found = explained(model := detectors(4))
    model.register_forward_pre_hook(lambda *_: pytest.fail("It ran."))
    with pytest.raises(ValueError, match="No sample is without it"):
        run(model, found, INPUTS[MASKS["c0"]], CONCEPTS[MASKS["c0"]])
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="at least 20"):
        run(model, found, INPUTS[:100], CONCEPTS[:100])


class Road(nn.Sequential):
    """Channel 0 is the road, which every image has. It gives a class, or a map of classes."""

    def __init__(self, dense):
        super().__init__(nn.Identity())
        self.dense = dense

    def forward(self, images):
        road = 4 * self[0](images)[:, :1]
        road = road if self.dense else road.amax((2, 3))
        return torch.cat([torch.full_like(road, 2), road], 1)


@pytest.mark.parametrize("how", ["classes", "map", "own score"])
def test_a_concept_that_every_image_has_is_tested_by_region(how):
    road = torch.rand(100, 4, 6, generator=torch.manual_seed(0)) < 0.4
    road[:, 0, 0], road[:, 1, 1] = True, False
    images, model = torch.cat([road[:, None], randn(100, 7, 4, 6)], 1), Road(how == "map")
    concepts = cl.Concepts.from_masks({"road": road})
    options = {"site": "0", "threshold": 0.5} | QUIET
    found = cl.explain_neurons(model, images[:60], concepts[:60], **options)
    new = {"data": images[60:], "concepts": concepts[60:], "concept": "road"}
    with pytest.raises(ValueError, match="regions=True"):
        run(model, found, **new)
    if how == "own score":
        new["score"] = lambda model, batch: model(batch).argmax(1) == 1
    result = run(model, found, regions=True, **new)
    kept = 0 if how == "own score" else 2 * torch.tensor(-2.0).sigmoid().item()
    scores = result.to_frame().query("condition == 'its units silenced'")["score"]
    assert (result.verdict, list(scores)) == ("specific", pytest.approx([kept, 1]))


def test_mistakes_are_named():
    found = explained(model := detectors(4))
    with pytest.raises(ValueError, match="No unit that beats chance has 'dog'"):
        run(model, found, concept="dog")
    with pytest.raises(ValueError, match="has 400 samples"):
        run(model, found, INPUTS[:400])
    with pytest.raises(ValueError, match="explain_neurons"):
        run(model, cl.explain(INPUTS > 0, CONCEPTS, **QUIET))


def of_own_activity(model, batch, site):
    """Explanations in which unit 1 is the only one with the concept `one`."""
    values = cl.read_activations(model, [batch], sites=site, **QUIET)[site]
    values = values.movedim(1, -1) if values.ndim == 4 else values
    limits = np.full(values.shape[-1], 1e9)
    limits[1] = values[..., 1].mean()
    concepts = cl.Concepts.from_masks({"one": values[..., 1] > limits[1]})
    options = {"site": site, "threshold": limits, "held_out": 0} | QUIET
    return cl.explain_neurons(model, [batch], concepts, **options), concepts


def without_unit_1(model, site):
    def edit(x, _):
        return x.index_fill(1 if x.ndim == 4 else -1, torch.tensor([1]), 0)

    return cl.edited(model, sites=site, edit=edit)


IMAGES, IDS = randn(6, 3, 64, 64), cases.tokens(shape=(30, 7))
LENS = (IDS, "blocks.0.mlp.hook_post")


@pytest.mark.parametrize(
    ("build", "batch", "site"),
    [
        (cases.transformer, IDS, "transformer.h.0.mlp.act"),
        (cases.envoy, IDS, "transformer.h.0.mlp.act"),
        (cases.bridge, *LENS),
        (lambda: cases.bridge("llama"), *LENS),
        pytest.param(cases.hooked_transformer, *LENS, marks=pytest.mark.legacy),
        (cases.resnet, IMAGES, "layer2"),
        (cases.hooked_resnet, IMAGES, "layer4"),
    ],
)
def test_removing_the_subnetwork_is_silencing_its_units(build, batch, site, tmp_path):
    found, _ = of_own_activity(model := build(), batch, site)
    with untouched(model):
        subnet = cl.Subnetwork.from_explanations(model, found, concept="one", example=batch[:2])
    subnet.save(tmp_path)
    with without_unit_1(model, site):
        expected = cases.output(model, batch)
    with cl.Subnetwork.load(tmp_path).ablated(model):
        assert_same(cases.output(model, batch), expected)
    assert (list(subnet.units()["neuron"]), len(subnet.control().units())) == ([1], 1)


def test_what_no_mask_can_silence_or_no_patch_can_reach_is_refused():
    found, _ = of_own_activity(model := cases.transformer(), IDS, "transformer.h.0")
    with pytest.raises(ValueError, match="skip connection"):
        cl.Subnetwork.from_explanations(model, found, concept="one", example=IDS)
    found, _ = of_own_activity(model := cases.resnet(), IMAGES, "layer2")
    subnet = cl.Subnetwork.from_explanations(model, found, concept="one", example=IMAGES)
    with pytest.raises(ValueError, match="read by both"):
        subnet.ablated(model, source=IMAGES)


def test_a_language_model_is_scored_at_the_tokens_with_the_concept():
    model, site = cases.transformer(), "transformer.h.0.mlp.act"
    found, concepts = of_own_activity(model, IDS, site)
    real = torch.arange(7) < torch.arange(30)[:, None] % 3 + 4  # so none was explained
    batch = {"input_ids": IDS, "attention_mask": real.long()}
    options = {"concept": "one", "batch_size": None, "controls": 2, "groups": range(30)}
    result = run(model, found, [batch], concepts, **options)
    with torch.no_grad(), without_unit_1(model, site):
        changed = model(**batch).logits.softmax(2)
    kept = 1 - (changed - model(**batch).logits.softmax(2)).abs().sum(2).detach() / 2
    holds = cl.Formula.parse("one").evaluate(concepts)
    expected = [
        ((kept * m).sum(1) / m.sum(1)).nanmean().item() for m in (holds & real, ~holds & real)
    ]
    assert list(result.to_frame()["score"][1::3]) == pytest.approx(expected, abs=1e-5)


def on_scenes(scenes):
    """A model that passes each scene on, and its explanations."""
    model = nn.Sequential(nn.Linear(76, 76), nn.Identity(), nn.Linear(76, 2))
    model[0].weight.data, model[0].bias.data = torch.eye(76), torch.zeros(76)
    return model, cl.explain_neurons(model, scenes, CONCEPTS, site="1", threshold=0.5, **QUIET)


SCENES, OTHERS = (torch.cat([INPUTS, randn(500, 64, seed=seed)], 1) for seed in (1, 2))


def test_near_copies_count_as_one_group_without_being_told():
    (model, found), frames = on_scenes(SCENES), torch.arange(100).repeat(5)
    copies = OTHERS[frames] + 0.02 * randn(500, 76)
    told, untold, apart = (
        run(model, found, copies, CONCEPTS[frames], groups=groups).to_frame()
        for groups in (frames, None, range(500))
    )
    assert untold.equals(told)
    assert not apart.equals(told)


def test_near_copies_of_fit_samples_are_left_out_in_a_later_call(tmp_path):
    model, found = on_scenes(SCENES)
    found.save(tmp_path / "found")
    found, copies = cl.load(tmp_path / "found"), SCENES + 0.05 * randn(500, 76)
    result = run(model, found, torch.cat([copies[:100], OTHERS[100:]]))
    assert f"leaving out {(~found.held_out[:100]).sum()} " in result.explanation
    with pytest.raises(ValueError, match="400 of these 500 samples are near copies"):
        run(model, found, copies)
    both = torch.cat([SCENES, copies[:100]]), CONCEPTS[torch.arange(600) % 500]
    assert (
        f"leaving out {400 + (~found.held_out[:100]).sum()} "
        in run(model, found, *both).explanation
    )


def test_other_videos_are_no_copies_however_noisy():
    (model, _), videos = on_scenes(SCENES), torch.arange(1000) // 10
    frames = SCENES[videos] + nn.functional.pad(2 * randn(1000, 64, seed=3), (12, 0))
    options = {"site": "1", "threshold": 0.5, "units": [0]} | QUIET
    found = cl.explain_neurons(model, frames[:500], CONCEPTS[videos[:500]], **options)
    result = run(model, found, frames[500:], CONCEPTS[videos[500:]])
    assert sum(map(int, re.findall(r"leaving out (\d+)", result.explanation))) < 75
