"""What tests of every instrument need: random masks, and proof that a model is as it was."""

import random
from contextlib import contextmanager

import numpy as np
import torch
from scipy import optimize, stats

import compolens as cl

from cases import module_of, stored


def random_subnetwork(model, seed=0, names=None, density=0.7):
    generator, tensors = torch.Generator().manual_seed(seed), stored(model)
    return cl.Subnetwork(
        {
            name: torch.rand(tensors[name].shape, generator=generator) < density
            for name in names or cl.weights(model)
        }
    )


def find(model, data, **options):
    return cl.find_subnetwork(model, data, **{"steps": 6, "progress": False} | options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def assert_different(actual, other):
    assert (actual - other).abs().max() > 1e-3


@contextmanager
def untouched(model):
    """Fails unless the model and the global state leave the block bit for bit as they came."""
    before = _snapshot(model)
    try:
        yield
    finally:
        after = _snapshot(model)
        assert [key for key in before | after if before.get(key) != after.get(key)] == []


def _snapshot(model):
    root = module_of(model)
    modules = [*root.modules(), *getattr(root, "original_model", root).modules()]
    state = {
        "random": (random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2]),
        "torch": (_bits(torch.get_rng_state()), torch.is_grad_enabled(), torch.get_num_threads()),
        "class": type(model),
    }
    for index, module in enumerate(modules):
        label = f"{index}:{type(module).__name__}"
        hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        state[label] = (type(module), module.training, [list(h) for h in hooks])
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                gradient = None if tensor.grad is None else _bits(tensor.grad)
                state[label, name] = (id(tensor), _bits(tensor), tensor.requires_grad, gradient)
    return state


def _bits(tensor):
    return tensor.dtype, tensor.detach().cpu().flatten().contiguous().view(
        torch.uint8
    ).numpy().tobytes()


@contextmanager
def products_with(weight):
    """Yields a list that gains an item each time that a linear layer multiplies by this weight."""
    calls = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.extend([1] * (function is torch.nn.functional.linear and args[1] is weight))
            return function(*args, **kwargs or {})

    with Counting():
        yield calls


def skewed_interval(x):
    """Student's, or Hall's end on the side of the tail, found by solving his equation."""
    skew, n = stats.skew(x, bias=False), len(x)
    a, t = abs(skew) / 3 / n**0.5, stats.t.ppf(0.975, n - 1)
    far = -optimize.brentq(lambda u: u + a * u**2 + a**2 * u**3 / 3 + a / 2 + t, -99, 0)
    reach = np.array([-t, max(t, far)] if skew > 0 else [-max(t, far), t])
    return x.mean() + reach * stats.sem(x)
