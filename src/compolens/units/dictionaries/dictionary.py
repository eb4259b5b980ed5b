"""The user's dictionary, such as a sparse autoencoder, and calling it without changing it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from compolens.core.runtime.cleanup import cleanup_stack
from compolens.hosts.members import own_buffers, own_parameters


class Dictionary:
    """Any object with `encode` and `decode`."""

    def __init__(self, given: Any) -> None:
        self.given, owners = given, [given]
        for function in (given.encode, given.decode):
            owners.append(getattr(function, "__self__", given))
            if inspect.isfunction(function):  # a lambda around the real one
                names = inspect.getclosurevars(function)
                owners.append(SimpleNamespace(**{**names.globals, **names.nonlocals}))
        held: dict[int, Any] = {}
        for owner in owners:
            _gather(owner, held)
        modules = [m for own in held.values() if isinstance(own, nn.Module) for m in own.modules()]
        self._parts = list({id(part): part for part in (*modules, *held.values())}.values())
        # Beside an autoencoder, a wrapper may hold other modules, such as the model.
        coders = [module for module in modules if _is_coder(module)]
        self._first = [part for coder in coders for part in coder.modules()]

    def tensors(self) -> list[Tensor]:
        """All that it holds, its parameters first."""
        modules = [part for part in self._parts if isinstance(part, nn.Module)]
        tables: list[Any] = [*map(own_parameters, modules), *map(own_buffers, modules)]
        tables += map(_state, self._parts)
        return [value for table in tables for value in table.values() if isinstance(value, Tensor)]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Evaluation mode and no gradients. What it notes in the block is forgotten after it."""
        with cleanup_stack() as undo:
            for part in self._parts:
                undo.callback(_restore, state := _state(part), dict(state))
                if isinstance(part, nn.Module):
                    state["training"] = False
                    for name, buffer in own_buffers(part).items():
                        if buffer.ndim < 2:  # such as a count of each feature's firings
                            undo.callback(setattr, part, name, buffer)
                            setattr(part, name, buffer.clone())
            for tensor in self.tensors():
                if tensor.requires_grad and tensor.is_leaf:
                    undo.callback(tensor.requires_grad_, True)
                    tensor.requires_grad_(False)
            yield

    def encode(self, x: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """Dense features, on the activation's device."""
        features = self.given.encode(self._own(x)).to_dense().to(x.device)
        return features if features.is_floating_point() else features.float()  # to hold a mean

    def decode(self, features: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """On the features' device. It may undo a normalization that the last `encode` noted."""
        return self.given.decode(self._own(features)).to(features.device)

    def _own(self, x: Tensor) -> Tensor:
        """A copy, which it may overwrite, in its own dtype and on its own device."""
        first = (t for part in self._first for t in own_parameters(part).values())
        matrices = (t for t in (*first, *self.tensors()) if t.ndim > 1 and t.is_floating_point())
        return x.contiguous().to(next(matrices, x), copy=True)


def _gather(owner: Any, held: dict[int, Any]) -> None:
    """It, and the modules and other dictionaries that it holds, also in a list or a mapping."""
    if id(owner) in held:
        return
    held[id(owner)] = owner
    for value in _state(owner).values():
        several = isinstance(value, list | tuple)
        for item in value.values() if isinstance(value, dict) else value if several else [value]:
            if isinstance(item, nn.Module):
                held[id(item)] = item
            elif _is_coder(item):
                _gather(item, held)


def _is_coder(value: Any) -> bool:
    """A tokenizer has both methods too."""
    names = ("encode", "decode")
    has_both = all(hasattr(type(value), name) or name in _state(value) for name in names)
    return has_both and not hasattr(type(value), "get_vocab")


def _state(part: Any) -> dict[str, Any]:
    state = getattr(part, "__dict__", None)
    return state if isinstance(state, dict) else {}


def _restore(state: dict[str, Any], found: dict[str, Any]) -> None:
    for name in state.keys() - found.keys():
        del state[name]
    state.update(found)
