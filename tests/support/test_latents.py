import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import compolens as cl
from compolens.tasks import sprites


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).random(shape)


@pytest.mark.parametrize("support", sprites.SUPPORTS)
def test_of_the_papers_supports_only_the_gap_fails(support):
    latents = sprites.sample(support, 5000, torch.Generator().manual_seed(0))
    result = cl.check_latent_support(latents)
    assert result.compositional == (support != "gap")
    assert "whole box" in result.explanation
    if support == "gap":
        (gap,) = result.to_frame().itertuples()
        assert (gap.component, gap.dimension) == ("0", "0")
        assert (gap.low, gap.high, gap.share) == pytest.approx((0.14, 0.46, 0.4), abs=0.015)


@given(st.integers(1, 3), st.integers(0, 10**6))
def test_a_hole_of_the_stated_size_is_found_and_is_truly_empty(dimensions, seed):
    latents, rng = uniform(4000, 1, dimensions, seed=seed), np.random.default_rng(seed)
    whole = cl.check_latent_support(latents)
    assert whole.compositional
    width = 1.1 * whole.resolution["width"].iloc[-1]
    corner = rng.uniform(0, 1 - width, dimensions)
    latents = latents[~((latents > corner) & (latents < corner + width)).all((1, 2))]
    table = cl.check_latent_support(latents).to_frame()
    assert len(table)
    for _, sides in table.groupby("gap"):
        values = latents[:, 0, sides["dimension"].astype(int)]
        assert not ((values > [*sides["low"]]) & (values < [*sides["high"]])).all(1).any()
        assert sides["share"].iloc[0] == pytest.approx((sides.high - sides.low).prod(), abs=0.02)


@pytest.mark.parametrize("draw", ["normal", "lognormal", "poisson", "uniform"])
@pytest.mark.parametrize("tests", [100, 20_000])
def test_a_test_of_the_same_distribution_raises_no_alarm(draw, tests):
    options = {"lam": 300} if draw == "poisson" else {}
    values = getattr(np.random.default_rng(0), draw)(size=(3000 + tests, 3, 2), **options)
    assert cl.check_latent_support(values[:3000], test=values[3000:]).compositional


def test_dimensions_count_jointly_within_a_component_and_not_between():
    x, y = uniform(2, 5000)
    table = pandas.DataFrame({"x": x, "y": (x + 0.2 * y) % 1, "size": y})[["x", "y"]]
    assert cl.check_latent_support(table).compositional
    joint = cl.check_latent_support(table, components={"place": ["x", "y"]})
    assert (joint.to_frame().groupby("gap").size() == 2).all()
    assert 0.6 < joint.uncovered["place"] < 0.8


def test_a_gap_that_shows_in_no_pair_of_dimensions():
    latents = uniform(20_000, 1, 3)
    table = cl.check_latent_support(latents[(latents > 0.5).sum((1, 2)) % 2 == 0]).to_frame()
    assert list(table.groupby("gap").size())[:4] == [3] * 4


def test_only_the_test_tells_what_lies_beyond_the_sample():
    train, test = uniform(3000, 2, 2), uniform(500, 2, 2, seed=1)
    train[:, 1, 0] *= 0.7
    assert cl.check_latent_support(train).compositional
    (gap,) = cl.check_latent_support(train, test=test).to_frame().itertuples()
    assert (gap.component, gap.dimension, gap.interval[-1]) == ("1", "0", "]")
    assert gap.share == (test[:, 1, 0] > train[:, 1, 0].max()).mean()
    assert cl.check_latent_support(test.repeat(4, 0), test=test * 1e-4 + 0.5).compositional
    assert not cl.check_latent_support(train, test=0 * test + 2).compositional
    train[:, 0] = 0.5
    assert cl.check_latent_support(train, test=test).uncovered["0"] == 1


def test_levels_are_compared_as_sets(tmp_path):
    rows = [("$a$", True), ("$a$", False), ("<b>", True)]
    table, both = pandas.DataFrame(rows, columns=["shape", "filled"]), ["shape", "filled"]
    assert cl.check_latent_support(table).compositional
    result = cl.check_latent_support(table, components={"sprite": both})
    assert list(result.to_frame()["interval"]) == ["{<b>}", "{False}"]
    assert "<b>" not in result._repr_html_()
    assert cl.check_latent_support(table, test=table, components={"s": both}).compositional
    unseen = cl.check_latent_support(table[:2], test=table[both[::-1]]).to_frame()
    assert unseen[["component", "interval"]].to_numpy().tolist() == [["shape", "{<b>}"]]
    declared = table.astype({"shape": pandas.CategoricalDtype(["$a$", "<b>", "c"])})
    assert list(cl.check_latent_support(declared).to_frame()["interval"]) == ["{c}"]

    result.save(tmp_path)
    loaded = cl.LatentSupport.load(tmp_path)
    assert (str(loaded), loaded.uncovered) == (str(result), result.uncovered)
    settings = {"test": False, "components": {"sprite": both}, "categorical": [], "seed": 0}
    assert loaded.settings == settings
    for ax in (loaded.plot(), loaded.plot(gap=0)):
        ax.figure.canvas.draw()
        assert ax.has_data()


def test_a_range_can_lack_a_level():
    x = uniform(3000)
    table = pandas.DataFrame({"x": x, "kind": np.where((x > 0.5) & (x * 1e4 % 2 > 1), "a", "b")})
    found = cl.check_latent_support(table, components={"c": ["x", "kind"]}).to_frame()
    assert (found["interval"][1], found["high"][0]) == ("{a}", pytest.approx(0.5, abs=0.01))


def test_whole_numbers_need_no_values_between_and_other_grids_must_be_named():
    steps = np.random.default_rng(0).integers(40, size=(20_000, 2, 1))
    assert cl.check_latent_support(steps).compositional
    (gap,) = cl.check_latent_support(steps[steps[:, 1, 0] != 7]).to_frame().itertuples()
    assert (gap.component, gap.interval) == ("1", "(6, 8)")
    for few in (steps / 7, steps * 15):
        with pytest.raises(ValueError, match="name it in categorical="):
            cl.check_latent_support(few)
        assert cl.check_latent_support(few, test=few).compositional
    assert cl.check_latent_support(steps / 7, categorical=[(0, 0), (1, 0)]).compositional


def test_a_row_of_totals_is_refused():
    table = pandas.DataFrame({"shape": ["cube", "ball"] * 200, "x": np.linspace(0, 1, 400)})
    summed = pandas.concat([table, pandas.DataFrame({"shape": ["Total"], "x": [200.0]})])
    for latents, test in ((summed, None), (table, summed)):
        with pytest.raises(ValueError, match="it is a total"):
            cl.check_latent_support(latents, test=test)


def test_what_was_not_judged_is_said():
    assert "only 3 dimensions at a time" in str(cl.check_latent_support(uniform(3000, 1, 10)))


TABLE = pandas.DataFrame(uniform(300, 2), columns=["x", "y"])


@pytest.mark.parametrize(
    ("latents", "options", "message"),
    [
        (TABLE.mask(TABLE > 0.99), {}, r"NaN in row \d+, column '[xy]'"),
        (np.full((9, 2, 2), np.nan), {}, "NaN or infinity in row 0"),
        (TABLE.assign(y=np.inf), {}, "'y' has NaN or infinity"),
        (TABLE.assign(y=0.5), {}, "'y' is constant"),
        ([[[1, 2], [3]], [[1, 2], [3]]], {}, "ragged"),
        (np.zeros(5), {}, r"not \[sample, component, dimension\]"),
        (uniform(9, 1, 33), {}, "the limit is 32"),
        (TABLE[:20], {}, "too few"),
        (TABLE, {"test": TABLE[["x"]]}, "only one of them has 'y'"),
        (TABLE, {"test": TABLE.assign(x="a")}, "numbers in only one"),
        (TABLE, {"components": {"c": ["x", "z"]}}, "must name factors among"),
        (TABLE, {"categorical": "z"}, r"categorical has \['z'\]"),
    ],
)
def test_bad_latents_are_refused(latents, options, message):
    with pytest.raises(ValueError, match=message):
        cl.check_latent_support(latents, **options)


def test_a_test_set_that_lies_wholly_in_a_gap_is_100_percent():
    train = pandas.DataFrame({"a": [False, False, True], "b": [False, True, False]})
    test = pandas.DataFrame({"a": [True], "b": [True]})
    result = cl.check_latent_support(train, test=test, components={"both": ["a", "b"]})
    assert ": 100% of the test." in result.explanation


@pytest.mark.parametrize("dimensions", [1, 2, 3])
def test_thin_tails_are_no_gaps_but_a_hole_in_the_middle_is(dimensions):
    latents, test = np.random.default_rng(0).normal(size=(2, 5000, 2, dimensions))
    with pytest.raises(ValueError, match="thin out"):
        cl.check_latent_support(latents, progress=False)
    assert cl.check_latent_support(latents, test=test, progress=False).compositional
    for low, high in ((-0.4, 0.4), (0.7, 1.6)):
        holed = latents[(latents[:, 0, 0] < low) | (latents[:, 0, 0] > high)]
        gaps = cl.check_latent_support(holed, progress=False).to_frame()
        assert gaps[["low", "high"]].iloc[0].tolist() == pytest.approx([low, high], abs=0.02)
        assert set(gaps["component"]) == {"0"}
