"""A fresh linear probe, trained on one half of the held-out tokens and scored on the other."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.core.runtime.precision import full_precision

MIN_TOKENS, _MIN_POSITIVES = 20, 3
_ALLOWED_SHARE = 1 / 3  # of the probe's best lead over chance, after the erasure
_UNSCORED = 0.1  # the share of all marks that labels too rare to score may have
_CLEAR, _BOUND = 3, 1.645  # standard errors: to find the feature, and to bound what is left
_MISREAD, _RANKED = 0.05, 0.99  # a share of the errors of guessing; an AUC
_ITERATIONS = 8
_PRODUCTS, _PADDING = 4, 0.1  # squared directions; a share of the mean variance
MEASURES = ("majority", "probe_before", "probe_after", "auc_before", "auc_after")
_NOISES = ("probe_noise", "auc_noise")

Features = Float[Tensor, "token width"]
Truth = Bool[Tensor, "token label"]
Figures = dict[str, float]  # of one site


def compare(
    before: Features,
    after: Features,
    truth: Truth,
    examples: Int[Tensor, " token"],
    *,
    classes: bool,
) -> Figures:
    """The probe's accuracy and mean area under the ROC curve, before and after an erasure.

    The area is needed for a rare label, where always guessing the majority is already accurate.
    `examples` numbers each token's example: odd ones are one half. Tokens of one example are not
    independent, so the noise counts examples.
    """
    halves, marks = examples % 2 == 1, truth.cpu()
    sides = (halves, ~halves)
    numbers, examples = examples.cpu().unique(return_inverse=True)
    empty = torch.zeros(len(numbers), marks.shape[1], device="cpu")
    has = torch.stack([empty.index_add(0, examples, t.float()) > 0 for t in (marks, ~marks)])
    fewest = torch.cat([has[:, numbers % 2 == half].sum(1) for half in (0, 1)]).amin(0)
    scored, rarer = fewest >= _MIN_POSITIVES, torch.minimum(marks.sum(0), (~marks).sum(0))
    if len(truth) < MIN_TOKENS or not scored.any():
        return dict.fromkeys((*MEASURES, *_NOISES, "auc_worst", "unscored"), math.nan)
    # Scale both by the spread before erasure. Its own would magnify an erased dimension's noise.
    scale = before.std(0)
    scale = scale + 1e-3 * scale.mean() + 1e-30
    row = {"majority": float(marks.unique(dim=0, return_counts=True)[1].max() / len(marks))}
    for name, features in (("before", before), ("after", after)):
        scores = predict(features / scale, truth, halves)
        row[f"probe_{name}"] = accuracy(scores, truth, classes=classes)
        by_half = [_areas(scores[side].cpu(), truth[side].cpu()) for side in sides]
        areas = torch.stack(by_half).mean(0)[scored]
        row[f"auc_{name}"] = float(areas.mean())
    # That of one half's area: each half is scored by a probe of the other, so the two err alike.
    noise = ((1 / has.sum(1)).sum(0) / 6).sqrt()[scored]
    alike = torch.atleast_2d(marks[:, scored].T.float().corrcoef()).square()
    row["auc_noise"] = float((noise @ alike @ noise).sqrt() / len(noise))
    row["probe_noise"] = math.sqrt(2 * row["majority"] * (1 - row["majority"]) / len(numbers))
    row["auc_worst"] = float((areas - _CLEAR * noise).max())  # the mean can hide one label
    return row | {"unscored": float(rarer[~scored].sum() / rarer.sum())}


def by_products(after: Features, truth: Truth, examples: Int[Tensor, " token"]) -> Figures:
    """For labels of whole examples, the better probe on squares or cubes, summed over tokens.

    It finds a code that only some kind of token has, without being told the kind. Squares serve if
    something marks the kind, and cubes if nothing does.
    """
    numbers, rows = examples.unique(return_inverse=True)
    marks = truth.new_zeros(len(numbers), truth.shape[1]).index_put_((rows,), truth).cpu()
    label = int(torch.minimum(marks.sum(0), (~marks).sum(0)).argmax())
    has, x, areas = marks[:, label : label + 1], after - after.mean(0), []
    with full_precision(x):
        variances, axes = torch.linalg.eigh(x.T @ x / len(x))
        x = x @ axes / (variances + _PADDING * variances.mean() + 1e-30).sqrt()
        for half in (0, 1):
            own, y = x[fitted := examples % 2 == half], truth[fitted, label].to(x)
            scores = torch.stack([probe(own, y - y.mean(), x) for probe in (_squares, _cubes)], 1)
            sums = scores.new_zeros(len(numbers), 2).index_add(0, rows, scores)
            means, scored = (sums / rows.bincount()[:, None]).cpu(), numbers.cpu() % 2 != half
            areas.append(_areas(means[scored], has[scored]))
    noise = float(((1 / has.sum() + 1 / (~has).sum()) / 6).sqrt())
    return {"auc_after": float(torch.stack(areas).mean(0).max()), "auc_noise": noise}


def _squares(x: Features, y: Float[Tensor, " token"], scored: Features) -> Float[Tensor, " token"]:
    values, axes = torch.linalg.eigh(x.T * y @ x)
    ends = values.abs().argsort()[-_PRODUCTS:]
    return (scored @ axes[:, ends]).square() @ values[ends]


def _cubes(x: Features, y: Float[Tensor, " token"], scored: Features) -> Float[Tensor, " token"]:
    """Along the direction whose cube follows the label most, by power iteration."""
    weights = x.square().sum(1)
    for _ in range(_ITERATIONS):
        axis = F.normalize(y * weights @ x, dim=0)
        weights = (x @ axis).square()
    return (scored @ axis) ** 3


def predict(x: Features, truth: Truth, halves: Bool[Tensor, " token"]) -> Float[Tensor, "token k"]:
    """Ridge regression's score for each label, fitted on the half that the token is not in.

    It equals scikit-learn's `Ridge(alpha=width)`, but runs on the model's device.
    """
    scores = x.new_zeros(truth.shape)
    for side in (halves, ~halves):
        mean, y = x[side].mean(0), truth[side].to(x)
        with full_precision(x):
            scores[~side] = (x[~side] - mean) @ ridge(x[side], y) + y.mean(0)
    return scores


def ridge(x: Features, y: Float[Tensor, "token k"]) -> Float[Tensor, "width k"]:
    """The weights, with both sides centred."""
    with full_precision(x):
        x, y, few = x - x.mean(0), y - y.mean(0), len(x) < x.shape[1]
        gram = x @ x.T if few else x.T @ x
        gram.diagonal().add_(x.shape[1])
        return x.T @ torch.linalg.solve(gram, y) if few else torch.linalg.solve(gram, x.T @ y)


def accuracy(scores: Float[Tensor, "token label"], truth: Truth, *, classes: bool) -> float:
    """The share of tokens with the right class, or with all their binary labels right."""
    if classes:
        return float(truth.gather(1, scores.argmax(1, keepdim=True)).float().mean())
    return float(((scores > 0.5) == truth).all(1).float().mean())


def pooled(rounds: Sequence[Figures]) -> Figures:
    """One site's figures, over probes that had different examples."""
    rounds = [row for row in rounds if not math.isnan(row["majority"])] or rounds
    row = {name: fmean(row[name] for row in rounds) for name in rounds[0]}
    return row | {name: row[name] / math.sqrt(len(rounds)) for name in _NOISES}


def decodable(row: Figures, *, more_data: float = 1) -> bool:
    """Whether the probe clearly found the feature before the erasure."""
    errors = _CLEAR / math.sqrt(more_data)
    return (
        row["auc_before"] - 0.5 > errors * row["auc_noise"]
        or row["probe_before"] - row["majority"] > errors * row["probe_noise"]
    )


def clean(row: Figures) -> bool:
    """Whether the probe nearly always read the feature right before the erasure."""
    allowed = _MISREAD * min(1 - row["majority"], 0.5)
    # On few tokens, a ridge probe ranks them better than it places its threshold.
    return 1 - row["probe_before"] <= allowed or (row["rank"] == 1 and row["auc_before"] >= _RANKED)


def undecided(row: Figures, sites: Sequence[Figures], more_data: float) -> bool:
    """Whether so many times the examples, with the same figures, would change what they show."""
    found = any(map(decodable, sites)) != any(decodable(s, more_data=more_data) for s in sites)
    return found or erased(row, sites) != erased(row, sites, more_data=more_data)


def erased(row: Figures, sites: Sequence[Figures], *, more_data: float = 1) -> bool:
    """Whether the probe shows that the feature was there, and is gone from this site.

    Its lead over chance must lie clearly below a third of the best at any site before. A site's own
    lead would be too strict: earlier erasers have removed most of the feature from later sites.
    With `more_data`, it says whether so many times the examples would show that.
    """
    allowed = _allowed(sites)
    lead = max(site["probe_before"] for site in sites) - row["majority"]
    return (
        any(map(decodable, sites))
        and row["auc_after"] + _BOUND * row["auc_noise"] / math.sqrt(more_data) <= allowed
        and row["auc_worst"] <= allowed
        and row["unscored"] <= _UNSCORED
        and row["probe_after"] - row["majority"]
        <= max(_CLEAR * row["probe_noise"], _ALLOWED_SHARE * lead)
    )


def left(row: Figures, sites: Sequence[Figures]) -> bool:
    """Whether the probe shows that more is left than `erased` allows."""
    return row["auc_after"] - _BOUND * row["auc_noise"] > _allowed(sites)


def _allowed(sites: Sequence[Figures]) -> float:
    return 0.5 + _ALLOWED_SHARE * (max(site["auc_before"] for site in sites) - 0.5)


def _areas(scores: Float[Tensor, "token label"], truth: Truth) -> Float[Tensor, " label"]:
    """Mann and Whitney's form, for all labels at once."""
    from scipy.stats import rankdata

    ranks, count = torch.from_numpy(rankdata(scores.double().numpy(), axis=0)), truth.sum(0)
    wins = (ranks * truth).sum(0) - count * (count + 1) // 2
    return wins / (count * (len(ranks) - count))
