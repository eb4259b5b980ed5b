import io
import itertools

import datasets
import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import LinearConstraint, milp

import compolens as cl

LEVELS = {"colour": ["red", "green", "blue"], "shape": ["cube", "ball", "cone", "ring"]}
LEVELS |= {"size": [1, 2, 3, 4]}
FULL = pandas.DataFrame(itertools.product(*LEVELS.values()), columns=list(LEVELS))


def combinations(table, order):
    rows = ([(k, v) for k, v in row.items() if pandas.notna(v)] for row in table.to_dict("records"))
    return {found for row in rows for found in itertools.combinations(row, order)}


def sampled(seed, sizes, count):
    rng = np.random.default_rng(seed)
    columns = {
        f"f{n}": (rng.integers(size, size=count), range(size)) for n, size in enumerate(sizes)
    }
    return pandas.DataFrame({k: pandas.Categorical.from_codes(*v) for k, v in columns.items()})


def every_row(sizes):
    rows = itertools.product(*map(range, sizes))
    return pandas.DataFrame(rows, columns=[f"f{n}" for n in range(len(sizes))])


@given(st.integers(0, 999), st.lists(st.integers(2, 3), min_size=3, max_size=4), st.integers(1, 3))
def test_missing_and_repair_agree_with_brute_force(seed, sizes, order):
    rng, table, possible = np.random.default_rng(seed), sampled(seed, sizes, 9), every_row(sizes)
    rules = [
        {f"f{n}": int(rng.integers(sizes[n])) for n in rng.permutation(len(sizes))[:2]}
        for _ in range(seed % 4)
    ]
    for rule in rules:
        table, possible = (
            t[(t[list(rule)] != pandas.Series(rule)).any(axis=1)] for t in (table, possible)
        )
    if table.empty:
        return
    table = table.mask((rng.random(table.shape) < 0.1) & (np.arange(len(table)) > 0)[:, None])
    report = cl.check_factors(table, order=order, impossible=rules)
    expected = combinations(possible, order) - combinations(table, order)
    assert (combinations(report.missing, order), report.covered) == (expected, not expected)
    assert len(report.missing) == len(expected)
    assert combinations(report.repair, order) >= expected
    assert combinations(report.repair, len(sizes)) <= combinations(possible, len(sizes))
    whole = pandas.get_dummies(table.dropna()).to_numpy(float)
    assert report.connected == (np.linalg.matrix_rank(whole) == sum(sizes) - len(sizes) + 1)


@pytest.mark.parametrize(
    ("sizes", "order"), [((5, 6), 2), ((3, 3, 3, 3), 2), ((4, 3, 3, 2), 2), ((2,) * 5, 3)]
)
@pytest.mark.parametrize("seed", range(2))
def test_the_repair_is_as_short_as_that_of_an_integer_program(sizes, order, seed):
    report = cl.check_factors(sampled(seed, sizes, 5), order=order)
    rows = every_row(sizes).to_dict("records")
    rows = [set(itertools.combinations(row.items(), order)) for row in rows]
    holds = [[cell in row for row in rows] for cell in combinations(report.missing, order)]
    best = milp(np.ones(len(rows)), integrality=1, constraints=LinearConstraint(holds, 1))
    assert len(report.repair) == round(best.fun)


def test_ties_are_told_from_each_other_and_from_a_mere_gap():
    table = pandas.concat([FULL] * 20, ignore_index=True)
    table["round"] = table["shape"].isin(["ball", "ring"]).astype(int)
    table["weight"] = 2.5 * table["size"]
    table["tint"] = table["colour"].where(table.index % 47 > 0, "red")
    table["shelf"] = table["round"] * 2 + (table.index // 48) % 2
    table.loc[:4, "round":] = None
    found = cl.check_factors(table.query("colour != 'red' or size != 1")).confounded
    assert sorted(found[["first", "second", "tie"]].to_numpy().tolist()) == [
        ["colour", "tint", "nearly"],
        ["shape", "round", "determines"],
        ["shape", "shelf", "separate groups"],
        ["shelf", "round", "determines"],
        ["size", "weight", "same"],
    ]
    assert cl.check_factors(FULL).confounded.empty


def test_thin_cells_and_the_kinds_of_test_rows(tmp_path):
    train = FULL.query("colour != 'red' or shape != 'cube'").drop(index=5)
    test = FULL.loc[[47, 5, 0, 46, 45]].assign(size=[4, 2, 1, 9, None])
    cl.check_factors(train, test=test, thin=3).save(tmp_path / "report")
    report = cl.FactorReport.load(tmp_path / "report")
    kinds = ["seen", "new combination", "new combination", "unseen level", "incomplete"]
    assert report.test_rows.tolist() == kinds
    assert report.unseen_levels.to_numpy().tolist() == [["size", "9.0", 1]]
    counts = [train.groupby(list(pair)).size() for pair in itertools.combinations(LEVELS, 2)]
    assert len(report.thin) == sum((count < 3).sum() for count in counts)
    assert report.repair[["colour", "shape"]].to_numpy().tolist() == [["red", "cube"]]
    assert "colour=red with shape=cube" in str(report)
    assert cl.check_factors(train, impossible=report.missing).covered


def test_any_kind_of_column_is_repaired_with_its_own_values():
    rng = np.random.default_rng(0)
    x = rng.random(400)
    table = pandas.DataFrame({"x": x, 7: pandas.cut(x, 3), "flag": x > 0.5, "$text$": "$^"})
    table["day"] = pandas.to_datetime((x * 3).astype(int), unit="D")
    report = cl.check_factors(table)
    assert (report.covered, report.repair.dtypes.to_dict()) == (False, table.dtypes.to_dict())
    assert "'x' were cut into ranges" in report.explanation
    rest = table.columns[1:]
    assert cl.check_factors(pandas.concat([table, report.repair]), factors=rest).covered
    (ax := report.plot()).figure.draw_without_rendering()
    assert "flag: True" in [label.get_text() for label in ax.get_xticklabels()]


def test_a_dataset_gives_what_its_table_gives():
    table = FULL.iloc[4:]
    data = datasets.Dataset.from_pandas(table).class_encode_column("shape").shuffle(0)
    missing = cl.check_factors(data, factors=list(LEVELS)).missing
    assert combinations(missing, 2) == combinations(cl.check_factors(table).missing, 2) != set()


CLEAN = pandas.DataFrame({"kind": ["a", "b"] * 300, "x": np.linspace(0, 1, 600).round(4)})
MISREAD = {
    "'x' holds numbers as text.*'\\?'": CLEAN.to_csv(index=False).replace("0.0167", "?"),
    "'x' holds numbers as text.*decimal=','": CLEAN.assign(
        x=CLEAN["x"].astype(str).str.replace(".", ",")
    ).to_csv(index=False),
    "units, as in '0.0 mm'": CLEAN.assign(x=CLEAN["x"].astype(str) + " mm").to_csv(index=False),
    "'Total'": CLEAN.iloc[:, ::-1].to_csv(index=False) + "Total,c\n",
    "sep=';'": CLEAN.to_csv(index=False, sep=";"),
    "skiprows=": "My table,\n" + CLEAN.to_csv(index=False),
    "index_col=0": CLEAN.to_csv(),
    "repeats the header": CLEAN.to_csv(index=False) * 2,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("check", [cl.check_factors, cl.check_latent_support])
@pytest.mark.parametrize("message", MISREAD)
def test_a_misread_file_is_named_with_its_cause(check, message):
    with pytest.raises((ValueError, UserWarning), match=message):
        check(pandas.read_csv(io.StringIO(MISREAD[message])))


def test_spaces_and_empty_rows_change_nothing_and_letter_case_is_pointed_out():
    table = FULL.iloc[4:]
    lines = table.to_csv(index=False).replace("green", "green ", 3).replace("\n", ",\n") + ",,,\n"
    assert str(cl.check_factors(pandas.read_csv(io.StringIO(lines)))) == str(
        cl.check_factors(table)
    )
    with pytest.raises(ValueError, match="'red', 'Red'"):
        cl.check_factors(table.assign(colour=[*table["colour"][:-1], "Red"]))


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (FULL.to_numpy(), {}, "must be a DataFrame"),
        (FULL, {"factors": ["color"]}, "Nearest names: 'colour'"),
        (FULL, {"order": 4}, "the table has 3"),
        (FULL, {"impossible": [{"colour": "red", "size": [1, 2]}]}, "8 rows have"),
        (FULL, {"impossible": [{"colour": "pink"}]}, "the level 'pink'"),
        (FULL, {"test": FULL.astype(str)}, "numbers in one place and text"),
        (pandas.DataFrame({"id": [f"n{n}" for n in range(99)], "a": 1}), {}, "like an id"),
        (sampled(0, [200] * 3, 9), {"order": 3}, "the limit is"),
    ],
)
def test_bad_input_is_refused_by_name(table, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cl.check_factors(table, **options)


@pytest.mark.parametrize("gaps", [0, 5])
@pytest.mark.parametrize("shuffled", [False, True])
def test_check_support_knows_factors_in_one_hot_form(gaps, shuffled):
    table = FULL.astype(str)
    table.iloc[: 7 * gaps : 7, 0] = None
    codes = (
        pandas.get_dummies(table).sample(frac=1, axis=1, random_state=0)
        if shuffled
        else pandas.get_dummies(table)
    )
    with pytest.raises(ValueError, match=r"3 factors in one-hot form.*check_factors"):
        cl.check_support(codes)
    assert "To repair" in cl.check_support(codes, as_modules=True).explanation
    with pytest.warns(UserWarning, match="one-hot form.*check_factors"):
        cl.check_latent_support(codes, progress=False)


@pytest.mark.filterwarnings("error")
def test_check_latent_support_points_out_tied_factors():
    table = FULL.assign(colour=FULL["shape"].map({"cube": "red"}).fillna("blue"))
    with pytest.warns(UserWarning, match="'colour' is a function of 'shape'.*check_factors"):
        assert "check_factors" in cl.check_latent_support(table, progress=False).explanation
    assert "check_factors" not in cl.check_latent_support(FULL, progress=False).explanation
    ring = np.eye(6) + np.roll(np.eye(6), 1, 1)
    assert "To repair" in cl.check_support(ring).explanation


@pytest.mark.parametrize(
    "dtype", [object, "string", "category", pandas.ArrowDtype(pyarrow.large_string())]
)
def test_spaces_are_dropped_from_every_kind_of_text(dtype):
    clean = FULL.iloc[4:, :2]
    table = clean.assign(colour=clean["colour"].mask(clean.index % 2 == 0, " " + clean["colour"]))
    table = table.astype(dtype)
    assert str(cl.check_factors(table, test=table)) == str(cl.check_factors(clean, test=clean))
    spaced, plain = (cl.check_latent_support(t, test=clean, progress=False) for t in (table, clean))
    assert spaced.explanation == plain.explanation


def test_measurements_are_cut_and_classes_and_steps_are_not(tmp_path):
    def levels(values, **options):
        cl.check_factors(pandas.DataFrame({"x": values}), order=1, **options).save(tmp_path)
        return cl.load(tmp_path).to_frame()["combinations"][0]

    bell = np.random.default_rng(0).normal(0, 6, 340).round().astype(int)
    classes, steps = bell - bell.min(), np.repeat(np.arange(0, 360, 9), 3)
    assert [levels(4000 + 25 * bell), levels(classes), levels(steps)] == [4, len(set(bell)), 40]
    assert [levels(steps, bins={"x": 5}), levels(steps, bins=[0, 9, 18, np.inf])] == [5, 3]
    table, edges = pandas.DataFrame({"x": steps}), [0, 90, 100, 351]
    thin = cl.check_factors(table, order=1, bins=edges, thin=999).thin
    assert thin["rows"].tolist() == np.histogram(steps, edges)[0].tolist()
    with pytest.raises(ValueError, match="from 0 to 351, beyond its edges"):
        levels(steps, bins=[0, 90, 180])
    assert cl.check_factors(CLEAN, test=CLEAN[-1:].assign(x=5)).test_rows[0] == "unseen level"
