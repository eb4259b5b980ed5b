"""GPT-2's activation as one operation, where its libraries spell it out in eight."""

from contextlib import AbstractContextManager
from functools import partial

import torch.nn.functional as F
from torch import nn

from compolens.hosts.adapters.base import Host
from compolens.hosts.overrides import Override, overriding

_FUSED = partial(F.gelu, approximate="tanh")


def is_fused(module: nn.Module) -> bool:
    """Whether this is such an activation, inside the block."""
    return module.forward is _FUSED


def fused_gelu(host: Host) -> AbstractContextManager[None]:
    """A block in which it is. The function is the same, so only the rounding differs."""
    spelled_out = [
        module
        for module in host.modules()
        if (type(module).__module__, type(module).__name__)
        == ("transformers.activations", "NewGELUActivation")
        and "forward" not in vars(module)
    ]
    return overriding(Override(module, "forward", lambda _: _FUSED) for module in spelled_out)
