"""Plain torch hooks that last for one block, and that a copy of the model does not keep."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from torch import nn

from compolens.core.runtime.cleanup import cleanup_stack, uninterrupted
from compolens.hosts.adapters.detect import is_a
from compolens.hosts.hook import Hook
from compolens.hosts.overrides import Override, overriding


@contextmanager
def attached(handles: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    """Register hooks by iterating over their handles, and remove them when the block ends."""
    with cleanup_stack() as undo:
        with uninterrupted():
            for handle in handles:
                undo.enter_context(handle)
        yield


@contextmanager
def watching_calls(
    module: nn.Module,
    before: Callable[[Any, dict[str, Any]], None],
    after: Callable[[Any], Any] | None = None,
) -> Iterator[None]:
    """Show each call's `(args, kwargs)` to `before`, and replace its output by `after(output)`."""

    def hooks() -> Iterator[Any]:
        yield module.register_forward_pre_hook(Hook(before), with_kwargs=True)
        if after:
            yield module.register_forward_hook(Hook(lambda _, output: after(output)))

    def wrapped(forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            before(args, kwargs)
            output = forward(*args, **kwargs)
            return after(output) if after else output

        return watched

    # TransformerLens generates by calling forward(), which skips hooks.
    by_hooks = "forward" in vars(module) or is_a(module, "transformers", "PreTrainedModel")
    with attached(hooks()) if by_hooks else overriding([Override(module, "forward", wrapped)]):
        yield


def with_first_tensor(output: Any, change: Callable[[Any], Any], preferring: str = "") -> Any:
    """A module's output with `change` applied: of several items, to the first or the named one."""
    if isinstance(output, MutableMapping) and output:
        key = preferring if preferring in output else next(iter(output))
        replaced = copy.copy(output)
        replaced[key] = with_first_tensor(output[key], change)
        return replaced
    if isinstance(output, tuple | list) and output:
        rebuild = getattr(type(output), "_make", type(output))
        return rebuild([with_first_tensor(output[0], change), *output[1:]])
    return change(output)
