"""Choosing a weight's fused kernel. Each is checked against torch's operations before use."""

import functools
import importlib
from typing import Any

import torch

from compolens.core.checks import warn
from compolens.core.runtime import seeds
from compolens.subnetworks.training.gates import ContinuousSparsification, ScoreState, Step


@functools.cache
def kernel_for(device: torch.device, dtype: torch.dtype) -> Any:
    """A module with `update` and `gated`, or `None` if torch's operations must be used."""
    if device.type == "cuda" and dtype != torch.float64:
        name = "triton_kernel"
    elif (device.type, dtype) == ("cpu", torch.float32):
        name = "numba_kernel"
    else:
        return None
    try:
        kernel = importlib.import_module(f"compolens.subnetworks.training.kernels.{name}")
        check(kernel, device, dtype)
    except Exception as error:  # no compiler, no Triton, or a device that it does not know
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        warn(
            f"No fused kernel works on {device} ({cause}). Masks train with torch's operations "
            "instead, which are slower."
        )
        return None
    return kernel


def check(kernel: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless one update of a small weight gives what torch's operations give."""
    values = torch.randn(5, 5000, generator=seeds.generator(0, "kernel"), device="cpu").to(device)
    weight, gradient = values[:2].to(dtype)
    start = (values[2], values[3].bfloat16(), (1 + values[4] ** 2).bfloat16())
    ours, plain = (ScoreState(*(part.clone() for part in start)) for _ in range(2))
    gate, next_gate = ContinuousSparsification(2.0), ContinuousSparsification(9.0)
    step = Step(2, gate, next_gate, 0.1, 0.5, values.new_full((), 0.25))
    plain.update(gradient.float() * weight, step, "", 1)
    kernel.update(gradient, weight, ours, step, gradient)
    expected = (weight * next_gate.values(plain.scores, "")).to(dtype)
    torch.testing.assert_close(ours.scores, plain.scores, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(
        (*ours[1:], gradient, kernel.gated(weight, ours.scores, next_gate.sharpness)),
        (*plain[1:], expected, expected),
        rtol=0.01,
        atol=1e-5,
    )
