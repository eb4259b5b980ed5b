"""Giving the feature the value that it has in another example.

An erasure moves a feature to its mean, which may be a value that never occurs. That can harm a
model that ignores the feature. A real value cannot, if it moves nothing else. But an eraser's
directions lean on all that correlates with the feature. So the swap has its own, from the tokens
in which the feature and its correlates part.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from compolens.batch.batch import Batch
from compolens.core.data.batches import count_examples, digest, leaves
from compolens.core.runtime.precision import full_precision
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import derive, generator
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.editing import editing
from compolens.syntax.erasers.probe import ridge
from compolens.units.calls import real_or_all
from compolens.units.patch import Activation
from compolens.units.positions import Mask
from compolens.units.subspace import Subspace

_DONORS, _TOKENS = 64, 32  # examples, and the most tokens kept of each: with a label, and without
_MATCHED, _MATCHED_TOKENS = 512, 4  # the same for the directions, which need labels
_APART = 4  # standard deviations between two clusters. One bell that is cut in two gives 2.7.
_ROWS = 256  # that are matched at once

# One example's activations by site, and which of these tokens have a label.
Tokens = tuple[Float[Tensor, "token width"], Bool[Tensor, " token"]]
Donor = dict[str, Tokens]
_OUTPUT = ""  # in place of a site, for a classifier's scores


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


class Swap:
    """Each row gets a donor. Each token takes the feature from the donor's most similar token.

    So sentences need not line up. If only nouns have labels, a noun gets a noun's value, and no
    other word does.
    """

    def __init__(
        self, host: Host, subspaces: dict[str, Subspace], source: Source, seed: int
    ) -> None:
        self._host, self._subspaces, self._seed, self._draw = host, subspaces, seed, seed
        with source.processes.fail_together(), torch.no_grad():
            own = self._donors(source)
        found = {key: donor for part in source.processes.gather(own) for key, donor in part.items()}
        donors = [found[key] for key in sorted(found)[:_MATCHED]]
        self._subspaces = {
            site: _unconfounded(donors, site, subspace) for site, subspace in subspaces.items()
        }
        self._sites = {
            site: _Donors([donor[site] for donor in donors[:_DONORS]], subspace)
            for site, subspace in self._subspaces.items()
        }

    def applied(self) -> AbstractContextManager[None]:
        """A block in which the feature is swapped. Call `draw` before each batch."""
        return editing(self._host, list(self._sites), self._edit, copies=False)

    def draw(self, batch: Any) -> None:
        """Choose the donors by the batch's content, so that they do not depend on its process."""
        self._draw = derive(self._seed, digest(batch))

    def _edit(self, x: Activation, site: str) -> Activation:
        donors, subspace = self._sites[site], self._subspaces[site].like(x)
        drawn = generator(self._draw, "donors")
        rows = torch.randint(len(donors), (len(x),), generator=drawn, device="cpu")
        parts = zip(x.split(_ROWS), rows.split(_ROWS), strict=True)
        return subspace.set(x, torch.cat([donors.nearest(*part, subspace) for part in parts]))

    def _donors(self, source: Source) -> dict[tuple[int, str, int], Donor]:
        """A random few of this process's examples, as the model runs them now."""
        ranked: dict[tuple[int, str, int], int] = {}
        for index, batch in enumerate(source.batches):
            name, rows = digest(batch), list(range(count_examples(batch) or 1))
            if source.labelled:
                rows = source.labelled[index].any(1).nonzero()[:, 0].tolist()
            ranked |= {(derive(self._seed, "donor", name, row), name, row): index for row in rows}
        chosen, found = sorted(ranked)[:_MATCHED], dict[tuple[int, str, int], Donor]()
        for index in sorted({ranked[key] for key in chosen}):
            keys = [key for key in chosen if ranked[key] == index]
            donors = self._read(source, index, [row for *_, row in keys])
            found |= dict(zip(keys, donors, strict=True))
            for key in set(keys).difference(chosen[:_DONORS]):
                found[key] = {site: _few(tokens) for site, tokens in found[key].items()}
        return found

    def _read(self, source: Source, index: int, rows: list[int]) -> list[Donor]:
        """Some rows of one batch, without their padding."""
        host, donors = self._host, [Donor() for _ in rows]
        batch = Batch(host, source.batches[index])

        def keep(x: Activation, site: str) -> None:
            if site in donors[0]:  # a score may run the model again
                return
            x = batch.by_example(site, x) if source.labelled else x
            x = x.reshape(len(x), -1, len(self._subspaces[site].mean))
            real = real_or_all(batch.real_at(site), x.shape[:2])
            labelled = source.labelled[index] if source.labelled else real
            for donor, row in zip(donors, rows, strict=True):
                row %= len(x)  # or on fewer rows
                kinds = [m.nonzero()[:, 0] for m in (labelled[row], real[row] & ~labelled[row])]
                kept = torch.cat([at[:: len(at) // (_TOKENS + 1) + 1] for at in kinds])
                donor[site] = x[row][kept.to(x.device)].cpu(), labelled[row][kept]

        with editing(host, list(self._subspaces), keep, copies=False):
            outputs = [x for x in leaves(source.run(batch)) if isinstance(x, Tensor)]
        for x in [x for x in outputs if x.ndim == 2 and len(x) == batch.count][:1]:
            for donor, row in zip(donors, rows, strict=True):
                donor[_OUTPUT] = x[[row]].cpu(), torch.ones(1, dtype=torch.bool, device="cpu")
        return donors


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
        self._parts = [subspace.read(x), rest, labelled, real, scale, kind]

    def __len__(self) -> int:
        return len(self._parts[0])

    def nearest(
        self, x: Activation, rows: Int[Tensor, " batch"], subspace: Subspace
    ) -> Float[Tensor, "batch *position rank"]:
        """For each token, the coordinates of the most similar one of its kind in its donor."""
        *tables, scale, kind = self._parts = [part.to(x.device) for part in self._parts]
        coordinates, rest, labelled, real = (table[rows.to(x.device)] for table in tables)
        own = (_rest(x, subspace).to(rest) / scale).reshape(len(x), -1, len(scale))
        with full_precision(x):
            distances = rest.square().sum(2)[:, None] - 2 * own @ rest.mT
            alike = real[:, None] & ((own @ kind > self._cut)[..., None] == labelled[:, None])
        allowed = alike.where(alike.any(2, keepdim=True), real[:, None])
        best = distances.where(allowed, torch.inf).argmin(2, keepdim=True)
        found = coordinates.take_along_dim(best, 1).to(subspace.mean)
        return found.view(*x.shape[: -len(subspace.shape)], subspace.rank)


def _few(tokens: Tokens) -> Tokens:
    at = tokens[1].nonzero()[:, 0]
    at = at[:: len(at) // (_MATCHED_TOKENS + 1) + 1]
    return tokens[0][at], tokens[1][at]


def _unconfounded(donors: list[Donor], site: str, subspace: Subspace) -> Subspace:
    """With the directions in which the feature varies while the rest does not."""
    tokens = [_few(donor[site])[0] for donor in donors]
    subspace = subspace.like(x := torch.cat(tokens).double())
    x = x[ordinary := x.norm(dim=1) <= (subspace.reach or torch.inf)]
    if len(x) < 2 or not subspace.rank:
        return subspace
    values, other = subspace.read(x.unflatten(1, subspace.shape)), None
    rest = x - subspace.mean - values @ subspace.directions
    shapes = {donor[_OUTPUT][0].shape if _OUTPUT in donor else None for donor in donors}
    if subspace.rank == 1 and len(shapes) == 1 and None not in shapes:
        outputs = [
            d[_OUTPUT][0].expand(len(own), -1) for d, own in zip(donors, tokens, strict=True)
        ]
        other = _correlate(values, torch.cat(outputs)[ordinary].double().nan_to_num(0, 0, 0))
    if other is not None:
        values = torch.cat([values, other], 1)
    else:  # each token against the nearest one of another value (matching; Rubin, 1973)
        apart = torch.cdist(values, values).square()
        nearest = torch.cdist(x, x).where(apart >= apart.mean(1, keepdim=True), torch.inf).argmin(1)
        values, rest = values[nearest] - values, rest[nearest] - rest
    squares = values.T @ values
    # A direction in which few tokens differ stays the eraser's.
    squares += torch.eye(len(squares)).to(x) * (squares.trace() / len(x) / 10 + 1e-12)
    change = torch.linalg.solve(squares, values.T @ rest)[: subspace.rank]
    return replace(subspace, directions=subspace.directions + change)


def _correlate(
    values: Float[Tensor, "token 1"], outputs: Float[Tensor, "token output"]
) -> Float[Tensor, "token 2"] | None:
    """A second feature that mostly agrees with a binary one, and a constant.

    Where the model follows that one, its outputs form a cluster on the other value's side. That
    shows also if the second feature is too small a part of the activation for matching.
    """
    side = (values - (values.amax() + values.amin()) / 2).sign()
    if min((side > 0).sum(), (side < 0).sum()) < 25:
        return None
    along = outputs @ ((outputs - outputs.mean(0)).T @ side)
    for own in (side > 0, side < 0):
        along = along - own * along[own].median()
    lacks = (side * along)[:, 0]
    ordered, count = lacks.sort().values, len(lacks)
    sizes = torch.arange(1, count).to(lacks)
    sums = ordered.cumsum(0)
    gaps = (sums[-1] - sums[:-1]) / (count - sizes) - sums[:-1] / sizes
    between = gaps.square() * sizes * (count - sizes) / count**2  # Otsu's (1979) criterion
    cut = int(between.argmax())
    within = lacks.var(correction=0) - between[cut]
    if not 0.01 < cut / count < 0.35 or gaps[cut] ** 2 <= _APART**2 * within:
        return None
    other = side.where(lacks[:, None] > ordered[cut], -side)
    return torch.cat([other, torch.ones_like(other)], 1) * values.std()


def _rest(x: Activation, subspace: Subspace) -> Float[Tensor, "batch *position width"]:
    return subspace.set(x.to(subspace.mean)).flatten(-len(subspace.shape)) - subspace.mean
