import numpy as np
import pytest
import verdict_simulation as simulation
from scipy import stats

from compolens.stats.estimate import Sample, ends, skew_of, t_half_width


@pytest.mark.parametrize(("right", "count"), [(150, 200), (1, 5), (24, 24), (0, 9), (990, 1000)])
def test_over_examples_an_interval_is_clopper_and_pearsons(right, count):
    found = Sample(1.0 * (np.arange(count) < right)[None]).mean().as_score()
    expected = stats.binomtest(right, count).proportion_ci(method="exact")
    assert list(found.values()) == pytest.approx([right / count, *expected], abs=1e-9)


def test_over_seeds_an_interval_is_students():
    means = np.array([0.5, 0.6, 0.65])
    found = Sample(np.repeat(means[:, None], 100_000, 1)).mean()
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert (found.lower(), found.upper()) == pytest.approx(tuple(expected), abs=1e-4)


def test_a_difference_is_paired_by_example():
    first = 1.0 * (np.arange(400) < 200)[None]
    paired = Sample(first, "test").mean() - Sample(first.copy(), "test").mean()
    apart = Sample(first, "test").mean() - Sample(first, "another test").mean()
    assert paired.upper() == pytest.approx(stats.binomtest(0, 400).proportion_ci().high)
    assert apart.upper() == pytest.approx(1.96 * np.sqrt(2 * 0.25 / 400), rel=0.05)


@pytest.mark.parametrize(("examples", "seeds"), [(20, 1), (30, 2), (200, 3)])
def test_the_interval_of_a_ratio_of_fractional_scores_covers_the_truth(examples, seeds):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        shift = rng.normal(0, 0.05 * (seeds > 1), (seeds, 1))
        top = Sample(rng.beta(2, 6, (seeds, examples)) * 0.8 + 0.2 + shift, seeds="top")
        ratio = top.mean() / Sample(rng.beta(8, 2, (1, examples))).mean()
        covered.append(ratio.lower() <= 0.4 / 0.8 <= ratio.upper())
    assert np.mean(covered) > 0.94


@pytest.mark.parametrize("correlation", [0.2, 0.5])
def test_the_interval_of_a_skewed_effect_in_ten_groups_covers_the_truth(correlation):
    rng, groups, covered = np.random.default_rng(1), np.arange(300) // 30, []
    for shares in rng.beta(*np.array([0.2, 0.8]) * (1 / correlation - 1), (1000, 10)):
        values = 1.0 * (rng.random(300) < shares[groups])
        found = ends(values.mean(), t_half_width(values, groups=groups), skew_of(values, groups))
        covered.append(found["low"] <= 0.2 <= found["high"])
    assert np.mean(covered) >= 0.945


@pytest.mark.parametrize("examples", simulation.EXAMPLES)
@pytest.mark.parametrize("seeds", simulation.SEEDS)
def test_at_the_margin_a_false_verdict_comes_at_most_one_time_in_twenty(seeds, examples):
    worlds = [(0.0, True), (0.1, True)]  # all variation lies in the examples, or much in the seeds
    assert simulation.false_modular(seeds, examples, 200, worlds) <= 0.05
    assert simulation.false_reliance(seeds, examples, 400, worlds) <= 0.05


@pytest.mark.parametrize("correlation", simulation.CORRELATIONS)
@pytest.mark.parametrize("groups", simulation.GROUPS)
def test_and_so_it_does_with_examples_in_groups(groups, correlation):
    assert max(simulation.false_in_groups(simulation.Grouped(groups, correlation), 60)) <= 0.05


def test_a_clear_truth_is_found():
    modular, _, specific, relies, does_not = simulation.power(3, 160, runs=50)
    assert min(modular, specific, relies, does_not) > 0.9
