"""A subnetwork is ablated as it was found. The oracle is plain hooks on the MLPs' hidden units."""

from contextlib import ExitStack

import pytest
import torch

import compolens as cl

import released
from cases import output, tokens, transformer
from checks import assert_different, assert_same, find, untouched
from scrubbing import fit, tagged

QUIET = {"progress": False}
DATA = [
    {"input_ids": tokens(n), "counterfactual": tokens(9 + n), "correct": [3] * 4}
    | {"incorrect": [4] * 4}
    for n in range(2)
]


def by_hooks(model, subnet, *, keep=True, zero=False, last=False):
    layers, seen = [block.mlp.c_proj for block in model.transformer.h], [[], []]
    with ExitStack() as hooks, torch.no_grad():
        for layer, own in zip(layers, seen, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, s=own: s.append(x[0])))
        [model(batch["input_ids"]) for batch in DATA]
    with ExitStack() as hooks:
        for number, (layer, own) in enumerate(zip(layers, seen, strict=True)):
            kept = subnet.masks[f"transformer.h.{number}.mlp.c_proj.weight"][:, 0] == keep
            kept = kept | (torch.arange(7) < 6)[:, None] if last else kept
            value = torch.cat(own).mean((0, 1)) * (not zero)
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, x, k=kept, v=value: x[0].where(k, v))
            )
        return output(model, tokens(5))


def under(block, model):
    with untouched(model), block:
        return output(model, tokens(5))


def ranked(model, **options):
    return cl.rank_units(model, DATA, granularity="neuron", **options, **QUIET)


def test_a_ranking_keeps_its_means_and_positions_through_a_save(tmp_path):
    model = transformer()
    ranked(model, ablation="mean", positions=-1).save(tmp_path / "ranking")
    cl.load(tmp_path / "ranking").top(20).control().save(tmp_path / "control")
    subnet = cl.load(tmp_path / "control")
    assert_same(under(subnet.only(model), model), by_hooks(model, subnet, last=True))
    assert_same(under((~subnet).only(model), model), by_hooks(model, subnet, keep=False, last=True))
    everywhere = under(subnet.ablated(model, positions=slice(None)), model)
    assert_same(everywhere, by_hooks(model, subnet, keep=False))


def test_a_learned_mask_scores_what_it_scored_in_training(tmp_path):
    model, options = transformer(), {"loss": cl.losses.logit_diff, "granularity": "head"}
    options |= {"ablation": "mean", "density": 0.5, "validation": DATA[:1], "checkpoint": tmp_path}
    for subnet in (find(model, DATA, **options) for _ in ("new", "resumed at its end")):
        with subnet.only(model):
            loss = cl.losses.logit_diff(model, DATA[0]).item()
        assert loss == pytest.approx(subnet.history["validation_loss"].iloc[-1], abs=1e-5)
        with subnet.with_ablation("zero").only(model):
            assert abs(cl.losses.logit_diff(model, DATA[0]).item() - loss) > 1e-2


def test_a_subnetwork_from_counterfactuals_asks_for_them():
    model = transformer()
    top = ranked(model).top(20)
    mixed = top | ranked(model, ablation="zero").top(3)
    for subnet in (top, top.control(), ~top, top & top, mixed):
        for use in (subnet.only, subnet.ablated, subnet.pruned_copy):
            with pytest.raises(ValueError, match=r"with_ablation\('zero'\)"):
                use(model)
    zeroed = top.with_ablation("zero")
    assert_same(under(zeroed.only(model), model), by_hooks(model, top, zero=True))
    assert_same(output(zeroed.pruned_copy(model), tokens(5)), by_hooks(model, top, zero=True))
    at_mean = top.with_ablation("mean", model=model, data=DATA)
    assert_same(under(at_mean.only(model), model), by_hooks(model, top))


def test_a_ranking_of_a_release_is_ablated_as_its_settings_say():
    ranking = released.result("Ranking")
    assert ranking.settings["ablation"] != "zero"
    with pytest.raises(ValueError, match="This subnetwork was found with"):
        ranking.top(1).only(transformer())


def test_a_mask_from_inside_heads_at_mean_needs_that_block_in_either_order():
    model, at_mean = transformer(), lambda: cl.heads_at_mean(model, DATA, **QUIET)
    with at_mean():
        subnet = find(model, DATA, loss=cl.losses.logit_diff, granularity="head", density=0.5)
        expected = under(subnet.only(model), model)
    with subnet.only(model):
        assert_same(under(at_mean(), model), expected)
    with pytest.raises(ValueError, match="open that block too"):
        under(subnet.only(model), model)
    assert_different(under(subnet.with_ablation("zero").only(model), model), expected)


@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_a_causal_test_runs_a_subnetwork_at_its_means():
    model = transformer()
    subnet = ranked(model, ablation="mean").top(20)

    def score(model, ids):
        return output(model, ids)[:, -1, 3].sigmoid()

    options = {"scrubbers": fit(model, tagged(), sites="*.h.0"), "score": score, "controls": 1}
    found = cl.causal_test(model, {"test": [tokens(5)]}, subnetwork=subnet, **options, **QUIET)
    (intact,) = found.to_frame().query("model == 'subnetwork' and condition == 'intact'")["score"]
    assert intact == pytest.approx(by_hooks(model, subnet)[:, -1, 3].sigmoid().mean().item(), 1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: find(m, DATA, method="magnitude", density=0.5, learning_rate=0.1),
        lambda m: find(m, DATA, method="magnitude", density=0.5, validation=DATA),
        lambda m: find(m, DATA, loss=cl.losses.logit_diff, checkpoint_every=2),
        lambda m: ranked(m, method="exact", steps=9),
        lambda m: cl.Subnetwork.from_heads(m, [(0, 0)]).only(m, forward=output),
    ],
)
def test_an_argument_without_effect_is_refused(call):
    with pytest.raises(ValueError, match=r"Leave|Add"):
        call(transformer())


def test_another_ablation_keeps_the_positions_unless_given_others():
    model = transformer()
    top = ranked(model, positions=-1).top(20)
    assert top.explanation.endswith("It holds only at position -1.")
    at_mean, zeroed = top.with_ablation("mean", model=model, data=DATA), top.with_ablation("zero")
    assert_same(under(at_mean.only(model), model), by_hooks(model, top, last=True))
    for block in (zeroed.only(model), top._applied(model, keep=True)):
        assert_same(under(block, model), by_hooks(model, top, zero=True, last=True))
    with pytest.raises(ValueError, match=r"with_ablation\('zero', positions=slice\(None\)\)"):
        zeroed.pruned_copy(model)
    pruned = top.with_ablation("zero", positions=slice(None)).pruned_copy(model)
    assert_same(output(pruned, tokens(5)), by_hooks(model, top, zero=True))


def test_joined_subnetworks_keep_their_positions_or_ask_for_them(tmp_path):
    model = transformer()
    last, first, anywhere = (ranked(model, positions=own).top(9) for own in (-1, 0, None))
    alike = last | ranked(model, ablation="zero", positions=-1).top(9)
    assert_same(under(alike.only(model, mean=DATA), model), by_hooks(model, alike, last=True))
    (last | anywhere).save(tmp_path)
    for mixed in (last | first, cl.load(tmp_path), (last - first).with_ablation("zero")):
        for how in ({}, {"mean": DATA}, {"source": tokens(1)}):
            with pytest.raises(ValueError, match="found at different positions"):
                mixed.only(model, **how)
        chosen = mixed.only(model, mean=DATA, positions=-1)
        assert_same(under(chosen, model), by_hooks(model, mixed, last=True))


def test_heads_at_mean_does_not_spread_a_mask_to_all_positions():
    model, options = transformer(), {"loss": cl.losses.logit_diff, "granularity": "head"}
    subnet = find(model, DATA, ablation="mean", positions=-1, density=0.5, **options)
    expected = under(subnet.only(model), model)
    assert_different(under(subnet.only(model, positions=slice(None)), model), expected)
    with cl.heads_at_mean(model, DATA, **QUIET):
        assert_same(under(subnet.only(model), model), expected)
        with pytest.raises(ValueError, match="this one has positions"):
            subnet.with_ablation("zero").only(model)
