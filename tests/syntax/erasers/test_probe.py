import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch import nn

from compolens.syntax.erasers import probe

import cases
from cases import tokens
from dense import randn
from scrubbing import fit

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")
TWO_SITES = nn.Sequential(nn.Identity(), nn.Identity())


def test_the_probe_is_scikit_learns_ridge_fitted_on_the_other_half():
    generator = torch.Generator().manual_seed(0)
    x = 3 + torch.randn(90, 12, generator=generator, dtype=torch.float64)
    truth, halves = x[:, :3] > 3.5, torch.rand(90, generator=generator) < 0.5
    scores = probe.predict(x, truth, halves)
    for side in (halves, ~halves):
        ridge = Ridge(alpha=12).fit(x[side].numpy(), truth[side].double().numpy())
        torch.testing.assert_close(scores[~side], torch.from_numpy(ridge.predict(x[~side].numpy())))


def coded(count, width, seed, axis=0, size=4.0):
    z = (randn(count, seed=seed) > 0).long()
    x = randn(count, width, seed=seed + 500)
    x[:, axis] += size * z
    return {"input": x, "tags": z}


@pytest.mark.parametrize("copies", [1, 8])
def test_the_noise_is_that_of_the_area_however_many_tokens_an_example_has(copies):
    rows = []
    for seed in range(150):
        batch = {k: x.repeat_interleave(copies, 0) for k, x in coded(80, 8, seed, size=0).items()}
        x, truth = batch["input"], F.one_hot(batch["tags"]).bool()
        examples = torch.arange(80).repeat_interleave(copies)
        rows.append(probe.compare(x, x, truth, examples, classes=True))
    areas, noises = (torch.tensor([row[k] for row in rows]) for k in ("auc_after", "auc_noise"))
    assert 0.7 < areas.std() / noises.mean() < 1.1


@pytest.mark.parametrize("how", ["copies", "other endings", "in validation"])
def test_repeats_do_not_make_a_coin_toss_decodable(how):
    model, ids = cases.transformer(hidden_size=64), tokens(0, (150, 6)).repeat(8, 1)
    tags = torch.full_like(ids, -100)
    tags[:, 3] = (randn(150) > 0).long().repeat(8)
    if how == "other endings":  # which a causal model has not seen at the labelled token
        ids[:, 4:] = tokens(1, (1200, 2))
    data = [{"input_ids": ids, "tags": tags, "row": torch.arange(1200)}]
    options = {"validation": data} if how == "in validation" else {}
    row = fit(model, data, sites="*.h.0", **options).to_frame().iloc[0]
    assert [row["decodable"], row["verified"], row["auc_before"] > 0.7] == [False] * 3


def test_a_probe_with_few_examples_verifies_nothing():
    """The validation data has a second, weaker code, which no eraser touches."""
    for seed in range(10):
        moved = coded(40, 8, seed + 50)
        moved["input"][:, 1] += 1.2 * moved["tags"]
        assert not fit(TWO_SITES, [coded(500, 8, seed)], validation=[moved], sites="0").verified


def test_a_later_site_is_probed_on_examples_that_no_eraser_saw():
    """On the tokens that it was fitted on, an eraser leaves less than chance to find."""
    data = [coded(600, 64, 0)]
    first, second = fit(TWO_SITES, data, sites="?").to_frame().to_dict("records")
    assert second["auc_before"] == pytest.approx(first["auc_after"], abs=0.05)
    assert (first["tokens"], second["tokens"]) == (600, 600)


def test_small_data_is_verified_over_several_folds():
    verified = [fit(TWO_SITES, [coded(400, 8, seed)], sites="?").verified for seed in range(8)]
    assert sum(verified) >= 7


def test_one_label_that_is_left_is_not_hidden_by_the_others():
    z = (randn(3000, 8) > 0).float()
    x = randn(3000, 9, seed=1) + 4 * F.pad(z, (0, 1))
    moved = x[2000:] + 4 * F.pad(z[2000:, :1], (8, 0))
    for held, verified in ((x[2000:], True), (moved, False)):
        options = {"labels": lambda b: b[1], "validation": [(held, z[2000:])], "sites": "0"}
        scrubber = fit(TWO_SITES, [(x[:2000], z[:2000])], **options)
        assert (scrubber.verified, scrubber.to_frame()["auc_after"][0] < 0.6) == (verified, True)
