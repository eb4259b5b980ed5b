"""A language model's logits at a few positions, without computing those that nobody reads."""

import inspect
import mmap
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.core.runtime.linear import are_plain
from compolens.core.runtime.torch_internals import forward_hooks, has_global_hooks
from compolens.hosts.adapters.base import Forward, Host, logits_of
from compolens.hosts.libraries import called_by_user, from_library
from compolens.hosts.members import own_parameters
from compolens.hosts.overrides import around_calls, overriding
from compolens.hosts.weights.neuron_layers import only_multiplies
from compolens.run.shortcuts.replay import is_known

_MAPPED_FROM = 2**22  # bytes

_whole_vocabulary: ContextVar[bool] = ContextVar("whole_vocabulary", default=False)


def logits_at(
    host: Host,
    run: Callable[[], Any],
    columns: Int[Tensor, "batch read"],
    wanted: Int[Tensor, " wanted"] | None = None,
) -> Float[Tensor, "batch read token"]:
    """The logits of `run()` at each row's columns. With `wanted`, only those tokens' are valid.

    The whole unembedding runs if a hook could see the difference.
    """
    shortened = 0

    def unembed(usual: Callable[..., Tensor], states: Tensor) -> Tensor:
        nonlocal shortened
        if states.ndim != 3:  # such as ProphetNet's, with an axis for each token ahead
            return usual(states)
        shortened += 1
        if wanted is None or _whole_vocabulary.get() or not only_multiplies(head):
            return usual(picked(states, columns))
        tokens = wanted.to(states.device)
        bias = None if head.bias is None else head.bias[tokens]
        few = F.linear(picked(states, columns), head.weight[tokens], bias)
        # A token that is wanted twice counts at one of its places, or its gradient would double.
        order = torch.arange(len(tokens), device=tokens.device)
        place = order.new_zeros(head.out_features).scatter(0, tokens, order)
        few = few.where(place[tokens] == order, 0)
        # At full width, since the model may still cap, scale or cut its logits.
        return _zeros(few, head.out_features).index_add_(2, tokens, few)

    head: Any = unwatched_unembedding(host)
    logits = logits_of(host, run() if head is None else with_head(head, unembed, run))
    if shortened > 1:  # the model uses the layer more than once
        return picked(logits_of(host, run()), columns)
    return logits if shortened or logits.ndim != 3 else picked(logits, columns)


def with_head(head: nn.Module, unembed: Callable[..., Tensor], run: Callable[[], Any]) -> Any:
    """`run()`, in which the model's own call of the head is `unembed(usual call, states)`.

    A call that passes through the user's code, as that of a logit lens does, runs as usual.
    """

    def call(usual: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        as_usual = kwargs or called_by_user(start)
        return usual(*args, **kwargs) if as_usual else unembed(usual, *args)

    start = inspect.currentframe()
    try:
        with overriding([around_calls(head, call)]):
            return run()
    finally:
        start = None  # or the frame would hold itself, and the pass's tensors with it


def without_logits(
    host: Host, forward: Forward | None = None
) -> Callable[[], AbstractContextManager[None]]:
    """Blocks for passes whose output nobody reads: the logits are zeros, and cost nothing.

    Ask before any hooks of ours are in place. If anything could see the logits, they are computed.
    """
    parts = host.unembedding() if not forward and is_known(host) else []
    around = set(parts)  # and all that hold them, whose output may be the logits
    for module in reversed(host.modules() if parts else []):
        if not around.isdisjoint(module.children()):
            around.add(module)
    around -= set(parts)

    def block() -> AbstractContextManager[None]:
        head: Any = parts and unwatched_unembedding(host)
        if not (head and only_multiplies(head)) or any(map(forward_hooks, around)):
            return nullcontext()
        return overriding([around_calls(head, lambda _, x: _zeros(x, head.out_features))])

    return block


def run_for_hooks(host: Host, forward: Forward | None) -> Callable[[Batch], None]:
    """The function that runs a batch in such a block."""
    block = without_logits(host, forward)

    def run(batch: Batch) -> None:
        with block():
            batch.run(forward)

    return run


def _zeros(like: Tensor, width: int) -> Tensor:
    """A mapped page is zero without being written, and takes no memory until it is."""
    size = like.shape[:-1].numel() * width * like.itemsize
    if size < _MAPPED_FROM or not are_plain((like,), like.dtype):
        return like.new_zeros(*like.shape[:-1], width)
    pages = torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=like.dtype)
    # Autograd would copy all of a view that is changed in place.
    return pages.view(*like.shape[:-1], width).detach()


def picked(values: Tensor, columns: Int[Tensor, "batch read"]) -> Tensor:
    """Each row's values at its columns."""
    rows = torch.arange(len(values), device=values.device)[:, None]
    return values[rows, columns.to(values.device)]


@contextmanager
def whole_vocabulary() -> Iterator[None]:
    """A block in which `logits_at` computes every token's logit."""
    token = _whole_vocabulary.set(True)
    try:
        yield
    finally:
        _whole_vocabulary.reset(token)


def unwatched_unembedding(host: Host) -> nn.Module | None:
    """The layer that gives the logits, unless a hook or the user's code could see its output."""
    parts = host.unembedding()
    if not parts or has_global_hooks() or forward_hooks(host.module):
        return None
    if any(host.storage.kind((parts[0], name)) for name in own_parameters(parts[0])):
        return None
    around = (host.module, getattr(host, "pretrained", None), host.generator)
    if not all(from_library(module) for module in around if module is not None):
        return None
    hooked = any(host.foreign_hooks(module) for part in parts for module in part.modules())
    return None if hooked else parts[0]
