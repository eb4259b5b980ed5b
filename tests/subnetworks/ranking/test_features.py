"""A dictionary's features as units, beside plain hooks."""

import copy
import functools
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl

import cases
from checks import assert_different, assert_same, untouched
from dense import random_masks

QUIET = {"progress": False}
FIRST, SECOND = "transformer.h.0", "transformer.h.1.mlp"


class Autoencoder(nn.Module):
    """As in SAELens, `decode` uses up the scale that `encode` noted."""

    def __init__(self, width=16, count=12, k=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.down, self.k = nn.Linear(width, count), nn.Linear(count, width), k
        self.drop = nn.Dropout(0.1)

    def encode(self, x):
        self.scale = x.norm(dim=-1, keepdim=True) + 0.1
        values = self.drop(self.up(x / self.scale)).relu()
        return values * (values >= values.topk(self.k).values[..., -1:])

    def decode(self, features):
        return self.down(features) * vars(self).pop("scale")


@functools.cache
def trained():
    model, found = cases.transformer(), {}
    seen = cl.read_activations(model, [cases.tokens(5, (32, 7))], sites=[FIRST, SECOND], **QUIET)
    for site, x in seen.items():
        found[site] = sae = Autoencoder()
        optimizer = torch.optim.Adam(sae.parameters(), 0.03)
        for _ in range(30):
            (sae.decode(sae.encode(x)) - x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model, found


def twins(seed=0, rows=4):
    answers = {"correct": torch.full([rows], 3), "incorrect": torch.full([rows], 4)}
    own, other = (cases.tokens(seed + n, (rows, 5)) for n in (0, 1))
    return {"input_ids": own, "counterfactual": other} | answers


def margin(model, tokens):
    logits = cases.output(model, tokens)[:, -1]
    return logits[:, 3] - logits[:, 4]


@contextmanager
def plainly(model, dictionaries, edit, axis=-1):
    """The oracle: the reconstruction of `edit(site, features)`, plus the error."""

    def hook(site, _module, _inputs, output):
        sae = copy.deepcopy(dictionaries[site]).eval()
        x = (output[0] if isinstance(output, tuple) else output).movedim(axis, -1)
        error = x - sae.decode(sae.encode(x))
        x = (sae.decode(edit(site, sae.encode(x))) + error).movedim(-1, axis)
        return (x, *output[1:]) if isinstance(output, tuple) else x

    root = cases.module_of(model)
    modules = getattr(root, "hook_dict", None) or dict(root.named_modules())
    handles = [modules[s].register_forward_hook(functools.partial(hook, s)) for s in dictionaries]
    yield
    for handle in handles:
        handle.remove()


def features_on(model, dictionaries, batch, axis=-1):
    seen = {}
    with torch.no_grad(), plainly(model, dictionaries, seen.setdefault, axis):
        model(batch)
    return seen


def rank(model, data, dictionaries, **options):
    options = {"granularity": "feature", "dictionaries": dictionaries} | QUIET | options
    return cl.rank_units(model, data, **options)


def effects(ranking, site):
    table = ranking.to_frame().query("layer == @site").sort_values("unit")
    return torch.tensor(table["effect"].to_numpy()).float()


@pytest.mark.parametrize("ablation", ["counterfactual", "mean", "zero"])
def test_effects_are_those_of_plain_hooks(ablation):
    (model, saes), batch = trained(), twins()
    own, other = (features_on(model, saes, batch[key]) for key in ("input_ids", "counterfactual"))
    means = {site: values.mean((0, 1)) for site, values in own.items()}
    to = {"counterfactual": other, "mean": means, "zero": dict.fromkeys(saes, 0)}[ablation]

    def under(gates):
        with plainly(model, saes, lambda s, f: f + gates.get(s, 0) * (to[s] - f)):
            return margin(model, batch["input_ids"]).mean()

    with untouched(model), untouched(saes[FIRST]):
        integrated = rank(model, [batch], saes, ablation=ablation, steps=1)
        exact = rank(model, [batch], {FIRST: saes[FIRST]}, ablation=ablation, method="exact")
    assert not hasattr(saes[FIRST], "scale")
    gates = {site: torch.full([12], 0.25, requires_grad=True) for site in saes}
    for site, slope in zip(saes, torch.autograd.grad(under(gates), [*gates.values()]), strict=True):
        assert_same(effects(integrated, site), -slope)
    with torch.no_grad():
        falls = under({}) - torch.stack([under({FIRST: gate}) for gate in torch.eye(12)])
    assert_same(effects(exact, FIRST), falls)


def test_every_host_patches_as_plain_hooks_do(case):
    model, batch, source = case.build(), case.batch(), case.batch(1)
    x = cl.read_activations(model, [batch], sites=case.site, **QUIET)[case.site]
    axis = 1 if x.ndim == 4 else -1
    saes = {case.site: Autoencoder(x.shape[axis]).to(x.device)}
    metric = lambda m, b: cases.output(m, b).flatten(1)[:, -1]  # noqa: E731
    top = rank(model, [batch], saes, ablation="zero", metric=metric, steps=1).top(2)
    kept = torch.isin(torch.arange(12), torch.tensor(top.units()["feature"])).to(x.device)
    theirs, intact = features_on(model, saes, source, axis)[case.site], cases.output(model, batch)
    with plainly(model, saes, lambda _, f: f.where(kept, theirs), axis):
        expected = cases.output(model, batch)
    with untouched(model), top.only(model, source=source):
        assert_same(cases.output(model, batch), expected)
    assert not torch.equal(expected, intact)
    with top.only(model, source=batch):
        assert torch.equal(cases.output(model, batch), intact)


def test_heads_are_given_side_by_side_or_apart_and_positions_hold():
    class ByHead(Autoencoder):
        def encode(self, x):
            return super().encode(x.flatten(2))

        def decode(self, features):
            return super().decode(features).unflatten(2, (4, 4))

    model, site, batch = cases.bridge(), "blocks.0.attn.hook_z", twins()
    flat, apart = (
        rank(model, [batch], {site: kind()}, positions=-2, steps=1)
        for kind in (Autoencoder, ByHead)
    )
    assert_same(effects(flat, site), effects(apart, site))
    with apart.top(12).ablated(model, source=batch["counterfactual"]):
        moved = model(batch["input_ids"])
    moved = (moved - model(batch["input_ids"])).abs().amax((0, 2))
    assert (moved > 0).tolist() == [False, False, False, True, True]


def test_any_object_will_do_in_its_own_dtype_and_gets_no_gradient():
    model, sae = cases.transformer(), Autoencoder().double()
    wrapped = SimpleNamespace(encode=lambda x: sae.encode(x).to_sparse(), decode=sae.decode)
    top = rank(model, [twins()], {FIRST: wrapped}, ablation="zero", steps=1).top(3)
    with untouched(sae), top.ablated(model):
        margin(model, cases.tokens()).sum().backward()
    assert model.transformer.wte.weight.grad.any()


def test_faithfulness_and_a_saved_result_need_the_very_dictionary(tmp_path):
    (model, saes), held_out = trained(), [twins(2, 16)]
    sae, intact = saes[FIRST], margin(model, held_out[0]["input_ids"])
    ranking = rank(model, [twins()], {FIRST: sae}, ablation="zero", steps=1)
    with plainly(model, {FIRST: sae}, lambda _, f: 0 * f):
        emptied = margin(model, held_out[0]["input_ids"])
    # Each example's answer is the one that the features favour, so that there is a gap.
    signs = (intact > emptied).long()
    held_out[0] |= {"correct": 4 - signs, "incorrect": 3 + signs}
    ranking.save(tmp_path / "ranking")
    ranking.top(6).save(tmp_path / "top")
    bare = cl.load(tmp_path / "ranking")
    assert (str(bare), bare.top(6)) == (str(ranking), ranking.top(6))
    assert bare.top(6).explanation == f"Keeps 6 of 12 features at {FIRST!r}."
    with pytest.raises(ValueError, match=r"load\(path, dictionaries="):
        bare.top(6).only(model)
    given = {"dictionaries": {FIRST: copy.deepcopy(sae)}}
    again = cl.load(tmp_path / "ranking", **given)
    table = cl.faithfulness(model, again, held_out, controls=1, **QUIET).to_frame()
    best = effects(ranking, FIRST).abs().argsort(descending=True)[:6]
    with plainly(model, {FIRST: sae}, lambda _, f: f * torch.isin(torch.arange(12), best)):
        gains = (margin(model, held_out[0]["input_ids"]) - emptied) * (2 * signs - 1)
    expected = (gains.mean() / (intact - emptied).abs().mean()).item()
    assert table.query("units == 6")["faithfulness"].iloc[0] == pytest.approx(expected, abs=1e-4)

    top, own = cl.load(tmp_path / "top", **given), given["dictionaries"][FIRST]
    with top.ablated(model):
        assert_different(margin(model, held_out[0]["input_ids"]), intact)
    own.k = 3
    for use in (
        lambda: top.ablated(model),
        lambda: cl.load(tmp_path / "top", dictionaries={FIRST: saes[SECOND]}),
    ):
        with pytest.raises(ValueError, match="not the one"):
            use()
    with pytest.raises(ValueError, match="exactly"):
        cl.load(tmp_path / "top", dictionaries=saes)
    other = rank(model, [twins()], {FIRST: saes[SECOND]}, ablation="zero", steps=1).top(12)
    assert other != ranking.top(12)
    for combine in (cl.overlap, cl.Subnetwork.__or__, lambda a, b: a.control(within=b)):
        with pytest.raises(ValueError, match="one dictionary"):
            combine(top, other)


class BatchTopK(Autoencoder):
    def encode(self, x):
        self.scale, values = 1, self.up(x)
        return values * (values > values.median())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dictionaries": None}, "needs dictionaries"),
        ({"granularity": "head"}, "Leave out granularity"),
        ({"sites": "1"}, "Leave out sites"),
        ({"dictionaries": {"1": nn.Linear(2, 2)}}, "encode and decode"),
        ({"dictionaries": {"1": Autoencoder(5)}}, "of width 12"),
        ({"dictionaries": {"1*": Autoencoder(12)}}, "exact name"),
        (
            {"dictionaries": dict.fromkeys("01", SimpleNamespace(encode=torch.detach, decode=abs))},
            "no gradient through",
        ),
        ({"dictionaries": {"1": BatchTopK(12)}}, "batch top-k"),
        (
            {
                "dictionaries": {
                    "1": SimpleNamespace(encode=abs, decode=abs, cfg=SimpleNamespace(d_out=12))
                }
            },
            "transcoder",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(options, message):
    options = {"dictionaries": {"1": Autoencoder(12)}, "ablation": "zero"} | options
    with pytest.raises((ValueError, TypeError), match=message):
        rank(cases.mlp(), [cases.noise(8, 6)()], metric=lambda m, b: m(b)[:, 0], **options)


class Turned(nn.Module):
    """Feature `i` is input `i` of the network below. The features after those never fire."""

    def __init__(self, turn):
        super().__init__()
        self.directions = nn.Parameter(torch.cat([turn.T, torch.zeros(20, len(turn))]))

    def encode(self, x):
        return x @ self.directions.T

    def decode(self, features):
        return features @ self.directions


def turned(readout):
    """Each hidden neuron mixes all inputs, and the readout takes them apart again."""
    torch.manual_seed(0)
    turn = torch.linalg.qr(torch.randn(readout.shape[1], readout.shape[1])).Q
    model = nn.Sequential(*(nn.Linear(*w.T.shape, bias=False) for w in (turn, readout)))
    model[0].weight.data, model[1].weight.data = turn.contiguous(), readout @ turn.T
    return model, Turned(turn)


def test_the_structural_test_finds_features_that_no_neuron_holds(tmp_path):
    model, sae = turned(torch.eye(8).repeat_interleave(2, 0)[:4] * torch.tensor([[1], [-1]] * 2))

    def questions(asked):
        x = torch.randn(300, 8, generator=torch.Generator().manual_seed(asked))
        x[:, asked] += x[:, asked].sign()
        other, negative = x.clone(), x[:, asked] < 0
        other[:, asked] *= -1
        other[:, 2:] *= -1
        answers = {"correct": 2 * asked + negative, "incorrect": 2 * asked + ~negative}
        return cl.Subroutine.split({"input": x, "counterfactual": other} | answers)

    data, given = {"colour": questions(0), "shape": questions(1)}, {"dictionaries": {"0": sae}}
    options = {"method": "attribution", "density": 0.04, "steps": 1} | given | QUIET
    with untouched(model), untouched(sae):
        result = cl.structural_test(model, data, **options)
    assert result.verdict == "modular", result.explanation
    result.save(tmp_path / "saved")
    found = cl.load(tmp_path / "saved", **given).subnetworks
    assert [own[0].units()["feature"].tolist() for own in found.values()] == [[0], [1]]
    with found["colour"][0].with_ablation("zero").ablated(model):
        assert_same(model(torch.ones(1, 8)), torch.tensor([[0.0, 0, 1, -1]]))
    with pytest.raises(ValueError, match="method='attribution'"):
        cl.structural_test(model, data, **given)


def test_explained_features_can_be_silenced(tmp_path):
    masks = random_masks(12, (300,))
    concepts, inputs = cl.Concepts.from_masks(masks), torch.stack([*masks.values()], 1).float()
    model, sae = turned(torch.stack([torch.zeros(12), 4 * torch.eye(12)[0]]))
    options = {"site": "0", "threshold": 0.5, "length": 1, "batch_size": 300} | QUIET
    explain = functools.partial(cl.explain_neurons, model, inputs, concepts, **options)
    explain(encode=sae.encode).save(tmp_path / "saved")
    found, given = cl.load(tmp_path / "saved"), {"concept": "c0", "dictionaries": {"0": sae}}
    subnet = cl.Subnetwork.from_explanations(model, found, **given)
    with subnet.ablated(model):
        assert_same(model(inputs), torch.zeros(300, 2))
    test = cl.concept_test(model, inputs, concepts, explanations=found, **given, **QUIET)
    scores = test.to_frame().query("condition == 'its units silenced'")["score"]
    np.testing.assert_allclose(scores, [0.5 + torch.tensor(-4.0).sigmoid(), 1], atol=1e-4)
    assert explain(encode=sae.encode, units=subnet).to_frame()["unit"].tolist() == [0]
    with pytest.raises(ValueError, match=r"encode=sae\.encode"):
        explain(units=subnet)
    for explanations, changes, message in (
        (found, {"dictionaries": None}, "dictionaries= must map"),
        (found, {"dictionaries": {"0": Turned(torch.eye(12))}}, "not the one"),
        (found, {"example": inputs}, "Leave out example"),
        (explain(encode=lambda x: sae.encode(x)), {}, r"own sae\.encode"),
    ):
        with pytest.raises(ValueError, match=message):
            cl.Subnetwork.from_explanations(model, explanations, **given | changes)


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_no_gradient_is_taken_through_a_dictionary_that_passes_none(method):
    model, sae = cases.transformer(), Autoencoder()
    setattr(sae, method, torch.no_grad()(getattr(sae, method)))
    top = rank(model, [twins()], {SECOND: sae}, ablation="zero", method="exact").top(3)
    with top.ablated(model):
        assert margin(model, cases.tokens()).isfinite().all()
        with pytest.raises(ValueError, match=f"no gradient through {method}"):
            cl.rank_units(model, [twins()], sites=FIRST, **QUIET)


def test_features_that_are_integers_take_their_mean():
    def binary(dtype):
        return SimpleNamespace(encode=lambda x: (x > 0).to(dtype), decode=lambda f: f.float())

    options = {"ablation": "mean", "method": "exact", "metric": lambda m, b: m(b)[:, 0]}
    found = (
        rank(cases.mlp(), [cases.noise(8, 6)()], {"1": binary(dtype)}, **options)
        for dtype in (torch.long, torch.float)
    )
    assert_same(*(effects(ranking, "1") for ranking in found))


def test_a_dictionary_is_found_inside_wrappers_and_keeps_its_counts():
    class Counting(Autoencoder):
        def encode(self, x):
            self.calls += 1
            return super().encode(x)

    class Wrapper:
        def __init__(self, model, inner):
            self.model, self.held = model, {"inner": inner}

        def encode(self, x):
            return self.held["inner"].encode(x)

        def decode(self, features):
            return self.held["inner"].decode(features)

    model, sae = cases.transformer().bfloat16(), Counting()
    sae.register_buffer("calls", torch.zeros(()))
    found = [
        effects(rank(model, [twins()], {FIRST: given}, steps=1), FIRST)
        for given in (Autoencoder(), Wrapper(model, Wrapper(None, sae)))
    ]
    assert torch.equal(*found)
    assert (sae.calls, sae.training) == (0, True)


def test_what_padding_would_decide_is_refused():
    model, batch = cases.transformer(), twins()
    centred = SimpleNamespace(encode=lambda x: x - x.mean(1, True).expand(-1, -1, 16), decode=abs)
    with pytest.raises(ValueError, match="each token alone"):
        rank(model, [batch], {FIRST: centred})
    batch["attention_mask"] = (torch.arange(5) < torch.tensor([[5], [4], [3], [5]])).long()
    shared = {"transformer.wpe": Autoencoder()}

    def metric(model, batch):
        return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, 2, 3]

    for options in ({"ablation": "zero", "positions": -1}, {"ablation": "mean"}):
        with pytest.raises(ValueError, match="one row for the whole batch"):
            rank(model, [batch], shared, method="exact", metric=metric, **options)
