"""Each verdict and each diagnosis, on networks whose truth is known, and on the near misses."""

import itertools
import re

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl

from composers import TRUTH, Composer, verdicts


@pytest.mark.parametrize("sizes", [(2, 2), (3, 4), (2, 2, 2)])
@pytest.mark.parametrize("kind", TRUTH)
def test_each_network_gets_its_verdict(kind, sizes):
    assert verdicts(kind, sizes, 20, 0.2, range(2)) == {TRUTH[kind]: 2}


@pytest.mark.parametrize("kind", TRUTH)
def test_few_noisy_groups_give_no_wrong_verdict(kind):
    assert set(verdicts(kind, (2, 2), 6, 0.4, range(6))) <= {TRUTH[kind], "inconclusive"}


@pytest.mark.parametrize(
    ("kind", "sizes", "groups", "share"),
    [
        ("sum", (2, 2, 2, 2), 14, 1),
        ("table", (5, 6), 30, 0.4),
        ("sum", (30, 30), 1, 0.7),
        ("joint", (2, 2), 150, 0.25),
    ],
)
def test_large_grids_and_grids_with_holes(kind, sizes, groups, share):
    model = Composer(kind, sizes)
    rows = model.rows(groups, noise=0.03, share=share)
    assert model.tested(rows, groups="group" if groups > 1 else None).verdict == TRUTH[kind]


def test_the_figures_are_those_of_the_construction():
    table = Composer("xor", (2, 2)).tested().to_frame()
    assert table["site"].tolist() == ["first", "last"]
    expected = {"recombined": [1, 0], "whole": [1, 1], "control": [0, 0], "interaction": [0, 1]}
    np.testing.assert_allclose(table[list(expected)].T, list(expected.values()), atol=0.03)
    assert table["low"][0] == pytest.approx(0.025 ** (1 / 30))  # 30 groups, all right
    # Four codes at right angles differ in three ways, and a sum of parts explains two.
    assert Composer("joint", (2, 2)).tested().to_frame()["interaction"][0] == pytest.approx(
        1 / 3, abs=0.03
    )


def test_a_sum_with_one_entry_of_its_own_is_not_additive():
    result = Composer("sum", (4, 5), special=[(1, 1)]).tested()
    assert result.to_frame()["recombined"][1] > 0.7
    assert result.verdict == "inconclusive"
    assert "clearly not for a=1, b=1" in result.explanation


@pytest.mark.parametrize("examples", [2, 4])
def test_a_rare_exception_is_named_with_few_examples_too(examples):
    found = [
        model.tested(model.rows(examples), groups=None)
        for model in (Composer("sum", (6, 6), special=own) for own in ([], [(4, 2)]))
    ]
    assert [own.verdict for own in found] == ["additive", "inconclusive"]
    assert "answer of a=4, b=2," in found[1].explanation
    assert "about 8 examples of each" in found[1].explanation


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_sum_with_many_exceptions_is_neither_joint_nor_combined(everywhere):
    model = Composer("sum", (6, 6), special=[(a, (a + n) % 6) for a in range(6) for n in (0, 2)])
    model.early = model.late if everywhere else model.early
    result = model.tested(model.rows(10))
    assert result.to_frame()["high"][1] < 0.5
    assert result.verdict == "inconclusive"
    assert re.search("for 2[2-4] of 36 combinations", result.explanation)  # 24 are sums


def test_frequent_exceptions_do_not_make_a_sum_joint():
    model = Composer("sum", (6, 6), special=[(a, a) for a in range(6)])
    model.early = model.late
    frequent = [row for row in model.rows(60, 1) if row["a"] == row["b"]]
    assert model.tested(model.rows(6) + frequent, groups=None).verdict == "inconclusive"


def test_a_joint_code_is_no_sum_just_because_its_answers_are():
    cells = torch.cartesian_prod(*[torch.arange(5)] * 2)
    model = nn.Sequential(nn.Identity(), nn.Linear(25, 2, bias=False))
    model[1].weight.data = torch.eye(2)[(cells.sum(1) > 4).long()].T

    def code(a, b):
        return torch.eye(25)[5 * a + b] + 0.02 * torch.randn(25)

    assert on_grid(model, (5, 5), code, lambda a, b: int(a + b > 4), 8).verdict == "joint"


def test_ten_noisy_groups_show_a_sum():
    assert verdicts("sum", (3, 4), 10, 0.3, range(2)) == {"additive": 2}


def test_an_early_site_alone_does_not_make_it_additive():
    result = Composer("table", (2, 2)).tested(sites="first")
    assert (result.verdict, result.settings["sites"]) == ("combined", ["first", "last"])


def test_a_fit_that_is_too_weak_to_read_the_parts_is_no_evidence_of_a_joint_code():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Identity()

        def forward(self, x):
            return self.hidden(x)[:, :2] @ torch.tensor([[-1.0, -1, 1, 1], [-1, 1, -1, 1]])

    torch.manual_seed(0)
    rows = [
        {"input": torch.cat([torch.tensor([a - 0.5, b - 0.5]), 0.3 * torch.randn(3000)])}
        | {"a": a, "b": b, "answer": 2 * a + b}
        for a, b, _ in itertools.product((0, 1), (0, 1), range(20))
    ]
    result = cl.composition_test(Wide(), rows, factors=["a", "b"], progress=False)
    assert result.to_frame()["recombined"][0] < 0.1
    assert (result.verdict, "cannot yet read" in result.explanation) == ("inconclusive", True)


@pytest.mark.parametrize("readout", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_an_untrained_network_never_passes(seed, readout):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 9 if seed % 2 else 2))
    rows = [
        {"input": torch.eye(3)[[a, b]].flatten() + 0.05 * torch.randn(6), "a": a, "b": b}
        | {"answer": 3 * a + b if seed % 2 else int(a + b > 1)}
        for a, b, _ in itertools.product(range(3), range(3), range(20))
    ]
    result = cl.composition_test(model, rows, factors=["a", "b"], readout=readout, progress=False)
    assert result.verdict == "inconclusive"
    if readout and seed % 2:
        assert result.to_frame()[["recombined", "untrained"]].min(axis=None) > 0.9


@pytest.mark.parametrize("kind", ["sum", "joint"])
def test_a_fitted_readout_does_not_make_a_code_additive(kind):
    class Coder(nn.Module):
        """It reads the levels from the signs of products, which shuffled weights cannot."""

        def __init__(self):
            super().__init__()
            self.pairs, self.codes = nn.Linear(40, 4, bias=False), nn.Identity()
            self.pairs.weight.data = torch.eye(4, 40)

        def forward(self, x):
            a, b = self.pairs(x).unflatten(1, (2, 2)).prod(2).sign().T
            return self.codes(torch.stack([a, b, 3 * a * b * (kind == "joint")], 1) + x[:, -3:] / 9)

    torch.manual_seed(0)
    inputs = torch.randn(200, 40)
    rows = [{"input": x, "a": bool(x[0] * x[1] > 0), "b": bool(x[2] * x[3] > 0)} for x in inputs]
    options = {"answer": None, "sites": "codes", "progress": False}
    result = cl.composition_test(Coder(), rows, factors=["a", "b"], **options)
    assert result.verdict == TRUTH[kind]
    assert result.explanation.startswith("The answers come from a linear readout")


def test_repeats_of_four_inputs_give_no_verdict():
    model = Composer("sum", (2, 2))
    assert model.tested(model.rows(1) * 30, groups=None).verdict == "inconclusive"


def test_inconclusive_says_how_many_groups_would_settle_it():
    model = Composer("sum", (3, 3))
    assert "about 8 groups" in model.tested(model.rows(4)).explanation


@pytest.mark.parametrize("sizes", [(2, 2), (3, 4), (2, 2, 2)])
@pytest.mark.parametrize("kind", ["sum", "table"])
@pytest.mark.parametrize(
    ("fault", "diagnosis"), [("misread", "not extracted"), ("misplaced", "not combined")]
)
def test_a_planted_failure_gets_its_diagnosis(fault, diagnosis, kind, sizes):
    model = Composer(kind, sizes, **{fault: (1,) * len(sizes)})
    table = model.tested(model.rows(16)).combinations().set_index(list("abc"[: len(sizes)]))
    assert table["failure"][table["failure"] != ""].to_dict() == {(1,) * len(sizes): diagnosis}
    assert table["accuracy"][(1,) * len(sizes)] == 0


def test_two_failures_in_one_network_are_told_apart():
    result = Composer("table", (4, 4), misread=(1, 2), misplaced=(3, 1)).tested()
    failures = result.combinations().set_index(["a", "b"])["failure"]
    assert failures[failures != ""].to_dict() == {(1, 2): "not extracted", (3, 1): "not combined"}
    assert result.verdict == "combined"


def test_combinations_without_an_example_are_recombined_too():
    model = Composer("table", (3, 4), misplaced=(2, 2))
    rows = model.rows(16)
    unseen = [{k: row[k] for k in ("a", "b", "answer")} for row in (rows[1], rows[10])]
    seen = [row for row in rows if (row["a"], row["b"]) not in [(0, 1), (2, 2)]]
    table = model.tested(seen, unseen=unseen).combinations(site="first").query("examples == 0")
    assert table[["a", "b", "recombined"]].to_numpy().tolist() == [[0, 1, 1], [2, 2, 0]]


def test_each_combination_that_has_a_base_gets_a_case():
    model, rng = Composer("sum", (8, 8)), np.random.default_rng(0)
    rows, held = model.rows(4), rng.random((8, 8)) < 0.3
    unseen = [row for row in rows[:64] if held[row["a"], row["b"]]]
    seen = [row for row in rows if not held[row["a"], row["b"]]]
    assert model.tested(seen, groups=None, unseen=unseen).combinations()["cases"].min() > 0


class Xor(nn.Module):
    """XOR of two signs, by a hidden layer that no module gives the output of."""

    def __init__(self, readout_is_a_layer):
        super().__init__()
        self.mix, self.out = nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False)
        self.mix.weight.data = torch.tensor(
            [[1.0, 1, 0, 0], [-1, -1, 0, 0], [1, -1, 0, 0], [-1, 1, 0, 0]]
        )
        self.out.weight.data = torch.tensor([[1.0, 1, 0, 0], [0, 0, 1, 1]])
        self.read = self.out.__call__ if readout_is_a_layer else self.out.forward

    def forward(self, x):
        return self.read(self.mix(x).relu())


def on_grid(model, sizes, code, answer, count=15, **options):
    torch.manual_seed(0)
    rows = [
        {"input": code(a, b), "a": a, "b": b, "answer": answer(a, b)}
        for a, b, _ in itertools.product(*map(range, (*sizes, count)))
    ]
    return cl.composition_test(model, rows, factors=["a", "b"], progress=False, **options)


@pytest.mark.parametrize("kind", ["functional", "without a layer", "an early site", "a head"])
def test_parts_that_are_merged_after_the_last_site_are_not_additive(kind):
    xor = Xor(kind != "without a layer")
    models = {
        "an early site": nn.Sequential(xor.mix, nn.ReLU(inplace=True), xor.out),
        "a head": nn.Sequential(nn.Identity(), xor),
    }
    result = on_grid(
        models.get(kind, xor),
        (2, 2),
        lambda a, b: torch.tensor([a - 0.5, b - 0.5, 0, 0]) + 0.03 * torch.randn(4),
        lambda a, b: a ^ b,
        sites="0" if kind in models else None,
    )
    assert result.verdict == "combined", str(result)
    assert len(result.to_frame()) == (1 if kind == "without a layer" else 2)


@pytest.mark.parametrize("nuisance", [8, 300])
def test_large_variation_that_the_model_ignores_does_not_hide_a_sum(nuisance):
    model = nn.Sequential(nn.Identity(), nn.Linear(6 + nuisance, 9, bias=False))
    cells = torch.eye(3)[torch.cartesian_prod(*[torch.arange(3)] * 2)].flatten(1)
    model[1].weight.data = torch.cat([cells, torch.zeros(9, nuisance)], 1)
    spread = torch.cat([torch.full((6,), 0.05), torch.full((8,), 10), torch.full((292,), 0.05)])

    def code(a, b):
        return model[1].weight.data[3 * a + b] + (spread * torch.randn(306))[: 6 + nuisance]

    assert on_grid(model, (3, 3), code, lambda a, b: 3 * a + b, 20).verdict == "additive"


def test_the_whole_activation_carries_a_rare_answer_too():
    model = nn.Sequential(nn.Identity(), nn.Linear(25, 2, bias=False))
    model[1].weight.data = torch.stack([1 - torch.eye(5).flatten(), torch.eye(5).flatten()])

    def code(a, b):
        return torch.eye(25)[5 * a + b] + 0.02 * torch.randn(25)

    result = on_grid(model, (5, 5), code, lambda a, b: int(a == b), 8)
    assert (result.verdict, result.to_frame()["whole"][0]) == ("joint", 1)


def test_an_embedding_for_each_factor_holds_the_parts_apart():
    class Slots(nn.Module):
        def __init__(self):
            super().__init__()
            self.slots, self.xor = nn.Identity(), Xor(True)

        def forward(self, x):
            return self.xor(self.slots(x).mT.flatten(1))

    def code(a, b):
        return torch.tensor([[a - 0.5, 0], [b - 0.5, 0]]) + 0.03 * torch.randn(2, 2)

    result = on_grid(Slots(), (2, 2), code, lambda a, b: a ^ b)
    assert (result.verdict, result.parts()["a"].shape) == ("combined", (2, 2))


def test_labels_do_not_make_repeats_independent():
    model = Composer("sum", (2, 2))
    rows = [row | {"text": f"example {n}"} for n, row in enumerate(model.rows(1) * 30)]
    for groups in (None, "text"):
        assert "120 examples in 4 groups" in model.tested(rows, groups=groups).explanation
