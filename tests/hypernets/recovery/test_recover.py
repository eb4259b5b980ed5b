import functools
import itertools
import math

import numpy as np
import pytest
import torch

import compolens as cl
from compolens.hypernets.recovery.student import Student, descend
from compolens.tasks import teachers

from checks import untouched

TEACHER = teachers.Teacher.random(0, modules=4, inputs=8, hidden=6, outputs=3)
SIZES = {"max_modules": 8, "max_hidden": 16, "progress": False}


def drawn(text, each, examples=300, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = teachers.continuous_codes(teachers.masks_of(text, 4).repeat(each, 1), generator)
    return codes, list(zip(*TEACHER.examples(codes, examples, generator), strict=True))


@functools.cache
def recovered(text="01 12 23 30", seed=0):
    codes, tasks = drawn(text, 6, seed=seed)
    tasks = [(x[: 150 + 6 * i], y[: 150 + 6 * i]) for i, (x, y) in enumerate(tasks)]
    return cl.recover_modules(tasks, **SIZES, seed=seed), codes


def unseen_test(learned, codes):
    new, tasks = drawn("02 13 012 0123 01", 4, seed=1)
    return cl.combination_test(learned, tasks, true_codes=new, trained_on=codes)


def test_connected_tasks_of_unequal_size_give_the_true_modules():
    learned, codes = recovered()
    assert (learned.n_modules, learned.converged) == (4, True)
    alignment = cl.module_alignment(learned, true_modules=TEACHER.modules, true_codes=codes)
    assert alignment > 0.99 > 0.5 > alignment.chance
    x, y = drawn("0123", 1, seed=2)[1][0]
    assert (learned.adapt(x[:50], y[:50])(x[50:]) - y[50:]).square().mean() < 1e-5
    weights = torch.einsum("m,mih->ih", learned.infer(x, y), learned.modules)
    by_the_docs = (x @ weights / math.sqrt(8)).relu() @ learned.readout
    torch.testing.assert_close(by_the_docs, y, atol=1e-2, rtol=0)


def test_disconnected_tasks_fit_as_well_and_need_not_generalize():
    """About one seed in five fails to generalize. Which one depends on the processor."""
    assert unseen_test(*recovered("01 12 23 30", 1)).unseen_loss < 1e-4
    for seed in range(40):
        learned, codes = recovered("01 23", seed)
        if learned.converged and unseen_test(learned, codes).unseen_loss > 1e-4:
            return
    pytest.fail("Every student generalized.")


def test_the_combination_test_is_the_plain_loop_and_takes_any_learner():
    codes, tasks = drawn("0 01 02 012", 3)
    tasks = [(x[: 20 + i], torch.full((20 + i, 1), float(i % 4))) for i, (x, _) in enumerate(tasks)]

    def adapt(x, y):
        assert len(x) == 10
        return lambda inputs: torch.full((len(inputs), 1), float(y.mean()) * 2)

    result = cl.combination_test(adapt, tasks, true_codes=codes, trained_on=codes[:2])
    assert result.losses.tolist() == [(i % 4) ** 2 / 2 for i in range(12)]
    table = result.to_frame().set_index(["combination", "modules"])
    expected = {("unseen", 2): 2, ("unseen", 3): 4.5, ("seen", 1): 0, ("seen", 2): 0.5}
    assert table["loss"].to_dict() == pytest.approx(expected)
    assert table["other_task"]["seen", 1] >= 0.5
    assert result.settings == {"shots": 10, "loss": None, "seed": 0}


def test_units_and_numpy_arrays_change_nothing_and_no_state_is_touched():
    codes, tasks = drawn("01 12 23 30", 6)
    scale = np.logspace(-2, 3, 8)
    with untouched(torch.nn.Identity()):
        tasks = [(x.numpy() * scale, 1e4 * y.numpy()) for x, y in tasks]
        learned = cl.recover_modules(tasks, **SIZES)
    truth = TEACHER.modules.numpy() / scale[:, None]
    assert (learned.n_modules, learned.converged) == (4, True)
    assert cl.module_alignment(learned, true_modules=truth, true_codes=codes) > 0.99


def test_a_fit_that_does_not_converge_says_so():
    with pytest.warns(UserWarning, match="did not converge.*there may be more"):
        learned = cl.recover_modules(drawn("01 12 23 30", 3)[1], max_modules=2, steps=200)
    assert "converged=False" in repr(learned)


def test_the_written_out_gradient_is_autograds():
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (3, 4, 6), (6, 2), (5, 9, 4), (5, 9, 2)]
    *parts, x, y = (torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes)
    options = {"steps": 8, "rate": 0.05, "penalty": 0.1}
    ours = descend(Student(*parts), itertools.repeat((x.mT, y.mT)), **options)
    codes, modules, readout = (part.requires_grad_() for part in parts)
    adam = torch.optim.Adam(parts, 0.05, betas=(0.9, 0.99), eps=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 8)
    for _ in range(8):
        outputs = torch.einsum("tei,tm,mih->teh", x, codes, modules).relu() @ readout
        size = codes.square().sum() / 5 + modules.square().sum() + readout.square().sum()
        adam.zero_grad()
        ((outputs - y).square().mean() + 0.1 * size).backward()
        adam.step()
        schedule.step()
    torch.testing.assert_close(list(ours), parts)


def test_results_save_load_and_plot(tmp_path):
    learned, codes = recovered()
    results = [
        learned,
        cl.module_alignment(learned, true_modules=TEACHER.modules, true_codes=codes),
        cl.decode_codes(learned.codes, codes),
        unseen_test(learned, codes),
    ]
    for index, result in enumerate(results):
        result.save(tmp_path / str(index))
        loaded = type(result).load(tmp_path / str(index))
        assert (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
        assert loaded.plot().has_data()
    x, y = drawn("02", 1)[1][0]
    assert cl.RecoveredModules.load(tmp_path / "0").infer(x, y).equal(learned.infer(x, y))


X, Y = torch.ones(20, 3).cumsum(0), torch.ones(20, 2)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((X[:, :2], Y), r"Task 1 has input width \[2\], and task 0 has \[3\]"),
        ((X, Y[:, :1]), "Task 1 has output width"),
        ((X, Y * torch.nan), "Task 1 has NaN or infinity in its outputs"),
        ((X[:5], Y[:5]), "Task 1 has 5 examples, but needs at least 12"),
        ((X, Y * 0), "Task 1 has no module"),
        ((X, Y[:5]), "a row for each example"),
        (X, "Task 1 is not a pair"),
    ],
)
def test_bad_tasks_are_refused(second, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cl.recover_modules([(X, Y), second])


def test_a_new_task_must_fix_its_code():
    x, y = drawn("02", 1)[1][0]
    with pytest.raises(ValueError, match="3 examples, but needs at least 4"):
        recovered()[0].adapt(x[:3], y[:3])
    with pytest.raises(ValueError, match="the input width is 8"):
        recovered()[0].adapt(x[:, :5], y)


def test_one_task_that_does_not_fit_is_named_though_the_mean_error_is_small():
    tasks = drawn("01 12 23 30", 100, examples=64)[1]
    x, y = tasks[7]
    tasks[7] = (
        x,
        y + 0.6 * y.std() * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)),
    )
    with pytest.warns(UserWarning, match=r"The tasks '7' do not fit"):
        learned = cl.recover_modules(tasks, **SIZES, tolerance=1e-3)
    assert learned.converged
