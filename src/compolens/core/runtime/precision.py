"""Switching autocast and TF32 off, for arithmetic that needs float32 or better."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from compolens.core.runtime.cleanup import cleanup_stack


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """A block without autocast on this tensor's device."""
    kind = x.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


@contextmanager
def exact_float32() -> Iterator[None]:
    """A block in which float32 products are not rounded to TF32 or bfloat16."""
    backends: Any = torch.backends
    operations = backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul
    with cleanup_stack() as undo:
        # From the top down. A switch that follows its parent is left alone: writing would pin it.
        for switch in (backends, backends.cudnn, *operations):
            if switch.fp32_precision != "ieee":
                undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
        yield


def with_float64(device: torch.device) -> torch.device:
    """This device or, since Apple's GPUs have no float64, the CPU."""
    return torch.device("cpu") if device.type == "mps" else device
