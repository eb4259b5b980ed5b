"""Every private name of torch that compolens uses, each for lack of a suitable public one.

A new torch may change any of them, so each function has a test of its behaviour.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

Hooks = Mapping[int, Callable[..., Any]]

BUFFERS = "_buffers"  # the dict in which a module keeps them
CALLS_OF_A_MODULE = ("forward", "_call_impl")  # as a stack of frames names them


def forward_hooks(module: nn.Module) -> Hooks:
    """The hooks that run after the module's `forward`, by their handles' ids."""
    return module._forward_hooks


def forward_pre_hooks(module: nn.Module) -> Hooks:
    """The hooks that run before the module's `forward`, by their handles' ids."""
    return module._forward_pre_hooks


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The dicts in which the module keeps its forward and backward hooks, and their options."""
    return [
        table
        for name, table in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and isinstance(table, dict)
    ]


def own_tensors(module: nn.Module) -> list[Tensor | None]:
    """The module's own parameters and buffers, for code that runs in every training step.

    `named_parameters` and `named_buffers` give the same, but take several times as long.
    """
    return [*module._parameters.values(), *module._buffers.values()]


def has_global_hooks() -> bool:
    """Whether a forward hook or pre-hook is registered for all modules."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    """Whether any hook runs in the module's backward pass: its own, or one for all modules."""
    shared = torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    return bool(shared or module._backward_hooks or module._backward_pre_hooks)


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Clean up after a CUDA graph whose capture broke. Call it on the stream that captured.

    Otherwise torch still counts the capture as running, and refuses to draw random numbers.
    """
    with suppress(RuntimeError):  # newer versions have done this
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin()
    empty.capture_end()


def compiler_is_loaded() -> bool:
    """Whether `torch.compile` may have been called in this process."""
    return "torch._dynamo" in sys.modules


def version(tensor: Tensor) -> int:
    """A counter that rises with each in-place write. Inference tensors have none, and give 0."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def aliased(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors share their memory. Those of a `torch.func` transform have none."""
    strided = first.layout == second.layout == torch.strided
    if not strided or in_function_transform():
        return False
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def without_subclasses() -> Any:
    """A block in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def active_pack_hook() -> Callable[[Tensor], Any] | None:
    """The pack hook of the innermost open `saved_tensors_hooks` block, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def in_function_transform() -> bool:
    """Whether the caller runs inside a `torch.func` transform, such as `vmap` or `grad`."""
    return torch._C._are_functorch_transforms_active()


def onednn_linear(
    x: Float[Tensor, "row in"], weight: Float[Tensor, "out in"], bias: Tensor | None
) -> Float[Tensor, "row out"]:
    """`F.linear` computed by oneDNN, without a gradient."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class FsdpGroup:
    """The parameters that FSDP2 gathers together.

    Attributes:
        device: Where they are gathered.
        dtype: What their floats are cast to, under mixed precision.
    """

    def __init__(self, group: Any) -> None:
        self._group, self.device, self.dtype = group, group.device, group.mp_policy.param_dtype

    def parameters(self) -> dict[tuple[nn.Module, str], Any]:
        """The sharded ones by module and attribute, even while a module holds a gathered one."""
        return {
            place: own.sharded_param
            for own in self._group.fsdp_params
            for info in [own._module_info]
            for place in [
                (info.module, info.param_name),
                *zip(info.shared_modules, info.shared_param_names, strict=True),
            ]
        }

    def own_bytes(self) -> Tensor:
        """What this process sends when they are gathered."""
        shards = (own._sharded_param_data for own in self._group.fsdp_params)
        cast = (x.to(self.device, self.dtype if x.is_floating_point() else None) for x in shards)
        return torch.cat([x.view(torch.uint8) for x in cast])

    def gather_with(self, all_gather: Any) -> Any:
        """As `set_custom_all_gather`, but returns the one that it replaces."""
        before, self._group._all_gather_comm = self._group._all_gather_comm, all_gather
        return before


def fsdp_groups(module: Any) -> list[FsdpGroup]:
    """Those of a module on which `fully_shard` was called."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [FsdpGroup(group) for group in groups if group]


def is_fsdp_root(module: Any) -> bool:
    """Whether a sharded module has run, and no other one around it."""
    return bool(module._get_fsdp_state()._is_root)
