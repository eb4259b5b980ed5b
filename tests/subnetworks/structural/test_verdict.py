"""The verdict on accuracies that are given."""

import numpy as np
import pytest

import compolens as cl
from compolens.stats.verdicts import Finding, overall
from compolens.subnetworks.structural.verdict import MASKED, Criteria, Evidence, Run


@pytest.mark.parametrize(
    ("subnetwork", "ablated", "random_ablation", "expected"),
    [
        ((1, 0.3), (0.3, 1), (1, 1), "modular"),
        ((1, 0.3), (0.25, 0.6), (1, 1), "partial"),
        ((1, 0.3), (0.3, 0.3), (1, 1), "entangled"),
        ((1, 0.3), (1, 1), (1, 1), "redundant"),  # what an untrained model's subnetwork shows
        ((1, 1), (0.3, 1), (1, 1), "specific"),
        ((1, 0.3), (0.3, 0.85), (1, 1), "specific"),  # the spill is right at the margin
        ((1, 0.3), (0.3, 1), (0.3, 1), "modular"),  # each has matrices of its own
        ((0.6, 0.3), (0.3, 1), (1, 1), "specific"),  # a dissociation, though it fails alone
        ((0.6, 0.3), (0.3, 0.3), (1, 1), "inconclusive"),
        ((0.6, 0.3), (1, 1), (1, 1), "inconclusive"),
    ],
)
def test_the_verdict_on_given_accuracies(subnetwork, ablated, random_ablation, expected):
    pairs = (subnetwork, (0.25, 0.25), ablated, random_ablation)
    assert overall(f.verdict for f in findings(pairs, pairs).values()) == expected


def test_a_subroutine_that_any_damage_breaks_first_is_not_modular():
    fragile, robust = [(1, 0.3), (0.25, 0.25), (0.3, 1), (0.3, 1)], [(1, 0.3), (0.25, 0.25)]
    assert findings(fragile, [*robust, (1, 0.3), (1, 0.3)])["a"].verdict == "inconclusive"


def findings(a, b):
    """Given each subroutine's accuracy on itself and on the other, under each of its masks."""
    rng = np.random.default_rng(0)

    def scores(own, pair):
        order = ("a", "b") if own == "a" else ("b", "a")
        return {name: 1.0 * (rng.random(500) < p) for name, p in zip(order, pair, strict=True)}

    table = {Run("intact"): scores("a", (1, 1)), Run("emptied"): scores("a", (0.25, 0.25))}
    for name, pairs in (("a", a), ("b", b)):
        for condition, pair in zip(MASKED, pairs, strict=True):
            table |= {Run(condition, name, seed): scores(name, pair) for seed in range(3)}
    evidence = Evidence(table, Criteria(0.25, 0.8, 0.2))
    assert evidence.obstacle("") is None
    return {name: evidence.finding(name) for name in "ab"}


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["modular", "specific"], "specific"),
        (["partial", "specific", "modular"], "specific"),
        (["modular", "partial"], "mixed"),
        (["specific", "entangled"], "mixed"),
        (["specific", "inconclusive"], "inconclusive"),
    ],
)
def test_the_overall_verdict_is_what_holds_for_all(verdicts, expected):
    findings = {str(index): Finding(verdict, "") for index, verdict in enumerate(verdicts)}
    assert cl.StructuralTest._build({"findings": findings, "left_out": []}).verdict == expected


@pytest.mark.parametrize(("ranked", "verdict"), [(False, "modular"), (True, "inconclusive")])
def test_ranked_units_must_come_apart_in_both_directions(ranked, verdict):
    def scores(a, b):
        return {"a": np.full(500, a), "b": np.full(500, b)}

    runs = {Run("intact"): scores(1.0, 1.0), Run("emptied"): scores(0.0, 0.0)}
    for name, ablated in {"a": scores(0.0, 1.0), "b": scores(0.0, 0.0)}.items():
        runs[Run("ablated", name, 0)], runs[Run("subnetwork", name, 0)] = ablated, scores(1.0, 0.0)
        runs[Run("random ablation", name, 0)] = runs[Run("intact")]
        runs[Run("random subnetwork", name, 0)] = runs[Run("emptied")]
    assert Evidence(runs, Criteria(None, 0.8, 0.2)).finding("a", ranked=ranked).verdict == verdict
