"""95% intervals for accuracies that vary over examples and over seeds.

Each source of variation gets its own bounds, and their distances from the value add in
quadrature (the "method of variance estimates recovery", MOVER).
Seeds get a Student t interval. Examples get a bound that is Clopper and Pearson's for right-or-
wrong scores, so that a few examples that are all right still leave room for error. Where examples
come in groups, that bound is taken over the groups' means.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

TAIL = 0.025  # the chance that the truth lies beyond one given end of an interval


@dataclass(frozen=True, eq=False)
class Sample:
    """The scores of one condition on one test set, from 0 to 1.

    Attributes:
        scores: A row for each seed.
        test: Names the test set. Samples of one test set are paired by example.
        seeds: Names the seeds. Samples with the same name are paired by seed.
        groups: The number of each example's group. By default all are independent.
    """

    scores: Float[np.ndarray, "seed example"]
    test: Hashable = None
    seeds: Hashable = None
    groups: Int[np.ndarray, " example"] | None = None

    def mean(self) -> "Estimate":
        """The accuracy, over seeds and examples."""
        return Estimate(float(self.scores.mean()), {self: 1.0})

    def at_least(self, floor: float) -> "Sample":
        """With each seed whose accuracy is below `floor` raised to it."""
        means = self.scores.mean(1, keepdims=True)
        lift = (floor - means).clip(0) / (1 - means).clip(1e-12)
        return replace(self, scores=self.scores + lift * (1 - self.scores))


@dataclass(frozen=True, eq=False)
class Estimate:
    """An accuracy, or a sum, difference or ratio of accuracies.

    Attributes:
        slopes: The value's derivative by each sample's mean, from which its interval follows.
    """

    value: float
    slopes: dict[Sample, float]

    def __add__(self, other: "Estimate") -> "Estimate":
        slopes = dict(self.slopes)
        for sample, slope in other.slopes.items():
            slopes[sample] = slopes.get(sample, 0.0) + slope
        return Estimate(self.value + other.value, slopes)

    def __mul__(self, factor: float) -> "Estimate":
        slopes = {sample: slope * factor for sample, slope in self.slopes.items()}
        return Estimate(self.value * factor, slopes)

    def __neg__(self) -> "Estimate":
        return self * -1

    def __sub__(self, other: "Estimate") -> "Estimate":
        return self + -other

    def __truediv__(self, other: "Estimate") -> "Estimate":
        ratio = self.value / other.value
        return Estimate(ratio, ((self - other * ratio) * (1 / other.value)).slopes)

    def lower(self, tail: float = TAIL) -> float:
        """The lower end of its interval."""
        return -(-self).upper(tail)

    def upper(self, tail: float = TAIL) -> float:
        """The upper end of its interval."""
        by_example: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(()))
        by_seed: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(()))
        largest: dict[Hashable, float] = defaultdict(float)
        groups = {s.test: s.groups for s in self.slopes if s.groups is not None}
        for sample, slope in self.slopes.items():
            by_example[sample.test] = by_example[sample.test] + slope * sample.scores.mean(0)
            by_seed[sample.seeds] = by_seed[sample.seeds] + slope * sample.scores.mean(1)
            largest[sample.test] += max(slope, 0)
        distances = [
            _to_upper_bound(*group_means(values, groups.get(test)), largest[test], tail)
            for test, values in by_example.items()
        ]
        distances += [t_half_width(values, tail) for values in by_seed.values()]
        return self.value + math.hypot(*distances)

    def repeated(self, copies: int) -> "Estimate":
        """The same from so many times as many examples, in as many more groups."""

        def larger(sample: Sample) -> Sample:
            groups = sample.groups
            if groups is not None:
                groups = np.add.outer(np.arange(copies) * (groups.max() + 1), groups).ravel()
            return replace(sample, scores=np.tile(sample.scores, copies), groups=groups)

        return Estimate(self.value, {larger(s): slope for s, slope in self.slopes.items()})

    def as_score(self) -> dict[str, float]:
        """The columns of a table of accuracies."""
        return {"score": self.value, "low": max(0.0, self.lower()), "high": min(self.upper(), 1.0)}


def known(value: float) -> Estimate:
    """A number without error, such as a chance level that the user gave."""
    return Estimate(value, {})


def group_means(
    values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"] | None
) -> tuple[Float[np.ndarray, " group"], Int[np.ndarray, " group"]]:
    """The mean and the size of each group."""
    if groups is None:
        return values, np.ones(len(values), np.int64)
    sizes = np.bincount(groups)
    return np.bincount(groups, values)[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]


def t_half_width(
    values: Float[np.ndarray, " draw"],
    tail: float = TAIL,
    *,
    groups: Int[np.ndarray, " draw"] | None = None,
) -> float:
    """Half the Student t interval for a mean. One value shows no spread, and gives 0."""
    if len(values) < 2:
        return 0.0
    means, sizes = group_means(values, groups)
    return float(grouped_half_width(np.square(sizes * (means - values.mean())).sum(), sizes, tail))


def grouped_half_width(squares: Any, sizes: Int[np.ndarray, " group"], tail: float = TAIL) -> Any:
    """The same, from the summed squares of each group's total deviation from the mean.

    Groups of unequal size count as fewer (Kish, 1965). One group gives no bound at all.
    """
    if (count := _effective(sizes)) <= 1:
        return squares * 0 + math.inf
    return t_quantile(count, tail) * (squares * (count / (count - 1))) ** 0.5 / int(sizes.sum())


def skew_of(values: Float[np.ndarray, " example"], groups: Int[np.ndarray, " example"]) -> float:
    """`grouped_skew` for values that are at hand."""
    means, sizes = group_means(values, groups)
    totals = sizes * (means - values.mean())
    return float(grouped_skew(np.square(totals).sum(), np.power(totals, 3).sum(), sizes))


def grouped_skew(squares: Any, cubes: Any, sizes: Int[np.ndarray, " group"]) -> Any:
    """How much further than the t interval one must reach: upwards if positive, else downwards.

    A few groups mostly miss a long tail. On that side the end is Hall's (1992), "On the removal of
    skewness by transformation". The other end stays, as the skewness is itself a rough estimate.
    """
    if (count := _effective(sizes)) < 3:
        return np.zeros_like(squares)
    unbiased = (count * (count - 1)) ** 0.5 / (count - 2)
    a = (np.abs(cubes) / np.maximum(squares**1.5, 1e-300)).clip(1e-9, 1) * unbiased / 3
    t = t_quantile(count)
    hall = (1 - np.cbrt(1 - 3 * a * (t + a / 2))) / a
    return np.sign(cubes) * (hall / t - 1).clip(0) * grouped_half_width(squares, sizes)


def ends(mean: Any, half_width: Any, skew: Any) -> dict[str, Any]:
    """The `low` and `high` of a mean's interval."""
    low, high = mean - half_width + np.minimum(skew, 0), mean + half_width + np.maximum(skew, 0)
    return {"low": low, "high": high}


def _effective(sizes: Int[np.ndarray, " group"]) -> float:
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def t_quantile(count: float, tail: float = TAIL) -> float:
    """How many standard errors the interval for a mean of `count` values reaches to each side."""
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 1 - tail))


def _to_upper_bound(
    values: Float[np.ndarray, " group"],
    sizes: Int[np.ndarray, " group"],
    largest: float,
    tail: float,
) -> float:
    """How far the true mean can lie above that of these groups, if none can exceed `largest`.

    One more group, of an average example's size, is added at `largest`. The mean under random
    weights then has about a beta distribution, whose quantile is the bound.
    """
    from scipy.special import betaincinv

    smallest = values.min()
    if largest - smallest < 1e-12:
        return 0.0
    scaled = np.append((values - smallest) / (largest - smallest), 1)
    weights = np.append(sizes, np.average(sizes, weights=sizes))
    mean, count = np.average(scaled, weights=weights), weights.sum() / weights[-1]
    variance = np.average(np.square(scaled - mean), weights=weights) / (count + 1)
    size = mean * (1 - mean) / variance - 1
    bound = smallest + (largest - smallest) * betaincinv(mean * size, (1 - mean) * size, 1 - tail)
    return float(bound - np.average(values, weights=sizes))
