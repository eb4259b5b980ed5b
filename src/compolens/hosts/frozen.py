"""Freezing a model while we run it, and restoring its state afterwards."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from compolens.core.runtime.cleanup import cleanup_stack
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.base import Host
from compolens.hosts.members import own_buffers, own_parameters
from compolens.hosts.storage.running import running


@contextmanager
def frozen(host: Host, seed: int) -> Iterator[Callable[..., None]]:
    """Evaluation mode, no gradients for parameters, and seeded randomness, until the block ends.

    Yields the `reseed` function of `fork_rng`.
    """
    modules = host.modules()
    with cleanup_stack() as undo:
        undo.enter_context(running(host.module, host.storage))
        parameters = {p for module in modules for p in own_parameters(module).values()}
        for module in modules:
            undo.callback(object.__setattr__, module, "training", module.training)
            for name, buffer in own_buffers(module).items():
                undo.callback(_restore_buffer, module, name, buffer, buffer.detach().clone())
        for parameter in parameters:
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        # Not model.eval(): some layers, such as LoRA's, rewrite their weights in train().
        for module in modules:
            object.__setattr__(module, "training", False)
        # cuDNN has no backward pass for a recurrent layer in evaluation mode.
        if any(isinstance(module, nn.RNNBase) for module in modules):
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        with fork_rng(seed, {host.device, *(p.device for p in parameters)}) as reseed:
            yield reseed


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, value: Tensor) -> None:
    if own_buffers(module).get(name) is not buffer:
        nn.Module.__setattr__(module, name, buffer)
    # A needless write would invalidate any graph of the user's that has saved the buffer.
    if not buffer.is_meta and not torch.equal(buffer, value):
        buffer.data = value
