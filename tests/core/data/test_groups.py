"""Examples that are not independent count once. The oracle is the same call on group means."""

import numpy as np
import pytest
import torch
from torch import nn

import compolens as cl
from compolens.core.data.batches import digest
from compolens.core.data.groups import Grouping, Identities, carrying, some_rows
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import SINGLE_PROCESS
from compolens.hosts.adapters.detect import host_of
from compolens.stats.estimate import Sample
from compolens.subnetworks.structural.data.held_out import held_out

from checks import skewed_interval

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
def test_a_ranking_has_the_interval_of_its_groups(form):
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
    expected = skewed_interval(means.numpy())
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


def others(rows):
    """The same task on other inputs and nouns."""
    return rows | {k: rows[k] * 2 for k in ("input", "counterfactual")} | {"noun": ~rows["noun"]}


def by_hand(test):
    return cl.Subroutine([others(test)], [others(test)], [test])


def test_groups_reach_sets_that_were_split_by_hand():
    subroutines = {n: by_hand(task(r, 6, 20)) for r, n in enumerate("ab")}
    assert verdict(subroutines).verdict == "modular"
    for groups in ("noun", dict.fromkeys("ab", np.arange(120) // 20)):
        assert verdict(subroutines, groups=groups).verdict == "specific"


def test_repeats_are_no_evidence():
    repeated = [{key: torch.cat([x] * 100) for key, x in task(r, 2, 2).items()} for r in (0, 1)]
    found = verdict(dict(zip("ab", map(by_hand, repeated), strict=True)))
    assert (found.verdict, "4 distinct examples are too few" in str(found)) == (
        "inconclusive",
        True,
    )
    assert found.to_frame()["low"][0] == pytest.approx(0.025**0.25)


def joined(*parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


@pytest.mark.parametrize("leak", ["input", "twin", "group", "validation", "labels"])
def test_a_verdict_leaves_out_the_test_examples_that_were_seen(leak):
    clean, mixed = {}, {}
    for route, name in enumerate("ab"):
        clean[name] = by_hand(test := task(route, 10, 4))
        seen = {key: x[:7] for key, x in others(test).items()}
        seen["correct"], seen["incorrect"] = seen["incorrect"], seen["correct"]  # it would show
        if leak == "twin":
            seen["input"], seen["counterfactual"] = seen["counterfactual"], seen["input"] * 5
        elif leak == "group":
            seen["input"], seen["counterfactual"] = seen["input"] * 5, seen["counterfactual"] * 5
        train = others(others(test)) if leak == "validation" else others(test)
        mixed[name] = cl.Subroutine([train], [others(test)], [seen, joined(seen, test)])
        clean[name] = cl.Subroutine([train], [others(test)], [test])
    labels = np.arange(40) // 4
    groups = [{"group": "noun"}.get(leak)] * 2
    if leak == "labels":
        groups = [dict.fromkeys("ab", own) for own in (labels, [*[99] * 14, *labels])]
    expected, found = (verdict(s, groups=g) for s, g in zip((clean, mixed), groups, strict=True))
    assert found.to_frame().equals(expected.to_frame())
    assert ("14 of a; 14 of b" in str(found), "left out" in str(expected)) == (True, False)


def test_a_test_set_that_was_all_seen_is_refused():
    with pytest.raises(ValueError, match="Each test example of 'a' has its input"):
        verdict({n: cl.Subroutine(*[[task(r, 6, 20)]] * 3) for r, n in enumerate("ab")})


HOST = host_of(torch.nn.Identity())


def test_equal_targets_and_unread_columns_make_no_copy():
    targets = torch.rand(40, 3)
    for form in (lambda x: (x, targets), lambda x: {"input": x, "y": targets}):
        train, test = ([form(torch.rand(40, 3))] for _ in range(2))
        assert held_out(HOST, "a", test, [Batches(train)], None, SINGLE_PROCESS).left_out == 0


def test_a_copy_is_left_out_whatever_the_form_of_its_batch():
    x, y = torch.rand(60, 3), torch.arange(60) % 2
    test = {"input": x[20:].double(), "noise": torch.rand(40, 2), "mask": torch.ones(40, 3)}
    for train in (
        {"input": x[:30], "noise": torch.rand(30, 2), "mask": x[:30] ** 0},
        (x[:30], y[:30]),
    ):
        found = held_out(HOST, "a", [test], [Batches([train])], None, SINGLE_PROCESS)
        assert found.batches[0]["input"].equal(test["input"][10:])


def test_a_second_argument_of_the_model_tells_examples_apart():
    host, scenes, y = host_of(torch.nn.Bilinear(3, 2, 1)), torch.rand(20, 3), torch.zeros(20)
    old, new = torch.rand(2, 20, 2)
    new[:5] = old[:5]
    train, test = ([(scenes, questions, y)] for questions in (old, new))
    assert held_out(host, "a", test, [Batches(train)], None, SINGLE_PROCESS).left_out == 5


def test_two_inputs_of_a_tuple_make_one_example():
    a, b = torch.cartesian_prod(torch.arange(8), torch.arange(8)).T
    train, test = ([(a[rows], b[rows], (a + b)[rows])] for rows in (a <= b, a >= b))
    assert held_out(HOST, "a", test, [Batches(train)], None, SINGLE_PROCESS).left_out == 8


def test_one_twin_for_all_prompts_is_no_overlap():
    def blank(rows):
        return [rows | {"counterfactual": 0 * rows["input"]}]

    tests = {name: task(route, 10, 4) for route, name in enumerate("ab")}
    sets = {n: cl.Subroutine(*map(blank, (others(t), others(t), t))) for n, t in tests.items()}
    assert "Tested on 40 examples of a" in str(verdict(sets))


@pytest.mark.parametrize("options", [{"method": "attribution"}, {"steps": 4}])
def test_looking_for_overlap_takes_no_batch_from_a_stream(options):
    class Once:
        def __init__(self, batches):
            self.left = iter(batches)

        def __iter__(self):
            return self.left

    def run(form):
        sets = {}
        for route, name in enumerate("ab"):
            train = [others(task(route, 5, size)) for size in range(1, 9)]
            sets[name] = cl.Subroutine(form(train), form(train[:2]), form([task(route, 10, 4)]))
        return cl.structural_test(network(), sets, seeds=1, **options, **QUIET)

    again = run(lambda batches: torch.utils.data.DataLoader(batches, None))
    assert run(Once).to_frame().equals(again.to_frame())


@pytest.mark.parametrize("form", [tuple, list, dict, "tensor", "text"])
def test_some_rows_of_a_batch_keep_its_form_and_its_groups(form):
    def batch(rows):
        x, words = torch.tensor(rows)[:, None], [f"w{row}" for row in rows]
        parts = {"x": x, "words": words, "twin": {"x": -x}, "name": "a"}
        own = {"tensor": x, "text": words, dict: parts}.get(form)
        return carrying(form(parts.values()) if own is None else own, words)

    found, expected = some_rows(batch([0, 1, 2]), [0, 2], 3), batch([0, 2])
    assert (type(found), digest(found)) == (type(expected), digest(expected))
    assert Identities().labels(found, 2) == ["w0", "w2"]


def test_a_curve_leaves_out_the_examples_that_its_ranking_saw(tmp_path):
    model, seen, new = network(), task(0, 5, 4), task(0, 9, 4)
    new["input"][:, 2] += 1
    new["noun"] += 5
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
