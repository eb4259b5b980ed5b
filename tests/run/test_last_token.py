"""Patches at the last token, on kept keys and values, against passes over whole prompts."""

import numpy as np
import pytest
import torch

import compolens as cl
from compolens.run.shortcuts.last_token import LastToken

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
    assert len(widths) >= 2 + 3 * 3  # two comparisons, and three steps on each batch


def test_a_cache_that_gives_other_scores_is_not_used(monkeypatch):
    model = transformer()
    monkeypatch.setattr(LastToken, "predict", lambda self: self.host.run({"input_ids": self.ids}))
    found, expected = (effects(model, metric) for metric in (cl.metrics.logit_diff, whole_prompts))
    np.testing.assert_allclose(found, expected, atol=1e-6)
