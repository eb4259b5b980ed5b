"""The fast path against autograd and torch's Adam on the plain formula."""

import math

import pytest
import torch

from compolens.core.runtime import linear
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.subnetworks.selection import units
from compolens.subnetworks.training import gates
from compolens.subnetworks.training.gates import (
    ContinuousSparsification,
    HardConcrete,
    ScoreState,
    Step,
)
from compolens.subnetworks.training.kernels import numba_kernel as kernel
from compolens.subnetworks.training.masks import soft_masks, unit_masks

from cases import loss, stored, tokens, transformer

RATE, PENALTY, STEPS = 0.05, 1e-4, 3


def plain_gate(gate, scores, group):
    """The gates as published, and what the penalty counts."""
    if isinstance(gate, ContinuousSparsification):
        return (torch.sigmoid(gate.sharpness * scores),) * 2
    noise = torch.logit(gate._concrete(torch.zeros_like(scores), group).double()) * 2 / 3
    concrete = torch.sigmoid((noise + scores) / (2 / 3)).float()
    return (1.2 * concrete - 0.1).clamp(0, 1), torch.sigmoid(scores + 2 / 3 * math.log(11))


def plain_objective(model, selection, scores, gate):
    weights, penalty = {}, 0
    for name, weight in selection.weights.items():
        unit = selection.units.get(name)
        group = unit.group if unit else name
        values, counted = (
            x[unit.ids] if unit else x for x in plain_gate(gate, scores[group], group)
        )
        weights[name] = weight.parameter.detach() * values
        penalty = penalty + counted.expand_as(weights[name]).sum()
    task = loss(lambda ids: torch.func.functional_call(model, weights, ids), tokens())
    return task + PENALTY * penalty


@pytest.mark.parametrize(
    ("method", "granularity", "large"),
    [
        *((m, "weight", True) for m in ("sigmoid", "concrete")),
        *((m, g, False) for m in ("sigmoid", "concrete") for g in ("weight", "neuron", "head")),
    ],
)
def test_gradients_and_updates_equal_autograd_and_adam(monkeypatch, method, granularity, large):
    monkeypatch.setattr(gates, "LARGE", 0 if large else math.inf)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    model = transformer()
    host = host_of(model)
    selection = units.select(host, None if granularity == "head" else "*", granularity)
    shapes = {u.group: (u.count,) for u in selection.units.values()}
    shapes = shapes or {name: stored(model)[name].shape for name in selection.weights}
    plain = {group: torch.randn(shape).requires_grad_() for group, shape in shapes.items()}
    learned = {g: ScoreState.start(s.detach().clone()) for g, s in plain.items()}
    betas = gates.MOMENTUM, gates.SECOND_MOMENTUM
    adam = torch.optim.Adam(plain.values(), RATE, betas, eps=1e-16)
    kind = ContinuousSparsification if method == "sigmoid" else HardConcrete
    masks = unit_masks.UnitMasks if selection.units else soft_masks.SoftMasks
    soft = masks(selection, learned, set(), kind(1))
    for step in range(1, STEPS + 1):
        adam.zero_grad()
        plain_objective(model, selection, plain, kind(step)).backward()
        adam.step()
        with frozen(host, 0), soft.applied(host), linear.faster_products(model, min_entries=0):
            soft.update(
                loss(model, tokens()), Step(step, kind(step), kind(step + 1), RATE, PENALTY)
            )
        for group, scores in plain.items():
            if step == 1:  # Adam's first moment is now a tenth of the gradient
                torch.testing.assert_close(
                    learned[group].mean.float() * 10,
                    scores.grad,
                    rtol=5e-3 if large else 1e-3,
                    atol=1e-6,
                )
            torch.testing.assert_close(learned[group].scores, scores.detach(), rtol=0, atol=2e-3)


def test_the_kernels_gate_is_the_sigmoid_over_the_whole_range():
    scores = torch.cat([torch.linspace(-20, 20, 10_001), torch.tensor([gates.EXCLUDED, 1e30])])
    out = kernel.gated(torch.ones_like(scores), scores, 1.0)
    torch.testing.assert_close(out, scores.sigmoid(), rtol=1e-6, atol=5e-8)
    assert out[-2:].tolist() == [0, 1]
