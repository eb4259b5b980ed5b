import contextlib
import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import compolens as cl
from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import main_output
from compolens.hosts.adapters.detect import host_of
from compolens.syntax.erasers import fit as fitting
from compolens.syntax.erasers import leace as fitters
from compolens.syntax.erasers import probe

import cases
from cases import output, tokens
from checks import assert_different, assert_same, untouched
from dense import randn
from scrubbing import SEQUENCE_TO_SEQUENCE, class_gap, fit, sites_of, slow_scrubbing, tagged

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")
IDENTITY = nn.Sequential(nn.Identity())


@pytest.fixture
def attempts(monkeypatch):
    """The budget of each attempt at a fit: two, if skipping blocks was found unsound."""
    budgets, attempt = [], fitting.FitArguments._attempt

    def noted(self, host, stacked, budget):
        budgets.append(budget)
        return attempt(self, host, stacked, budget)

    monkeypatch.setattr(fitting.FitArguments, "_attempt", noted)
    return budgets


def fit_plain(x, z, **options):
    data = list(zip(x.split(100), z.split(100), strict=True))
    return fit(IDENTITY, data, labels=lambda batch: batch[1], sites="0", **options)


def erased(scrubber, x):
    with scrubber.applied(IDENTITY):
        return IDENTITY(x)


def run(model, batch):
    return main_output(Batch(host_of(model), batch).run())


@pytest.mark.parametrize("budget", [0, 10_000, 2**30])
def test_every_host_gives_what_the_slow_way_gives(language, budget, attempts):
    model, data = language.build(), tagged()
    with untouched(model):
        scrubber = fit(model, data, sites=sites_of(language), memory_budget=budget)
        with scrubber.applied(model):
            actual = output(model, tokens(9))
    assert attempts == [budget]
    assert list(scrubber.to_frame()["rank"]) == [2] * 4
    with slow_scrubbing(model, data, scrubber.sites):
        torch.testing.assert_close(actual, output(model, tokens(9)), rtol=1e-3, atol=1e-3)
    assert_different(actual, output(model, tokens(9)))


@pytest.mark.parametrize(
    ("build", "sites"),
    [
        (lambda: cases.transformer("bert"), "*.layer.?.*output.LayerNorm"),
        (lambda: cases.bridge("bert"), "blocks.*.hook_resid_post"),
        pytest.param(cases.hooked_encoder, "blocks.*.hook_resid_mid", marks=pytest.mark.legacy),
        (cases.bridge, "blocks.*.attn.hook_z"),
    ],
)
def test_encoders_and_heads_are_left_with_equal_class_means(build, sites, attempts):
    model, data = build(), tagged()
    tags = torch.cat([batch["tags"] for batch in data])
    scrubber = fit(model, data, sites=sites)
    before = cl.read_activations(model, data, sites=sites, progress=False)
    with scrubber.applied(model):
        after = cl.read_activations(model, data, sites=sites, progress=False)
    assert len(attempts) == 1
    assert all(class_gap(after[s], tags) < 1e-5 < 0.01 < class_gap(before[s], tags) for s in after)


@pytest.mark.parametrize(("build", "encoder", "decoder"), SEQUENCE_TO_SEQUENCE)
def test_each_side_of_an_encoder_decoder_has_its_own_padding(build, encoder, decoder, attempts):
    model, data = build(), tagged()
    for seed, batch in enumerate(data):  # of one length, so that a mix-up would pass unseen
        batch["attention_mask"] = (torch.arange(7) < 5).long().expand(8, 7)
        batch["labels"] = tokens(seed + 50, (8, 7)).masked_fill(torch.arange(7) > 2, -100)
    tags = torch.cat([batch["tags"] for batch in data])
    for sites, length in ((encoder, 5), (decoder, 3)):
        scrubber = fit(model, data, sites=sites)
        assert set(scrubber.to_frame()["tokens"]) == {48 * length}
        with scrubber.applied(model):
            after = cl.read_activations(model, data, sites=sites, progress=False)
        assert all(class_gap(x[:, :length], tags[:, :length]) < 1e-5 for x in after.values())
    assert len(attempts) == 2
    with pytest.raises(ValueError, match="different positions"):
        fit(model, data, sites=[encoder, decoder])
    assert fit(model, tagged(), sites=encoder).sites  # needs no targets


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_batching_never_change_the_fit(language, side):
    model, rows = language.build(), [tokens(seed, (1, 3 + seed % 5)) for seed in range(40)]

    def padded(part):
        pad = lambda row: (9 - row.shape[1], 0) if side == "left" else (0, 9 - row.shape[1])  # noqa: E731
        ids = torch.cat([F.pad(row, pad(row), value=7) for row in part])
        mask = torch.cat([F.pad(torch.ones_like(row), pad(row)) for row in part])
        return {"input_ids": ids, "attention_mask": mask, "tags": ids % 3}

    alone = fit(model, [{"input_ids": r, "tags": r % 3} for r in rows], sites=sites_of(language))
    together = fit(model, [padded(rows[:25]), padded(rows[25:])], sites=sites_of(language))
    with alone.applied(model):
        expected = output(model, tokens(99))
    with together.applied(model):
        torch.testing.assert_close(output(model, tokens(99)), expected, rtol=1e-3, atol=1e-3)
    assert list(together.to_frame()["majority"]) == list(alone.to_frame()["majority"])


@pytest.mark.parametrize(
    ("sites", "budget", "passes"),
    [("*.h.?", 2**30, 1), (["*.h.?.attn", "*.h.?.mlp"], 2**30, 3), ("*.h.?", 0, 3.5)],
)
def test_each_block_runs_a_few_times_however_many_sites_there_are(sites, budget, passes):
    model, calls = cases.transformer(num_hidden_layers=6), Counter()
    for block in model.transformer.h:
        block.ln_1.register_forward_hook(lambda *_: calls.update(["blocks"]))
    data, options = tagged(10), {"sites": sites, "memory_budget": budget}
    fit(model, data[:8], validation=data[8:], **options)
    assert calls.pop("blocks") <= 6 * (10 * passes + 2)
    fit(model, data, **options)  # once for the probe, and once on all the data
    assert calls["blocks"] <= 2 * 6 * (10 * passes + 2)


class Dense(nn.Module):
    """Each block reads the sum of all before it, so none can be skipped."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(cases.VOCABULARY, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x)
        return x


def test_a_model_that_is_no_chain_gives_the_same_result(attempts):
    torch.manual_seed(0)
    model, data = Dense(), tagged()
    with pytest.warns(UserWarning, match="starts again with a whole pass"):
        scrubber = fit(model, data, sites="blocks.?")
    assert attempts == [2**31, 0]
    with scrubber.applied(model):
        actual = model(tokens(9))
    with slow_scrubbing(model, data, scrubber.sites):
        assert_same(actual, model(tokens(9)))


def test_in_place_layers_and_sites_without_positions(attempts):
    model, x = cases.mlp(), randn(400, 6)
    data = [(part, (part[:, 0] > 0).long()) for part in x.split(50)]
    scrubber = fit(model, data, labels=lambda batch: batch[1], sites=["4", "1", "0"])
    assert (scrubber.sites, len(attempts)) == (["0", "1", "4"], 1)
    with scrubber.applied(model):
        after = cl.read_activations(model, data, sites=scrubber.sites, progress=False)
    assert all(class_gap(values, (x[:, 0] > 0).long()) < 1e-5 for values in after.values())


def test_a_trace_of_the_users_own_is_stopped_and_resumed():
    model, data = cases.envoy(), tagged()

    def forward(envoy, batch):
        with envoy.trace(batch["input_ids"]):
            envoy.lm_head.output.save()

    with fit(model, data, sites="*.h.?", forward=forward).applied(model):
        actual = output(model, tokens(9))
    with fit(model, data, sites="*.h.?").applied(model):
        assert_same(actual, output(model, tokens(9)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_dtypes_keep_precise_statistics(dtype):
    z = (randn(4000) > 0).long()
    x = (randn(4000, 8, seed=1) + z[:, None] + 20).to(dtype)
    after = erased(fit_plain(x, z), x)
    assert after.dtype == dtype
    assert class_gap(after, z) < 0.01 * class_gap(x, z)


@given(st.integers(1, 12), st.integers(2, 5), st.integers(-6, 4), st.integers(0, 99))
def test_no_class_mean_differs_at_any_width_or_scale(width, classes, power, seed):
    z = torch.arange(300) % classes
    x = (randn(300, width, seed=seed) + 0.2 * randn(classes, width)[z]).double() * 10.0**power
    with warnings.catch_warnings(action="ignore"):
        after = erased(fit_plain(x, z), x)
    gaps = torch.stack([after[z == c].mean(0) - after.mean(0) for c in range(classes)])
    assert gaps.abs().max() < 1e-3 * 10.0**power


def test_a_rare_label_is_erased_and_named():
    z = torch.arange(60_000) % 2
    z[[5, 777, 30_000]] = 2  # its singular value is below concept-erasure's own tolerance
    x = randn(60_000, 6) + 2 * F.one_hot(z, 6)
    with pytest.warns(UserWarning, match="Fewer than 10 tokens tell '2'"):
        scrubber = fit_plain(x, z)
    assert class_gap(erased(scrubber, x), z) < 1e-4


def test_the_covariance_check_sees_a_dropped_direction(monkeypatch):
    monkeypatch.setattr(fitters, "_MIN_CORRELATION", 0.5)
    z = (randn(2000, 2) > 0).float()
    x = randn(2000, 4, seed=1) + F.pad(z * torch.tensor([9, 0.3]), (0, 2))
    with pytest.warns(UserWarning, match="not verified"):
        scrubber = fit_plain(x, z)
    assert scrubber.to_frame()["covariance_left"][0] > 0.02


def test_the_probe_learns_before_and_fails_after():
    z = (randn(3000) > 0.3).long()
    scrubber = fit_plain(randn(3000, 10, seed=1) + 2 * z[:, None], z)
    row = scrubber.to_frame().iloc[0]
    assert row["probe_before"] > 0.99
    assert abs(row["probe_after"] - row["majority"]) < 0.05
    assert row["majority"] == pytest.approx(0.62, abs=0.05)
    assert (scrubber.verified, row["decodable"], row["tokens"]) == (True, True, 3000)


def test_the_probe_sees_a_feature_that_moved_in_the_validation_data():
    z = (randn(3000) > 1.8).long()  # rare enough for accuracy to say little
    x, moved = (
        randn(3000, 4, seed=axis + 1) + 2 * z[:, None] * torch.eye(4)[axis] for axis in (0, 1)
    )
    with pytest.warns(UserWarning, match="not verified"):
        scrubber = fit_plain(x, z, validation=[(moved, z)])
    row = scrubber.to_frame().iloc[0]
    assert row["auc_after"] > 0.85
    assert (scrubber.verified, row["tokens"]) == (False, 3000)


def test_the_area_under_the_curve_counts_pairs():
    scores, truth = randn(60, 2).round(), randn(60, 2, seed=1) > 0.5
    pairs = [
        (s[t][:, None] - s[~t]).sign().mean() / 2 + 0.5
        for s, t in zip(scores.T, truth.T, strict=True)
    ]
    assert probe._areas(scores, truth).tolist() == pytest.approx(list(map(float, pairs)))


def test_float_labels_leave_out_nan_and_columns_that_never_vary():
    z = F.pad(randn(1000, 2), (1, 0))
    x = randn(1000, 5, seed=1) + F.pad(z, (0, 2))
    marked = torch.cat([z[:900], torch.full((50, 3), torch.nan), torch.full((50, 3), -100)])
    scrubber = fit_plain(x, marked)
    assert scrubber.names == ["1", "2"]
    assert torch.cov(torch.cat([erased(scrubber, x), z], 1)[:900].T)[:5, 5:].abs().max() < 1e-5


def test_a_shuffling_loader_keeps_its_labels():
    ids = tokens(0, (64, 7))
    loader = torch.utils.data.DataLoader([{"input_ids": r, "tags": r % 3} for r in ids], 8, True)
    model = cases.transformer()
    with untouched(model), fit(model, loader, sites="*.h.?").applied(model):
        after = cl.read_activations(model, [ids], sites="*.h.1", progress=False)
    assert class_gap(after["transformer.h.1"], ids % 3) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": lambda b: b["tags"][:, 1:]}, r"shape \[8, 6\].*\[8, 7\].*BOS"),
        ({"labels": lambda b: b["tags"][:, 0]}, "labels have shape"),
        ({"labels": lambda b: b["tags"] * 0}, "single class"),
        ({"labels": lambda b: b["tags"] * 0.0}, "single class"),
        ({"labels": lambda b: b["tags"] * 0 - 100}, "No token"),
        ({"labels": lambda b: b["tags"] - 1}, "negative"),
        ({"data": tagged(1, (1, 7))}, "16 dimensions, but there are only 7"),
        ({"data": [tokens()]}, "no 'tags'"),
        ({"sites": "blocks.0.hook_mlp_in"}, "never fired"),
        ({"sites": "blocks.0.hook_resid_mid"}, "skip connection"),
        ({"sites": "blocks.0.resid"}, "Nearest names"),
        ({"memory_budget": "2GB"}, "bytes"),
        ({"forward": lambda m, b: [m(b["input_ids"]) for _ in "12"]}, "ran 2 times"),
    ],
)
@pytest.mark.filterwarnings("ignore:Fewer than")
def test_bad_input_is_explained(options, message):
    model = cases.bridge()
    with untouched(model), pytest.raises(ValueError, match=message):
        fit(model, **{"data": tagged(), "sites": "blocks.*.hook_resid_post"} | options)


def test_nan_activations_are_refused():
    x = randn(200, 3)
    x[150] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        fit_plain(x, torch.arange(200) % 2)


def test_an_interrupted_fit_leaves_the_model_whole(language):
    model, runs = language.build(), []

    def forward(model, batch):
        runs.append(1)
        if len(runs) == 10:
            raise KeyboardInterrupt
        return run(model, batch)

    with untouched(model), pytest.raises(KeyboardInterrupt):
        fit(model, tagged(), sites=sites_of(language), forward=forward)


def test_a_huge_token_without_a_label_is_spared(tmp_path):
    z = torch.arange(1000) % 2
    x = randn(1000, 8) + z[:, None]
    x[::10], z[::10] = 300.0, -100
    with pytest.warns(UserWarning, match="spare_outliers=False"):
        plain = fit_plain(x, z, spare_outliers=False)
    assert_different(erased(plain, x)[z < 0], x[z < 0])
    with warnings.catch_warnings(action="error"):
        fit_plain(x, z).save(tmp_path)
    sparing = cl.Scrubber.load(tmp_path)
    assert_same(erased(sparing, x)[z >= 0], erased(plain, x)[z >= 0])
    for change in (sparing, sparing.control(), sparing.counterfactual(1)):
        assert torch.equal(erased(change, x)[z < 0], x[z < 0])


@pytest.mark.parametrize("every", [7, 40])
def test_massive_tokens_with_a_label_are_left_out_and_left_alone(every, tmp_path):
    z = torch.arange(1000) % 2
    x, massive = randn(1000, 8) + z[:, None], torch.arange(1000) % every == 1
    x[massive] += 400 * torch.eye(8)[0]
    with pytest.warns(UserWarning, match="spare_outliers=False"):
        fit_plain(x, z, spare_outliers=False)
    fit_plain(x, z).save(tmp_path)
    sparing, without = cl.Scrubber.load(tmp_path), fit_plain(x[~massive], z[~massive])
    assert sparing.to_frame()["spared"].item() == massive.sum()
    for change in (lambda s: s, lambda s: s.counterfactual(1)):
        ours = erased(change(sparing), x)
        assert torch.equal(ours[massive], x[massive])
        torch.testing.assert_close(ours[~massive], erased(change(without), x)[~massive])


def test_where_nothing_is_massive_larger_activations_are_erased_too():
    z = torch.arange(1000) % 2
    x = randn(1000, 8) + z[:, None]
    assert class_gap(erased(fit_plain(x, z), 4 * x), z) < 1e-5


def test_a_coin_tossed_for_each_group_is_not_decodable():
    """Thirty near copies of each of 40 inputs: a probe can learn each one's label by heart."""
    torch.manual_seed(0)
    model, groups = torch.nn.Sequential(torch.nn.Identity()), torch.arange(1200) // 30
    x = torch.randn(40, 64)[groups] + 0.01 * torch.randn(1200, 64)
    batch = {"input": x, "tags": torch.randint(2, (40,))[groups], "noun": groups}

    def decodable(**options):
        with pytest.warns(match="verified") if options else contextlib.nullcontext():
            return cl.fit_scrubber(model, [batch], sites="0", **options).to_frame()["decodable"]

    assert decodable().item()
    assert not decodable(groups="noun").item()
    assert not decodable(groups=groups).item()
