"""Giving the feature the value that it has in another example.

An erasure moves a feature to its mean, which may be a value that never occurs. That can harm a
model that ignores the feature. A real value cannot.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from compolens.batch.batch import Batch
from compolens.core.data.batches import count_examples, digest
from compolens.core.runtime.precision import full_precision
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import derive, generator
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.editing import editing
from compolens.run.ready import called
from compolens.run.scorer import Score
from compolens.syntax.erasers.probe import ridge
from compolens.units.calls import real_or_all
from compolens.units.patch import Activation
from compolens.units.positions import Mask
from compolens.units.subspace import Subspace

_DONORS, _TOKENS = 64, 32  # examples, and the most tokens kept of each: with a label, and without
_ROWS = 256  # that are matched at once

# One example's activations by site, and which of these tokens have a label.
Tokens = tuple[Float[Tensor, "token width"], Bool[Tensor, " token"]]
Donor = dict[str, Tokens]


@dataclass(frozen=True)
class Source:
    """Where the other examples come from.

    Attributes:
        labelled: Which tokens of each batch have a label, if that is known.
        run: Runs the model on a batch.
        processes: Those that the batches are spread over.
    """

    batches: Sequence[Any]
    labelled: Sequence[Mask]
    run: Callable[[Any], Any]
    processes: ProcessGroup


def donors_from(
    host: Host, subspaces: dict[str, Subspace], source: Source, seed: int
) -> list[Donor]:
    """A random few of all processes' examples."""
    with source.processes.fail_together(), torch.no_grad():
        own = _own_donors(host, subspaces, source, seed)
    found = {key: donor for part in source.processes.gather(own) for key, donor in part.items()}
    return [found[key] for key in sorted(found)[:_DONORS]]


def _own_donors(
    host: Host, subspaces: dict[str, Subspace], source: Source, seed: int
) -> dict[tuple[int, str, int], Donor]:
    """A random few of this process's examples, as the model runs them now."""
    ranked: dict[tuple[int, str, int], int] = {}
    for index, batch in enumerate(source.batches):
        name, rows = digest(batch), list(range(count_examples(batch) or 1))
        if source.labelled:
            rows = source.labelled[index].any(1).nonzero()[:, 0].tolist()
        ranked |= {(derive(seed, "donor", name, row), name, row): index for row in rows}
    chosen, found = sorted(ranked)[:_DONORS], dict[tuple[int, str, int], Donor]()
    for index in sorted({ranked[key] for key in chosen}):
        keys = [key for key in chosen if ranked[key] == index]
        donors = _read(host, subspaces, source, index, [row for *_, row in keys])
        found |= dict(zip(keys, donors, strict=True))
    return found


def _read(
    host: Host, subspaces: dict[str, Subspace], source: Source, index: int, rows: list[int]
) -> list[Donor]:
    """Some rows of one batch, without their padding."""
    donors = [Donor() for _ in rows]
    batch = Batch(host, source.batches[index])

    def keep(x: Activation, site: str) -> None:
        if site in donors[0]:  # a score may run the model again
            return
        x = batch.by_example(site, x) if source.labelled else x
        x = x.reshape(len(x), -1, len(subspaces[site].mean))
        real = real_or_all(batch.real_at(site), x.shape[:2])
        labelled = source.labelled[index] if source.labelled else real
        for donor, row in zip(donors, rows, strict=True):
            row %= len(x)  # or on fewer rows
            kinds = [m.nonzero()[:, 0] for m in (labelled[row], real[row] & ~labelled[row])]
            kept = torch.cat([at[:: len(at) // (_TOKENS + 1) + 1] for at in kinds])
            donor[site] = x[row][kept.to(x.device)].cpu(), labelled[row][kept]

    with editing(host, list(subspaces), keep, copies=False):
        source.run(batch)
    return donors


class Swap:
    """Each row gets a donor. Each token takes the feature from the donor's most similar token.

    So sentences need not line up. If only nouns have labels, a noun gets a noun's value, and any
    other word keeps its own.
    """

    def __init__(
        self, host: Host, subspaces: dict[str, Subspace], donors: list[Donor], seed: int
    ) -> None:
        self._host, self._subspaces, self._seed, self._draw = host, subspaces, seed, seed
        self._sites = {
            site: _Donors([donor[site] for donor in donors], subspace)
            for site, subspace in subspaces.items()
        }

    def applied(self) -> AbstractContextManager[None]:
        """A block in which the feature is swapped. Run each batch through `scored`."""
        return editing(self._host, list(self._sites), self._edit, copies=False)

    def scored(self, score: Score, batch: Batch) -> Any:
        """Donors are chosen by the batch's content, so that they do not depend on its process."""
        self._draw = derive(self._seed, digest(batch.source))
        return called(score, batch)

    def _edit(self, x: Activation, site: str) -> Activation:
        donors, subspace = self._sites[site], self._subspaces[site].like(x)
        drawn = generator(self._draw, "donors")
        rows = torch.randint(len(donors), (len(x),), generator=drawn, device="cpu")
        parts = zip(x.split(_ROWS), rows.split(_ROWS), strict=True)
        return subspace.set(x, torch.cat([donors.nearest(*part, subspace) for part in parts]))


class _Donors:
    """One site's donors, with each token split into the feature's coordinates and the rest."""

    def __init__(self, examples: list[Tokens], subspace: Subspace) -> None:
        x, labelled = (pad_sequence(list(part), True) for part in zip(*examples, strict=True))
        real = pad_sequence([torch.ones_like(marks) for _, marks in examples], True)
        subspace = subspace.like(x)
        if subspace.reach is not None:  # the coordinates of a massive token mean nothing
            ordinary = real & (x.to(subspace.mean).norm(dim=2) <= subspace.reach)
            real = ordinary if ordinary.any() else real
        x, labelled, real = (part[real.any(1)] for part in (x, labelled, real))
        x = x.unflatten(2, subspace.shape)
        rest = _rest(x, subspace)
        # Or a few large dimensions would decide what is similar.
        scale = rest[real].std(0, correction=0)
        scale = scale + 0.1 * scale.mean() + 1e-12
        rest, marks = rest / scale, labelled[real]
        # A linear probe tells which other tokens are of the kind that has a label.
        kind = ridge(rest[real], marks[:, None].to(rest))[:, 0]
        scores = rest[real] @ kind
        self._cut = float((scores[marks].mean() + scores[~marks].mean()).nan_to_num(-torch.inf) / 2)
        self._parts = [subspace.read(x), rest, labelled & real, scale, kind]

    def __len__(self) -> int:
        return len(self._parts[0])

    def nearest(
        self, x: Activation, rows: Int[Tensor, " batch"], subspace: Subspace
    ) -> Float[Tensor, "batch *position rank"]:
        """For each token, its donor's most similar labelled one's coordinates, or its own."""
        *tables, scale, kind = self._parts = [part.to(x.device) for part in self._parts]
        coordinates, rest, labelled = (table[rows.to(x.device)] for table in tables)
        own = (_rest(x, subspace).to(rest) / scale).reshape(len(x), -1, len(scale))
        with full_precision(x):
            distances = rest.square().sum(2)[:, None] - 2 * own @ rest.mT
            swapped = (own @ kind > self._cut) & labelled.any(1, keepdim=True)
        best = distances.where(labelled[:, None], torch.inf).argmin(2, keepdim=True)
        old = subspace.read(x)
        found = coordinates.take_along_dim(best, 1).to(old).view(old.shape)
        return found.where(swapped.view(*old.shape[:-1], 1), old)


def _rest(x: Activation, subspace: Subspace) -> Float[Tensor, "batch *position width"]:
    return subspace.set(x.to(subspace.mean)).flatten(-len(subspace.shape)) - subspace.mean
