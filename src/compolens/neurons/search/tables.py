"""The counts from which the IoU of every one-step extension of a formula follows.

A formula F has a bit for each atom (see `concepts.atoms`) and a *table*. For each concept c, that
holds three sums over the atoms of `F AND c`: their size, their *hits* (active positions), and an
extra number, which is a hash in the beam search and an upper bound in the exact search.
A *step* is `4 * concept + operator`, and a formula is a chain of steps applied to "true". Its
first is `AND`, or `AND_NOT` before an `XOR`.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, UInt64
from scipy import sparse

from compolens.neurons.bits import lowest, ones, packed, unpacked
from compolens.neurons.jit import helper, kernel

OR, AND, AND_NOT, XOR = range(4)  # in the order that breaks ties
SIZE, HITS, EXTRA = range(3)
_MOST_COMMON, _COMMON = 64, 256  # so many concepts, each in at least so many atoms


class Index(NamedTuple):
    """The atoms of the fit samples and their concepts, to be looked up by atom or by concept."""

    atom_starts: UInt64[np.ndarray, " atom+1"]  # unsigned indices need no check of their sign
    concepts: Int[np.ndarray, " entry"]
    concept_starts: Int[np.ndarray, " concept+1"]
    atoms: Int[np.ndarray, " entry"]
    sizes: Int[np.ndarray, " atom"]
    hashes: Int[np.ndarray, " atom"]  # random: their sum identifies a set of atoms
    totals: Int[np.ndarray, "3 concept"]  # as `whole_table`, but with no hits
    present: UInt64[np.ndarray, " word"]  # a bit for each atom whose size is not 0
    common: Int[np.ndarray, " concept"]  # its row in `pairs`, or -1
    pairs: Int[np.ndarray, "2 row concept"]  # the sizes and hashes in a common concept's table
    operands: UInt64[np.ndarray, "row word"]  # a common concept's atoms

    @classmethod
    def of(cls, members: sparse.csc_array, sizes: Int[np.ndarray, " atom"]) -> "Index":
        """`members` is true at [atom, concept], and `sizes` counts each atom's fit positions."""
        by_atom = members.tocsr()
        hashes = np.random.default_rng(0).integers(2**63, size=len(sizes)) * (sizes > 0)
        counts, rows = np.diff(members.indptr), np.full(members.shape[1], -1)
        least = max(_COMMON, len(sizes) // 8)
        common = np.argsort(-counts)[: min(np.count_nonzero(counts >= least), _MOST_COMMON)]
        rows[common] = np.arange(len(common))
        pairs = np.zeros((2, len(common), members.shape[1]), np.int64)
        index = cls(
            by_atom.indptr.astype(np.uint64),
            by_atom.indices.astype(np.uint32),
            members.indptr.astype(np.int64),
            members.indices.astype(np.uint32),
            sizes,
            hashes,
            np.stack([sizes @ members, np.zeros(members.shape[1], np.int64), hashes @ members]),
            packed(sizes > 0),
            rows,
            pairs,
            packed(members[:, common].toarray().T),
        )
        if len(common):
            _fill_pairs(index)
        return index


def _sums(index: Any, values: Int[np.ndarray, "... atom"]) -> Int[np.ndarray, "... concept"]:
    """Over each concept's atoms. Hashes may wrap around."""
    running = np.zeros((*values.shape[:-1], len(index.atoms) + 1), np.int64)
    values.take(index.atoms, -1).cumsum(-1, out=running[..., 1:])
    return np.diff(running[..., index.concept_starts])


def _fill_pairs_by_arrays(index: Any) -> None:
    for row, inside in enumerate(unpacked(index.operands, len(index.sizes))):
        index.pairs[:, row] = _sums(index, np.stack([index.sizes, index.hashes]) * inside)


@kernel(arrays=_fill_pairs_by_arrays, steps=lambda index: index.pairs.shape[1] * index.atoms.size)
def _fill_pairs(index: Any) -> None:
    for concept in np.flatnonzero(index.common >= 0):
        sizes, hashes = index.pairs[0, index.common[concept]], index.pairs[1, index.common[concept]]
        for atom in index.atoms[index.concept_starts[concept] : index.concept_starts[concept + 1]]:
            size, own = index.sizes[atom], index.hashes[atom]
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + 1]):
                sizes[index.concepts[entry]] += size
                hashes[index.concepts[entry]] += own


@helper
def whole_table(index: Any, hits: Any) -> Any:
    """The table of the formula that is always true, with the hashes as its extra number."""
    table = index.totals.copy()
    add_atoms(index, hits, table[HITS])
    return table


def _add_atoms_by_arrays(index: Any, values: Any, sums: Any) -> None:
    sums += _sums(index, values)


@helper(arrays=_add_atoms_by_arrays)
def add_atoms(index: Any, values: Any, sums: Any) -> None:
    """Add each atom's value to the sums of its concepts."""
    for atom in range(len(values)):
        value = values[atom]
        if value:
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + 1]):
                sums[index.concepts[entry]] += value


@helper
def extended(operator: int, own: int, shared: int, whole: int) -> int:
    """A sum over `F operator c`, from those over `F`, `F AND c` and `c`."""
    if operator == OR:
        return own + whole - shared
    if operator == XOR:
        return own + whole - 2 * shared
    return shared if operator == AND else own - shared


def _extend_by_arrays(
    index: Any, hits: Any, extra: Any, step: int, bits: Any, _: Any, to_bits: Any, to_table: Any
) -> None:
    to_bits[:] = _applied(step % 4, bits, _operand(index, step // 4)) & index.present
    to_table[:] = _sums(index, np.stack([index.sizes, hits, extra]) * unpacked(to_bits, len(hits)))


@helper(arrays=_extend_by_arrays)
def extend(
    index: Any, hits: Any, extra: Any, step: int, bits: Any, table: Any, to_bits: Any, to_table: Any
) -> None:
    """Work out the bits and the table after a step. As few atoms as possible are visited."""
    operator = step % 4
    operand = _operand(index, step // 4)
    kept = changed = 0
    for word in range(len(bits)):
        to_bits[word] = _applied(operator, bits[word], operand[word]) & index.present[word]
        kept, changed = kept + ones(to_bits[word]), changed + ones(to_bits[word] ^ bits[word])
    keep = changed < kept  # whether to correct the old table, or to count anew
    for row in range(3):
        for column in range(table.shape[1]):
            to_table[row, column] = table[row, column] if keep else 0
    sizes, own_hits, extras = to_table[SIZE], to_table[HITS], to_table[EXTRA]
    for word in range(len(bits)):
        left = to_bits[word] ^ bits[word] if keep else to_bits[word]
        while left:
            place = np.uint64(lowest(left))
            left &= left - np.uint64(1)
            atom = np.uint64(64 * word) + place
            sign = 2 * np.int64(to_bits[word] >> place & np.uint64(1)) - 1
            size, hit, more = sign * index.sizes[atom], sign * hits[atom], sign * extra[atom]
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + np.uint64(1)]):
                other = index.concepts[entry]
                sizes[other] += size
                own_hits[other] += hit
                extras[other] += more


@helper
def _applied(operator: int, word: Any, operand: Any) -> Any:
    if operator == OR:
        return word | operand
    if operator == XOR:
        return word ^ operand
    return word & operand if operator == AND else word & ~operand


def _start_by_arrays(index: Any, hits: Any, step: int, whole: Any, *into: Any) -> None:
    extend(index, hits, index.hashes, step, index.present, whole, *into)


@helper(arrays=_start_by_arrays)
def start(index: Any, hits: Any, step: int, whole: Any, to_bits: Any, to_table: Any) -> None:
    """As `extend` for a chain's first step. Of a common concept, only the hits need counting."""
    concept = step // 4
    row = index.common[concept]
    if row < 0 or step % 4 != AND:
        extend(index, hits, index.hashes, step, index.present, whole, to_bits, to_table)
        return
    for word in range(len(to_bits)):
        to_bits[word] = index.operands[row, word] & index.present[word]
    own = to_table[HITS]
    for column in range(len(own)):
        to_table[SIZE, column], own[column] = index.pairs[0, row, column], 0
        to_table[EXTRA, column] = index.pairs[1, row, column]
    for place in range(index.concept_starts[concept], index.concept_starts[concept + 1]):
        atom: Any = np.int64(index.atoms[place])
        hit = hits[atom]
        if hit:
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + 1]):
                own[index.concepts[entry]] += hit


def _promising_by_arrays(
    score: float, active: int, size: int, hit: int, table: Any, whole: Any
) -> Any:
    own, shared, alone = ((1 + score) * h - score * s for s, h, *_ in ((size, hit), table, whole))
    return np.flatnonzero(_beats(own, shared, alone, score * active))


@helper(arrays=_promising_by_arrays)
def promising(score: float, active: int, size: int, hit: int, table: Any, whole: Any) -> Any:
    """The concepts with which one more step may give an IoU above `score`."""
    gain, flags, count = 1 + score, np.empty(table.shape[1], np.bool_), 0
    own = gain * hit - score * size
    for c in range(len(flags)):  # with no branch, so it vectorizes
        shared = gain * table[HITS, c] - score * table[SIZE, c]
        alone = gain * whole[HITS, c] - score * whole[SIZE, c]
        flags[c] = _beats(own, shared, alone, score * active)
    found = np.empty(len(flags), np.int64)
    for block in range(0, len(flags), 64):
        some, part = False, flags[block : block + 64]
        for c in range(len(part)):
            some |= part[c]
        for c in range(len(part) if some else 0):
            found[count] = block + c
            count += part[c]
    return found[:count]


@helper
def _beats(own: Any, shared: Any, alone: Any, bar: float) -> Any:
    """From the gains, `hits - score * misses`, of `F`, `F AND c` and `c`."""
    bar, either = bar * (1 - 1e-9), own + alone - shared
    return (either > bar) | (shared > bar) | (own - shared > bar)


def _operand_by_arrays(index: Any, concept: int) -> Any:
    flags = np.zeros(len(index.sizes), bool)
    flags[index.atoms[index.concept_starts[concept] : index.concept_starts[concept + 1]]] = True
    return packed(flags)


@helper(arrays=_operand_by_arrays)
def _operand(index: Any, concept: int) -> Any:
    if index.common[concept] >= 0:
        return index.operands[index.common[concept]]
    bits = np.zeros(len(index.present), np.uint64)
    for entry in range(index.concept_starts[concept], index.concept_starts[concept + 1]):
        atom = np.int64(index.atoms[entry])
        bits[atom >> 6] |= np.uint64(1) << np.uint64(atom & 63)
    return bits


@kernel
def masks(index: Any, chains: Any) -> Any:
    """The bits of each chain, also for atoms that the fit samples lack."""
    bits = np.zeros((len(chains), len(index.present)), np.uint64)
    for row in range(len(chains)):
        _evaluate(index, chains[row], chains[row] >= 0, bits[row])
    return bits


@kernel
def trimmed(index: Any, steps: Any) -> Any:
    """A chain without the steps that make no difference on the fit samples."""
    used = np.ones(len(steps), np.bool_)
    bits, trial = np.empty_like(index.present), np.empty_like(index.present)
    _evaluate(index, steps, used, bits)
    for place in range(len(steps) - 1, -1, -1):
        used[place] = False
        same = _evaluate(index, steps, used, trial)
        used[place] = not same or ((trial ^ bits) & index.present).any()
    shorter = steps[used]
    if not used[0]:
        shorter[0] = shorter[0] // 4 * 4 + AND
    return shorter


@helper
def _evaluate(index: Any, steps: Any, used: Any, bits: Any) -> bool:
    """Evaluate the used steps. False if there are none, or a later one would subtract first."""
    started = False
    for place in range(len(steps)):
        if not used[place]:
            continue
        operator = steps[place] % 4
        if place and not started and operator == AND_NOT:
            return False
        if not started:
            bits.fill(~np.uint64(0))
        _apply(operator if started or not place else AND, bits, _operand(index, steps[place] // 4))
        started = True
    return started


def _apply_by_arrays(operator: int, bits: Any, operand: Any) -> None:
    bits[:] = _applied(operator, bits, operand)


@helper(arrays=_apply_by_arrays)
def _apply(operator: int, bits: Any, operand: Any) -> None:
    for word in range(len(bits)):
        bits[word] = _applied(operator, bits[word], operand[word])


def _ious_by_arrays(bits: Any, sizes: Any, hits: Any) -> Any:
    inside = unpacked(bits, len(sizes))
    return inside @ hits / np.maximum(hits.sum() + inside @ (sizes - hits), 1)


@kernel(arrays=_ious_by_arrays)
def ious(bits: Any, sizes: Any, hits: Any) -> Any:
    """The IoU of each row of bits."""
    found, active = np.zeros(len(bits)), hits.sum()
    for row in range(len(bits)):
        size = hit = 0
        for word in range(bits.shape[1]):
            left = bits[row, word]
            while left:
                atom = 64 * word + lowest(left)
                if atom < len(sizes):
                    size, hit = size + sizes[atom], hit + hits[atom]
                left &= left - np.uint64(1)
        found[row] = hit / max(active + size - hit, 1)
    return found
