"""The probes on a learner that the user wrote."""

import pytest
import torch
from torch import nn

import compolens as cl
from compolens.tasks import teachers

from checks import untouched
from dense import randn
from toys import Mixture

pytestmark = pytest.mark.filterwarnings("error")
TRUE, BASE = randn(4, 8, 6), randn(8, 6, seed=1)
MASKS = teachers.all_masks(4, 2)[4:].repeat(4, 1).float()
CODES = MASKS * (1 + torch.rand(MASKS.shape, generator=torch.Generator().manual_seed(0)))


def aligned(learned, codes=CODES, true=TRUE, **options):
    return cl.module_alignment(learned, true_modules=true, true_codes=codes, **options)


@pytest.mark.parametrize("codes", [CODES, MASKS, CODES / CODES.sum(1, keepdim=True)])
def test_a_shared_base_is_left_out_and_named(codes):
    weights = 3 * BASE + torch.tensordot(codes, TRUE, 1)
    found = aligned(weights[..., [5, 0, 1, 4, 3, 2]], codes)
    assert found > 0.9999 > 0.8 > aligned(weights, codes, base=False)
    assert "a base that all tasks share" in found.explanation
    assert ("differences between modules" in found.explanation) == (codes is not CODES)
    assert "base" not in aligned(weights - 3 * BASE, codes).explanation
    wrong = aligned(3 * BASE + torch.tensordot(codes, randn(4, 8, 6, seed=2), 1), codes, base=True)
    assert wrong < wrong.chance + 0.15


@pytest.mark.parametrize("hidden", [6, 8])
def test_the_other_layout_is_taken_or_pointed_out(hidden):
    true = randn(4, 8, hidden)
    weights = torch.tensordot(CODES, true, 1)
    stored = weights.roll(1, 2).mT.contiguous()
    for learned in (stored, stored.flatten(1)):
        assert aligned(learned, true=true, layout="out_in") > 0.9999
    with pytest.raises(ValueError, match="layout='out_in'"):
        aligned(stored.view(-1, 8, hidden), true=true)
    with pytest.warns(UserWarning, match="layout='out_in'"):
        assert aligned(stored.view(-1, 8, hidden), true=true, layout="in_out") < 0.6
    with pytest.warns(UserWarning, match="layout='in_out'"):
        aligned(weights.flatten(1), true=true, layout="out_in")
    with pytest.raises(ValueError, match="transpose true_modules"):
        aligned(stored, true=true.mT)
    with pytest.raises(ValueError, match="For flat weights"):
        aligned(stored.flatten(1), true=true)


class Gated(nn.Module):
    """Its code is a function of the input, or else one for all examples."""

    def __init__(self, mixture, shared):
        super().__init__()
        self.mixture, self.gate, self.shared = mixture, nn.Linear(8, 4), shared

    def forward(self, x):
        return self.mixture(x, self.gate(x.mean(0) if self.shared else x))


class Takes(nn.Module):
    def __init__(self, mixture, axes):
        super().__init__()
        self.mixture, self.axes = mixture, axes

    def forward(self, x, z):
        weights = torch.einsum(f"{self.axes[1]}e,eio->{self.axes[1]}io", z, self.mixture.bank)
        added = torch.einsum(f"{self.axes[0]}i,{self.axes[1]}io->{self.axes[0]}o", x, weights)
        return torch.tanh(self.mixture.base(x) + added)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda m: Gated(m, False), {"site": "gate"}),
        (lambda m: Gated(m, True).double(), {"site": "gate", "start": torch.eye(4)}),
        (lambda m: Gated(m, False), {"site": "gate", "start": 1e-9 * torch.ones(4)}),
        *(
            (lambda m, axes=axes: Takes(m, axes), {"argument": "z", "start": torch.zeros(4)})
            for axes in (("n", ""), ("n", "n"), ("tn", "t"))
        ),
    ],
)
def test_the_code_of_a_users_model_is_inferred(wrap, options):
    torch.manual_seed(0)
    teacher, stranger, codes = Mixture(4, 8, 3), Mixture(4, 8, 3), CODES[:3] / 2
    tasks = [(x, teacher(x, code).detach()) for x, code in zip(randn(3, 40, 8), codes, strict=True)]
    options = options | {"true_codes": codes, "trained_on": codes[:1], "progress": False}
    with untouched(model := wrap(teacher)):
        test = cl.combination_test(model, tasks, **options)
    assert max(test.unseen_loss, test.seen_loss) < 1e-6 < 0.01 < test.to_frame()["other_task"].min()
    assert cl.combination_test(wrap(stranger), tasks, **options).unseen_loss > 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass site= or argument="),
        ({"argument": "code"}, "needs start="),
        ({"argument": "z", "start": torch.zeros(4)}, "It takes 'x', 'code'"),
        ({"argument": "code", "start": torch.zeros(5)}, "model's own codes"),
    ],
)
def test_a_model_whose_code_is_not_named_is_refused(options, message):
    tasks = [(randn(9, 8), randn(9, 3))] * 2
    with pytest.raises((TypeError, ValueError), match=message):
        cl.combination_test(
            Mixture(4, 8, 3), tasks, true_codes=CODES[:2], trained_on=CODES, **options
        )


def test_one_task_has_neither_an_interval_nor_a_control(tmp_path):
    tasks, options = [(randn(9, 8), randn(9, 3))], {"true_codes": CODES[:1], "trained_on": CODES}
    cl.combination_test(lambda x, y: lambda x: x[:, :3], tasks, **options).save(tmp_path)
    test = cl.CombinationTest.load(tmp_path)
    assert test.to_frame()[["low", "high", "other_task"]].isna().all(axis=None)
    assert ("no control" in test.explanation, test.plot().has_data()) == (True, True)


def one_output_tasks(teacher, noise=0.0):
    x, y = teacher.examples(CODES, 256, torch.Generator().manual_seed(0))
    return list(zip(x, y + noise * randn(*y.shape), strict=True))


def test_a_teacher_with_one_output_is_recovered_exactly():
    teacher = teachers.Teacher.random(0, modules=4, inputs=8, hidden=6, outputs=1)
    options = {"max_modules": 8, "max_hidden": 12, "steps": 1000, "progress": False}
    learned = cl.recover_modules(one_output_tasks(teacher), **options)
    assert learned.modules.shape == (4, 8, 6)
    assert aligned(learned, true=teacher.modules) > 0.9999
    x, y = teacher.examples(torch.ones(1, 4), 100, torch.Generator().manual_seed(1))
    torch.testing.assert_close(learned.adapt(x[0, :50], y[0, :50])(x[0]), y[0], atol=1e-3, rtol=0)


def test_a_fit_to_one_output_that_is_not_exact_claims_no_recovery():
    tasks = one_output_tasks(teachers.Teacher.random(0, 4, 8, 3, 1), noise=0.01)
    options = {"max_modules": 6, "max_hidden": 4, "steps": 200, "tolerance": 0.1, "progress": False}
    with pytest.warns(UserWarning, match="Recovery is not shown"):
        cl.recover_modules(tasks, **options)
