import itertools

import datasets
import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import compolens as cl


def factorial(*sizes):
    return pandas.DataFrame(itertools.product(*map(range, sizes))).add_prefix("f")


def support(table, order):
    groups = itertools.combinations(table, order)
    cells = [len(table[list(group)].drop_duplicates()) for group in groups]
    return cells, np.linalg.matrix_rank(pandas.get_dummies(table.astype(str)).to_numpy(float))


@given(st.integers(0, 999), st.lists(st.integers(2, 3), min_size=2, max_size=3))
def test_a_split_is_refused_exactly_when_none_exists(seed, sizes):
    table, order = factorial(*sizes).sample(frac=0.75, random_state=seed), len(sizes) - 1
    if not cl.check_factors(table, order=order).covered:
        return
    if any(support(table.drop(index=row), order) == support(table, order) for row in table.index):
        train, test = cl.split_factors(table, held_out=1, seed=seed)
        assert (support(train, order), len(test)) == (support(table, order), 1)
    else:
        with pytest.raises(ValueError, match="No such split exists"):
            cl.split_factors(table, held_out=1, seed=seed)


@pytest.mark.parametrize(("sizes", "share"), [((10, 10), 0.81), ((4, 5, 3), 0.5), ((3,) * 5, 0.9)])
def test_whole_combinations_are_held_out_and_training_passes(sizes, share):
    table = pandas.concat([factorial(*sizes)] * 2, ignore_index=True)
    options, order = {"factors": list(table), "held_out": share}, min(2, len(sizes) - 1)
    train, test = cl.split_factors(table.assign(row=table.index), **options)
    report = cl.check_factors(train, factors=list(table), order=order, test=test)
    assert (report.covered, report.connected, set(report.test_rows)) == (
        True,
        True,
        {"new combination"},
    )
    assert sorted([*train["row"], *test["row"]]) == list(table.index)
    assert len(test) == 2 * round(share * len(table) / 2)
    shuffled = table.sample(frac=1, random_state=0)
    assert set(cl.split_factors(shuffled, **options)[1].index) == set(test.index)
    assert set(cl.split_factors(table, seed=1, **options)[1].index) != set(test.index)
    data = datasets.Dataset.from_pandas(shuffled.assign(row=shuffled.index))
    assert set(cl.split_factors(data, **options)[1]["row"]) == set(test.index)


def test_a_refusal_gives_its_reason():
    table = factorial(3, 3, 3)
    with pytest.raises(ValueError, match="Pass order=1"):
        cl.split_factors(table, factors=["f0", "f1"], order=2)
    with pytest.raises(ValueError, match="The most was"):
        cl.split_factors(table, held_out=0.8)
    with pytest.raises(ValueError, match="f0=0 with f1=0"):
        cl.split_factors(table[3:])
    assert len(cl.split_factors(table[3:], impossible={"f0": 0, "f1": 0})[1]) == 5


def test_a_row_that_may_be_of_a_held_out_combination_is_refused():
    table = factorial(3, 3, 3).assign(text="a sentence")
    options = {"factors": ["f0", "f1", "f2"]}
    for row in ({"f0": 1, "f2": 1}, {"text": "another"}):
        partly = pandas.concat([table, pandas.DataFrame([row])], ignore_index=True)
        for kind in (partly, datasets.Dataset.from_pandas(partly)):
            with pytest.raises(ValueError, match="Row 27 has no value for 'f"):
                cl.split_factors(kind, **options)
    with_empty_row = cl.split_factors(table.reindex(range(28)), **options)
    assert with_empty_row[1].index.equals(cl.split_factors(table, **options)[1].index)


@pytest.mark.parametrize("call", [cl.check_factors, cl.split_factors])
def test_bins_need_a_column_to_cut(call):
    table = factorial(3, 90) / [1, 7]
    call(table, bins=3)
    with pytest.raises(ValueError, match="bins=3 has no effect"):
        call(table, bins=3, categorical=["f1"])
