"""Correlates that are part of a feature's best linear code, which only labels can show."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl
from compolens.batch.batch import Batch
from compolens.core.runtime.processes import SINGLE_PROCESS
from compolens.hosts.adapters.detect import host_of
from compolens.syntax.causal.labelled import LabelledSplit, Unlabelled
from compolens.syntax.causal.residuals import Residuals
from compolens.syntax.erasers.targets import default_labels

import cases
from cases import tokens
from scrubbing import fit, tagged

pytestmark = pytest.mark.filterwarnings("ignore:The erasure is not verified")


def two_codes(count, classes, noise, size=1.0, quiet=16):
    """`used` and `other` agree in nine examples of ten. The code of `other` has this size."""
    used = torch.randint(classes, (count,))
    shifted = (used + torch.randint(1, classes, (count,))) % classes
    other = used.where(torch.rand(count) < 0.9, shifted)
    codes = torch.cat([F.one_hot(used, classes), size * F.one_hot(other, classes)], 1)
    x = torch.cat([codes + noise * torch.randn(codes.shape), torch.randn(count, quiet)], 1)
    return {"input": x, "used": used, "other": other, "answer": used}


def judged(model, scrubbers, splits, score, chance):
    options = {"score": score, "chance": chance, "progress": False}
    return cl.causal_test(model, splits, scrubbers=scrubbers, **options)


@pytest.mark.parametrize("sites", ["0", "*"])
@pytest.mark.parametrize(("classes", "noise", "size"), [(10, 0.3, 1), (5, 0.4, 1), (2, 0.3, 0.5)])
def test_a_correlate_that_is_as_good_as_a_noisy_code_is_no_reliance(classes, noise, size, sites):
    def reads(model, own):  # in another order than that of the labels
        return model(own["input"].flip(0)).flip(0)[:, :classes].argmax(1) == own["answer"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity(), nn.Identity())
    train, test = ([two_codes(count, classes, noise, size)] for count in (2000, 1000))
    scrubbers = {name: fit(model, train, labels=name, sites=sites) for name in ("used", "other")}
    result = judged(model, scrubbers, {"test": test}, reads, 1 / classes)
    assert result.verdicts == {"used": "relies on it", "other": "inconclusive"}


@pytest.mark.parametrize(("noise", "verdict"), [(0.1, "relies on it"), (0.35, "inconclusive")])
def test_a_split_without_labels_needs_a_clean_code(noise, verdict):
    def reads(model, own):
        return model(own["input"])[:, :4].argmax(1) == own["answer"]

    torch.manual_seed(0)
    model, train, test = nn.Sequential(nn.Identity()), *(two_codes(2000, 4, noise, 0) for _ in "ab")
    splits = {"with": [test], "without": [{key: test[key] for key in ("input", "answer")}]}
    result = judged(model, fit(model, [train], labels="used", sites="0"), splits, reads, 0.25)
    assert list(result.findings["verdict"]) == ["relies on it", verdict]
    assert ("The labels of this split" in result.explanation) == (verdict == "inconclusive")


@pytest.mark.parametrize("labelled", [True, False])
def test_answers_that_follow_five_noisy_copies_are_no_reliance(labelled):
    def batch(count):
        z = torch.randint(2, (count, 1))
        copies = z.where(torch.rand(count, 5) < 0.95, 1 - z)
        x = 2 * torch.cat([copies, z], 1) - 1 + 0.1 * torch.randn(count, 6)
        return {"input": F.pad(x, (0, 16)) + F.pad(torch.randn(count, 16), (6, 0)), "y": copies}, z

    def reads(model, own):
        return ((model(own["input"])[:, :5] > 0) == own["y"]).all(1)

    model = nn.Sequential(nn.Identity())
    for seed in range(3):
        torch.manual_seed(seed)
        (train, z), (test, held) = batch(2000), batch(1000)
        scrubber = fit(model, [train | {"tags": z[:, 0]}], sites="0")
        test |= {"tags": held[:, 0]} if labelled else {}
        assert judged(model, scrubber, {"test": [test]}, reads, 1 / 32).verdict == "inconclusive"


def test_residuals_are_scaled_at_the_labelled_tokens_in_any_layout():
    model, site, (batch, *_) = cases.transformer(), "transformer.h.0", tagged()
    batch["tags"][:, 1] = -100
    host, ids, tags = host_of(model), batch["input_ids"], batch["tags"]
    arguments = ([batch], default_labels, None, 0, SINGLE_PROCESS)
    residuals = Residuals(LabelledSplit(host, fit(model, tagged(), sites=site), *arguments))
    subspace = residuals._subspaces[site]

    def read(ids):
        return cl.read_activations(model, [ids], sites=site, progress=False)[site]

    with residuals.scaled(-2):
        longer = torch.cat([ids.flip(0), ids[:, :2]], 1)
        edited = residuals.scored(lambda *_: read(longer), Batch(host, batch)).flip(0)
    x, edited = read(ids), edited[:, : ids.shape[1]]
    assert torch.allclose(edited[:, 1], x[:, 1], atol=1e-5)
    for label in tags[tags >= 0].unique():
        old, new = (subspace.like(x).read(own[tags == label]) for own in (x, edited))
        assert torch.allclose(new, 3 * old.mean(0) - 2 * old, atol=1e-4)
    with pytest.raises(Unlabelled, match="very inputs"), residuals.scaled(2):
        residuals.scored(lambda *_: read(tokens(5, (2, 3))), Batch(host, batch))


def reads_the_first(model, own):
    return (model(own["input"]).flatten(1)[:, 0] > 0) == own["answer"]


@pytest.mark.parametrize(
    ("wrong", "count", "width"), [(0.01, 2000, 16), (0.06, 2000, 16), (0.02, 600, 256)]
)
def test_a_few_wrong_labels_in_the_fit_do_not_hide_a_reliance(wrong, count, width):
    def batch(count, wrong):
        z, x = torch.randint(2, (count,)), 0.2 * torch.randn(count, width)
        x[:, 0] += 2 * z - 1
        return [{"input": x, "answer": z, "tags": z ^ (torch.rand(count) < wrong)}]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity())
    scrubber = fit(model, batch(count, wrong), sites="0")
    result = judged(model, scrubber, {"test": batch(500, 0)}, reads_the_first, 0.5)
    assert result.verdict == "relies on it"
    assert result.to_frame().set_index("condition")["score"]["swapped"] < 0.6


@pytest.mark.parametrize("site", ["1", "3"])
def test_a_trained_classifier_relies_on_its_own_classes(site):
    torch.manual_seed(0)
    x = torch.randn(3600, 10)
    y = (x[:, 0] > 0).long()
    layers = [nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)]
    optimizer = torch.optim.Adam((model := nn.Sequential(*layers)).parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:3000]), y[:3000]).backward()
        optimizer.step()

    def right(model, own):
        return model(own["input"]).argmax(1) == own["tags"]

    scrubber = fit(model, [{"input": x[:3000], "tags": y[:3000]}], sites=site)
    test = [{"input": x[3000:], "tags": y[3000:]}]
    assert judged(model, scrubber, {"test": test}, right, 0.5).verdict == "relies on it"


@pytest.mark.parametrize("size", [0.3, 0.7])
def test_a_feature_that_implies_a_shortcut_is_not_relied_on_for_it(size):
    def batch(count):
        cue, x = torch.randint(2, (count,)), 0.3 * torch.randn(count, 16)
        z = cue * (torch.rand(count) > 0.4)
        x[:, 0] += 6 * cue - 5.2  # a trained threshold lies off the centre
        x[:, 8] += size * (2 * z - 1)
        return [{"input": x, "answer": z, "tags": z}]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity())
    scrubber = fit(model, batch(2000), sites="0")
    result = judged(model, scrubber, {"test": batch(1000)}, reads_the_first, 0.5)
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize(("token", "verdict"), [(0, "relies on it"), (1, "inconclusive")])
def test_the_same_code_at_a_token_without_a_label_is_another_feature(token, verdict, tmp_path):
    def batch(count):
        z, x = torch.randint(2, (count, 2)), 0.2 * torch.randn(count, 2, 16)
        x[..., 0] += 2 * z - 1
        x[:, 1, 1] += 3
        return {"input": x, "answer": z[:, 0], "tags": z.where(torch.arange(2) == token, -100)}

    torch.manual_seed(0)
    model, test = nn.Sequential(nn.Identity()), batch(500)
    (scrubber := fit(model, [batch(1000)], sites="0")).save(tmp_path / "saved")
    scrubbers = {"fitted": scrubber, "loaded": cl.load(tmp_path / "saved")}
    result = judged(model, scrubbers, {"test": [test]}, reads_the_first, 0.5)
    assert set(result.verdicts.values()) == {verdict}
    assert result.to_frame().query("condition == 'erased'")["score"].max() < 0.7
    del test["tags"]
    result = judged(model, scrubbers["loaded"], {"test": [test]}, reads_the_first, 0.5)
    assert result.verdict == "inconclusive" or "at any token" in result.explanation
    assert token or result.verdict == "relies on it"


@pytest.mark.parametrize("labelled", [True, False])
def test_a_label_that_only_the_words_identity_gives_is_no_reliance(labelled):
    torch.manual_seed(0)
    used, codes = torch.arange(100) % 10, torch.randn(100, 128)
    codes[:, :10] = 0.3 * codes[:, :10] + 5 * F.one_hot(used)
    other = used.where(torch.rand(100) > 0.2, (used + torch.randint(1, 10, (100,))) % 10)

    def batch(count):
        words = torch.randint(100, (count,))
        x = codes[words] + 0.01 * torch.randn(count, 128)
        return {"input": x, "answer": used[words], "tags": other[words]}

    def reads(model, own):
        return model(own["input"])[:, :10].argmax(1) == own["answer"]

    model, test = nn.Sequential(nn.Identity()), batch(600)
    scrubber = fit(model, [batch(2000)], sites="0")
    test = test if labelled else {key: test[key] for key in ("input", "answer")}
    assert judged(model, scrubber, {"test": [test]}, reads, 0.1).verdict == "inconclusive"


class Contextual(nn.Module):
    """Its first site is the same for all examples, as a last token's embedding can be."""

    def __init__(self):
        super().__init__()
        self.embedded, self.mixed = nn.Identity(), nn.Identity()

    def forward(self, input):
        return self.mixed(self.embedded(torch.ones_like(input)) - 1 + input)


def test_tokens_are_told_apart_where_the_first_site_has_no_context():
    def reads(model, own):
        return model(own["input"])[:, :10].argmax(1) == own["answer"]

    torch.manual_seed(0)
    model, train, test = Contextual(), two_codes(2000, 10, 0.1, 0.2), two_codes(1000, 10, 0.1, 0.2)
    unlabelled = two_codes(10, 10, 0.1) | dict.fromkeys(("used", "other"), torch.full((10,), -100))
    scrubbers = {name: fit(model, [train], labels=name, sites="*") for name in ("used", "other")}
    result = judged(model, scrubbers, {"test": [test, unlabelled]}, reads, 0.1)
    assert result.verdicts == {"used": "relies on it", "other": "inconclusive"}
    assert "that the labels do not explain" in result.explanation
