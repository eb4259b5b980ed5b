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
    rows, groups = table.to_numpy(), itertools.combinations(range(table.shape[1]), order)
    cells = [len(np.unique(rows[:, group], axis=0)) for group in groups]
    return cells, np.linalg.matrix_rank(np.eye(3)[rows].reshape(len(rows), -1))


@given(st.integers(0, 999), st.lists(st.integers(2, 3), min_size=2, max_size=3))
def test_a_split_is_refused_exactly_when_none_exists(seed, sizes):
    table, order = factorial(*sizes).sample(frac=0.75, random_state=seed), len(sizes) - 1
    whole = support(table, order)
    if any(support(table.drop(index=row), order) == whole for row in table.index):
        train, test = cl.split_factors(table, held_out=1, seed=seed)
        assert (support(train, order), len(test)) == (whole, 1)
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
    assert "the table lacks 1 more" in str(cl.split_factors(table[3:]))
    assert "lacks" not in str(cl.split_factors(table[3:], impossible={"f0": 0, "f1": 0}))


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


def passengers(seed, count=200):
    rng = np.random.default_rng(seed)
    table = pandas.DataFrame({"sex": rng.choice(["f", "m"], count), "age": rng.gamma(4, 8, count)})
    return table.assign(mass=25 * rng.normal(160, 4 + seed % 30, count).round().astype(int))


@pytest.mark.filterwarnings("ignore:Held out")
@pytest.mark.parametrize("bins", [None, 3, {"age": [0, 20, 40, np.inf], "mass": 5}])
@pytest.mark.parametrize("seed", [0, 11, 22])
def test_a_split_and_its_check_agree(seed, bins):
    table = passengers(seed)
    split = train, _ = cl.split_factors(table, bins=bins, seed=seed)
    assert (cl.check_factors(train, test=table).test_rows == "seen").sum() == len(train)
    missing = (cl.check_factors(side, bins=bins).to_frame()["missing"] for side in (train, table))
    assert next(missing).equals(next(missing))
    bare = [pandas.DataFrame(side.to_dict("list")) for side in split]  # as from a file
    for own in (bins, split.bins):
        kinds = cl.check_factors(bare[0], test=bare[1], bins=own).test_rows
        assert set(kinds) == {"new combination"}
    assert cl.check_factors(train.assign(age=train["age"] / 9), order=1).covered


def test_a_split_says_what_came_apart_with_the_combinations():
    table = factorial(3, 3).loc[[0] * 200 + [*range(9)] * 10]
    table["survived"] = table["f0"] + table["f1"] == 0
    with pytest.warns(UserWarning, match=r"rows \(76%\).*survived=True: 0% of the training rows"):
        split = cl.split_factors(table, factors=["f0", "f1"], held_out=2, seed=7)
    assert split.held_out["rows"].sum() == len(split[1])
    assert split.differences["test"][0] == split[1]["survived"].mean()
    assert "f0=0, f1=0" in str(split)


@pytest.mark.filterwarnings("ignore:.*Print the split")
@pytest.mark.parametrize("dtype", ["float32", "Float32"])
def test_the_edges_of_narrow_floats_hold_for_the_sides_as_text(dtype, tmp_path):
    values = pandas.array(np.random.default_rng(0).normal(size=120), dtype)
    split = cl.split_factors(pandas.DataFrame({"x": values, "kind": list("abc") * 40}))
    for side in split:
        side.to_csv(tmp_path / "side.csv", index=False)
        read = pandas.read_csv(tmp_path / "side.csv")
        counts = [np.histogram(t["x"].to_numpy(float), split.bins["x"])[0] for t in (side, read)]
        assert counts[0].tolist() == counts[1].tolist()
        assert counts[0].sum() == len(side)
