"""Factors that are tied to each other, so that their effects cannot be told apart."""

from typing import Any

import numpy as np
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtrc

COLUMNS = ["first", "second", "tie", "strength", "groups"]
_NEARLY, _BY_CHANCE = 0.7, 1e-3


def tie(counts: Int[np.ndarray, "first second"], first: str, second: str) -> dict[str, Any] | None:
    """How two factors are tied, if they are. The strength is Cramér's V."""
    counts = counts[counts.any(1)][:, counts.any(0)]
    if min(counts.shape) < 2:
        return None
    ratio = float((np.square(counts) / np.outer(counts.sum(1), counts.sum(0))).sum()) - 1
    strength = min(np.sqrt(max(ratio, 0) / (min(counts.shape) - 1)), 1.0)
    rows, columns = counts.nonzero()
    links = coo_array(
        (counts[rows, columns], (rows, columns + len(counts))), [sum(counts.shape)] * 2
    )
    groups = int(connected_components(links, directed=False)[0])
    if groups == counts.shape[0] < counts.shape[1]:
        first, second = second, first
    if groups == min(counts.shape):
        kind = "same" if groups == max(counts.shape) else "determines"
    elif groups > 1:
        kind = "separate groups"
    else:
        freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
        if strength < _NEARLY or chdtrc(freedom, ratio * counts.sum()) > _BY_CHANCE:
            return None
        kind = "nearly"
    return dict(zip(COLUMNS, (first, second, kind, float(strength), groups), strict=True))


def in_words(found: dict[str, Any]) -> str:
    """One tie, as a sentence without its full stop."""
    return {
        "same": "{first!r} and {second!r} determine each other",
        "determines": "{second!r} is a function of {first!r}",
        "separate groups": "{first!r} and {second!r} fall into {groups} groups that never mix",
        "nearly": "{first!r} and {second!r} are nearly tied (Cramér's V is {strength:.2f})",
    }[found["tie"]].format(**found)
