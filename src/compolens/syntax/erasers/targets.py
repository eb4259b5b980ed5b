"""The labels of a fit: checked, put on one scale, and split for the probe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.checks import warn
from compolens.core.data.batches import digest, leaves, to_device
from compolens.core.data.groups import Groups, Identities, Numbers, connected
from compolens.core.data.padding import LEFT_OUT
from compolens.core.names import brief
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Host
from compolens.units.calls import real_or_all

Labels = Callable[[Any], Any]
TokenMask = Bool[Tensor, "batch *position"]

MAX_LABELS = 10_000
RARE = 10
_NOT_READ = ("labels", "decoder_input_ids", "decoder_attention_mask", "tag_names")
PROBE_FOLDS, PROBE_TOKENS = 5, 8192
_SAMPLED = 4096  # tokens


@dataclass(frozen=True)
class TokenGroup:
    """Some tokens of one batch: where they are, their labels, and their examples' numbers."""

    places: Int[Tensor, " token"]
    values: Shaped[Tensor, "token ..."]
    examples: Int[Tensor, " token"]


class _BatchLabels(NamedTuple):
    rank: int
    values: Shaped[Tensor, "token ..."]
    counts: Int[Tensor, " example"]
    names: list[str] | None
    inputs: list[str]
    groups: Sequence[str | None]


class Targets:
    """The labels to erase, for the sites that share one sequence of positions.

    The probe gets the examples of `validation` that `batches` lacks. Without any, it gets the part
    of `batches` that `fold` names: `(0, 5)` is the first of five. `positions` has the number of
    the first batch's, and is empty if the sites have no such axis.

    Attributes:
        names: Of the classes or columns that vary.
        layouts: Each batch's `[batch, position]`, or `[batch]`.
        fitted: Each batch's tokens that are used for the fit alone.
        probed: Each batch's tokens that are held out for the probe.
        sampled: Each batch's share of some random tokens of the fit, numbered in a random order.
        left_out: Where each batch's tokens are that have no label, and are not padding.
        labelled: Which tokens of each batch of the fit have a label.
    """

    def __init__(
        self,
        host: Host,
        batches: Sequence[Any],
        validation: Sequence[Any],
        labels: Labels,
        *,
        site: str,
        positions: tuple[int, ...],
        seed: int,
        fold: tuple[int, int] | None,
        processes: ProcessGroup,
        groups: Groups = None,
    ) -> None:
        every, reader = [*batches, *validation], Identities(groups)
        with processes.fail_together():
            read_once = list(Batch.each(host, every))
            masked = [_read(labels, batch.anew(), site, positions) for batch in read_once]
            inputs = [
                _input_digests(batch, site, *masks)
                for batch, (_, *masks) in zip(read_once, masked, strict=True)
            ]
            grouped = [reader.labels(b, len(own)) for b, own in zip(every, inputs, strict=True)]
            reader.require_all_used()
        read = [(values, kept) for values, kept, _ in masked]
        self.left_out = [
            (real & ~kept).flatten().nonzero()[:, 0].to(host.device) for _, kept, real in masked
        ]
        self.layouts = [kept.shape for _, kept in read]
        sizes = [kept.reshape(len(kept), -1).sum(1) for _, kept in read]
        self.labelled = [kept.reshape(len(kept), -1) for _, kept in read[: len(batches)]]
        # Labels are small, so every process sees them all, in the order of the global batches.
        summaries = [
            _BatchLabels(processes.rank, values, size, _names(batch), keys, own)
            for (values, _), size, batch, keys, own in zip(
                read, sizes, every, inputs, grouped, strict=True
            )
        ]
        of_fit, of_validation = (
            [_BatchLabels(*summary) for summary in processes.interleave(part)]
            for part in (summaries[: len(batches)], summaries[len(batches) :])
        )
        summaries = of_fit + of_validation
        kinds = {(own.values.shape[1:], own.values.is_floating_point()) for own in summaries}
        if len(kinds) > 1:
            raise ValueError("The labels differ in type or in width between batches.")
        named = getattr(labels, "names", None) or _common_names(summaries)
        self._describe(torch.cat([summary.values for summary in of_fit]), named)

        first = sum(len(summary.counts) for summary in of_fit) if validation else 0
        counts = torch.cat([summary.counts for summary in summaries])
        ties = [
            [key, *[("group", label)] * (label is not None)]
            for summary in summaries
            for key, label in zip(summary.inputs, summary.groups, strict=True)
        ]
        numbers = _probe_numbers(
            counts, connected(ties), first, (0, 1) if validation else fold, seed
        )
        parts = numbers.split([len(summary.counts) for summary in summaries])
        drawn = torch.from_numpy(numpy_generator(seed, "sampled").permutation(self.count))
        drawn = F.pad(drawn, (0, int(counts.sum()) - self.count), value=_SAMPLED)
        pairs = zip(parts, drawn.split([len(own.values) for own in summaries]), strict=True)
        ours = compress(pairs, (summary.rank == processes.rank for summary in summaries))
        self.sampled: list[TokenGroup] = []
        self.fitted: list[TokenGroup] = []
        self.probed: list[TokenGroup] = []
        for index, (number, draw) in enumerate(ours):
            values, kept = read[index]
            places = kept.flatten().nonzero()[:, 0]
            number = number[places // kept[0].numel()]
            unprobed = (number < 0) & (index < len(batches))
            for rows, chosen, by in (
                (self.fitted, unprobed, number),
                (self.probed, number >= 0, number),
                (self.sampled, draw < _SAMPLED, draw),
            ):
                part = TokenGroup(places[chosen], self._compact(values[chosen]), by[chosen])
                rows.append(to_device(part, host.device))

    def columns(self, values: Shaped[Tensor, "token ..."]) -> Float[Tensor, "token label"]:
        """Labels as numbers, with a column for each name."""
        if not self.classes:
            return values
        return F.one_hot(values, len(self.names) + 1)[:, :-1].float()

    def truth(self, columns: Float[Tensor, "token label"]) -> Bool[Tensor, "token label"]:
        """What the probe must tell. A number is split at its mean."""
        return columns > self.mean.where(~self.binary, 0.5).to(columns)

    def statistics_without(self, labels: Float[Tensor, "token label"]) -> tuple[Tensor, Tensor]:
        """The labels' mean and covariance, with these tokens taken out."""
        centred, count = labels.cpu().double() - self.mean, self.count - len(labels)
        shift = -centred.sum(0) / count
        squares = self.count * self.covariance - centred.T @ centred
        return self.mean + shift, squares / count - shift.outer(shift)

    def _describe(self, values: Shaped[Tensor, "token ..."], given: Sequence[str] | None) -> None:
        self._present: Int[Tensor, " label"]
        self.count, self.classes = len(values), not values.is_floating_point()
        if not self.count:
            raise ValueError("No token has a label: all are -100, NaN or padding.")
        self._present, counts = (
            values.unique(return_counts=True) if self.classes else (values, None)
        )
        if (width := len(self._present) if self.classes else values.shape[1]) > MAX_LABELS:
            raise ValueError(f"There are {width:,} labels. At most {MAX_LABELS:,} can be erased.")
        if counts is not None:
            self.mean = counts.double() / self.count
            self.covariance = self.mean.diag() - self.mean.outer(self.mean)
            self.binary = torch.ones_like(counts, dtype=torch.bool)
        else:
            self._present = (values.amax(0) > values.amin(0)).nonzero()[:, 0]
            varying = values[:, self._present].double()
            self.mean, self.binary = varying.mean(0), ((varying == 0) | (varying == 1)).all(0)
            self.covariance = (varying - self.mean).T @ (varying - self.mean) / self.count
        if len(self._present) < 1 + self.classes:
            raise ValueError(
                f"All {self.count:,} labelled tokens have a single class, so there is nothing to "
                "erase. Add sentences in which the feature has another value."
            )
        # With labels=, the batch's tag names may describe other labels than those given.
        fits = given and (self._present.max() < len(given) if self.classes else width == len(given))
        self.names = [given[i] if given and fits else str(i) for i in self._present.tolist()]
        tokens = torch.minimum(self.mean, 1 - self.mean) * self.count
        if rare := [self.names[i] for i in (self.binary & (tokens < RARE - 0.5)).nonzero()[:, 0]]:
            warn(
                f"Fewer than {RARE} tokens tell {brief(rare, 20)} from the rest. These labels are "
                "erased from this data, but will not be from other sentences. Add examples."
            )

    def _compact(self, values: Shaped[Tensor, "token ..."]) -> Shaped[Tensor, "token ..."]:
        """Without the labels that never vary. A class that the fit lacks comes last."""
        if not self.classes:
            return values[:, self._present]
        found = torch.searchsorted(self._present, values)
        return found.where(torch.isin(values, self._present), len(self._present))


def default_labels(batch: Any) -> Any:
    """The tags that `label_tokens` puts into a batch."""
    if not isinstance(batch, Mapping) or "tags" not in batch:
        raise ValueError(
            "The batches have no 'tags'. Make them with compolens.label_tokens, or pass "
            "labels=lambda batch: ..."
        )
    return batch["tags"]


def _read(
    labels: Labels, batch: Batch, site: str, positions: tuple[int, ...]
) -> tuple[Shaped[Tensor, "token ..."], TokenMask, TokenMask]:
    """The labels of a batch's tokens that count, which those are, and which are not padding."""
    values = torch.as_tensor(labels(batch.given), device="cpu").detach()
    axes, real = 1 + len(positions), batch.real_at(site) if positions else None
    if positions and values.ndim <= getattr(labels, "axes_of_an_example", 0):
        count = positions[0] if real is None else real.shape[1]
        values = values[:, None].expand(-1, count, *values.shape[1:])
    if values.ndim == axes and not values.is_floating_point():
        values = values.long()
        kept = values != LEFT_OUT
        if (values[kept] < 0).any():
            raise ValueError("A class cannot be negative. To leave a token out, label it -100.")
    elif values.ndim in (axes, axes + 1):
        values = values.reshape(*values.shape[:axes], -1).float()
        kept = ~(values.isnan().any(-1) | (values == LEFT_OUT).all(-1))
    else:
        raise mismatch(site, values.shape, "[batch, position]" if axes == 2 else "[batch]")
    # A site's positions need not be the tokens. Labels that fit neither are refused later.
    real = real_or_all(real, kept.shape)
    kept &= real
    if values[kept].isinf().any():
        raise ValueError("A label is infinite. To leave a token out, label it NaN.")
    return values[kept], kept, real


def mismatch(site: str, labels: Sequence[int], needed: object) -> ValueError:
    """The error for labels that do not fit a site."""
    return ValueError(
        f"The labels have shape {list(labels)}, but {site!r} needs one label for each of {needed}. "
        "Labels need a place for every special token, such as the BOS that TransformerLens adds; "
        "compolens.label_tokens sees to that. Fit an encoder's and a decoder's sites separately."
    )


def _names(batch: Any) -> list[str] | None:
    return list(batch["tag_names"]) if isinstance(batch, Mapping) and "tag_names" in batch else None


def _common_names(summaries: Sequence[_BatchLabels]) -> Sequence[str] | None:
    named = {tuple(summary.names) for summary in summaries if summary.names is not None}
    if len(named) > 1:
        raise ValueError(
            "The batches number their labels differently. Label all sentences in one call, or "
            "give each call of label_tokens the same names=."
        )
    return next(iter(named), None)


def _input_digests(batch: Batch, site: str, kept: TokenMask, real: TokenMask) -> list[str]:
    """For each example, a hash of all that its labelled tokens can depend on."""
    host, inputs = batch.host, batch.prompts if batch.ids is None else batch.tokens
    if isinstance(inputs, Mapping):
        inputs = host.readable(inputs)
        if not set(inputs) - {"attention_mask", "labels"}:  # keys that only their forward= knows
            inputs = batch.source
        unread = () if host.on_decoder(site) else _NOT_READ
        inputs = {key: x for key, x in inputs.items() if key not in unread}
    if host.causal and not host.encoder_decoder and kept.ndim == 2:
        real = real & (kept.flip(1).cumsum(1).flip(1) > 0)
    rows, parts = len(kept), leaves(to_device(inputs, torch.device("cpu")))
    texts = [part for part in parts if isinstance(part, str)]
    texts = [] if len(texts) % rows else texts
    columns = [x for x in parts if isinstance(x, Tensor) and x.shape[:1] == (rows,)]
    if not (texts or columns):  # we cannot read this batch, so its examples all count as different
        return [f"{id(batch.source)}/{row}" for row in range(rows)]
    return [
        digest(
            [x[row][real[row]] if x.shape[:2] == real.shape else x[row] for x in columns]
            + texts[row::rows]
        )
        for row in range(rows)
    ]


def _probe_numbers(
    counts: Int[Tensor, " example"],
    of_examples: Numbers,
    first: int,
    fold: tuple[int, int] | None,
    seed: int,
) -> Int[Tensor, " example"]:
    """Each example's number in the probe, or -1. Batching and padding do not change it.

    A group shares a number. One with an example before `first`, which is fitted, has none.
    """
    if fold is None:
        return torch.full_like(counts, -1)
    groups = torch.from_numpy(of_examples)
    sizes = counts.new_zeros(of_examples.max() + 1).index_add(0, groups, counts)
    start = len(groups[:first].unique())
    order = start + torch.from_numpy(numpy_generator(seed, "probe").permutation(len(sizes) - start))
    order = order[sizes[order] > 0]
    (index, folds), ends = fold, sizes[order].cumsum(0)
    budget = min(PROBE_TOKENS, int(sizes[start:].sum()) / folds)
    order = order[(ends > index * budget) & (ends <= (index + 1) * budget)]
    numbers = torch.full_like(sizes, -1)
    numbers[order] = torch.arange(len(order), device="cpu")
    return numbers[groups]
