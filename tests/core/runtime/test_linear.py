"""The rerouted linear layers against torch's own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from compolens.core.runtime import linear

from checks import assert_same, find

SMALL = nn.Linear(2, 2)
LAYERS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "no bias": lambda x, w, b: F.linear(x, w) + b,
    "strided": lambda x, w, b: F.linear(x[..., ::2], w[::2, ::2], b[::2].clone()),
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, 1), w.T.contiguous()),
    "scaled": lambda x, w, b: torch.addmm(b, x[0], w.T, alpha=2) + F.linear(x[0], w, b),
    "in place": lambda x, w, b: F.linear(x, w, b).relu_(),
}


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    monkeypatch.setattr(linear, "MIN_PRODUCTS", 0)
    monkeypatch.setattr(linear, "onednn_is_faster", torch.backends.mkldnn.is_available)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(LAYERS)), st.tuples(*[st.integers(1, 9)] * 4))
def test_values_and_two_orders_of_gradients_equal_torchs(layer, sizes):
    generator = torch.Generator().manual_seed(0)
    shapes = (sizes[:3], (sizes[3], sizes[2]), sizes[3:])
    inputs = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]

    def derivatives(output):
        first = torch.autograd.grad(output.tanh().sum(), inputs, create_graph=True)
        return output, first, torch.autograd.grad(sum(g.sum() for g in first), inputs)

    with linear.faster_products(SMALL, min_entries=0):
        ours = LAYERS[layer](*inputs)
    torch.testing.assert_close(
        derivatives(ours), derivatives(LAYERS[layer](*inputs)), rtol=1e-3, atol=1e-3
    )


def test_autocast_and_function_transforms_are_left_to_torch():
    x, weight = torch.ones(2, 3), torch.ones(4, 3)
    with linear.faster_products(SMALL, min_entries=0):
        assert_same(torch.func.grad(lambda w: F.linear(x, w).sum())(weight), 2 * weight)
        with torch.autocast("cpu"):
            assert F.linear(x, weight).dtype == torch.bfloat16
        with forward_ad.dual_level():
            dual = F.linear(x, forward_ad.make_dual(weight, weight))
            assert_same(forward_ad.unpack_dual(dual).tangent, x @ weight.T)


@pytest.mark.parametrize("switch", [None, "environment", "torch"])
def test_switched_off_no_call_of_the_users_is_intercepted(switch, monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(linear, "MIN_PRODUCTS", float("inf"))  # this processor may lack oneDNN
    monkeypatch.setenv("COMPOLENS_ONEDNN", "0" if switch == "environment" else "1")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", switch != "torch")
    intercepted = set()

    def loss(model, batch):
        intercepted.add(has_torch_function((batch,)))  # true for any tensor under a mode
        return model(batch).square().mean()

    find(SMALL, [torch.ones(1, 2)], loss=loss)
    assert intercepted == {switch is None}


@pytest.mark.parametrize(("width", "expected"), [(255, False), (256, True)])
def test_by_default_only_a_large_model_is_intercepted(width, expected, monkeypatch):
    monkeypatch.setattr(linear, "onednn_is_faster", lambda: True)
    monkeypatch.delenv("COMPOLENS_ONEDNN", raising=False)
    with linear.faster_products(nn.Linear(width, width)):
        assert has_torch_function((torch.ones(1),)) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layer", ["linear", "addmm"])
def test_products_of_16_bits_are_those_of_float64_rounded(layer, dtype, monkeypatch):
    monkeypatch.setattr(linear, "emulated_types", lambda: (dtype,))
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 3, 9), (5, 9), (5,))]
    with linear.faster_products(nn.Linear(2, 2, dtype=dtype), min_entries=0):
        assert has_torch_function(inputs)
        ours = LAYERS[layer](*inputs)
    exact = LAYERS[layer](*(x.double() for x in inputs)).to(dtype)
    found, expected = ((y, torch.autograd.grad(y.sum(), inputs)) for y in (ours, exact))
    torch.testing.assert_close(found, expected)
