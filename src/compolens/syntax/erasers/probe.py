"""A fresh linear probe, trained on one half of the held-out tokens and scored on the other."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.core.runtime.precision import full_precision

MIN_TOKENS, _MIN_POSITIVES = 20, 3
_ALLOWED_SHARE, _STANDARD_ERRORS = 1 / 3, 3
MEASURES = ("majority", "probe_before", "probe_after", "auc_before", "auc_after")

Features = Float[Tensor, "token width"]
Truth = Bool[Tensor, "token label"]


def compare(
    before: Features,
    after: Features,
    truth: Truth,
    halves: Bool[Tensor, " token"],
    *,
    classes: bool,
) -> dict[str, float]:
    """The probe's accuracy and mean area under the ROC curve, before and after an erasure.

    The area is needed for a rare label, where always guessing the majority is already accurate.
    """
    sides = (halves, ~halves)
    fewest = torch.stack([t[side].sum(0) for t in (truth, ~truth) for side in sides]).amin(0)
    if len(truth) < MIN_TOKENS or not (scored := fewest >= _MIN_POSITIVES).any():
        return dict.fromkeys((*MEASURES, "probe_noise", "auc_noise"), math.nan)
    # Scale both by the spread before erasure. Its own would magnify an erased dimension's noise.
    scale = before.std(0)
    scale = scale + 1e-3 * scale.mean() + 1e-30
    row = {"majority": float(truth.unique(dim=0, return_counts=True)[1].max() / len(truth))}
    for name, features in (("before", before), ("after", after)):
        scores = predict(features / scale, truth, halves)
        row[f"probe_{name}"] = accuracy(scores, truth, classes=classes)
        areas = [_area(scores[side][:, scored], truth[side][:, scored]) for side in sides]
        row[f"auc_{name}"] = sum(areas) / 2
    positives = torch.minimum(truth.sum(0), (~truth).sum(0))[scored]
    row["auc_noise"] = float((1 / (6 * positives)).sum().sqrt() / len(positives))
    row["probe_noise"] = math.sqrt(row["majority"] * (1 - row["majority"]) / len(truth))
    return row


def predict(x: Features, truth: Truth, halves: Bool[Tensor, " token"]) -> Float[Tensor, "token k"]:
    """Ridge regression's score for each label, fitted on the half that the token is not in.

    It equals scikit-learn's `Ridge(alpha=width)`, but runs on the model's device.
    """
    scores = x.new_zeros(truth.shape)
    with full_precision(x):
        for side in (halves, ~halves):
            mean, y = x[side].mean(0), truth[side].to(x)
            gram = (centered := x[side] - mean).T @ centered
            gram.diagonal().add_(len(gram))
            weights = torch.linalg.solve(gram, centered.T @ (y - y.mean(0)))
            scores[~side] = (x[~side] - mean) @ weights + y.mean(0)
    return scores


def accuracy(scores: Float[Tensor, "token label"], truth: Truth, *, classes: bool) -> float:
    """The share of tokens with the right class, or with all their binary labels right."""
    if classes:
        return float(truth.gather(1, scores.argmax(1, keepdim=True)).float().mean())
    return float(((scores > 0.5) == truth).all(1).float().mean())


def judge(rows: Sequence[dict[str, Any]]) -> None:
    """Add to each site's row whether the feature was `decodable` there, and is `erased`.

    After erasure, a probe may beat chance by a third of its best lead at any site. A site's own
    lead would be too strict: earlier erasers have removed most of the feature from later sites.
    """
    for row in rows:
        found, lost = [], []
        for measure in ("probe", "auc"):
            chance = row["majority"] if measure == "probe" else 0.5
            best = max(other[f"{measure}_before"] for other in rows) - chance
            noise = _STANDARD_ERRORS * row[f"{measure}_noise"]
            found.append(row[f"{measure}_before"] - chance > noise)
            lost.append(row[f"{measure}_after"] - chance <= max(noise, _ALLOWED_SHARE * best))
        row["decodable"], row["erased"] = any(found), all(lost)


def _area(scores: Float[Tensor, "token label"], truth: Truth) -> float:
    """Mann and Whitney's form, for all labels at once."""
    from scipy.stats import rankdata

    ranks, positive = rankdata(scores.cpu().double().numpy(), axis=0), truth.cpu().numpy()
    count = positive.sum(0)
    wins = (ranks * positive).sum(0) - count * (count + 1) / 2
    return float((wins / (count * (len(ranks) - count))).mean())
