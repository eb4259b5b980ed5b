"""A scored split, read as the fit read its data: the labels, and the tokens that have one."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.stream import Batches
from compolens.core.names import brief
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Forward, Host
from compolens.run.reading import stream
from compolens.syntax.erasers.intervention import erasing
from compolens.syntax.erasers.scrubber import Scrubber
from compolens.syntax.erasers.targets import Labels, Targets, mismatch


class Tokens(NamedTuple):
    """One batch's labelled tokens. `places` index its flattened `layout`."""

    batch: Batch
    layout: torch.Size
    places: Int[Tensor, " token"]
    labels: Float[Tensor, "token label"]
    activations: dict[str, Float[Tensor, "token ..."]]


class Unlabelled(Exception):
    """A split is made for the score, and need not suit the fit's `labels=` or `forward=`."""


@dataclass(frozen=True)
class LabelledSplit:
    """One split's batches, with the `labels` and `forward` of a scrubber's fit."""

    host: Host
    scrubber: Scrubber
    batches: Sequence[Any]
    labels: Labels
    forward: Forward | None
    seed: int
    processes: ProcessGroup

    def read(self, visit: Callable[[Tokens], None], *, for_probe: bool) -> Targets:
        """Visit each batch's labelled tokens.

        `for_probe` takes only as many as a probe needs, at each site under the earlier erasers.
        """
        try:
            targets = self._read(visit, for_probe)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise Unlabelled(
                "That needs batches with the inputs and labels that fit_scrubber reads "
                f"({type(error).__name__}: {str(error)[:160]})"
            ) from error
        numbered = any(names[0].isdigit() for names in (targets.names, self.scrubber.names))
        if not numbered and set(targets.names).isdisjoint(self.scrubber.names):
            raise Unlabelled(f"It is labelled with another feature: {brief(targets.names)}")
        return targets

    def _read(self, visit: Callable[[Tokens], None], for_probe: bool) -> Targets:
        host, sites, subspaces = self.host, self.scrubber.sites, self.scrubber._subspaces
        options: dict[str, Any] = {"site": sites[0], "seed": self.seed}
        options |= {"processes": self.processes, "fold": (0, 1) if for_probe else None}

        def erased(_: Any, batch: Any) -> None:
            # These hooks come after those that read, which so see what each eraser is given.
            with erasing(host, subspaces):
                Batch(host, batch).run(self.forward)

        def run(part: Sequence[Any], see: Any) -> None:
            forward = erased if for_probe else self.forward
            with self.processes.fail_together():
                stream(
                    host, Batches(part), sites, see, forward=forward, seed=self.seed, progress=False
                )

        def note_positions(batch: Batch, seen: dict[str, Tensor]) -> None:
            x = batch.by_example(sites[0], seen[sites[0]])
            options["positions"] = x.shape[1 : -len(subspaces[sites[0]].shape)]

        def keep(batch: Batch, seen: dict[str, Tensor]) -> None:
            (layout, tokens), kept = next(expected), {}
            for site in sites:
                x = batch.by_example(site, seen[site])
                if x.shape != (*layout, *subspaces[site].shape):
                    raise mismatch(site, layout, list(x.shape[: len(layout)]))
                kept[site] = x.flatten(0, len(layout) - 1)[tokens.places.to(x.device)]
            visit(Tokens(batch, layout, tokens.places, targets.columns(tokens.values), kept))

        run(self.batches[:1], note_positions)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Fewer than")  # that is advice for a fit
            targets = Targets(host, self.batches, [], self.labels, **options)
        groups = targets.probed if for_probe else targets.fitted
        expected = zip(targets.layouts, groups, strict=True)
        run(self.batches, keep)
        return targets
