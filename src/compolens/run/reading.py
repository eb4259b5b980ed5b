"""Running a model over data, to read its activations."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.sites.axes import UnitAxis
from compolens.hosts.sites.editing import (
    Activation,
    SiteHook,
    StopForward,
    editable_sites,
    editing,
    on_sites,
    require_once,
    select_sites,
)
from compolens.hosts.weights.naming import require_loaded
from compolens.run.ready import Function, called
from compolens.run.shortcuts.logits import run_for_hooks


def read_activations(
    model: Any,
    data: Any,
    *,
    sites: names.Patterns,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Activation]:
    """Run the model on the data, and return each site's activations, joined along the batch axis.

    Args:
        model: A model of any host. It runs in evaluation mode, without gradients.
        data: Batches or single examples.
        sites: Names or globs over `compolens.sites(model)`.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Seeds whatever the loader or the model draws.
        progress: Whether to show a bar.

    Examples:
        >>> activations = cl.read_activations(model, batches, sites="blocks.*.hook_resid_post")
    """
    host, batches = host_of(model), Batches(data, batch_size)
    seen: dict[str, list[Tensor]] = {name: [] for name in select_sites(host, sites)}

    def keep(_: Any, activations: dict[str, Activation]) -> None:
        for site, activation in activations.items():
            seen[site].append(activation)

    stream(host, batches, sites, keep, forward=forward, seed=seed, progress=progress)
    for site, parts in seen.items():
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The activations at {site!r} differ in shape between batches. "
                "Pad all batches to one length, or read them one at a time."
            )
    return {site: torch.cat(parts) for site, parts in seen.items()}


def stream(
    host: Host,
    batches: Batches,
    sites: names.Patterns,
    visit: Callable[[Batch, dict[str, Activation]], None],
    *,
    forward: Forward | None,
    seed: int,
    progress: bool,
    stop_early: bool = False,
    first_pass: AbstractContextManager[None] | None = None,
) -> None:
    """Call `visit(batch, activations)` for each batch.

    With `stop_early`, the default forward pass ends at the last site. The first batch still runs
    whole, to show that each site fires once. It runs inside the block `first_pass`.
    """
    require_loaded(host)
    chosen = select_sites(host, sites)
    seen: dict[str, Tensor] = {}
    stopping, run = False, run_for_hooks(host, forward)

    def record(activation: Tensor, site: str) -> None:
        seen[site] = activation.clone()  # in-place layers overwrite the original later
        if stopping and len(seen) == len(chosen):
            raise StopForward

    hooks = [SiteHook(name, module, record) for name, module in chosen.items()]
    with frozen(host, seed), torch.no_grad(), on_sites(host, hooks):
        for given in tqdm(batches, "Reading", batches.count, leave=False, disable=not progress):
            batch = Batch(host, given)
            with suppress(StopForward), first_pass or nullcontext():
                run(batch)
            first_pass = None
            require_once({hook.site: hook.calls for hook in hooks})
            for hook in hooks:
                hook.calls = 0
            visit(batch, dict(seen))
            seen.clear()
            stopping = stop_early and forward is None


def unit_shapes(
    host: Host, sites: names.Patterns, function: Function, batches: Batches
) -> dict[str, list[int]]:
    """For each site, the shape in which one value for each of its units broadcasts to it."""
    chosen = editable_sites(host, sites)
    axes, seen = {site: UnitAxis() for site in chosen}, dict[str, Tensor]()

    def keep(activation: Activation, site: str) -> None:
        seen[site] = activation.to("meta")

    with frozen(host, 0), torch.no_grad(), ExitStack() as watching:
        for site, module in chosen.items():
            watching.enter_context(axes[site].watching(module))
        with editing(host, list(chosen), keep, copies=False):
            called(function, batch := Batch(host, next(batches.peek())))
    require_once({site: int(site in seen) for site in chosen})
    shapes = {}
    for site, x in seen.items():
        real = batch.real_at(site)
        if real is not None and x.ndim > 3 and site.endswith(("hook_pattern", "hook_attn_scores")):
            raise ValueError(f"{site!r} has no vector for each token. Choose another site.")
        if real is not None and x.ndim > 3:
            shapes[site] = list(x.shape[2:])
        else:
            axis = axes[site].of(x, site) % x.ndim
            shapes[site] = [x.shape[axis], *[1] * (x.ndim - 1 - axis)]
    return shapes
