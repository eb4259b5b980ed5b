"""Few whole rows that hold all missing combinations: the completion of a covering array.

Rows are built greedily, as in AETG (Cohen et al., 1997). Then one row at a time is dropped, and a
tabu search changes the others until they hold what it held (Lin et al., 2015).
"""

import numpy as np
from jaxtyping import Bool, Int

from compolens.core.runtime.compiling import cached_jit

Rows = Int[np.ndarray, "row factor"]

_EFFORT, _PATIENCE, _TABU = 10**8, 20_000, 3


def can_be_completed(partial: Rows, sizes: np.ndarray, rules: Rows) -> Bool[np.ndarray, " row"]:
    """Whether each row's gaps can be filled without breaking a rule."""
    ruled = (rules >= 0).any(0)
    distinct, places = np.unique(partial[:, ruled].astype(int), axis=0, return_inverse=True)
    rules = np.ascontiguousarray(rules[:, ruled])
    return _completable(np.ascontiguousarray(distinct), sizes[ruled], rules)[places.ravel()]


def fewest_rows(
    wanted: Bool[np.ndarray, " cell"],
    groups: list[tuple[int, ...]],
    starts: np.ndarray,
    sizes: np.ndarray,
    rules: Rows,
    seed: int,
) -> Rows:
    """Rows that break no rule, and between them have every wanted cell."""
    needed = np.add.reduceat(wanted.astype(int), starts[:-1])
    live = np.flatnonzero(needed)
    live = live[np.argsort(-needed[live], kind="stable")]  # the fullest group sets the length
    members = np.array(groups)[live]
    strides = np.zeros((len(live), len(sizes)), int)
    for own, group in zip(strides, members, strict=True):
        own[group] = np.append(sizes[group][:0:-1].cumprod()[::-1], 1)
    layout = (starts[live], members, strides, sizes, rules)
    state = np.array([seed % (2**31 - 2) + 1])
    held = np.zeros(len(wanted), np.int32)
    rows = np.empty((needed.sum(), len(sizes)), int)  # only those that are written take memory
    rows = rows[: _greedy(rows, wanted, held, layout, starts[live + 1], state)]
    if len(rows) > needed.max():
        rows = _shrunk(rows, wanted, held, layout, needed.max(), state)
    return rows


@cached_jit
def _draw(state, count):  # type: ignore[no-untyped-def]
    """Lehmer's generator, which gives the same numbers on every machine."""
    state[0] = state[0] * 48271 % 2147483647
    return state[0] % count


@cached_jit
def _allowed(row, rules):  # type: ignore[no-untyped-def]
    for rule in range(len(rules)):
        factor = 0
        while factor < len(row) and (rules[rule, factor] < 0 or rules[rule, factor] == row[factor]):
            factor += 1
        if factor == len(row):
            return False
    return True


@cached_jit
def _can_complete(row, sizes, rules):  # type: ignore[no-untyped-def]
    """By backtracking. A level that no rule names is always safe, so most factors need none."""
    if not len(rules):
        return True
    row, free = row.copy(), np.empty(len(row), np.int64)
    count = depth = 0
    for factor in range(len(row)):
        if row[factor] < 0:
            named = np.zeros(sizes[factor] + 1, np.int64)
            for rule in range(len(rules)):
                named[rules[rule, factor] + 1] = 1
            if named[1:].sum() == sizes[factor]:
                free[count] = factor
                count += 1
    if not _allowed(row, rules):
        return False
    while 0 <= depth < count:
        factor = free[depth]
        row[factor] += 1
        if row[factor] == sizes[factor]:
            row[factor] = -1
            depth -= 1
        elif _allowed(row, rules):
            depth += 1
    return depth == count


@cached_jit
def _completable(rows, sizes, rules):  # type: ignore[no-untyped-def]
    found = np.empty(len(rows), np.bool_)
    for index in range(len(rows)):
        found[index] = _can_complete(rows[index], sizes, rules)
    return found


@cached_jit
def _cell(row, group, layout):  # type: ignore[no-untyped-def]
    """-1 if the row lacks one of the group's levels."""
    starts, members, strides, _, _ = layout
    cell = starts[group]
    for place in range(members.shape[1]):
        factor = members[group, place]
        if row[factor] < 0:
            return -1
        cell += row[factor] * strides[group, factor]
    return cell


@cached_jit
def _put(row, group, cell, layout):  # type: ignore[no-untyped-def]
    starts, members, strides, sizes, _ = layout
    for factor in members[group]:
        row[factor] = (cell - starts[group]) // strides[group, factor] % sizes[factor]


@cached_jit
def _greedy(rows, wanted, held, layout, ends, state):  # type: ignore[no-untyped-def]
    starts, _, strides, sizes, rules = layout
    gains, count = np.zeros(sizes.max(), np.int64), 0
    for group in range(len(starts)):
        for cell in range(starts[group], ends[group]):
            if held[cell] or not wanted[cell]:
                continue
            row = rows[count]
            row[:] = -1
            _put(row, group, cell, layout)
            first = _draw(state, len(sizes))
            for turn in range(len(sizes)):
                factor = (first + turn) % len(sizes)
                if row[factor] >= 0:
                    continue
                size, row[factor] = sizes[factor], 0
                gains[:size] = 0
                for other in range(len(starts)):
                    low = _cell(row, other, layout) if strides[other, factor] else -1
                    if low >= 0:
                        for level in range(size):
                            at = low + level * strides[other, factor]
                            gains[level] += wanted[at] and not held[at]
                best, shift = -1, _draw(state, size)
                for step in range(size):
                    row[factor] = (step + shift) % size
                    better = best < 0 or gains[row[factor]] > gains[best]
                    if better and _can_complete(row, sizes, rules):
                        best = row[factor]
                row[factor] = best
            for other in range(len(starts)):
                held[_cell(row, other, layout)] += 1
            count += 1
    return count


@cached_jit
def _shrunk(rows, wanted, held, layout, bound, state):  # type: ignore[no-untyped-def]
    starts, members, _, sizes, rules = layout
    best, count, tried = rows.copy(), len(rows), np.empty(len(sizes), np.int64)
    changed, lost = np.full(len(rows), -_TABU - 1), [(0, 0)][:0]
    step = stuck = work = 0
    while work < _EFFORT and stuck < _PATIENCE:
        lost = [pair for pair in lost if not held[pair[1]]]
        dropping = len(lost) == 0
        if dropping:
            best, stuck = rows[:count].copy(), 0
            if count == bound:
                break
        step, stuck, choice, most = step + 1, stuck + 1, -1, -(2**40)
        group, cell = lost[_draw(state, len(lost))] if not dropping else (-1, -1)
        shift, anywhere = _draw(state, count), _draw(state, 200) == 0
        for turn in range(count):
            index, gain, moves = (turn + shift) % count, 0, 0
            row = rows[index]
            for factor in range(len(sizes)):
                tried[factor] = -1 if dropping else row[factor]
            if not dropping:
                _put(tried, group, cell, layout)
                for factor in members[group]:
                    moves += tried[factor] != row[factor]
                if step - changed[index] <= min(_TABU, count // 3) or not _allowed(tried, rules):
                    continue
                if moves > 1 and count > 64 and not anywhere:
                    continue
            for other in range(len(starts)):
                old, new = _cell(row, other, layout), _cell(tried, other, layout)
                if old != new:
                    gain += new >= 0 and wanted[new] and not held[new]
                    gain -= wanted[old] and held[old] == 1
            work += len(starts)
            if gain > most:
                choice, most = index, gain
            if anywhere and not dropping:  # a random move, to leave a local optimum
                break
        work += count * len(sizes) // 4
        if choice < 0:
            continue
        row = rows[choice]
        olds = [_cell(row, other, layout) for other in range(len(starts))]
        if dropping:
            count -= 1
            for factor in range(len(sizes)):
                row[factor] = rows[count, factor]
        else:
            _put(row, group, cell, layout)
            changed[choice] = step
        for other, old in enumerate(olds):
            if not dropping:
                held[_cell(row, other, layout)] += 1
            held[old] -= 1
            if wanted[old] and not held[old]:
                lost.append((other, old))
    return best
