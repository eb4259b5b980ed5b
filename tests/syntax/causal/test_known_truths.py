"""Each verdict on networks that are built to deserve it, and on the nearest ones that do not."""

from dataclasses import replace
from random import Random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compolens as cl
from compolens.hosts.pretrained import load_decoder

import cases
from cases import tokens
from dense import randn
from scrubbing import fit, tagged

WIDTH, LENGTH = 64, 4
CODES = {"opposite": (-20, 20), "marked": (0, 40)}


class Normed(nn.Module):
    """Tells whether dimension 0 is large at each token, after a norm that it compensates for.

    Dimension 1 marks nouns, and 2 holds their number. The answer never depends on which of its two
    values that has, but any other value upsets the norm.
    """

    def __init__(self, code):
        super().__init__()
        self.site, self.code = nn.Identity(), torch.tensor(CODES[code])

    def forward(self, x):
        x = self.site(x)
        sizes = torch.where(x[..., 1:2] > 5, self.code.abs(), 0)
        error = (x[..., 2:3].abs() - sizes).abs().amin(-1)
        return x[..., 0] - error.where(error > 14, 0)


def sentences(count, code, seed):
    """The noun is at any position, and only it has a label."""
    x, number = randn(count, LENGTH, WIDTH, seed=seed), (randn(count, seed=seed + 100) > 0).long()
    noun = F.one_hot(randn(count, LENGTH, seed=seed + 200).argmax(1), LENGTH).bool()
    x[..., 0] = x[..., 0].sign() + 0.1 * x[..., 0]
    x[..., 1] = x[..., 1] + 10 * noun
    x[..., 2] = 0.3 * x[..., 2] + noun * torch.tensor(CODES[code])[number, None]
    return [{"input": x, "tags": torch.where(noun, number[:, None], -100)}]


def judged(model, scrubber, score, **splits):
    options = {"score": score, "chance": 0.5, "controls": 6, "progress": False}
    return cl.causal_test(model, splits, scrubbers=scrubber, **options)


@pytest.mark.parametrize("code", CODES)
def test_a_large_feature_is_relied_on_only_if_its_value_matters(code):
    def ignores(model, batch):
        return ((model(batch["input"]) > 0) == (batch["input"][..., 0] > 0)).all(1)

    def reads(model, batch):
        number = model.site(batch["input"])[..., 2][batch["tags"] >= 0]
        return (number > sum(CODES[code]) / 2) == batch["tags"].amax(1)

    model, test = Normed(code), sentences(400, code, 1)
    scrubber = fit(model, sentences(2000, code, 0), sites="site")
    unused = judged(model, scrubber, ignores, test=test)
    scores = unused.to_frame().set_index("condition")["score"]
    assert scores["erased"] < 0.6 < 0.95 < scores["swapped"]
    assert unused.verdict == "inconclusive"
    assert "activations that never occur" in unused.explanation
    assert judged(model, scrubber, reads, test=test).verdict == "relies on it"


class Sum(nn.Sequential):
    """Reads a class along dimension 0 and along 1, and has no other path."""

    def __init__(self):
        super().__init__(nn.Identity())

    def forward(self, input):
        return self[0](input)[:, :2].sum(1) > 0


def coded(axes, count=600, seed=1, plural=0.5):
    z = (torch.rand(count, generator=torch.Generator().manual_seed(seed)) < plural).long()
    x = 0.2 * randn(count, WIDTH, seed=seed + 100)
    x[:, axes] += 2.0 * z[:, None] - 1
    return [{"input": x, "tags": z, "answer": z}]


def right(model, batch):
    return model(batch["input"]) == batch["answer"]


def unrelated(count=600, seed=1):
    """The label lies along dimension 5, and the answer is another."""
    (batch,), (other,) = coded([5], count, seed), coded([0], count, seed + 7)
    return [batch | {"input": batch["input"] + other["input"], "answer": other["answer"]}]


def test_a_split_in_which_the_feature_never_varies_takes_values_from_the_fit():
    model, test = Sum(), coded([0], plural=1)
    scrubber = fit(model, coded([0], 2000, 0), sites="0")
    assert judged(model, scrubber, right, plural=test).verdict == "relies on it"


@pytest.mark.parametrize("axes", [[1], [0, 1]])
def test_a_split_that_codes_the_feature_elsewhere_is_not_cleared(axes):
    model = Sum()
    scrubber = fit(model, coded([0], 2000, 0), sites="0")
    result = judged(model, scrubber, right, test=coded([0]), moved=coded(axes))
    assert scrubber.verified
    assert list(result.findings["verdict"]) == ["relies on it", "inconclusive"]
    assert "not verified on this split" in result.explanation


def test_does_not_needs_a_probe_on_the_split_itself():
    model, (batch,) = Sum(), unrelated()
    scrubber = fit(model, unrelated(2000, 0), sites="0")
    massive = batch["input"] * torch.where(torch.arange(600) % 10 == 0, 100, 1)[:, None]
    splits = {
        "A linear probe on this split finds it": [batch],
        "cannot be verified": [{key: batch[key] for key in ("input", "answer")}],
        "single class": [batch | {"tags": 0 * batch["tags"]}],
        "test examples would settle it": [{key: x[:90] for key, x in batch.items()}] * 3,
        "are massive": [batch | {"input": massive}],
    }
    findings = judged(model, scrubber, right, **splits).findings
    assert list(findings["verdict"]) == ["does not"] + ["inconclusive"] * 4
    for row in findings.itertuples():
        assert row.split in row.reason


def test_a_loaded_scrubber_must_erase_the_feature_from_the_model_at_hand(tmp_path):
    """In the other model, the direction that held the feature holds the answer."""
    model, other = Sum(), Sum()
    fit(model, unrelated(2000, 0), sites="0").save(tmp_path / "unused")
    fit(model, coded([0], 2000, 0), sites="0").save(tmp_path / "used")
    used, unused = (cl.load(tmp_path / name) for name in ("used", "unused"))
    assert judged(model, used, right, test=coded([0])).verdict == "relies on it"
    assert judged(model, unused, right, test=unrelated()).verdict == "does not"
    with cl.edited(other, sites="0", edit=lambda x, _: x):
        assert judged(other, used, right, test=coded([0])).verdict == "relies on it"
        assert "another model's" in judged(other, used, right, test=unrelated()).explanation


@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_the_distance_is_that_of_the_tokens_and_leaves_padding_out():
    model, ids, site = cases.transformer(), tokens(20, (30, 5)), "transformer.h.0"
    scrubber = fit(model, tagged(), sites=site)
    fitted, x = (
        cl.read_activations(model, d, sites=site, progress=False)[site] for d in (tagged(), [ids])
    )
    spread = fitted.flatten(0, 1).var(0, correction=0).sum()
    expected = ((scrubber.edit(x, site) - x).square().sum(-1).mean() / spread).sqrt().item()
    padded = {"input_ids": F.pad(ids, (0, 4)), "attention_mask": F.pad(ids * 0 + 1, (0, 4))}
    result = judged(model, scrubber, lambda m, b: m(**b).logits[:, 4, 0] > 0, test=[padded])
    moved = result.to_frame().set_index("condition")["moved"]
    assert (moved["intact"], moved["erased"]) == (0, pytest.approx(expected, rel=1e-3))
    assert f"moves the activations by {expected:.2f}" in str(result)


class Reads(nn.Sequential):
    """Answers by a rule on the first token."""

    def __init__(self, rule):
        super().__init__(nn.Identity())
        self.rule = rule

    def forward(self, input):
        return self.rule(*self[0](input)[:, 0, :2].T) > 0


def two_features(answer, agreement, count, seed, tokens):
    """The labelled one lies along dimension 0, and another along 1. The rest is louder noise."""
    x, z = randn(count, tokens, 32, seed=seed), randn(count, tokens, seed=seed + 100).sign()
    draw = torch.rand(count, tokens, generator=torch.Generator().manual_seed(seed))
    other = z.where(draw < agreement, -z)
    x[..., :2] = 0.2 * x[..., :2] + torch.stack([z, other], 2)
    return [{"input": x, "tags": (z > 0).long(), "answer": answer(z, other)[:, 0] > 0}]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("rule", "agreement", "relies"),
    [
        (lambda z, other: other, 0.9, False),
        (lambda z, other: other, 0.95, False),
        (lambda z, other: z, 0.9, True),
        (lambda z, other: z + other - 1, 0.9, False),  # half of the harm is the correlate's
        (lambda z, other: z + other - 1, 0.5, True),
        (lambda z, other: z * other, 0.5, True),
    ],
)
def test_a_feature_is_not_relied_on_for_going_with_one_that_is(rule, agreement, relies, tokens):
    model, test = Reads(rule), two_features(rule, agreement, 600, 1, tokens)
    scrubber = fit(model, two_features(rule, agreement, 2000, 0, tokens), sites="0")
    result = judged(model, scrubber, right, test=test)
    assert result.to_frame().set_index("condition")["score"]["erased"] < 0.9
    assert result.verdict == ("relies on it" if relies else "inconclusive")


def correlated(kind, count, seed, agreement):
    """Two features with codes of their own. They have the same class this often."""
    classes, g = {"classes": 10, "ordinal": 5}.get(kind, 2), torch.Generator().manual_seed(seed)
    a, shift = (torch.randint(low, classes, (count,), generator=g) for low in (0, 1))
    b = a.where(torch.rand(count, generator=g) < agreement, (a + shift) % classes)
    codes = 2 * torch.eye(32)[:20].view(2, 10, 32)
    if kind != "classes":
        codes = codes[:, :1] * (torch.arange(classes) - (classes - 1) / 2)[:, None]
    size = {"weak": 0.4, "graded": torch.randn(count, 1, generator=g).abs()}.get(kind, 1)
    x = size * codes[0, a] + codes[1, b] + 0.1 * torch.randn(count, 32, generator=g)
    return [{"input": x, "tags": a, "answers": torch.stack([a, b], 1)}], codes


@pytest.mark.parametrize("kind", ["classes", "ordinal", "weak", "graded"])
@pytest.mark.parametrize("used", [0, 1])
def test_a_correlate_of_any_kind_is_told_from_the_feature(kind, used, tmp_path):
    def reads(model, batch):
        found = torch.cdist(model(batch["input"]), codes[used]).argmin(1)
        return found == batch["answers"][:, used]

    (train, codes), model = correlated(kind, 2000, 0, 0.9), nn.Sequential(nn.Identity())
    splits = {str(p): correlated(kind, 600, 1, p)[0] for p in (0.9, 1)}
    options = {"score": reads, "chance": 1 / codes.shape[1], "progress": False}
    fit(model, train, sites="0").save(tmp_path / "saved")
    table = cl.causal_test(model, splits, scrubbers=cl.load(tmp_path / "saved"), **options)
    swapped = table.to_frame().query("condition == 'swapped'")["score"]
    assert (swapped > 0.97).all() if used else (swapped < 0.65).all()
    assert not used or "relies on it" not in set(table.findings["verdict"])


@pytest.mark.release
@pytest.mark.pretrained
@pytest.mark.filterwarnings("ignore:The erasure is not verified")
def test_distilgpt2_agrees_with_the_noun_and_not_with_an_adjective_that_goes_with_it():
    model, draw = load_decoder("distilbert/distilgpt2", device=torch.device("cpu")), Random(0)
    adjectives = ["red blue green black white", "old new big small young"]

    def batch(nouns):
        number = [draw.random() < 0.5 for _ in range(50)]
        kind = [own if draw.random() < 0.9 else not own for own in number]
        words = [["The My Our His", adjectives[own], nouns] for own in kind]
        texts = [" ".join(draw.choice(slot.split()) for slot in row) for row in words]
        ids = model.tokenizer([text + "s" * n for text, n in zip(texts, number, strict=True)])
        columns = {"input_ids": ids["input_ids"], "number": number, "adjective": kind}
        return {key: torch.tensor(x).long() for key, x in columns.items()}

    def scrubber(name):
        def at_the_noun(own):
            return F.pad(own[name][:, None], (own["input_ids"].shape[1] - 1, 0), value=-100)

        return fit(model, train, labels=at_the_noun, sites="blocks.3.hook_out")

    def agrees(model, own):
        return model(own["input_ids"])[:, -1, [318, 389]].argmax(1) == own["number"]  # is, are

    train = [batch("dog cat car book girl boy king door tree bird road game") for _ in range(30)]
    test = [batch("ship song shop farm wall lake room file test plan") for _ in range(4)]
    scrubbers = {name: scrubber(name) for name in ("number", "adjective")}
    result = judged(model, scrubbers, agrees, test=test)
    assert result.verdicts == {"number": "relies on it", "adjective": "inconclusive"}
    assert result.to_frame().query("condition == 'erased'")["score"].max() < 0.9


def test_the_harm_that_imperfect_matching_leaves_is_no_reliance():
    def noisy(count, seed):
        (batch,), _ = correlated("classes", count, seed, 0.8)
        return [batch | {"input": batch["input"] + 0.5 * randn(count, 32, seed=seed + 9)}]

    def reads(model, batch):
        return model(batch["input"])[:, 10:20].argmax(1) == batch["answers"][:, 1]

    model, options = nn.Sequential(nn.Identity()), {"score": reads, "chance": 0.1}
    scrubber = fit(model, noisy(3000, 0), sites="0")
    result = cl.causal_test(model, {"test": noisy(1000, 1)}, scrubbers=scrubber, **options)
    assert (result.verdict, "both hurt, but" in str(result)) == ("inconclusive", True)


def test_a_saved_scrubber_without_matched_directions_gives_no_relies_on_it(tmp_path):
    model = Sum()
    scrubber = fit(model, coded([0], 2000, 0), sites="0")
    scrubber._fits["0"] = replace(scrubber._fits["0"], own_directions=None)
    scrubber.save(tmp_path / "old")
    result = judged(model, cl.load(tmp_path / "old"), right, test=coded([0]))
    assert (result.verdict, "Fit it again" in result.explanation) == ("inconclusive", True)


@pytest.mark.parametrize(("classes", "count"), [(10, 2000), (20, 2000), (2, 200)])
def test_a_correlate_is_found_where_large_other_dimensions_spoil_the_matching(classes, count):
    def batch(count):
        used = torch.randint(classes, (count,))
        shifted = (used + torch.randint(1, classes, (count,))) % classes
        other = used.where(torch.rand(count) < 0.9, shifted)
        codes = torch.cat([F.one_hot(used, classes), F.one_hot(other, classes)], 1)
        x = torch.cat([codes + 0.1 * torch.randn(codes.shape), torch.randn(count, 16)], 1)
        return [{"input": x, "used": used, "other": other}]

    def reads(model, own):
        return model(own["input"])[:, :classes].argmax(1) == own["used"]

    torch.manual_seed(0)
    model, train = nn.Sequential(nn.Identity()), batch(count)
    scrubbers = {name: fit(model, train, labels=name, sites="0") for name in ("used", "other")}
    options = {"score": reads, "chance": 1 / classes, "progress": False}
    result = cl.causal_test(model, {"test": batch(500)}, scrubbers=scrubbers, **options)
    assert result.verdicts == {"used": "relies on it", "other": "inconclusive"}


@pytest.mark.parametrize("read", [0, 5, 11])
def test_a_token_with_a_code_of_its_own_is_not_cleared_by_a_probe_of_all_tokens(read):
    def batch(count):
        z, x = torch.randint(2, (count,)), 0.3 * torch.randn(count, 12, 16)
        x[..., :2] += (2 * z[:, None, None] - 1) * F.one_hot((torch.arange(12) == read).long())
        return [{"input": x, "z": z}]

    def reads(model, own):
        return (model(own["input"])[:, read, 1] > 0) == own["z"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity())
    result = judged(model, fit(model, batch(1000), labels="z", sites="0"), reads, test=batch(600))
    assert result.to_frame().set_index("condition")["score"]["erased"] > 0.97
    assert result.verdict == "inconclusive"
    assert "alone still finds it" in result.explanation


@pytest.mark.parametrize("mark", [2, 0])
def test_a_token_with_a_code_of_its_own_is_found_at_any_place(mark):
    def batch(count):
        z, x = torch.randint(2, (count,)), 0.3 * torch.randn(count, 12, 16)
        marked = F.one_hot(torch.randint(12, (count,)), 12)
        x[..., :2] += (2 * z[:, None, None] - 1) * F.one_hot(marked)
        x[..., 2] += mark * marked
        return [{"input": x, "z": z, "read": marked.bool()}]

    def reads(model, own):
        return (model(own["input"])[own["read"]][:, 1] > 0) == own["z"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.Identity())
    result = judged(model, fit(model, batch(1000), labels="z", sites="0"), reads, test=batch(600))
    assert (result.verdict, "some kind of token" in result.explanation) == ("inconclusive", True)


@pytest.mark.parametrize("seed", range(4))
def test_a_large_code_is_not_relied_on_by_a_model_that_answers_from_its_correlate(seed):
    def batch(count):
        z, x = torch.randint(2, (count,)), 0.3 * torch.randn(count, 32)
        x[:, 0] += 8 * z - 4
        x[:, 1] += (2 * z - 1) * torch.where(torch.rand(count) < 0.9, 1, -1)
        return [{"input": x, "tags": z}]

    def reads(model, own):
        return (model(own["input"])[:, 1] > 0) == own["tags"]

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Identity())
    result = judged(model, fit(model, batch(2000), sites="0"), reads, test=batch(1000))
    swapped = result.to_frame().set_index("condition")["score"]["swapped"]
    assert (result.verdict, swapped > 0.85) == ("inconclusive", True)
