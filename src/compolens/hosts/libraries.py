"""Telling the modules of libraries, whose code is known, from the user's own."""

import functools
import inspect
import operator
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch.nn.functional as F
from torch import nn

from compolens.hosts.overrides import own_class

_LIBRARIES = frozenset(
    ("torch", "transformers", "transformer_lens", "nnsight", "timm", "torchvision", "peft")
) | {"compolens", "better_abc"}  # TransformerLens 3 takes a decorator from that one
_INSTALLED = ("site-packages", "dist-packages", "<frozen ", sysconfig.get_path("stdlib"))
_CALLABLES = (FunctionType, MethodType, functools.partial)

_clean: dict[Any, Sequence[Any]] = {}  # what each class or file held when it was last searched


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
    kinds, others = set[type](), list[Any]()
    for module in modules:
        kinds.add(own_class(module))
        others.append(vars(module).get("forward"))
        config = getattr(vars(module).get("config"), "__dict__", {})
        if name := config.get("_attn_implementation_internal"):
            utilities = vars(sys.modules["transformers.modeling_utils"])
            others.append(utilities.get("ALL_ATTENTION_FUNCTIONS", {}).get(name))
    bases = {base for kind in kinds for base in kind.__mro__} - {object}
    files = {F, *(sys.modules.get(base.__module__, F) for base in bases)}
    return any(map(_holds_users_code, others)) or any(map(_has_users_code, bases | files))


def called_by_user(since: FrameType | None) -> bool:
    """Whether any code of the user's is among the callers, after this one."""
    frame = inspect.currentframe()
    while frame and frame is not since:
        if _is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _has_users_code(space: Any) -> bool:
    """In a class or a file. It is asked in every pass, so it looks again only after a change."""
    values, known = vars(space).values(), _clean.get(space, ())
    if len(values) != len(known) or not all(map(operator.is_, values, known)):
        if any(map(_holds_users_code, values)):
            return True
        _clean[space] = [*values]
    return False


def _holds_users_code(function: Any) -> bool:
    """By where its code is, since `functools.wraps` copies the names."""
    if type(function) not in _CALLABLES:
        return False
    if type(function) is not FunctionType:
        inner = function.__func__ if type(function) is MethodType else function.func
    elif _is_users(function.__globals__.get("__name__"), function.__code__.co_filename):
        return True
    else:
        inner = vars(function).get("__wrapped__")
    return _holds_users_code(inner)


@functools.cache
def _is_users(module: str | None, file: str) -> bool:
    known = (module or "").partition(".")[0] in _LIBRARIES
    return not (known or any(folder in file for folder in _INSTALLED))
