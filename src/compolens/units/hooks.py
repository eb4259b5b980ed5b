"""Hooks on the units of many layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.core.names import brief
from compolens.hosts import overrides
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.hooks import attached
from compolens.hosts.weights.naming import PATCHED
from compolens.units.calls import Call, tracking
from compolens.units.positions import Chosen
from compolens.units.taps import Tap, Values

Taps = Mapping[str, Tap]
UnitEdit = Callable[[str, Values, Call], Values | None]


@contextmanager
def hooked(host: Host, taps: Taps, edit: UnitEdit) -> Iterator[None]:
    """Replace each tap's values by `edit(its name, values, call)`, unless that is `None`."""

    def hook(name: str, call: Call) -> Any:
        return taps[name].hook(lambda values: edit(name, values, call), lambda: call.ids)

    sites = {tap.name: tap.module for tap in taps.values()}
    with (
        host.changeable(),
        tracking(host, sites) as calls,
        attached(hook(name, calls[tap.name]) for name, tap in taps.items()),
    ):
        yield


@contextmanager
def firing(
    host: Host, taps: Taps, positions: Chosen | None = None
) -> Iterator[dict[str, Bool[Tensor, " unit"]]]:
    """Notes which units are ever other than 0 in the block. Silent ones would be no control."""
    fired: dict[str, Tensor] = {}

    def note(name: str, x: Values, call: Call) -> None:
        at = call.mask(positions, x) if positions else call.real_in(x)
        now = (x.ne(0) & at.to(x.device)[..., None]).flatten(0, 1).any(0)
        fired[name] = fired.get(name, now) | now

    with torch.no_grad(), hooked(host, taps, note):
        yield fired


@contextmanager
def as_a_mask(taps: Taps) -> Iterator[Callable[[], bool]]:
    """Pause as a mask does. Yields a test that is false under `unmasked`."""
    mark = partial(bool)  # an object of its own, to be found again
    modules = [tap.module for tap in taps.values()][:1]
    with overrides.overriding(overrides.Override(module, PATCHED, mark) for module in modules):
        yield lambda: any(mark in overrides.active(module, PATCHED) for module in modules)


def require_called(taps: Taps, fired: Any) -> None:
    """Refuse layers that are not among those that `fired`."""
    if missed := [tap.name for name, tap in taps.items() if name not in fired]:
        raise ValueError(
            f"The model never calls the layers that hold {brief(missed, 3)}, so their units' "
            "values are out of reach. torch's MultiheadAttention, for one, reads that weight "
            "directly. Leave these weights out, or ablate to zero."
        )
