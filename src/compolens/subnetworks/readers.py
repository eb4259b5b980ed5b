"""The weights that read a site's units, so that a mask on them silences those units."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Protocol

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import leaves
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.frozen import frozen
from compolens.hosts.sites.editing import editing
from compolens.hosts.weights.naming import CONVOLUTIONS, Weight, layer_weights
from compolens.hosts.weights.neuron_layers import input_axis
from compolens.run.patches import patched
from compolens.subnetworks.selection.units import Selection, neurons_of, of_units
from compolens.subnetworks.sets.masking import masked
from compolens.units.dictionaries.known_features import KnownFeatures
from compolens.units.hooks import Taps, hooked
from compolens.units.taps import Tap, Values, tap_at, tap_of

_TOLERANCE = 0.05  # of what silencing changes; 16-bit products round otherwise than zeros do


class ExplanationsLike(Protocol):
    """A `compolens.Explanations`."""

    def _silencing(
        self, concept: Any, dictionaries: Any
    ) -> tuple[str, Bool[Tensor, " unit"], list[int], KnownFeatures | None]: ...


def readers_of(
    host: Host, site: str, shape: list[int], batch: Any, forward: Forward | None
) -> Selection:
    """Find them by silencing every other unit, and check that masking them does the same."""
    probe = torch.arange(torch.Size(shape).numel(), device="cpu") % 2 == 0
    weights = layer_weights(host)
    taps = _taps(host, weights, len(probe))

    def run(block: AbstractContextManager[None]) -> tuple[Tensor, dict[str, Tensor]]:
        sizes: dict[str, Tensor] = {}

        def read(name: str, values: Values, _: Any) -> None:
            sizes[name] = values.abs().sum((0, 1), dtype=torch.float32).cpu()

        with frozen(host, 0), torch.no_grad(), block, hooked(host, taps, read):
            output = Batch(host, batch).run(forward)
        tensors = (x for x in leaves(output) if isinstance(x, Tensor) and x.is_floating_point())
        return next(tensors, probe).float(), sizes

    (intact, before), (wanted, after) = (
        run(nullcontext()),
        run(patched(host, {site: tap_at(host, site, shape)}, {site: probe}, "a probe")),
    )
    found = [
        name
        for name, sizes in after.items()
        if before[name][probe].any() and not sizes[probe].any()
        if torch.allclose(sizes[~probe], before[name][~probe], 1e-3)
    ]
    if found:
        units = {n: neurons_of(weights[n], (_axis(weights[n]),), "neuron", "input") for n in found}
        units = {name: replace(unit, group=found[0]) for name, unit in units.items()}
        selection = of_units(weights, "neuron", units)
        got, _ = run(masked(host, selection.masks({found[0]: probe}), None, keep=False))
        if (got - wanted).norm() < _TOLERANCE * (intact - wanted).norm():
            return selection
    raise ValueError(
        f"No mask on weights silences the units of {site!r} and nothing else, as when a skip "
        "connection or a normalization reads them too. Explain an MLP's hidden units or the end of "
        "a ResNet's stage. concept_test silences units at any site."
    )


def passing_through(host: Host, taps: Taps, site: str, run: Callable[[], Any]) -> tuple[str, int]:
    """The tap that has the very values of a site in this run, and how many units wide those are."""
    seen: dict[str, tuple[Tensor, int]] = {}
    at_site: list[Tensor] = []

    def read(name: str, values: Values, _: Any) -> None:
        seen[name] = values.flatten().sort().values, values.shape[-1]

    def keep(x: Tensor, _: str) -> None:
        at_site.append(x.flatten().sort().values)  # whichever way its axes lie

    reading = editing(host, site, keep, copies=False)
    with frozen(host, 0), torch.no_grad(), hooked(host, taps, read), reading:
        run()
    for name, (values, width) in seen.items():
        if torch.equal(values, at_site[-1]):
            return name, width
    raise ValueError(
        f"None of this subnetwork's units are those of {site!r}. Explain the site where they "
        "pass, such as an MLP's activation, or find them there with rank_units(sites=)."
    )


def _taps(host: Host, weights: dict[str, Weight], width: int) -> dict[str, Tap]:
    taps = {}
    for name, weight in weights.items():
        plain = weight.parameter.ndim > 1 and weight.adapts is None and not weight.is_embedding
        if plain and weight.parameter.shape[_axis(weight)] == width:
            with suppress(ValueError):  # its input cannot be reached
                taps[name] = tap_of(host, weight, "input")
    return taps


def _axis(weight: Weight) -> int:
    owner: Any = weight.owners[0][0]
    return int(not owner.transposed) if isinstance(owner, CONVOLUTIONS) else input_axis(weight)
