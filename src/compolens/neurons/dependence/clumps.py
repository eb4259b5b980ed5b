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
LEAST_RANK = 8  # in fewer dimensions, unrelated samples meet
_WINDOW, _AROUND = 1024, 3  # samples that are clustered together; windows on each side to compare
_EQUAL = 0.999  # the highest cosine
_GAP, _CLEAR = 0.8, 4.0  # in deviations of the cosine: for a clump, and summed over its members
_EVEN = 1.3  # the gap, in deviations within the clump: a category has near and far members
COMMON = 0.2  # of the samples
_SHARED, _CLASS = 0.2, 0.7  # correlations: of its members' concepts, and of it with one concept
WHOLE = 4 / 3  # a class's concept has at most so many samples for each of its clump's
EXPLAINED, _FEWEST_VIDEOS = 0.25, 5
PART = 5  # samples; fewer may be alike by chance

Vectors = Float[np.ndarray, "sample feature"]
Members = Int[np.ndarray, " member"]


def copies(clumps: list[Members], profiles: Vectors, present: sparse.csr_array) -> list[Members]:
    """The clumps whose concepts go with them but do not account for them."""
    if not clumps:
        return []
    vectors, count, totals = _directions(profiles), len(profiles), present.sum(0)
    sizes, overall = np.array(list(map(len, clumps))), totals / count
    weights = (np.repeat(1 / sizes, sizes), np.concatenate(clumps), np.append(0, sizes.cumsum()))
    shares = (sparse.csr_array(weights, (len(clumps), count)) @ present).toarray()
    between, within = overall - overall**2, (shares - shares**2) * (sizes / (sizes - 1))[:, None]
    alike = within.sum(1) <= (1 - _SHARED) * between.sum()
    if (large := sizes * FEWEST_GROUPS > count).any():
        # Prompts from a template clump by one slot, and differ in all the others.
        alike &= ~large | (within.sum(1) <= between.sum() / 2)
        centres = np.stack([vectors[clumps[index]].mean(0) for index in np.flatnonzero(large)])
        factors = shares[large][:, within[large].mean(0) < between / 2].round()
        few = len(centres) < _FEWEST_VIDEOS and sizes[large].sum() > (1 - COMMON) * count
        alike &= ~(large & (few or explained(centres, factors) > EXPLAINED))
    odds = (sizes / (count - sizes))[:, None]
    own = np.where(shares > overall, totals, count - totals) < WHOLE * sizes[:, None]
    classes = (own & ((shares - overall) ** 2 * odds > _CLASS**2 * between)).any(1)
    # Among videos, a concept's only clump is one more video, and the concepts may flicker more.
    if sizes[alike & ~classes & ~(large & (large.sum() < _FEWEST_VIDEOS))].sum() < COMMON * count:
        alike &= ~classes & (sizes >= 2 * PART) & (within.sum(1) <= between.sum() / 2)
    return [clumps[index] for index in np.flatnonzero(alike)]


def by_rarest_concept(present: sparse.csr_array) -> Members:
    """An order of the samples that brings copies together, since they share that concept."""
    rarity = np.argsort(np.argsort(-present.sum(0), kind="stable")) + 1
    return np.argsort((present * rarity).max(1).toarray().ravel(), kind="stable")


def _directions(profiles: Vectors) -> Vectors:
    return profiles / np.linalg.norm(profiles, axis=1, keepdims=True).clip(1e-30)


def standing_apart(profiles: Vectors, present: sparse.csr_array) -> list[Members]:
    """All clumps."""
    if np.count_nonzero(profiles.any(0)) < LEAST_RANK:
        return []
    vectors, order = _directions(profiles).astype(np.float32), by_rarest_concept(present)
    deviation = np.linalg.norm(vectors.T @ vectors) / len(vectors) + 1e-30
    found = []
    windows = np.array_split(order, -(-len(order) // _WINDOW))
    for index, window in enumerate(windows):
        # The window's end may have cut a branch off from its like.
        near = windows[max(index - _AROUND, 0) : index] + windows[index + 1 :][:_AROUND]
        around = vectors[np.concatenate([window, *near])]
        for places, inner in _branches(vectors[window], deviation):
            outer = _nearest(around @ around[places].mean(0), places)
            if _apart(inner, outer) >= _GAP * deviation:
                found.append(window[places])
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


def explained(centres: Vectors, factors: Float[np.ndarray, "clump concept"]) -> float:
    """How far the concepts account for the clumps: the adjusted R² of a regression."""
    centres, factors = centres - centres.mean(0), factors - factors.mean(0)
    weights, _, rank, _ = np.linalg.lstsq(factors, centres)
    left, free = ((centres - factors @ weights) ** 2).sum(), 1 - rank / max(len(centres) - 1, 1)
    return 1 - left / total if (total := free * (centres**2).sum()) > 0 else 0.0
