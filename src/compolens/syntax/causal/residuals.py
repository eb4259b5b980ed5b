"""Scaling what the labels leave unexplained along the directions of a swap.

If the answers follow the feature, that residual is noise, and its sign does not matter. If they
follow a correlate, the residual holds the right answer wherever the two disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import digest
from compolens.core.runtime.precision import full_precision
from compolens.core.runtime.seeds import generator
from compolens.hosts.sites.editing import editing
from compolens.run.ready import called
from compolens.run.scorer import Score
from compolens.syntax.causal.labelled import LabelledSplit, Unlabelled
from compolens.syntax.erasers.leace import generalized_inverse
from compolens.syntax.erasers.matching import moved_by_a_swap
from compolens.syntax.erasers.outliers import norms_of
from compolens.syntax.erasers.targets import TokenGroup
from compolens.units.patch import Activation
from compolens.units.subspace import Subspace

_KEY, _SAME = 16, 0.05  # numbers that tell a token; a share of their spread, for rounding
_ROWS = 1024  # that are looked up at once


class Residuals:
    """Those of one split's labelled tokens.

    A score may run its inputs in any layout, so tokens are known by their first site's activation.
    """

    def __init__(self, split: LabelledSplit) -> None:
        scrubber, self._split = split.scrubber, split
        self._subspaces = {
            site: moved_by_a_swap(fit, scrubber._explained(fit))
            for site, fit in scrubber._fits.items()
        }
        self._first, first = next(iter(self._subspaces.items()))
        drawn = generator(split.seed, "keys")
        keys = torch.randn(_KEY, len(first.mean), generator=drawn, device="cpu")
        self._key = Subspace(first.shape, first.mean, keys, keys)
        self._same = _SAME * (_KEY * float(scrubber._fits[self._first].covariance.trace())) ** 0.5
        self._keys: dict[str, Float[Tensor, "token key"]] = {}
        self._coordinates = self._read()

    def _read(self) -> dict[tuple[str, str], tuple[Tensor, Tensor]]:
        """By batch and site, the coordinates that the labels predict, and the rest."""
        names, values = list[str](), list[Tensor]()
        read: dict[str, list[Tensor]] = {site: [] for site in self._subspaces}

        def visit(batch: Batch, _: Any, tokens: TokenGroup, seen: dict[str, Tensor]) -> None:
            names.append(digest(batch.source))
            values.append(tokens.values)
            self._keys[names[-1]] = self._key.like(x := seen[self._first]).read(x)
            for site, x in seen.items():
                subspace = self._subspaces[site].like(x)
                ordinary = norms_of(x.flatten(1)) <= (subspace.reach or torch.inf)
                read[site].append(subspace.read(x).where(ordinary[:, None], torch.nan).cpu())

        targets, found = self._split.read(visit, for_probe=False), {}
        labels = [targets.columns(own).cpu().double() - targets.mean for own in values]
        labels = [torch.cat([own, own.new_ones(len(own), 1)], 1) for own in labels]
        for site, parts in read.items():
            weights = self._regression(torch.cat(labels), torch.cat(parts).double())
            for name, own, part in zip(names, labels, parts, strict=True):
                predicted = (own @ weights).to(part)
                found[name, site] = predicted, (part - predicted).nan_to_num(0)
        return found

    def _regression(
        self, labels: Float[Tensor, "token label"], x: Float[Tensor, "token rank"]
    ) -> Float[Tensor, "label rank"]:
        """Over all processes' tokens. Massive ones are NaN, and left out."""
        labels, total = labels * ~x.isnan().any(1, keepdim=True), self._split.processes.sum
        return generalized_inverse(total(labels.T @ labels)) @ total(labels.T @ x.nan_to_num(0))

    @contextmanager
    def scaled(self, factor: float) -> Iterator[None]:
        """A block in which they are so many times as large. Run each batch through `scored`."""
        self._factor, self._found = factor, torch.zeros((), device=self._split.host.device)
        with editing(self._split.host, list(self._subspaces), self._edit, copies=False):
            yield
        counts = float(self._found), sum(map(len, self._keys.values()))
        found, labelled = map(sum, zip(*self._split.processes.gather(counts), strict=True))
        if 2 * found < labelled:
            raise Unlabelled("The score must run the very inputs that the split has labels for")

    def scored(self, score: Score, batch: Batch) -> Any:
        """The score, with this batch's tokens looked for."""
        self._batch = digest(batch.source)
        return called(score, batch)

    def _edit(self, x: Activation, site: str) -> Activation:
        if not len(self._keys[self._batch]):
            return x
        if site == self._first:
            self._tokens = self._looked_up(x)
        (rows, known), subspace = self._tokens, self._subspaces[site].like(x)
        predicted, residual = (part.to(x.device) for part in self._coordinates[self._batch, site])
        target = (predicted + self._factor * residual)[rows.to(x.device)]
        return subspace.set(x.reshape(-1, *subspace.shape), target, known[:, None]).view(x.shape)

    def _looked_up(self, x: Activation) -> tuple[Int[Tensor, " token"], Bool[Tensor, " token"]]:
        """For each token the nearest labelled one, and whether it is that token."""
        own, keys = self._key.like(x).read(x).view(-1, _KEY), self._keys[self._batch]
        with full_precision(x):
            nearest = [torch.cdist(part, keys).min(1) for part in own.split(_ROWS)]
        distances, rows = map(torch.cat, zip(*nearest, strict=True))
        known = distances <= self._same
        self._found += known.sum().to(self._found)
        return rows, known
