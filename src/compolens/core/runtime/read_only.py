"""Tensors that a forward pass may read, and cannot change.

Under a mask, a pass that writes to a weight would store the mask for good, or lose its write in
the masked copy. torch's version counter misses a write through `.data`, and tells only afterwards.
So these tensors get a subclass, which tries each write on a copy. An optimizer is not hindered.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from compolens.core.runtime import torch_internals
from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted

_WRITES = {"__set__", "__setitem__"}
_WRITES |= {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "mod")}
_blocks: Counter[int] = Counter()  # that are open on each stored tensor, by its id


class _ReadOnly(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        own = {id(x): x for x in _flat([*args, *kwargs.values()]) if type(x) in _PLAIN}.values()
        with torch_internals.without_subclasses():
            writes = name in _WRITES or (name[-1:] == "_" != name[-2:-1])
            if (writes or "out" in kwargs or kwargs.get("inplace")) and _blocks and _in_a_pass():
                return _on_copies(own, lambda: func(*args, **kwargs))
            result = func(*args, **kwargs)
            for part in _flat([result]):
                if type(part) is Tensor and any(torch_internals.aliased(part, x) for x in own):
                    read_only_in_a_pass(part)
                elif name == "numpy" and isinstance(part, np.ndarray) and _in_a_pass():
                    part.flags.writeable = False
            return result


class _ReadOnlyParameter(_ReadOnly, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))


_PLAIN: dict[type, type] = {_ReadOnly: Tensor, _ReadOnlyParameter: nn.Parameter}
_GUARDED = {plain: guarded for guarded, plain in _PLAIN.items()}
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


def read_only_in_a_pass(value: Any) -> Any:
    """Guard a masked copy or a view, if a forward pass is about to get it."""
    if type(value) is Tensor and _blocks and _in_a_pass():
        value.__class__ = _ReadOnly
    return value


def _in_a_pass() -> bool:
    frame: Any = sys._getframe(2)
    while frame and frame.f_code.co_name not in ("forward", "_call_impl"):
        frame = frame.f_back
    return frame is not None


def _on_copies(tensors: Iterable[Tensor], write: Callable[[], Any]) -> Any:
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
                raise ValueError(
                    f"A forward pass writes to a weight of shape {list(old.shape)} while it is "
                    "masked, which would store the mask in the model for good, or undo it. The "
                    "weight is as it was. Leave it out with weights=, or move that write out of "
                    "the pass. If the write is needed only once, run the model once beforehand."
                )
        return result


def _flat(values: Iterable[Any]) -> list[Any]:
    return [x for part in values for x in (part if isinstance(part, list | tuple) else [part])]
