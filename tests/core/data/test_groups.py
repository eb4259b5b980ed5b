"""Examples that are not independent count once. The oracle is the same call on group means."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import compolens as cl
from compolens.core.data.groups import Grouping, Identities
from compolens.stats.estimate import Sample

QUIET = {"progress": False}


def groups_of(batch, count, groups=None):
    return Grouping.of(Identities(groups).of(batch, count)).groups.tolist()


def test_equal_examples_and_twins_are_one_group():
    assert groups_of(["a", "b", "a"], 3) == [0, 1, 0]
    assert groups_of((torch.tensor([[1], [1], [1]]), torch.tensor([0, 1, 0])), 3) == [0, 1, 0]
    assert groups_of({"text": list("aab"), "number": [1, 2, 3]}, 3) == [0, 0, 1]
    assert groups_of({"text": list("abc"), "counterfactual": list("baa")}, 3) == [0, 0, 1]
    padded = {"input_ids": torch.tensor([[5, 0], [0, 5]]), "attention_mask": torch.eye(2)}
    assert groups_of(padded, 2) == [0, 0]
    assert groups_of({"text": list("abca"), "noun": list("xxyz")}, 4, "noun") == [0, 0, 1, 0]


def test_examples_that_only_look_alike_stay_apart():
    assert groups_of({"text": list("abc"), "counterfactual": list("bca")}, 3) == [0, 1, 2]
    question = {"text": ["Red?"] * 2, "counterfactual": ["Blue?"] * 2, "images": torch.eye(2)}
    assert groups_of(question, 2) == groups_of({"input": [object(), object()]}, 2) == [0, 1]
    assert groups_of(object(), 2) == [0, 1]


@pytest.mark.parametrize(
    ("groups", "message"),
    [("verb", "names no column"), ([1], "1 labels for 2"), ([1, np.nan], "one is missing")],
)
def test_labels_that_do_not_fit_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        groups_of({"text": list("ab")}, 2, groups)


def test_an_interval_over_equal_groups_is_that_of_their_means():
    scores = 1.0 * (np.random.default_rng(0).random((12, 5)) < 0.8)
    grouped = Sample(scores.reshape(1, -1), groups=np.arange(12).repeat(5)).mean()
    assert grouped.as_score() == pytest.approx(Sample(scores.mean(1)[None]).mean().as_score())


def network():
    """Two neurons for each of two routes to the same answer."""
    model = nn.Sequential(nn.Linear(3, 200, bias=False), nn.ReLU(), nn.Linear(200, 2, bias=False))
    for parameter in model.parameters():
        parameter.data.zero_()
    model[0].weight.data[:4] = torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
    model[2].weight.data[:, :4] = torch.tensor([[1.0, -1, 1, -1], [-1, 1, -1, 1]])
    return model


def task(route, nouns, each):
    generator, count = torch.Generator().manual_seed(route), nouns * each
    y, x = torch.arange(count) % 2, torch.zeros(count, 3)
    size = 1 + torch.rand(nouns, generator=generator).repeat_interleave(each)
    x[:, route], x[:, 2] = size * (1 - 2 * y), torch.rand(count, generator=generator)
    rows = {"input": x, "counterfactual": x * torch.tensor([-1, -1, 1]), "correct": y}
    return rows | {"incorrect": 1 - y, "noun": torch.arange(count) // each}


@pytest.mark.parametrize("form", ["column", "labels", "function", "shuffled", "split"])
def test_a_ranking_has_the_t_interval_of_its_groups(form):
    rows, groups = task(0, 12, 6), {"labels": np.arange(72) // 6, "split": None}.get(form, "noun")
    data = [{key: part[n : n + 7] for key, part in rows.items()} for n in range(0, 72, 7)]
    if form == "function":
        groups = lambda row: row["noun"]  # noqa: E731
    elif form == "shuffled":
        examples = [{key: part[n] for key, part in rows.items()} for n in range(72)]
        order = torch.Generator().manual_seed(0)
        data = torch.utils.data.DataLoader(examples, 7, shuffle=True, generator=order)
    elif form == "split":
        parts = cl.Subroutine.split(rows, groups=np.arange(72) // 6, batch_size=7)
        data = parts.train + parts.validation + parts.test
    ranking = cl.rank_units(network(), data, granularity="neuron", groups=groups, **QUIET)
    x = rows["input"][:, 0].double()
    means = ((x.relu() - (-x).relu()) * 2 * x.sign()).view(12, 6).mean(1)
    expected = stats.t.interval(0.95, 11, means.mean(), stats.sem(means))
    found = ranking.to_frame().query("unit == 0").iloc[0]
    assert (found["low"], found["high"]) == pytest.approx(expected, 1e-4)
    assert "72 examples in 12 groups" in ranking.explanation


def verdict(subroutines, **options):
    return cl.structural_test(network(), subroutines, method="attribution", **options, **QUIET)


def test_a_verdict_counts_groups_and_says_how_many_would_settle_it():
    def split(nouns):
        return {
            n: cl.Subroutine.split(task(r, nouns, 20), groups="noun") for r, n in enumerate("ab")
        }

    few = verdict(split(10))
    assert few.verdict == "specific"
    assert "about 18 groups of test examples would settle it, where there are 6" in str(few)
    assert "Tested on 120 examples in 6 groups of a" in str(few)
    assert verdict(split(50)).verdict == "modular"


def test_groups_reach_sets_that_were_split_by_hand():
    subroutines = {n: cl.Subroutine(*[[task(r, 6, 20)]] * 3) for r, n in enumerate("ab")}
    assert verdict(subroutines).verdict == "modular"
    for groups in ("noun", dict.fromkeys("ab", np.arange(120) // 20)):
        assert verdict(subroutines, groups=groups).verdict == "specific"


def test_repeats_are_no_evidence():
    repeated = [{key: torch.cat([x] * 100) for key, x in task(r, 2, 2).items()} for r in (0, 1)]
    found = verdict(
        {n: cl.Subroutine(*[[rows]] * 3) for n, rows in zip("ab", repeated, strict=True)}
    )
    assert (found.verdict, "4 distinct examples are too few" in str(found)) == (
        "inconclusive",
        True,
    )
    assert found.to_frame()["low"][0] == pytest.approx(0.025**0.25)


def test_a_curve_leaves_out_the_examples_that_its_ranking_saw(tmp_path):
    model, seen, new = network(), task(0, 5, 4), task(0, 9, 4)
    new["input"][:, 2] += 1
    cl.rank_units(model, [seen], granularity="neuron", **QUIET).save(tmp_path)
    ranking = cl.load(tmp_path)
    clean, mixed = (
        cl.faithfulness(model, ranking, d, groups="noun", **QUIET) for d in ([new], [seen, new])
    )
    assert mixed.to_frame().equals(clean.to_frame())
    assert "36 examples in 9 groups, without 20 that the ranking had seen" in mixed.explanation
    with pytest.raises(ValueError, match="these very examples"):
        cl.faithfulness(model, ranking, [seen], **QUIET)


@pytest.mark.parametrize("form", [list, np.array, "tokens"])
def test_a_split_keeps_twins_together_in_every_form(form):
    texts = [f"{noun}{s}" for noun in range(20) for s in ("", "s")]
    twins = [texts[n ^ 1] for n in range(40)]
    if form == "tokens":
        ids = torch.arange(40)[:, None]
        rows = {
            "text": texts,
            "counterfactual": twins,
            "input_ids": ids,
            "attention_mask": ids * 0 + 1,
        }
    else:
        rows = {"text": form(texts), "counterfactual": twins}
    split = cl.Subroutine.split(rows)
    trained = {twin for batch in split.train for twin in batch["counterfactual"]}
    assert trained.isdisjoint(text for batch in split.test for text in batch["text"])


@pytest.mark.parametrize("seed", range(6))
def test_a_large_group_does_not_overturn_the_shares(seed):
    split = cl.Subroutine.split(torch.arange(40), groups=[99] * 24 + list(range(16)), seed=seed)
    assert [sum(map(len, part)) for part in vars(split).values()] == [24, 8, 8]


def test_what_a_batch_says_of_all_its_examples_does_not_hide_their_groups():
    ids = torch.arange(6)[:, None] % 3
    batch = {"input_ids": ids, "tag_names": ["a", "b"], "weight": torch.tensor(1.0)}
    assert Grouping.of(Identities().of(batch, 6)).count == 3
    assert Grouping.of(Identities("noun").of(batch | {"noun": list("xxyxxy")}, 6)).count == 2


@pytest.mark.parametrize(
    "batch",
    [
        lambda x, n: (x, x[:, 0] > 0, n),
        lambda x, n: (x, x[:, 0] > 0, "a name"),
        lambda x, n: {"x": x, "y": x[:, 0] > 0, "idx": n},
    ],
)
def test_an_index_does_not_hide_equal_examples(batch):
    repeats = batch(torch.eye(4).repeat(10, 1), torch.arange(40))
    assert Grouping.of(Identities().of(repeats, 40)).count == 4
