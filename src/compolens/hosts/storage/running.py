"""What a quantized, offloaded or sharded model needs while we run it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from compolens.core.runtime.cleanup import cleanup_stack
from compolens.core.runtime.recompute import in_checkpoint, recomputable, recomputing
from compolens.core.runtime.shards import Exchange, exchanging
from compolens.core.runtime.torch_internals import in_function_transform
from compolens.hosts.members import own_parameters
from compolens.hosts.overrides import Override, around_calls, around_forward, overriding
from compolens.hosts.storage.places import Storage
from compolens.hosts.storage.quantized import passing_gradients

# On some processors, bitsandbytes would repack its weights for good, for a kernel with no gradient.
_REPACKS = "support_avx512bf16_for_cpu"


@contextmanager
def running(root: nn.Module, storage: Storage) -> Iterator[None]:
    """A block for our passes. Afterwards the model holds the tensors that it held before."""
    changes = [around_forward(layer, passing_gradients(layer)) for layer in storage.quantized]
    changes += [
        Override(layer, _REPACKS, lambda _: False)
        for layer in storage.quantized
        if vars(layer).get(_REPACKS)
    ]
    with cleanup_stack() as undo:
        for module in dict.fromkeys(module for module, _ in storage.offloaded):
            changes.append(around_forward(module, partial(_reloading, storage, module)))
            # accelerate makes new parameters at each call, and leaves them loaded if it stops.
            for name, parameter in own_parameters(module).items():
                undo.callback(module.register_parameter, name, parameter)
        if exchange := undo.enter_context(exchanging(storage.modules)):
            changes.append(around_calls(root, partial(_recovering, exchange)))
            for module in exchange.modules:  # the outermost one stays gathered after a pass
                module.reshard()
                undo.callback(module.reshard)
        with overriding(changes):
            yield


def _reloading(
    storage: Storage, layer: nn.Module, usual: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The backward pass loads the weights again. Autograd would keep all of them on the device."""
    if not torch.is_grad_enabled() or in_checkpoint() or in_function_transform():
        return usual(*args, **kwargs)

    def mark() -> None:
        for name, parameter in own_parameters(layer).items():
            recomputable(parameter, partial(storage.values, (layer, name)))

    with recomputing(before_saving=mark):
        return usual(*args, **kwargs)


def _recovering(exchange: Exchange, usual: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return usual(*args, **kwargs)
    except BaseException:  # also a stop at a site
        exchange.reset()
        raise
