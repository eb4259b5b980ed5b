"""A module's own parameters and buffers, as they are stored: no mask changes what is returned."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from compolens.core.runtime.torch_internals import own_tensors, version

TORCHS_OWN = frozenset(vars(nn.Module()))  # the attributes that every module has
_PLAIN = (type(None), bool, int, float, str)
_CONTAINERS = (list, dict, set)


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """By attribute name, without those of its children."""
    # Called through nn.Module, because some hosts override the method to list other modules' too.
    return dict(nn.Module.named_parameters(module, recurse=False, remove_duplicate=False))


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """By attribute name, without those of its children."""
    return dict(nn.Module.named_buffers(module, recurse=False, remove_duplicate=False))


def snapshot(
    modules: Iterable[nn.Module], ignored: frozenset[str]
) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Their attributes' and configs' state, and the tensors to keep so that no id is reused."""
    state: list[Any] = []
    tensors, ignored = [], TORCHS_OWN - {"training"} | ignored
    configs: set[int] = set()
    for module in modules:
        own = [value for name, value in vars(module).items() if name not in ignored]
        for config in (vars(module).get(name) for name in ("config", "cfg")):
            if config is not None and id(config) not in configs:
                configs.add(id(config))
                own += getattr(config, "__dict__", {}).values()
        for value in (*own, *own_tensors(module)):
            if type(value) in _PLAIN:
                state.append(repr(value))
            elif type(value) in _CONTAINERS:
                items: Any = value.values() if isinstance(value, dict) else value
                state.append(tuple(map(id, items)))
            elif isinstance(value, Tensor):
                state.append((id(value), version(value), value.requires_grad))
                tensors.append(value)
    return tuple(state), tensors
