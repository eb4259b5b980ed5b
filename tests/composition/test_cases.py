"""The cases and the fits follow the method."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compolens.composition.cases import halves_of
from compolens.composition.grid import read_grid
from compolens.composition.parts import fit_parts, sums_of_others
from compolens.composition.plan import Plan


def grid_of(sizes, groups, rng, share=1.0):
    cells = list(itertools.product(*map(range, sizes)))
    rows = [
        {
            "input": rng.random(2),
            "answer": n,
            "group": group,
            **dict(zip("abc", cell, strict=False)),
        }
        for group in range(groups)
        for n, cell in enumerate(cells)
        if group == 0 or rng.random() < share
    ]
    return read_grid(rows, list("abc"[: len(sizes)]), "answer", "group", None)


@settings(max_examples=15)
@given(st.lists(st.integers(2, 3), min_size=2, max_size=3), st.floats(0.3, 1), st.integers(0, 99))
def test_no_fit_sees_a_cases_target_or_groups_and_no_bins_share_a_group(sizes, share, seed):
    grid = grid_of(sizes, 12, rng := np.random.default_rng(seed), share)
    correct, groups = rng.random(len(grid.levels)) < 0.95, grid.grouping.groups
    plan, bins = Plan.of(grid, correct, halves_of(grid, rng), rng), {}
    for rows, served in plan.folds:
        for n in served:
            base, target, sources = (
                getattr(plan.cases, k)[n] for k in ("base", "target", "sources")
            )
            assert (grid.levels[base] != target).all()
            assert ((grid.levels[sources] == target) == np.eye(len(sizes))).all()
            assert not (grid.levels[rows] == target).all(1).any()
            used = [base, *sources]
            assert not np.isin(groups[used], groups[rows]).any()
            assert correct[used].all() or not plan.sound
            for group in groups[used] if plan.judged[n] else ():
                assert bins.setdefault(group, plan.cases.bin[n]) == plan.cases.bin[n]
    assert len(plan.cases) > 0 or share < 0.6


def test_a_swap_is_that_of_the_methods_formula():
    rng = np.random.default_rng(0)
    grid = grid_of((3, 2), 6, rng)
    for width, power in itertools.product((10, 60), (0, 5)):  # around the 36 examples
        x = rng.normal(size=(36, width)) * rng.random(width) ** power
        x += grid.levels @ rng.normal(size=(2, width))
        a, b = grid.levels.T
        design = np.stack([a >= 0, a == 1, a == 2, b == 1], 1) * 1.0
        effects = np.linalg.lstsq(design, x)[0]
        d, s = effects[1:], np.cov((x - design @ effects).T)
        found = []
        for added in (0.1 * min(36 / width, (width / 36) ** 4), 1, 100):
            inverse = np.linalg.inv(s + added * np.trace(s) / width * np.eye(width))
            r = inverse @ d.T @ np.linalg.inv(d @ inverse @ d.T)
            # In contrasts, all levels are equally far apart.
            read = (
                (x - design @ effects)
                @ r
                @ np.linalg.lstsq(design, grid.design(grid.levels))[0][1:, 1:]
            )
            found.append((np.linalg.norm(read) / (32 - np.trace(s @ inverse)), r))
        r = min(found, key=lambda own: own[0])[1]
        parts = fit_parts(grid, grid.levels, torch.from_numpy(x))
        for part, own in zip(parts, (slice(2), slice(2, 3)), strict=True):
            ours = part.readout.T @ part.directions
            np.testing.assert_allclose(ours, r[:, own] @ d[own], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("copies", [1, 50])
def test_an_exception_bends_no_sum_however_frequent(copies):
    grid = grid_of((4, 5), 5, rng := np.random.default_rng(0), 0.5)
    levels = grid.levels[(grid.levels[:, 1] < 4) | (grid.levels[:, 0] == 0)]
    levels = np.concatenate([levels, np.tile([1, 2], (copies, 1))])
    effects, odd = rng.normal(size=(grid.design(levels).shape[1], 5)), (levels == [1, 2]).all(1)
    x = grid.design(levels) @ effects + 3 * odd[:, None]
    cells, means, sums = sums_of_others(grid, levels, torch.from_numpy(x))
    assert len(cells) == 16  # nothing else has the level of (0, 4)
    assert list(cells[0]) == [1, 2]
    np.testing.assert_allclose(means, [x[(levels == c).all(1)].mean(0) for c in cells], atol=1e-5)
    np.testing.assert_allclose(sums, grid.design(cells) @ effects, atol=0.01)
