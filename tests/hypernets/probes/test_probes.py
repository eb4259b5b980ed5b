import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import compolens as cl
from compolens.tasks import teachers

MODULES = teachers.Teacher.random(0).modules.double().numpy()
MASKS = teachers.all_masks(6, 2).repeat(6, 1).numpy()
CODES = MASKS * np.random.default_rng(0).uniform(0.5, 1, MASKS.shape)


def alignment(learned, codes=CODES):
    return cl.module_alignment(learned, true_modules=MODULES, true_codes=codes)


@given(st.integers(0, 999), st.sampled_from([0, 0.3, 2]), st.integers(0, 6))
def test_alignment_ignores_what_the_theory_leaves_open(seed, noise, spare):
    rng = np.random.default_rng(seed)
    modules = MODULES + noise * rng.normal(size=MODULES.shape)
    flat, truth = (m.reshape(-1, 16) / np.linalg.norm(m, axis=(0, 1)) for m in (modules, MODULES))
    expected = min(max(abs(a @ b) for b in flat.T) for a in truth.T)
    units = np.concatenate([rng.permutation(16), rng.integers(16, size=spare)])
    modules = modules[:, :, units] * rng.choice([-1, 1], len(units)) * 10 ** rng.normal(size=1)
    modules = np.concatenate([modules, rng.normal(size=(spare, *modules.shape[1:]))])
    modules *= 10 ** rng.uniform(-2, 2, len(units))
    basis = rng.normal(size=(6 + spare,) * 2) * 10 ** rng.uniform(-2, 2, 6 + spare)
    codes = np.pad(CODES, ((0, 0), (0, spare))) @ basis
    modules = np.tensordot(np.linalg.inv(basis), modules, 1)
    assert alignment((modules, codes)) == pytest.approx(expected, abs=1e-5)
    assert alignment(np.tensordot(codes, modules, 1)) == pytest.approx(expected, abs=1e-5)


def test_units_in_another_order_for_some_modules_do_not_align():
    assert alignment((np.concatenate([MODULES[:3], MODULES[3:, :, ::-1]]), CODES)) < 0.7


@pytest.mark.parametrize("hidden", [16, 256])
def test_chance_is_what_random_students_of_that_size_get(hidden):
    rng = np.random.default_rng(0)
    found = [alignment((rng.normal(size=(6, 16, hidden)), CODES)) for _ in range(12)]
    assert np.mean(found) == pytest.approx(found[0].chance, abs=0.02)


def test_alignment_names_what_is_wrong():
    with pytest.raises(ValueError, match="rank 5"):
        alignment((MODULES, CODES[:5]), CODES[:5])
    with pytest.raises(ValueError, match="5 rows, but 126"):
        alignment((MODULES, CODES), CODES[:5])
    with pytest.raises(ValueError, match="shapes do not agree"):
        alignment((MODULES[:, :9], CODES))


@pytest.mark.parametrize("width", [10, 300])
def test_the_decoder_is_scikit_learns_ridge_regression(width, monkeypatch):
    monkeypatch.setattr("compolens.stats.ridge._PENALTIES", np.array([0.1]))
    rng, held = np.random.default_rng(0), np.arange(len(CODES)) % 21 % 4 == 1
    learned = CODES @ rng.normal(size=(6, width)) + rng.normal(size=(len(CODES), width))
    x = (learned - learned[~held].mean(0)) / learned[~held].std(0)
    guess = Ridge(alpha=0.1 * (~held).sum()).fit(x[~held], CODES[~held]).predict(x[held])
    varies = CODES[held].any(0)
    expected = 1 - np.square(guess - CODES[held]).mean(0)[varies] / CODES[held].var(0)[varies]
    found = cl.decode_codes(learned, CODES, held_out=held)
    assert list(found.to_frame()["r2"]) == pytest.approx(list(expected))
    assert found.settings == {"held_out": True, "names": list("012345"), "seed": 0}


def test_only_codes_that_compose_can_be_decoded():
    rng = np.random.default_rng(0)
    mixed = cl.decode_codes(MASKS @ rng.normal(size=(6, 12)), MASKS)
    assert (mixed.r2 > 0.99, mixed.shuffled_r2 < 0, mixed.p_value) == (True, True, 0.01)
    # A code of its own for each combination tells them all apart, and says nothing of new ones.
    stored = [np.tile(rng.normal(size=(21, 8)), (6, 1)) for _ in range(20)]
    found = [cl.decode_codes(codes, MASKS, seed=seed) for seed, codes in enumerate(stored)]
    assert max(result.r2 for result in found) < 0.1
    assert sum(result.p_value <= 0.05 for result in found) <= 3


def test_held_out_tasks_of_a_seen_combination_are_counted():
    found = cl.decode_codes(CODES, CODES, held_out=np.arange(len(CODES)) < 21)
    assert "21 held-out tasks have a combination that the decoder was fitted on" in str(found)
