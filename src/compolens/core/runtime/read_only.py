"""Tensors that a forward pass may read, and cannot change.

Under a mask, a pass that writes to a weight would store the mask for good, or lose its write in
the masked copy. torch's version counter misses a write through `.data`, and tells only afterwards.
So these tensors get a subclass, which tries each write on a copy. An optimizer is not hindered.
"""

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compolens.core.runtime import torch_internals
from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted

_WRITES = {"__set__", "__setitem__"}
_WRITES |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}
_blocks: Counter[int] = Counter()  # that are open on each stored tensor, by its id
_IN_A_PASS = (
    "A forward pass writes to a weight of shape {} while it is masked, which would store the mask "
    "in the model for good, or undo it. The weight is as it was. Leave it out with weights=, or "
    "move that write out of the pass. If the write is needed only once, run the model once "
    "beforehand."
)
_LOST = (
    "Inside a block, a weight reads as a masked copy, so this write to one of shape {} would be "
    "lost. Make it outside the block, or inside compolens.unmasked(model). To change the copy "
    "alone, clone() it first."
)


class _ReadOnly(Tensor):
    """It prints, copies and pickles as a plain tensor does."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else [*kwargs.values()]  # what is written to, or viewed
        with torch_internals.without_subclasses():
            if _writes(name) or "out" in kwargs or kwargs.get("inplace"):
                targets = _guarded_in(kwargs.get("out", first))
                if in_a_masked_pass():
                    return _on_copies(targets, lambda: func(*args, **kwargs), _IN_A_PASS)
                if _blocks and any(isinstance(x, _MaskedCopy) for x in targets):
                    return _outside_a_pass(targets, lambda: func(*args, **kwargs))
            result = func(*args, **kwargs)
            for source in _guarded_in(first):
                for part in _listed(result):
                    if type(part) is Tensor and torch_internals.aliased(part, source):
                        if isinstance(source, _MaskedCopy):
                            part.__class__ = _MaskedCopy
                        elif in_a_masked_pass():
                            part.__class__ = _ReadOnly
                    elif name == "numpy" and isinstance(part, np.ndarray) and in_a_masked_pass():
                        part.flags.writeable = False
            return result

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Tensor:
        with torch_internals.without_subclasses():
            values, learns = self.detach(), self.requires_grad
        if isinstance(self, nn.Parameter):
            values = nn.Parameter(values)
        vars(values).update(vars(self))
        return values.requires_grad_(learns)


class _ReadOnlyParameter(_ReadOnly, nn.Parameter):
    pass


class _MaskedCopy(_ReadOnly):
    """A write to it would be lost, outside a pass too."""


class _MaskedWeight(_MaskedCopy):
    """The very tensor that a weight reads as, and no view of it."""


_GUARDED: dict[type, type] = {Tensor: _ReadOnly, nn.Parameter: _ReadOnlyParameter}
_PLAIN = {guarded: plain for plain, guarded in _GUARDED.items()}
_PLAIN |= {_MaskedCopy: Tensor, _MaskedWeight: Tensor}
ORDINARY = (*_PLAIN, *_GUARDED)  # the types of tensors that compute as torch's own do


@contextmanager
def read_only(stored: Iterable[Tensor]) -> Iterator[None]:
    """Guard tensors until the block ends. Blocks may end in any order."""

    def release(tensor: Tensor) -> None:
        _blocks[id(tensor)] -= 1
        if not _blocks[id(tensor)]:
            del _blocks[id(tensor)]
            tensor.__class__ = _PLAIN.get(type(tensor), type(tensor))

    with cleanup_stack() as undo:
        with uninterrupted():
            for tensor in stored:
                _blocks[id(tensor)] += 1
                undo.callback(release, tensor)
                tensor.__class__ = _GUARDED.get(type(tensor), type(tensor))
        yield


def masked_copy(value: Any) -> Any:
    """Guard what a weight reads as."""
    if type(value) is Tensor and in_a_masked_pass():
        value.__class__ = _ReadOnly
    elif type(value) is Tensor and _blocks:  # as an alias, since a search updates its own copy
        return value.as_subclass(_MaskedWeight)
    return value


def in_a_masked_pass() -> bool:
    """Whether some weight is guarded, and the caller runs inside a module's call."""
    frame: Any = _blocks and sys._getframe(1)
    while frame and frame.f_code.co_name not in torch_internals.CALLS_OF_A_MODULE:
        frame = frame.f_back
    return bool(frame)


@cache
def _writes(function: str) -> bool:
    name = function.partition(".")[0]
    return name in _WRITES or (name.endswith("_") and not name.endswith("__"))


def _outside_a_pass(tensors: list[Tensor], write: Callable[[], Any]) -> Any:
    frozen = [x for x in tensors if type(x) is _MaskedWeight and not x.requires_grad]
    result = _on_copies(tensors, write, _LOST)
    if thawed := [x for x in frozen if x.requires_grad]:
        raise ValueError(_LOST.format(list(thawed[0].shape)))
    return result


def _on_copies(tensors: Iterable[Tensor], write: Callable[[], Any], refusal: str) -> Any:
    """A write that changes nothing beyond rounding, such as a limit that holds already, is fine."""
    with cleanup_stack() as undo:
        before = [(tensor, tensor.data) for tensor in tensors]
        for tensor, values in before:
            undo.callback(setattr, tensor, "data", values)
            with torch.inference_mode(values.is_inference()):
                tensor.data = values.clone()
        result = write()
        for new, old in before:
            alike = (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device)
            rounding = torch.finfo(old.dtype).eps * 4 if old.is_floating_point() else 0
            if not (alike and torch.allclose(new.data, old, rounding, 0, equal_nan=True)):
                raise ValueError(refusal.format(list(old.shape)))
        return result


def _guarded_in(value: Any) -> list[Tensor]:
    return [x for x in _listed(value) if type(x) in _PLAIN]


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else (value,)
