"""The units of any site, and what one instrument hands to the next."""

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.units.patch import patch
from compolens.units.subspace import Subspace

import cases
from checks import products_with, untouched

QUIET = {"progress": False}


def first_logit(model, batch):
    logits = cases.output(model, batch)
    return logits.reshape(len(logits), -1)[:, -1]


def test_a_patch_moves_the_units_as_far_as_the_gate_is_open():
    x, baseline = torch.randn(5, 4), torch.randn(4)
    assert torch.equal(
        patch(x, baseline, torch.arange(4) < 1), torch.cat([baseline[:1].expand(5, 1), x[:, 1:]], 1)
    )
    torch.testing.assert_close(patch(x, baseline, torch.tensor(0.25)), 0.75 * x + 0.25 * baseline)
    plane = Subspace((4,), torch.zeros(4), torch.eye(4)[:2], torch.eye(4)[:2])
    expected = x * torch.tensor([0.5, 0.5, 1, 1])
    torch.testing.assert_close(patch(x, None, torch.tensor(0.5), plane), expected)


@pytest.mark.parametrize(
    ("build", "batch", "site", "axis"),
    [
        (cases.resnet, cases.noise(3, 3, 32, 32), "layer4", 1),
        (cases.hooked_resnet, cases.noise(3, 3, 32, 32), None, 1),
        (cases.transformer, cases.tokens, "transformer.h.0", -1),
        (cases.bridge, cases.tokens, "blocks.0.attn.hook_z", None),
    ],
)
def test_the_units_of_a_site_have_the_effects_that_a_plain_edit_gives(
    build, batch, site, axis, tmp_path
):
    model, batch = build(), batch()
    site = site or [name for name in cl.sites(model) if "post" in name][-2]
    options = {"sites": site, "metric": first_logit, "ablation": "zero", "method": "exact"}
    with untouched(model):
        ranking = cl.rank_units(model, [batch], **options, **QUIET)
    best = ranking.to_frame().iloc[0]

    def silenced(x, _):
        flat = x.flatten(2) if axis is None else x
        return flat.index_fill(axis or -1, torch.tensor([best["unit"]]), 0).view_as(x)

    with cl.edited(model, sites=site, edit=silenced), torch.no_grad():
        expected = first_logit(model, batch)
    intact = first_logit(model, batch).detach()
    assert best["effect"] == pytest.approx((intact - expected).mean().item(), abs=1e-5)
    ranking.top(1).save(tmp_path / "top")
    with cl.load(tmp_path / "top").ablated(model):
        torch.testing.assert_close(first_logit(model, batch), expected)
        with cl.unmasked(model):
            torch.testing.assert_close(first_logit(model, batch), intact)
    with pytest.raises(ValueError, match="needs weights"):
        ranking.top(1).pruned_copy(model)


def detector():
    """Hidden unit i is input i, and unit 0 alone decides the class."""
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.ReLU(), nn.Linear(6, 2))
    model[0].weight.data, model[2].weight.data = torch.eye(6), torch.zeros(2, 6)
    model[2].weight.data[1, 0], model[2].bias.data = 9, torch.tensor([4.0, 0])
    present = torch.rand(600, 6, generator=torch.Generator().manual_seed(0)) < 0.3
    x = present + 0.01 * cases.noise(600, 6)()
    return model, x, cl.Concepts.from_masks(dict(zip("abcdef", present.T, strict=True)))


def test_ranked_units_are_explained_and_explained_ones_are_compared_with_them():
    model, x, concepts = detector()
    options = {"metric": first_logit, "ablation": "zero", **QUIET}
    at_site = cl.rank_units(model, x, sites="1", **options).top(1)
    hidden = cl.rank_units(model, x, granularity="neuron", **options).top(1)
    for units in (at_site, hidden):
        found = cl.explain_neurons(
            model, x, concepts, site="1", units=units, threshold=0.5, **QUIET
        )
        assert found.to_frame()[["unit", "formula"]].values.tolist() == [[0, "a"]]
    with pytest.raises(ValueError, match="may be the same ones"):
        at_site & hidden
    explained = cl.Subnetwork.from_explanations(model, found, concept="a")
    assert explained == at_site
    both = cl.rank_units(model, x, sites=["0", "1"], **options).top(12)
    several = cl.explain_neurons(
        model, x, concepts, sites=["0", "1"], units=both & at_site, threshold=0.5, **QUIET
    )
    assert len(several.to_frame()) == 1
    assert cl.overlap(explained, both, pooled=True)[["shared", "iou"]].values.tolist() == [
        [1, 1 / 6]
    ]
    with pytest.raises(ValueError, match="None of this subnetwork's units"):
        cl.explain_neurons(model, x, concepts, site="2", units=hidden, threshold=0.5, **QUIET)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_a_concept_test_runs_what_comes_before_the_site_once(ending):
    model, x, concepts = detector()
    model.append(ending)
    found = cl.explain_neurons(model, x, concepts, site="1", threshold=0.5, **QUIET)

    options = {"explanations": found, "concept": "a", "batch_size": 300, **QUIET}
    with products_with(model[0].weight) as calls:
        result = cl.concept_test(model, x, concepts, **options)
    assert (result.verdict, sum(calls)) == ("specific", 2)
    assert result.to_frame().equals(
        cl.concept_test(model, x, concepts, cache_gb=0, **options).to_frame()
    )


def test_a_learned_mask_of_neurons_has_the_hidden_units_that_a_ranking_has():
    model, data = cases.transformer(), [cases.tokens()]
    options = {"granularity": "neuron", **QUIET}
    learned = cl.find_subnetwork(model, data, loss=cases.loss, density=0.5, steps=2, **options)
    ranked = cl.rank_units(model, data, metric=first_logit, ablation="zero", **options).top(64)
    assert learned.masks.keys() == ranked.masks.keys()
    assert set(learned.units()["kind"]) == {"neuron"}
    assert learned.settings["model"] == ranked.settings["model"] == "GPT2LMHeadModel"


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@pytest.mark.parametrize(
    ("source", "target"), [(cases.bridge, cases.envoy), (cases.envoy, cases.bridge)]
)
def test_units_found_on_one_host_apply_to_the_same_weights_on_another(source, target, ablation):
    source, target, batch = source(), target(), cases.tokens()
    options = {"granularity": ["head", "neuron"], "ablation": ablation, "metric": first_logit}
    found = cl.rank_units(source, [batch], **options, **QUIET).top(20)
    with found.ablated(source):
        expected = cases.output(source, batch)
    with found.ablated(target):
        torch.testing.assert_close(cases.output(target, batch), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(cases.output(target, batch), expected, atol=1e-2)
    for parameter in cases.module_of(target).parameters():
        parameter.data *= 2
    with pytest.raises(ValueError, match="another model or host"), found.ablated(target):
        pass


def test_a_scrubber_takes_its_labels_from_a_function_a_column_or_concepts():
    model, x, concepts = detector()
    has = x[:, 0] > 0.5
    rows = [{"input": row, "label": ["no", "yes"][int(a)]} for row, a in zip(x, has, strict=True)]
    erased = []
    for labels in (
        lambda batch: (batch["input"][:, 0] > 0.5).long(),
        "label",
        concepts.select("a"),
    ):
        with cl.fit_scrubber(model, rows, sites="1", labels=labels, **QUIET).applied(model):
            erased.append(model(x).detach().numpy())
    assert np.allclose(erased[1:], erased[0], atol=1e-3)
    assert erased[0].std(0).max() < 0.5 < model(x).std(0).max()


def test_masks_train_under_vmap_as_they_do_without():
    class Rows(nn.Sequential):
        def forward(self, x):
            return torch.vmap(super().forward)(x)

    model, x, _ = detector()
    for options in ({}, {"granularity": "neuron"}):
        options |= {"loss": cases.loss, "density": 0.5, "steps": 5, **QUIET}
        assert cl.find_subnetwork(Rows(*model), [x], **options) == cl.find_subnetwork(
            model, [x], **options
        )


@pytest.mark.parametrize("weights", [None, "*.mlp.*"])
def test_neurons_are_patched_on_a_bridge_in_compatibility_mode(weights):
    model, batch = cases.bridge("llama"), cases.tokens()
    model.enable_compatibility_mode(disable_warnings=True)
    options = {"method": "magnitude", "granularity": "neuron", "density": 0.5, "weights": weights}
    found, intact = cl.find_subnetwork(model, [batch], **options), model(batch[:1])
    with found.ablated(model, source=batch[:1]):
        torch.testing.assert_close(model(batch[:1]), intact)
        assert not torch.allclose(model(batch[1:2]), intact)


def test_silent_features_are_no_control():
    class Padded(nn.Module):
        def encode(self, x):
            return nn.functional.pad(x.relu(), (0, 504))

        def decode(self, features):
            return features[..., :8]

    torch.manual_seed(0)
    model, present = nn.Sequential(nn.Identity(), nn.Linear(8, 3)), torch.rand(800, 8) < 0.4
    x, padded = 2 * present + 0.05 * torch.rand(800, 8), Padded()
    concepts = cl.Concepts.from_masks({f"c{n}": own for n, own in enumerate(present.T)})
    options = {"site": "0", "threshold": 1, "encode": padded.encode, "units": [0], **QUIET}
    found = cl.explain_neurons(model, x[::2], concepts[::2], **options)
    options = {"dictionaries": {"0": padded}, **QUIET}
    test = cl.concept_test(
        model, x[1::2], concepts[1::2], explanations=found, concept="c0", **options
    )
    assert (
        test.to_frame().set_index("condition").filter(like="random", axis=0)["score"].max() < 0.97
    )
    ranking = cl.rank_units(model, [x[:400]], ablation="zero", **options | {"metric": squared})
    curve = cl.faithfulness(model, ranking, [x[400:]], metric=squared, **QUIET).to_frame()
    assert curve.query("order == 'random' and units >= 8")["faithfulness"].min() > 0.99


def squared(model, batch):
    return (model(batch) - model[1].bias).square().sum(1)
