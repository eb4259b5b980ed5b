"""Recognizing a table of factors that was passed to a check for something else."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from compolens.stats import ties
from compolens.support.factors import Factor

_MOSTLY, _MIXED, _MOST_FACTORS, _SCREENED = 0.8, 0.7, 64, 4096


def one_hot_groups(codes: Float[np.ndarray, "row column"]) -> list[list[int]]:
    """The columns of each factor, if the codes look like several factors in one-hot form."""
    ones = codes == 1
    if not (ones | (codes == 0)).all():
        return []
    together = (ones.T.astype(np.float32) @ ones.astype(np.float32)) > 0
    shares = ones.mean(0)
    for side_by_side in (True, False):
        groups: list[list[int]] = []
        for column in range(codes.shape[1]):
            open_groups = groups[-1:] if side_by_side else groups
            if group := next((g for g in open_groups if not together[column, g].any()), None):
                group.append(column)
            else:
                groups.append([column])
        if len(groups) < 2 or any(len(g) < 2 or shares[g].sum() < _MOSTLY for g in groups):
            continue
        # Pairs of modules around a ring also fall into two such groups, but these barely mix.
        mixing = [together[np.ix_(a, b)].mean() for a, b in itertools.combinations(groups, 2)]
        if side_by_side or (max(map(len, groups)) > 2 and np.mean(mixing) > _MIXED):
            return groups
    return []


def tied_levels(components: Mapping[str, Sequence[Factor]]) -> str:
    """A sentence about factors with levels, in different components, that are tied."""
    own = [(name, f) for name, factors in components.items() for f in factors if f.levels]
    own = own[:_MOST_FACTORS]
    if len(own) > 3 and one_hot_groups(
        np.stack([f.train[:: len(f.train) // _SCREENED + 1] for _, f in own], 1)
    ):
        return (
            "These columns look like factors in one-hot form, and their combinations were not "
            "checked. Pass the factors themselves to check_factors."
        )
    for (one, a), (other, b) in itertools.combinations(own, 2):
        steps = (len(a.train) // _SCREENED + 1, 1)  # most pairs are cleared by a sample
        labels = (
            one if len(components[one]) == 1 else f"{one}: {a.name}",
            other if len(components[other]) == 1 else f"{other}: {b.name}",
        )
        # Components of several dimensions may well lie near a diagonal, as in the paper.
        nearly = len(components[one]) == len(components[other]) == 1
        if one != other and all(found := _tie(a, b, step, labels, nearly) for step in steps):
            return (
                f"Two components are tied: {found}. This check looks at "
                "one component at a time; check_factors looks at their combinations."
            )
    return ""


def _tie(a: Factor, b: Factor, step: int, labels: tuple[str, str], nearly: bool) -> str:
    shape = len(a.levels or ()), len(b.levels or ())
    if shape[0] * shape[1] > 2**22:
        return ""
    cells = (a.train[::step] * shape[1] + b.train[::step]).astype(int)
    found = ties.tie(np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape), *labels)
    return ties.in_words(found) if found and (nearly or found["tie"] != "nearly") else ""
