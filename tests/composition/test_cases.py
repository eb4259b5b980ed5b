"""The cases and the fits follow the method."""

import itertools

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compolens.composition.cases import halves_of
from compolens.composition.grid import read_grid
from compolens.composition.parts import fit_parts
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
    for width in (10, 60):  # fewer and more than the 36 examples
        x = rng.normal(size=(36, width)) + grid.levels @ rng.normal(size=(2, width))
        a, b = grid.levels.T
        design = np.stack([a >= 0, a == 1, a == 2, b == 1], 1) * 1.0
        effects = np.linalg.lstsq(design, x)[0]
        d, s = effects[1:], np.cov((x - design @ effects).T)
        w = np.linalg.solve(
            s + 0.1 * min(36 / width, (width / 36) ** 4) * np.trace(s) / width * np.eye(width), d.T
        )
        r = w @ np.linalg.inv(d @ w)
        parts = fit_parts(grid, grid.levels, torch.from_numpy(x))
        for part, own in zip(parts, (slice(2), slice(2, 3)), strict=True):
            ours = part.readout.T @ part.directions
            np.testing.assert_allclose(ours, r[:, own] @ d[own], atol=1e-4)
