import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import compolens as cl
from compolens.tasks import teachers

SETS = [(*key, text) for key, texts in teachers.TASK_SETS.items() for text in texts]
MASKS = arrays(bool, st.tuples(st.integers(1, 6), st.integers(2, 4))).filter(
    lambda masks: masks.any(1).all()
)


def splits_in_two(codes):
    """The oracle: a matroid is disconnected if the ranks of some two parts add up to its own."""
    rank, sides = np.linalg.matrix_rank, itertools.product([False, True], repeat=len(codes))
    parts = [np.array(side) for side in sides if 0 < sum(side) < len(codes)]
    return any(rank(codes[part]) + rank(codes[~part]) == rank(codes) for part in parts)


def connected(codes):
    return np.linalg.matrix_rank(codes) == codes.shape[1] and not splits_in_two(codes)


@pytest.mark.parametrize(("codes", "support", "text"), SETS)
def test_every_published_task_set_is_sorted_and_repaired(codes, support, text):
    masks, continuous = teachers.masks_of(text), codes == "continuous"
    report = cl.check_support(masks, continuous=continuous)
    assert report.connected == (support == "connected")
    assert (len(report.repair) == 0) == report.connected
    assert cl.check_support(np.vstack([masks, report.repair]), continuous=continuous).connected
    if continuous:  # samples of the families give the same answer as their masks
        drawn = teachers.continuous_codes(masks.repeat(8, 1), torch.Generator().manual_seed(0))
        assert cl.check_support(drawn).connected == report.connected


def test_the_rank_counts_and_not_only_which_modules_occur():
    report = cl.check_support(teachers.masks_of("01 12 23 34 45 50"))
    assert (report.rank, report.compositional, report.missing) == (5, False, [])


def test_one_component_of_too_low_a_rank_is_explained():
    report = cl.check_support(teachers.masks_of("01 12 23 34 45 50"))
    assert "one component, but the rank is 5, and 6 modules need rank 6" in report.explanation


@given(MASKS)
def test_the_verdict_is_the_oracles_and_no_smaller_repair_exists(masks):
    codes = masks.astype(float)
    report = cl.check_support(codes)
    assert report.rank == np.linalg.matrix_rank(codes)
    assert report.connected == connected(codes)
    assert connected(np.vstack([codes, report.repair]))
    if fewer := max(len(report.repair) - 1, 0):  # generic codes are the best that can be added
        generic = np.random.default_rng(0).normal(size=(fewer, codes.shape[1]))
        assert not connected(np.vstack([codes, generic]))


@given(MASKS, st.integers(0, 99))
def test_order_scale_and_basis_change_nothing(masks, seed):
    rng, report = np.random.default_rng(seed), cl.check_support(masks)
    basis = np.linalg.qr(rng.normal(size=(masks.shape[1],) * 2))[0]
    moved = (masks * 10 ** rng.uniform(-9, 9, (len(masks), 1)))[rng.permutation(len(masks))] @ basis
    other = cl.check_support(moved)
    assert (other.rank, len(other.components)) == (report.rank, len(report.components))


def test_components_and_the_repair_are_named(tmp_path):
    masks = teachers.masks_of("0 1 01 2 3 23", 5).numpy()
    report = cl.check_support(pd.DataFrame(masks, columns=["a", "$b$", "c", "<d>", "e"]))
    assert (report.components, report.missing) == ([[0, 1], [2, 3]], [4])
    assert report.task_components.tolist() == [0, 0, 0, 1, 1, 1]
    assert "No task has e" in report.explanation.replace("'", "")
    assert "<d>" not in report._repr_html_()
    report.save(tmp_path / "report")
    loaded = cl.SupportReport.load(tmp_path / "report")
    assert str(loaded) == str(report)
    assert {text.get_text() for text in loaded.plot().texts} == {"a", "$b$", "c", "<d>", "e"}


def test_a_result_that_hangs_on_noise_needs_a_tolerance():
    codes = teachers.masks_of("0 1 01 2 3 23", 4).numpy().astype(float)
    codes += 1e-3 * np.random.default_rng(0).normal(size=codes.shape)
    with pytest.raises(ValueError, match="depends on tol"):
        cl.check_support(codes)
    assert cl.check_support(codes, tol=1e-4).hangs_on_tol
    assert not cl.check_support(codes, tol=0.01).connected
    assert not cl.check_support(codes.round(1)).hangs_on_tol


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([[1, 0], [0, 0]], "Task 1 of codes has no module"),
        ([[1, 0], [np.nan, 1]], "NaN or infinity in row 1"),
        ([[1, 0], [1]], "rows of equal length"),
        ([1, 0], r"shape \[task, module\]"),
        (np.ones((3, 2000)), "transposed"),
    ],
)
def test_bad_codes_are_refused(codes, message):
    with pytest.raises(ValueError, match=message):
        cl.check_support(codes)
