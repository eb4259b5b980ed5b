"""The oracles are pandas's means and SciPy's intervals."""

import itertools

import datasets
import numpy as np
import pandas
import pytest
import scipy.stats
import torch

import compolens as cl

from checks import skewed_interval, untouched

pytestmark = pytest.mark.filterwarnings("error")
TABLE = pandas.DataFrame(list(itertools.product(["$a$", "b", "c"], range(3))) * 30)
TABLE = TABLE.set_axis(["kind", "size"], axis=1).assign(x=np.random.default_rng(0).random(270))
TRAIN, TEST = cl.split_factors(TABLE, factors=["kind", "size"], held_out=2)


def right(model, rows):
    return rows["x"] < 0.8


def test_each_combination_has_its_mean_and_its_exact_interval(tmp_path):
    cl.combination_test(object(), TEST, trained_on=TRAIN, score=right).save(tmp_path)
    result = cl.load(tmp_path)
    table = result.to_frame().set_index("levels")
    for (kind, size), rows in TABLE.groupby(["kind", "size"]):
        row, count = table.loc[f"kind={kind}, size={size}"], int(right(None, rows).sum())
        expected = (count / 30, *scipy.stats.binomtest(count, 30).proportion_ci())
        assert tuple(row[["score", "low", "high"]]) == pytest.approx(expected)
        assert row["combination"] == ("unseen" if rows.index[0] in TEST.index else "seen")
    assert result.gap[0] == pytest.approx(right(None, TRAIN).mean() - right(None, TEST).mean())
    assert "No clear difference" in result.explanation
    assert "trained on" in result.explanation


def test_overfitting_is_not_blamed_on_the_combinations():
    def remembers(model, rows):
        return rows["x"].isin(model) | (rows["x"] < 0.5)

    result = cl.combination_test(set(TRAIN["x"]), TEST, trained_on=TRAIN, score=remembers)
    assert result.gap[1] > 0.2
    assert "overfitting alone" in result.explanation
    assert "combinations fare" not in result.explanation


def test_a_lookup_table_fails_on_unseen_combinations_alone():
    known, fresh = set(zip(TRAIN["kind"], TRAIN["size"], strict=True)), TRAIN[::2]

    def knows(model, rows):
        return [pair in model for pair in zip(rows["kind"], rows["size"], strict=True)]

    test = pandas.concat([TEST, fresh, TEST[:5].assign(size=9)])
    result = cl.combination_test(known, test, trained_on=TRAIN[1::2], metric=knows)
    totals = result.totals[["combination", "rows", "score"]].to_numpy().tolist()
    assert totals == [["seen", 105, 1], ["unseen", 60, 0], ["unseen level", 5, 0]]
    assert (result.gap[1] > 0.9, "trained on" in result.explanation) == (True, False)


def test_a_network_on_datasets_gets_a_loss_whose_interval_counts_groups():
    model = torch.nn.Sequential(torch.nn.Dropout())
    train, test = (
        datasets.Dataset.from_pandas(side.assign(pair=np.arange(len(side)) // 2))
        for side in (TRAIN, TEST)
    )
    options = {"factors": ["kind", "size"], "groups": "pair", "batch_size": 50}
    with untouched(model):
        result = cl.combination_test(
            model, test, trained_on=train, loss=lambda m, rows: 9 * m(rows["x"]), **options
        )
    means = 9 * TEST["x"].to_numpy().reshape(-1, 2).mean(1)
    expected = skewed_interval(means)
    assert tuple(result.totals.loc[1, ["low", "high"]]) == pytest.approx(tuple(expected), 1e-5)


@pytest.mark.parametrize(
    ("test", "options", "message"),
    [
        (TEST, {"score": lambda model, rows: 0.5}, "one number for each row"),
        (TEST, {}, "Say which rows"),
        (TEST, {"score": right, "shots": 2}, "shots= is for tasks"),
        (TEST, {"score": right, "true_codes": [[1]]}, "score= is for tables"),
        (TRAIN, {"score": right}, "No row of tasks has a new combination"),
        (TEST.assign(size=TEST["size"].where(TEST["x"] > 0.5)), {"score": right}, "no value"),
    ],
)
def test_what_cannot_be_scored_is_refused_by_name(test, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cl.combination_test(object(), test, trained_on=TRAIN, **options)


def test_a_series_in_another_order_is_matched_by_its_index():
    def by_size(model, rows):
        return right(model, rows.sort_values("x"))

    result = cl.combination_test(None, TEST, trained_on=TRAIN, score=by_size)
    assert result.scores.tolist() == right(None, TEST).tolist()
    with pytest.raises(ValueError, match="another order"):
        cl.combination_test(None, TEST.set_axis(TEST.index // 20), trained_on=TRAIN, score=by_size)


def test_a_column_that_training_lacks_is_not_filled_in():
    with pytest.raises(KeyError, match="trained_on lacks 'x'"):
        cl.combination_test(None, TEST, trained_on=TRAIN.drop(columns="x"), score=right)
