"""Faster linear layers on the CPU, at the same precision.

Torch multiplies float32 matrices with MKL, which runs at half speed on AMD processors with
AVX-512; there we use its other backend, oneDNN. Without instructions for 16 bits, its products
of those are up to 100 times slower than in float32; there we multiply in float32 and round. To
switch both off, set `COMPOLENS_ONEDNN=0`, or `torch.backends.mkldnn.enabled = False`.
"""

import functools
import itertools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from compolens.core.runtime import torch_internals
from compolens.core.runtime.read_only import ORDINARY
from compolens.core.runtime.recompute import in_checkpoint

MIN_PRODUCTS = 2**22  # below this many multiplications, calling oneDNN costs more than it saves

Matrix = Float[Tensor, "row column"]


def faster_products(model: nn.Module, *, min_entries: int = 2**16) -> AbstractContextManager[Any]:
    """A block in which `linear` and `addmm`, and their gradients, run in the faster way.

    The block adds dispatch overhead to every torch call, so it does nothing unless the model is
    on the CPU and has a weight of `min_entries` entries or more.
    """
    switched_on = torch.backends.mkldnn.enabled and os.environ.get("COMPOLENS_ONEDNN") != "0"
    slow = [torch.float32] * onednn_is_faster() + list(emulated_types())
    if not (switched_on and slow):
        return nullcontext()
    on_cpu = itertools.takewhile(lambda p: p.is_cpu, model.parameters())
    large = (p.dtype for p in on_cpu if p.dtype in slow and p.numel() >= min_entries)
    return _Rerouting(dtype) if (dtype := next(large, None)) else nullcontext()


@functools.cache
def onednn_is_faster() -> bool:
    """Decided by the processor's make, not by a timing, so that runs repeat bit for bit."""
    processor = torch.cpu.get_capabilities()
    amd_avx512 = processor.get("avx512_f") and "AMD" in processor["cpu_name"]
    return bool(amd_avx512) and torch.backends.mkldnn.is_available()


@functools.cache
def emulated_types() -> tuple[torch.dtype, ...]:
    """Those of 16 bits, if this processor has no instructions for them."""
    has = [name for name, present in torch.cpu.get_capabilities().items() if present]
    types = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return tuple(dtype for short, dtype in types.items() if not any(short in name for name in has))


class _Rerouting(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs:
            return func(*args, **kwargs)
        if func is F.linear and are_plain(args, self._dtype):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            if x.ndim > 1 and weight.ndim == 2 and _shapes_suit(x, weight.T, bias):
                product = _Product.apply(x.flatten(0, -2), weight.T, bias)
                return product.unflatten(0, x.shape[:-1])
        if func is torch.addmm and len(args) == 3 and are_plain(args, self._dtype):
            bias, x, weight = args
            if x.ndim == weight.ndim == 2 and _shapes_suit(x, weight, bias):
                return _Product.apply(x, weight, bias)
        return func(*args)


class _Product(torch.autograd.Function):
    """`left @ right + bias`."""

    @staticmethod
    def forward(ctx: Any, left: Matrix, right: Matrix, bias: Tensor | None) -> Matrix:
        needs_left, needs_right, _ = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        ctx.row_major = right.is_contiguous()
        if left.dtype != torch.float32:
            wide_bias = None if bias is None else bias.float()
            return F.linear(left.float(), right.T.float(), wide_bias).to(left.dtype)
        right = right if right.T.is_contiguous() else right.contiguous()
        return torch_internals.onednn_linear(left, right.T, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Matrix) -> Any:
        left, right = ctx.saved_tensors
        needs_left, needs_right, needs_bias = ctx.needs_input_grad
        left_grad = right_grad = None
        if needs_left:
            left_grad = _product(gradient, right.T)
        if needs_right:  # in the weight's own layout, or autograd would copy it
            right_grad = (
                _product(left.T, gradient) if ctx.row_major else _product(gradient.T, left).T
            )
        return left_grad, right_grad, gradient.sum(0) if needs_bias else None


def _product(left: Matrix, right: Matrix) -> Matrix:
    return _Product.apply(left, right, None)


def are_plain(arguments: tuple[Any, ...], dtype: torch.dtype = torch.float32) -> bool:
    """Whether these are ordinary tensors of one type, outside autocast and other transforms."""
    transformed = torch_internals.in_function_transform() or torch.compiler.is_compiling()
    if transformed or torch.is_autocast_enabled("cpu"):
        return False
    if in_checkpoint() or not torch.backends.mkldnn.enabled:
        return False
    return all(
        type(t) in ORDINARY
        and (t.dtype, t.layout) == (dtype, torch.strided)
        and t.is_cpu
        and not t.is_nested
        and forward_ad.unpack_dual(t).tangent is None
        for t in arguments
        if t is not None
    )


def _shapes_suit(left: Tensor, right: Matrix, bias: Tensor | None) -> bool:
    per_column = bias is None or (bias.shape == right.shape[1:] and bias.is_contiguous())
    large = left.numel() * right.shape[1] >= MIN_PRODUCTS
    return per_column and large and left.shape[-1] == len(right)
