"""The best of all chains for one unit, by branch and bound.

A formula beats an IoU of t when its *gain*, `hits - t * misses`, exceeds `t * active`. The gain is
a sum over atoms, so summing only the atoms of positive gain gives an upper *bound* on it.
Lengths are solved from short to long, so a chain that a shorter one matches can be skipped.
"""

from typing import Any

import numpy as np

from compolens.neurons.jit import kernel
from compolens.neurons.search.beam import beam_search
from compolens.neurons.search.tables import (
    AND,
    AND_NOT,
    EXTRA,
    HITS,
    OR,
    SIZE,
    Index,
    add_atoms,
    extend,
    extended,
    promising,
    whole_table,
)

MAX_WORK = 1e13  # about an hour on one core, if nothing can be pruned
_SCALE = 1024  # bounds are stored as integers: multiplied by this, and rounded up
_FIRST_BEAM = 10  # the beam that finds the first formula to beat
_STEPS_A_CALL = 2000  # what starting a formula's array operations costs


def require_feasible(index: Index, units: int, length: int) -> None:
    """Refuse a search whose worst case takes hours."""
    concepts = max(int(np.count_nonzero(index.totals[SIZE])), 1)
    per_formula = 3 * concepts + (np.diff(index.atom_starts) ** 2).sum() / concepts
    # Steps that commute are tried in one order only.
    work = units * float(per_formula) * concepts * min(2.0 * concepts, 1e4) ** max(length - 2, 0)
    if length > 1 and work > MAX_WORK:
        raise ValueError(
            f"An exact search of length {length} over {concepts} concepts and {units} units "
            f"could take hours: up to {work:.0e} steps, where the limit is {MAX_WORK:.0e}. "
            "Use beam=10, a shorter length, or a few units with units=[...]."
        )


def exact_search(index: Index, hits: Any, length: int, stop: Any) -> Any:
    """As `beam_search`, but no chain is better. It gives up when `stop[0]` is set."""
    scores, chains = beam_search(index, hits, length, _FIRST_BEAM)
    for level in range(1, length):
        if scores[level] <= scores[level - 1]:
            scores[level], chains[level] = scores[level - 1], chains[level - 1]
        if 0 < scores[level] < 1:
            scores[level] = _improve(index, hits, level + 1, scores[level], chains[level], stop)
    return scores, chains


def _steps(index: Any, _: Any, length: int, *__: Any) -> float:
    return float(index.totals.size ** (length - 1) * (index.atoms.size + _STEPS_A_CALL) / 3)


@kernel(steps=_steps)
def _improve(index: Any, hits: Any, length: int, start: float, best: Any, stop: Any) -> float:
    """Write to `best` the best chain of exactly this length, if its IoU is above `start`."""
    active, whole, score = hits.sum(), whole_table(index, hits), start
    concepts = whole.shape[1]
    gains = hits - start * (index.sizes - hits)
    bounds = ((gains * _SCALE).astype(np.int64) + 1) * (gains > 0)
    whole[EXTRA].fill(0)
    add_atoms(index, bounds, whole[EXTRA])
    order = np.argsort(-whole[EXTRA], kind="mergesort")
    leading = np.zeros(concepts + length + 1)  # at k: the summed bounds of the first k concepts
    for rank in range(concepts + length):
        leading[rank + 1] = leading[rank] + (whole[EXTRA, order[rank]] if rank < concepts else 0)
    leading /= _SCALE

    # Depth first. Level d holds the formula of d steps, and the next step to try after it.
    bits = np.empty((length, len(index.present)), np.uint64)
    tables, sums = np.empty((length, 3, concepts), np.int64), np.zeros((length, 3), np.int64)
    steps, ranks = np.zeros(length, np.int64), np.zeros(length, np.int64)
    cursors = np.zeros(length, np.int64)
    depth = 0
    while depth >= 0 and not stop[0]:
        table, own = (tables[depth] if depth else whole), sums[depth]
        left = length - depth - 1  # steps after the one that is chosen here
        previous = steps[depth - 1] % 4 if depth > 1 else -1
        descend, cursor = False, cursors[depth]
        while cursor < 3 * concepts and not descend:
            rank, operator = cursor // 3, cursor % 3
            cursor += 1
            if depth == 0:
                if operator != AND:
                    continue
            elif (previous == AND_NOT and operator == AND) or (
                rank <= ranks[depth - 1]
                and (operator == previous or (depth == 1 and operator != AND_NOT))
            ):
                continue  # the same formula comes up with these two steps swapped
            c = order[rank]
            hit = extended(operator, own[HITS], table[HITS, c], whole[HITS, c])
            size = extended(operator, own[SIZE], table[SIZE, c], whole[SIZE, c])
            if not hit or (depth and hit <= own[HITS] and size - hit >= own[SIZE] - own[HITS]):
                continue  # no hit gained and no miss lost: the chain is as good without this step
            bound = extended(operator, own[EXTRA], table[EXTRA, c], whole[EXTRA, c])
            first = rank + 1 if operator == OR or depth == 0 else 0
            by_adding = hit - start * (size - hit) + leading[first + left] - leading[first]
            by_cutting = bound / _SCALE + leading[left - 1]
            if max(by_adding, by_cutting) < score * active * (1 - 1e-9):
                continue
            steps[depth], ranks[depth] = 4 * c + operator, rank
            after = tables[depth + 1]
            source = (bits[depth] if depth else index.present, table, bits[depth + 1], after)
            extend(index, hits, bounds, steps[depth], *source)
            if left > 1:
                sums[depth + 1, SIZE], sums[depth + 1, HITS] = size, hit
                sums[depth + 1, EXTRA] = bound
                descend = True
                continue
            for c in promising(score, active, size, hit, after, whole):
                for operator in range(3):
                    shared = extended(operator, hit, after[HITS, c], whole[HITS, c])
                    total = extended(operator, size, after[SIZE, c], whole[SIZE, c])
                    if shared / (active + total - shared) > score:
                        score = shared / (active + total - shared)
                        steps[depth + 1] = 4 * c + operator
                        for place in range(length):
                            best[place] = steps[place]
        cursors[depth] = cursor
        depth += 1 if descend else -1
        if descend:
            cursors[depth] = 0
    return score
