"""Setting some units of a site to zero."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.hosts.adapters.base import Host
from compolens.hosts.running.activations import editing


def silenced(
    host: Host, site: str, units: Bool[Tensor, " unit"], shape: Sequence[int]
) -> AbstractContextManager[None]:
    """A block in which the marked units are 0. In this `shape` they broadcast to the site."""
    marks = units.view(*shape).to(host.device)

    def edit(x: Tensor, _: str) -> Tensor:
        last = x.shape[-len(shape) :]
        if len(last) < len(shape) or any(n not in (1, m) for n, m in zip(shape, last, strict=True)):
            raise ValueError(
                f"{site!r} has shape {list(x.shape)} here, but {len(units)} units were explained "
                "there. Use the model that they were explained in."
            )
        return torch.where(marks.to(x.device), 0, x)

    return editing(host, site, edit, copies=False)
