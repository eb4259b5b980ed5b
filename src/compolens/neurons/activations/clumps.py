"""Sets of samples that stand apart from all others, however close or loose they are within.

Such a *clump* may be the frames of a video, but also a class, or a cell of a factorial design.
The concepts tell which.
"""

import math
from operator import add
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

FEWEST_GROUPS = 30
_WINDOW, _EQUAL = 1024, 0.999  # samples that are clustered together; the highest cosine
_GAP, _CLEAR = 0.8, 4.0  # in deviations of the cosine: for a clump, and summed over its members
_EVEN = 1.3  # the gap, in deviations within the clump: a category has near and far members
_COMMON = 0.2  # of the samples
_SHARED, _CLASS = 0.2, 0.7  # correlations: of its members' concepts, and of it with one concept
_EXPLAINED, _FEWEST_VIDEOS = 0.25, 5

Vectors = Float[np.ndarray, "sample feature"]
Members = Int[np.ndarray, " member"]


def copies(profiles: Vectors, present: sparse.csr_array) -> list[Members]:
    """The clumps whose concepts go with them but do not account for them, if those are common."""
    vectors = profiles / np.linalg.norm(profiles, axis=1, keepdims=True).clip(1e-30)
    count, totals = len(vectors), present.sum(0)
    # Copies share their rarest concept, so this order brings them into one window.
    rarity = np.argsort(np.argsort(-totals, kind="stable")) + 1
    order = np.argsort((present * rarity).max(1).toarray().ravel(), kind="stable")
    clumps = _clumps(vectors.astype(np.float32), order)
    sizes, overall = np.array(list(map(len, clumps))), totals / count
    if sizes.sum() < _COMMON * count:
        return []
    shares = np.stack([present[clump].mean(0) for clump in clumps])
    between, within = overall - overall**2, (shares - shares**2) * (sizes / (sizes - 1))[:, None]
    alike = within.sum(1) <= (1 - _SHARED) * between.sum()
    if (large := sizes * FEWEST_GROUPS > count).any():
        centres = np.stack([vectors[clumps[index]].mean(0) for index in np.flatnonzero(large)])
        factors = shares[large][:, within[large].mean(0) < between / 2].round()
        few = len(centres) < _FEWEST_VIDEOS and sizes[~large].sum() < _COMMON * count
        alike &= ~(large & (few or _follow(centres, factors)))
    odds = (sizes / (count - sizes))[:, None]
    classes = ((shares - overall) ** 2 * odds > _CLASS**2 * between).any(1)
    # Among videos, a concept's only clump is one more video.
    common = sizes[alike & ~classes].sum() >= _COMMON * count
    return [clumps[index] for index in np.flatnonzero(alike & common)]


def _clumps(vectors: Vectors, order: Members) -> list[Members]:
    deviation = np.linalg.norm(vectors.T @ vectors) / len(vectors) + 1e-30
    found = []
    for window in np.array_split(order, -(-len(order) // _WINDOW)):
        for places, inner in _branches(vectors[window], deviation):
            own = window[places]  # the window's end may have cut them off from their like
            if _apart(inner, _nearest(vectors @ vectors[own].mean(0), own)) >= _GAP * deviation:
                found.append(own)
    return found


def _branches(vectors: Vectors, deviation: float) -> list[tuple[Members, float]]:
    """Those of the average-linkage tree that stand apart more than their parts, and how alike."""
    cosines = (vectors @ vectors.T).clip(-_EQUAL, _EQUAL)
    tree = linkage(squareform(1 - cosines, checks=False), "average")
    joining = np.zeros(2 * len(vectors) - 1)  # each branch's mean cosine with its sibling
    joining[tree[:, :2].astype(int)] = 1 - tree[:, 2:3]
    branches = {n: ([n], 0.0, list[Any](), 0.0) for n in range(len(vectors))}
    for node, (*children, distance, size) in enumerate(tree.tolist(), len(vectors)):
        left, right = map(branches.pop, children)
        members, total, found, evidence = map(add, left, right)
        total += len(left[0]) * len(right[0]) * (1 - distance)
        inner = total / math.comb(len(members), 2)
        least = deviation * max(_GAP, max(evidence, _CLEAR) / (size - 1))
        if _apart(inner, joining[node]) >= least:  # a quick look, which few branches pass
            own = np.array(members)
            gap = _apart(inner, _nearest(cosines[own].mean(0), own))
            spread = np.arctanh(squareform(cosines[np.ix_(own, own)], checks=False)).std()
            if gap >= max(least, _EVEN * spread):
                found, evidence = [(own, inner)], gap / deviation * (size - 1)
        branches[node] = members, total, found, evidence
    return found


def _nearest(cosines: Float[np.ndarray, " sample"], members: Members) -> float:
    """From each sample's mean cosine with the members: what a third as many outsiders reach."""
    outside, count = np.delete(cosines, members), len(members) // 3 + 1
    return np.partition(outside, -count)[-count] if count <= len(outside) else 1.0


def _apart(inner: float, outer: float) -> float:
    """The gap between two cosines, in Fisher's z."""
    return math.atanh(min(inner, _EQUAL)) - math.atanh(max(min(outer, _EQUAL), -_EQUAL))


def _follow(centres: Vectors, factors: Float[np.ndarray, "clump concept"]) -> bool:
    """Whether the concepts account for the clumps, by the adjusted R² of a regression."""
    centres, factors = centres - centres.mean(0), factors - factors.mean(0)
    weights, _, rank, _ = np.linalg.lstsq(factors, centres)
    left, free = ((centres - factors @ weights) ** 2).sum(), 1 - rank / max(len(centres) - 1, 1)
    return bool(left < (1 - _EXPLAINED) * free * (centres**2).sum())
