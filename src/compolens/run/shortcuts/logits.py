"""A language model's logits at a few positions, without computing those that nobody reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from compolens.core.runtime.torch_internals import forward_hooks, has_global_hooks
from compolens.hosts.adapters.base import Host, logits_of
from compolens.hosts.libraries import from_library
from compolens.hosts.members import own_parameters
from compolens.hosts.overrides import around_calls, overriding
from compolens.hosts.weights.neuron_layers import only_multiplies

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
    shortened = False

    def unembed(usual: Callable[..., Tensor], states: Tensor) -> Tensor:
        nonlocal shortened
        if states.ndim != 3:  # such as ProphetNet's, with an axis for each token ahead
            return usual(states)
        shortened = True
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
        # Filling the rest takes a tenth of a short pass, and only a gradient would cross it.
        blank = few.new_zeros if few.requires_grad else few.new_empty
        wide = blank(*few.shape[:2], head.out_features)
        return wide.index_fill_(2, tokens, 0).index_add_(2, tokens, few)

    head: Any = unwatched_unembedding(host)
    with overriding([] if head is None else [around_calls(head, unembed)]):
        logits = logits_of(host, run())
    return logits if shortened or logits.ndim != 3 else picked(logits, columns)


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
