"""Layers that bitsandbytes or torchao has quantized. Neither library is imported here."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from compolens.core.runtime import seeds
from compolens.hosts.members import own_parameters

_LAYERS = re.compile(r"bitsandbytes|\.quantized\b|QuantLinear|WQLinear|HQQLinear")
_GRADIENT_ERROR = 0.2  # rounding to 4 bits gives less, and a gradient that is cut gives 1


def is_quantized(module: nn.Module) -> bool:
    """Whether a module's own weights are, by any library."""
    matrices = (p for p in own_parameters(module).values() if p.ndim > 1)
    kind = f"{type(module).__module__}.{type(module).__name__}"
    return bool(_LAYERS.search(kind)) or any(map(_is_packed, matrices))


def is_supported(parameter: Tensor) -> bool:
    """Whether it is a quantized weight whose shape and values we can tell."""
    return type(parameter).__module__.startswith(("torchao.", "bitsandbytes."))


def shape(parameter: Any) -> torch.Size:
    """That of the matrix, which 4 bits store as one column."""
    return torch.Size((getattr(parameter, "quant_state", None) or parameter).shape)


def values(layer: Any, parameter: Any) -> Float[Tensor, "out in"]:
    """The matrix that the layer multiplies by."""
    if state := getattr(parameter, "quant_state", None):
        if getattr(state, "packing_format_for_cpu", False):
            raise ValueError(
                "bitsandbytes has repacked these weights for this processor, and their values "
                "cannot be read. Load the model anew, and do not run it before this call."
            )
        return sys.modules["bitsandbytes.functional"].dequantize_4bit(parameter.data, state)
    if parameter.dtype == torch.int8:
        return parameter.data * (_row_scales(layer, parameter)[:, None] / 127)
    if type(parameter).dequantize is not Tensor.dequantize:
        return parameter.dequantize()
    identity = torch.eye(parameter.shape[1], dtype=parameter.dtype, device=parameter.device)
    return F.linear(identity, parameter).T


def contents(layer: Any, parameter: Any) -> list[Any]:
    """The plain tensors and options that decide what the layer gives."""
    if hasattr(parameter, "__tensor_flatten__"):
        names, options = parameter.__tensor_flatten__()
        return [repr(options), *(contents(None, getattr(parameter, name)) for name in names)]
    if state := getattr(parameter, "quant_state", None):
        inner = [state.offset, state.state2.absmax] if state.nested else []
        return [parameter.data, state.absmax, state.quant_type, *inner]
    if hasattr(parameter, "SCB"):
        return [parameter.data, _row_scales(layer, parameter), layer.state.threshold]
    return [parameter]


def passing_gradients(layer: nn.Module) -> Callable[..., Any]:
    """A wrapper for the layer's `forward`, which refuses to cut a gradient.

    Many kernels have no backward pass. A residual stream would still carry a gradient past them.
    """
    tried = not hasattr(layer, "in_features")

    def forward(usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal tried
        output, x = usual(*args, **kwargs), next(iter(args), None)
        if torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad:
            cut = isinstance(output, Tensor) and not output.requires_grad
            if cut or not (tried or _has_gradient(usual, x)):
                raise ValueError(
                    f"No true gradient passes through this quantized {type(layer).__name__}: it "
                    "rounds its inputs, or its kernel has no backward pass. Use "
                    "rank_units(method='exact'), which needs none, or another quantization, such "
                    "as torchao's Int8WeightOnlyConfig."
                )
            tried = True
        return output

    return forward


def _has_gradient(linear: Callable[[Tensor], Tensor], like: Tensor) -> bool:
    """Whether the gradient at one point predicts what the layer does in another direction."""
    drawn = torch.randn(2, 8, like.shape[-1], generator=seeds.generator(0, "probe"), device="cpu")
    point, step = drawn.to(like.device, like.dtype)
    with torch.no_grad():
        change = linear(step) - linear(torch.zeros_like(step))
    try:
        (gradient,) = torch.autograd.grad(
            linear(point := point.clone().requires_grad_()), point, change
        )
    except (RuntimeError, NotImplementedError):
        return False
    actual, predicted = change.float().square().sum(), (gradient.float() * step).sum()
    return bool((predicted - actual).abs() <= _GRADIENT_ERROR * actual)


def _row_scales(layer: Any, parameter: Any) -> Tensor:
    return layer.state.SCB if parameter.SCB is None else parameter.SCB  # the first pass moves them


def _is_packed(parameter: Tensor) -> bool:
    packed = parameter.element_size() < 2 or not parameter.is_floating_point()
    return packed or type(parameter).__module__.startswith(("torchao", "optimum"))
