"""Formulas with XOR, where they are clearly better than those of the paper's three operators.

A beam would miss them: alone, neither side of an XOR says anything about the unit.
"""

from typing import Any

import numpy as np

from compolens.neurons.jit import helper, kernel
from compolens.neurons.search.tables import (
    AND,
    AND_NOT,
    HITS,
    SIZE,
    XOR,
    extend,
    extended,
    start,
    whole_table,
)

# One side of a perfect XOR covers half of the unit; if it is negated, half of the rest.
_COVERED, _MOST_SIDES = 0.4, 32
_LEAST_GAIN, _ERRORS = 0.1, 3


@kernel(
    steps=lambda index, _, scores, __: (len(scores) + 8) * (index.atoms.size + index.totals.size)
)
def with_xor(index: Any, hits: Any, scores: Any, chains: Any) -> Any:
    """A search's best IoU and chain at each length, replaced where one with XOR is better."""
    scores, chains = scores.copy(), chains.copy()
    whole, active, total = whole_table(index, hits), hits.sum(), index.sizes.sum()
    covered = np.maximum(whole[HITS] / active, (whole[SIZE] - whole[HITS]) / max(total - active, 1))
    sides = np.flatnonzero(covered >= _COVERED)
    sides = sides[np.argsort(-covered[sides], kind="mergesort")][:_MOST_SIDES]
    empty = known = (chains[0, :0].copy(), index.present, total, active, whole)
    for level in range(1, len(scores)):
        plain = scores[level]
        if scores[level - 1] > plain:
            scores[level], chains[level] = scores[level - 1], chains[level - 1]
        for parent in range(len(sides) + 1 if level == 1 else 1):
            steps = chains[level - 1][chains[level - 1] >= 0]
            if parent:
                steps[0] = 4 * sides[parent - 1] + AND
            if scores[level] == 1 or (parent and steps[0] == chains[0, 0]):
                continue
            # The best chain of one length mostly starts with that of the length before.
            continues = np.array_equal(known[0], steps[: len(known[0])])
            known = _continued(index, hits, whole, known if continues else empty, steps)
            score, step, negated = _best_step(known, whole, active, total, plain)
            if score > scores[level]:
                scores[level], chains[level] = score, -1
                chains[level, : len(steps)], chains[level, len(steps)] = steps, step
                chains[level, 0] += negated * (AND_NOT - AND)
    return scores, chains


@helper
def _continued(index: Any, hits: Any, whole: Any, known: Any, steps: Any) -> Any:
    """A chain's steps, bits, size, hits and table, from those of its beginning."""
    done, bits, size, hit, table = known
    for place in range(len(done), len(steps)):
        step = steps[place]
        c, operator = step // 4, step % 4
        size = extended(operator, size, table[SIZE, c], whole[SIZE, c])
        hit = extended(operator, hit, table[HITS, c], whole[HITS, c])
        to_bits, to_table = np.empty_like(bits), np.empty_like(table)
        if place:
            extend(index, hits, index.hashes, step, bits, table, to_bits, to_table)
        else:
            start(index, hits, step, whole, to_bits, to_table)
        bits, table = to_bits, to_table
    return steps, bits, size, hit, table


@helper
def _best_step(chain: Any, whole: Any, active: int, total: int, plain: float) -> Any:
    """The best IoU after one more step, that step, and whether the chain is negated first.

    A chain without XOR gets only that. `plain` is the IoU that it must then clearly beat.
    """
    (steps, _, size, hit, table), best = chain, (0.0, -1, False)
    has_xor = (steps % 4 == XOR).any()
    for c in _promising(chain, whole, active, total, plain, has_xor):
        for operator in range(0 if has_xor else XOR, XOR + 1):
            for negated in range(1 + (len(steps) == 1)):
                own_size = extended(operator, size, table[SIZE, c], whole[SIZE, c])
                own_hit = extended(operator, hit, table[HITS, c], whole[HITS, c])
                if negated:
                    own_size, own_hit = total - own_size, active - own_hit
                union = active + own_size - own_hit
                if own_hit <= max(best[0], plain) * union or (steps // 4 == c).any():
                    continue
                if operator == XOR:
                    # It must also beat each formula that differs in one cell of its truth table.
                    rival = plain
                    sizes = _cells(size, table[SIZE, c], whole[SIZE, c], total)
                    hits = _cells(hit, table[HITS, c], whole[HITS, c], active)
                    for cell in range(4):
                        sign = -1 if (cell < 2) != negated else 1
                        other = union + sign * (sizes[cell] - hits[cell])
                        rival = max(rival, (own_hit + sign * hits[cell]) / other)
                    error = np.sqrt(rival * (1 - rival) / union)
                    margin = max(_LEAST_GAIN * min(rival, 1 - rival), _ERRORS * error)
                    if own_hit / union <= rival + margin:
                        continue
                best = (own_hit / union, 4 * c + operator, negated == 1)
    return best


@helper
def _promising(chain: Any, whole: Any, active: int, total: int, plain: float, has_xor: bool) -> Any:
    """The concepts with which a step may beat `plain`."""
    steps, _, size, hit, table = chain
    if has_xor:
        return np.arange(whole.shape[1])
    sizes, hits = size + whole[SIZE] - 2 * table[SIZE], hit + whole[HITS] - 2 * table[HITS]
    negated = (active - hits > plain * (total - sizes + hits)) & (len(steps) == 1)
    return np.nonzero((hits > plain * (active + sizes - hits)) | negated)[0]


@helper
def _cells(own: int, shared: int, other: int, total: int) -> Any:
    """A sum where only the chain holds, only the concept, both, and neither."""
    return own - shared, other - shared, shared, total - own - other + shared
