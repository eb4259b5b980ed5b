"""Whether an erasure works on the very split that is scored."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.stream import Batches
from compolens.core.names import brief
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.sites.editing import editing
from compolens.run.reading import stream
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.outliers import norms_of
from compolens.syntax.erasers.scrubber import Scrubber
from compolens.syntax.erasers.targets import Labels, Targets, mismatch

_SPARED = 0.01  # the share of the labelled tokens that may keep the feature, as massive


def doubt(
    host: Host,
    scrubber: Scrubber,
    batches: Sequence[Any],
    labels: Labels,
    forward: Forward | None,
    seed: int,
    processes: ProcessGroup,
) -> str | None:
    """Why the feature may not be erased from these batches, unless a probe shows that it is."""
    sites, subspaces = scrubber.sites, scrubber._subspaces
    if not any(row.get("decodable") for row in scrubber._checks):
        return "no linear probe found the feature there in the first place"
    try:
        targets, held = _read(host, scrubber, batches, labels, forward, seed, processes)
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        # A split is made for the score, and need not suit the fit's labels= or forward=.
        return (
            "the erasure cannot be verified on this split. That needs batches with the inputs and "
            f"labels that fit_scrubber reads ({type(error).__name__}: {str(error)[:160]})"
        )
    numbered = any(names[0].isdigit() for names in (targets.names, scrubber.names))
    if not numbered and set(targets.names).isdisjoint(scrubber.names):
        return f"this split is labelled with another feature: {brief(targets.names)}"
    by_batch = [(targets.columns(part.values), part.examples) for part in targets.probed]
    columns, examples = (
        _joined(list(parts), processes, host.device) for parts in zip(*by_batch, strict=True)
    )
    rows = []
    for site in sites:
        x = _joined(held.pop(site), processes, host.device)
        subspace = subspaces[site].like(x)
        spared = float((norms_of(x.flatten(1)) > (subspace.reach or math.inf)).float().mean())
        if spared > _SPARED:
            return f"{spared:.0%} of its labelled tokens are massive at {site!r}, and not erased"
        before, after = (part.flatten(1).to(subspace.mean) for part in (x, subspace.set(x)))
        truth = targets.truth(columns)
        rows.append(probe.compare(before, after, truth, examples, classes=targets.classes))
    if all(probe.erased(row, rows) for row in rows):
        return None
    if not any(map(probe.decodable, rows)):
        return "no linear probe found the feature on this split in the first place"
    first, last = (max(row[f"auc_{when}"] for row in rows) for when in ("before", "after"))
    unsure = all(probe.erased(row, rows, more_data=math.inf) for row in rows)
    return (
        f"the erasure is not verified on this split: a probe's AUC goes from {first:.2f} to "
        f"{last:.2f}, and "
        + (
            "there are too few different examples to show that little is left"
            if unsure
            else "some of the feature may be left. Fit on data that is more like it"
        )
    )


def _read(
    host: Host,
    scrubber: Scrubber,
    batches: Sequence[Any],
    labels: Labels,
    forward: Forward | None,
    seed: int,
    processes: ProcessGroup,
) -> tuple[Targets, dict[str, list[Tensor]]]:
    """The labels, and each site's activations at the probe's tokens, under the earlier erasers."""
    sites, subspaces = scrubber.sites, scrubber._subspaces
    options: dict[str, Any] = {"site": sites[0], "seed": seed, "processes": processes}
    held: dict[str, list[Tensor]] = {site: [] for site in sites}

    def erased(_: Any, batch: Any) -> None:
        # These hooks come after those that read, which so see what each eraser is given.
        with editing(host, sites, lambda x, site: subspaces[site].like(x).set(x), copies=False):
            Batch(host, batch).run(forward)

    def run(part: Sequence[Any], visit: Any) -> None:
        with processes.fail_together():
            stream(host, Batches(part), sites, visit, forward=erased, seed=seed, progress=False)

    def note_axes(batch: Batch, seen: dict[str, Tensor]) -> None:
        x = batch.by_example(sites[0], seen[sites[0]])
        options["axes"] = x.ndim - len(subspaces[sites[0]].shape)

    def keep(batch: Batch, seen: dict[str, Tensor]) -> None:
        for site, parts in held.items():
            x, layout = batch.by_example(site, seen[site]), targets.layouts[len(parts)]
            if x.shape != (*layout, *subspaces[site].shape):
                raise mismatch(site, layout, list(x.shape[: len(layout)]))
            places = targets.probed[len(parts)].places.to(x.device)
            parts.append(x.flatten(0, len(layout) - 1)[places].cpu())

    run(batches[:1], note_axes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Fewer than")  # that is advice for a fit
        targets = Targets(host, batches, [], labels, fold=(0, 1), **options)
    run(batches, keep)
    return targets, held


def _joined(parts: list[Tensor], processes: ProcessGroup, device: torch.device) -> Tensor:
    return torch.cat(processes.interleave(parts)).to(device)
