"""Telling the modules of libraries, whose code is known, from the user's own."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn

from compolens.hosts.overrides import own_class

_LIBRARIES = frozenset(
    ("torch", "transformers", "transformer_lens", "nnsight", "timm", "torchvision", "peft")
) | {"compolens"}
_INSTALLED = ("site-packages", "dist-packages", "<frozen ", sysconfig.get_path("stdlib"))
_CALLABLES = (FunctionType, MethodType, functools.partial)


def from_library(module: nn.Module) -> bool:
    """Whether its class, its `forward` and any function that it holds all come from a library."""
    kind = own_class(module)
    held = [value for value in vars(module).values() if type(value) is FunctionType]
    sources = (getattr(code, "__module__", None) or "" for code in (kind, kind.forward, *held))  # type: ignore[attr-defined]
    return all(source.partition(".")[0] in _LIBRARIES for source in sources)


def is_patched(modules: Iterable[nn.Module]) -> bool:
    """Whether a function of the user's stands in for one that these modules may call.

    That is a method, a function of their source files or of torch, or a registered attention.
    """
    kinds, spaces, others = set[type](), {F.__name__: vars(F)}, list[Any]()
    for module in modules:
        kinds.add(own_class(module))
        others.append(vars(module).get("forward"))
        config = getattr(vars(module).get("config"), "__dict__", {})
        if name := config.get("_attn_implementation_internal"):
            utilities = vars(sys.modules["transformers.modeling_utils"])
            others.append(utilities.get("ALL_ATTENTION_FUNCTIONS", {}).get(name))
    for kind in {base for own in kinds for base in own.__mro__}:
        others += vars(kind).values()
        spaces[kind.__module__] = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    del spaces["builtins"]
    others += (value for space in spaces.values() for value in space.values())
    return any(_holds_users_code(value) for value in others if type(value) in _CALLABLES)


def called_by_user(since: FrameType | None) -> bool:
    """Whether any code of the user's is among the callers, after this one."""
    frame = inspect.currentframe()
    while frame and frame is not since:
        if _is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _holds_users_code(function: Any) -> bool:
    """By where its code is, since `functools.wraps` copies the names."""
    if type(function) is not FunctionType:
        inner = function.__func__ if type(function) is MethodType else function.func
    elif _is_users(function.__globals__.get("__name__"), function.__code__.co_filename):
        return True
    else:
        inner = vars(function).get("__wrapped__")
    return type(inner) in _CALLABLES and _holds_users_code(inner)


@functools.cache
def _is_users(module: str | None, file: str) -> bool:
    known = (module or "").partition(".")[0] in _LIBRARIES
    return not (known or any(folder in file for folder in _INSTALLED))
