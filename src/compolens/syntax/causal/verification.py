"""Whether an erasure works on the very split that is scored."""

import math

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.runtime.processes import ProcessGroup
from compolens.syntax.causal.labelled import LabelledSplit, Tokens, Unlabelled
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.outliers import norms_of

_SPARED = 0.01  # the share of the labelled tokens that may keep the feature, as massive
_KINDS = ("labelled token {}", "labelled token {} from the end", "the token with id {}")


def doubt(split: LabelledSplit) -> str | None:
    """Why the feature may not be erased from a split, unless a probe shows that it is."""
    scrubber, host, processes = split.scrubber, split.host, split.processes
    sites, subspaces = scrubber.sites, scrubber._subspaces
    if not any(row.get("decodable") for row in scrubber._checks):
        return "no linear probe found the feature there in the first place"
    held: dict[str, list[Tensor]] = {site: [] for site in sites}
    marks: list[Tensor] = []

    def keep(tokens: Tokens) -> None:
        marks.append(_marks(tokens.batch, tokens.layout, tokens.places))
        for site, x in tokens.activations.items():
            held[site].append(x.cpu())

    try:
        targets = split.read(keep, for_probe=True)
    except Unlabelled as cause:
        return f"the erasure cannot be verified on this split. {cause}"
    by_batch = [(targets.columns(part.values), part.examples) for part in targets.probed]
    columns, examples = (
        _joined(list(parts), processes, host.device) for parts in zip(*by_batch, strict=True)
    )
    marks_of_all = _joined(marks, processes, host.device)
    rows, kinds = [], _kinds(marks_of_all)
    by_kind: list[tuple[str, probe.Figures]] = []
    for site in sites:
        x = _joined(held.pop(site), processes, host.device)
        subspace = subspaces[site].like(x)
        spared = float((norms_of(x.flatten(1)) > (subspace.reach or math.inf)).float().mean())
        if spared > _SPARED:
            return f"{spared:.0%} of its labelled tokens are massive at {site!r}, and not erased"
        before, after = (part.flatten(1).to(subspace.mean) for part in (x, subspace.set(x)))
        truth = targets.truth(columns)
        rows.append(probe.compare(before, after, truth, examples, classes=targets.classes))
        for name, at in kinds.items():
            figures = probe.compare(
                before[at], after[at], truth[at], examples[at], classes=targets.classes
            )
            by_kind.append((f"{name} at {site!r}", figures))
        if _of_whole_examples(truth, marks_of_all[:, 0] > 1):
            figures = probe.by_products(after, truth, examples)
            by_kind.append((f"some kind of token at {site!r}", figures))
    if all(probe.erased(row, rows) for row in rows):
        if not (left := [(row["auc_after"], at) for at, row in by_kind if probe.left(row, rows)]):
            return None
        return (
            "a probe for {1} alone still finds it, with an AUC of {0:.2f}. Tokens code it in "
            "different ways, so label only those that the model reads".format(*max(left))
        )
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


def _of_whole_examples(truth: probe.Truth, later: Bool[Tensor, " token"]) -> bool:
    """Whether some examples have `later` labelled tokens, each with the label of the one before."""
    return bool(later.any() and (truth == truth.roll(1, 0))[later].all())


def _kinds(marks: Int[Tensor, "token 3"]) -> dict[str, Bool[Tensor, " token"]]:
    """The places and tokens that most examples have, from `_marks`.

    An eraser takes the code that tokens have on average. One with a code of its own, such as a
    class token, keeps that, and the rest make up for it in a probe of all tokens.
    """
    examples, kinds = int((marks[:, 0] == 1).sum()), dict[str, Tensor]()
    for words, column in zip(_KINDS, marks.T, strict=True):
        values, counts = column.unique(return_counts=True)
        usual = (values >= 0) & (2 * counts >= examples) & (counts < len(marks))
        kinds |= {words.format(value): column == value for value in values[usual].tolist()}
    return kinds


def _marks(batch: Batch, layout: torch.Size, places: Tensor) -> Int[Tensor, "token 3"]:
    """Each token's number among its example's labelled ones, from both ends, and its id or -1."""
    places, order = places.cpu(), torch.arange(len(places), device="cpu")
    rows, ids = places // layout[1:].numel(), batch.ids
    first, end = (torch.searchsorted(rows, rows, right=right) for right in (False, True))
    known = ids.cpu().flatten()[places] if ids is not None and ids.shape == layout else None
    return torch.stack([order - first + 1, end - order, -order - 1 if known is None else known], 1)


def _joined(parts: list[Tensor], processes: ProcessGroup, device: torch.device) -> Tensor:
    return torch.cat(processes.interleave(parts)).to(device)
