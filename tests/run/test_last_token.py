"""Patches at the last token, on kept keys and values, against passes over whole prompts."""

import numpy as np
import pytest
import torch

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.detect import host_of
from compolens.run.runner import Runner
from compolens.run.shortcuts import last_token
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.last_token import LastToken
from compolens.subnetworks.selection.patching import select_units, taps_of
from compolens.subnetworks.selection.units import counts_of

from cases import tokens, transformer


def batch(seed, width, side):
    real = torch.arange(width) < torch.tensor([width, width - 2, width, 4])[:, None]
    mask = (real.flip(1) if side == "left" else real).long()
    twin = {"input_ids": tokens(seed + 9, (4, width)), "attention_mask": mask}
    own = {"input_ids": tokens(seed, (4, width)), "attention_mask": mask}
    return own | {"counterfactual": twin, "correct": [3, 4, 5, 6], "incorrect": [7] * 4}


def whole_prompts(model, batch):
    """No shortcut is taken for a function of the user's."""
    return cl.metrics.logit_diff(model, batch)


def effects(model, metric, side="left", **options):
    data = [batch(0, 5, side), batch(1, 9, side), batch(2, 9, side)]
    found = cl.rank_units(model, data, metric=metric, positions=-1, progress=False, **options)
    return found.to_frame().sort_values(["layer", "unit"])["effect"]


@pytest.mark.parametrize(
    ("kind", "changes", "options"),
    [
        ("gpt2", {}, {"method": "exact"}),
        ("gpt2", {}, {"granularity": "neuron", "side": "right"}),
        ("llama", {}, {"ablation": "zero"}),
        ("mistral", {"sliding_window": 6, "num_key_value_heads": 2}, {"ablation": "mean"}),
    ],
)
def test_the_last_token_alone_gives_the_same_effects(kind, changes, options, monkeypatch):
    model, widths, usual = transformer(kind, **changes), [], LastToken.predict

    def predict(self, forward=None):
        widths.append(self.ids.shape[1])
        return usual(self, forward)

    monkeypatch.setattr(LastToken, "predict", predict)
    expected = effects(model, whole_prompts, **options)
    assert not widths
    np.testing.assert_allclose(
        effects(model, cl.metrics.logit_diff, **options), expected, atol=1e-6
    )
    assert set(widths) == {1}
    assert len(widths) >= 2 + 3  # two comparisons, and a pass on each batch


def curves(model, metric, ablation):
    data = [batch(seed, 9, "right") for seed in range(2)]
    host = host_of(model)
    units = select_units(host, None, ["head", "neuron"]).units
    runner = Runner(host, taps_of(host, units), counts_of(units), ablation, -1, Budget.of(1))
    torch.manual_seed(0)
    choices = [{name: torch.rand(n) < 0.5 for name, n in runner.counts.items()} for _ in range(8)]
    with torch.no_grad(), runner.open():
        found = [runner.each(metric, Batch(host, own), [*choices, {}, choices[2]]) for own in data]
    return torch.stack([torch.stack(own) for own in found])


@pytest.mark.parametrize(
    ("kind", "changes", "function", "ablation", "most"),
    [
        ("gpt2", {}, cl.metrics.logit_diff, "counterfactual", 3),
        (
            "mistral",
            {"sliding_window": 6, "num_key_value_heads": 2},
            cl.metrics.prob_diff,
            "zero",
            3,
        ),
        ("gpt2", {}, cl.losses.logit_diff, "counterfactual", 2),  # a mean; only to be compared
    ],
)
def test_choices_in_one_pass_give_what_each_gives_alone(
    kind, changes, function, ablation, most, monkeypatch
):
    model, copies, usual = transformer(kind, **changes), [], LastToken.predict
    expected = curves(model, lambda *given: function(*given), ablation)
    monkeypatch.setattr(last_token, "_ROWS", 12)
    monkeypatch.setattr(LastToken, "predict", lambda own: copies.append(own.copies) or usual(own))
    torch.testing.assert_close(curves(model, function, ablation), expected, atol=1e-6, rtol=1e-5)
    assert max(copies) == most


def test_a_cache_that_gives_other_scores_is_not_used(monkeypatch):
    model = transformer()
    monkeypatch.setattr(LastToken, "predict", lambda self: self.host.run({"input_ids": self.ids}))
    found, expected = (effects(model, metric) for metric in (cl.metrics.logit_diff, whole_prompts))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(("noise", "used"), [(0, False), (1e-3, True)])
def test_a_gap_is_allowed_only_as_far_as_the_models_own_rounding_goes(noise, used):
    host, scores = host_of(transformer()), iter([1.001, 1.001 + noise])
    with torch.no_grad():
        found = last_token.KeptKeys(host, wanted=True).shortened(
            [Batch(host, batch(0, 9, "left"))],
            lambda _: torch.full((4,), next(scores)),
            lambda: torch.ones(4),
        )
    assert bool(found) == used


def test_a_gap_in_a_later_batchs_mask_stays_inside_the_sliding_window():
    model = transformer("mistral", sliding_window=5, num_key_value_heads=2)
    data = [batch(seed, 9, "right") for seed in range(2)]
    data[1]["attention_mask"][0, 4:7] = 0
    found, expected = (
        cl.rank_units(model, data, metric=metric, positions=-1, progress=False).to_frame()["effect"]
        for metric in (cl.metrics.logit_diff, whole_prompts)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)
