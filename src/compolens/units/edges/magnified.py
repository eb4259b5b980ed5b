"""Making the small changes of hooks large, so that half precision cannot hide them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from compolens.core.data.batches import leaves
from compolens.core.nested import map_leaves
from compolens.core.runtime.cleanup import cleanup_stack
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook

_FORM = ("shape", "dtype", "device")
_SHARE = 0.5  # of an activation's length, to which a smaller change is raised


@contextmanager
def magnified_hooks(host: Host) -> Iterator[None]:
    """A hook that edges allow stays allowed at any size, and one on the stream then shows."""
    with cleanup_stack() as undo:
        for module in host.modules():
            tables: Any = forward_pre_hooks(module), forward_hooks(module)
            for before, table in zip((True, False), tables, strict=True):
                for key, hook in table.items():
                    ours = isinstance(hook, Hook)  # which the hosts know by its class
                    owner, name = (vars(hook), "_function") if ours else (table, key)
                    undo.callback(owner.__setitem__, name, owner[name])
                    owner[name] = _magnified(owner[name], before)
        yield


def _magnified(hook: Callable[..., Any], before: bool) -> Callable[..., Any]:
    factors: list[float] = []  # the first pass's, so that all passes run the same model

    def call(*arguments: Any) -> Any:
        if (x := _first(arguments if before else arguments[-1])) is None:
            return hook(*arguments)
        old, result = x.clone(), hook(*arguments)
        new = x if result is None else _first(result)
        alike = new is not None and all(getattr(new, a) == getattr(old, a) for a in _FORM)
        if new is None or not alike or new.equal(old):
            return result
        change = new.float() - old.float()
        factors[:] = factors or [max(_SHARE * float(old.float().norm() / change.norm()), 1)]
        large = (old + factors[0] * change).to(new)
        if result is None:
            x.copy_(large)
        return map_leaves(lambda leaf: large if leaf is new else leaf, result)

    return call


def _first(value: Any) -> Tensor | None:
    return next((x for x in leaves(value) if isinstance(x, Tensor) and x.is_floating_point()), None)
