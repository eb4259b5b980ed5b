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

    @classmethod
    def of(cls, members: sparse.csc_array, sizes: Int[np.ndarray, " atom"]) -> "Index":
        """`members` is true at [atom, concept], and `sizes` counts each atom's fit positions."""
        by_atom = members.tocsr()
        hashes = np.random.default_rng(0).integers(2**63, size=len(sizes)) * (sizes > 0)
        present = np.packbits(np.pad(sizes > 0, (0, -len(sizes) % 64)), bitorder="little")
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
            present.view(np.uint64),
            rows,
            pairs,
        )
        if len(common):
            _fill_pairs(index)
        return index


@kernel(steps=lambda index: index.pairs.shape[1] * index.atoms.size)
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


@helper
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


@helper
def extend(
    index: Any, hits: Any, extra: Any, step: int, bits: Any, table: Any, to_bits: Any, to_table: Any
) -> None:
    """Work out the bits and the table after a step. As few atoms as possible are visited."""
    operator = step % 4
    operand = _operands(index, np.full(1, step))[0]
    kept = changed = 0
    for word in range(len(bits)):
        to_bits[word] = _applied(operator, bits[word], operand[word]) & index.present[word]
        kept, changed = kept + _count(to_bits[word]), changed + _count(to_bits[word] ^ bits[word])
    keep = changed < kept  # whether to correct the old table, or to count anew
    for row in range(3):
        for column in range(table.shape[1]):
            to_table[row, column] = table[row, column] if keep else 0
    sizes, own_hits, extras = to_table[SIZE], to_table[HITS], to_table[EXTRA]
    for word in range(len(bits)):
        left = to_bits[word] ^ bits[word] if keep else to_bits[word]
        while left:
            lowest = left & (~left + np.uint64(1))
            left ^= lowest
            atom = 64 * word + _count(lowest - np.uint64(1))
            sign = 1 if to_bits[word] & lowest else -1
            size, hit, more = sign * index.sizes[atom], sign * hits[atom], sign * extra[atom]
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + 1]):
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


@helper
def _count(word: Any) -> int:
    """Of the bits that are set. The compiler makes one instruction of this."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count


@helper
def start(index: Any, hits: Any, step: int, whole: Any, to_bits: Any, to_table: Any) -> None:
    """As `extend` for a chain's first step. Of a common concept, only the hits need counting."""
    concept = step // 4
    row = index.common[concept]
    if row < 0 or step % 4 != AND:
        extend(index, hits, index.hashes, step, index.present, whole, to_bits, to_table)
        return
    to_bits.fill(0)
    own = to_table[HITS]
    for column in range(len(own)):
        to_table[SIZE, column], own[column] = index.pairs[0, row, column], 0
        to_table[EXTRA, column] = index.pairs[1, row, column]
    for place in range(index.concept_starts[concept], index.concept_starts[concept + 1]):
        atom: Any = np.int64(index.atoms[place])
        to_bits[atom >> 6] |= np.uint64(index.sizes[atom] > 0) << np.uint64(atom & 63)
        hit = hits[atom]
        if hit:
            for entry in range(index.atom_starts[atom], index.atom_starts[atom + 1]):
                own[index.concepts[entry]] += hit


@helper
def may_beat(score: float, active: int, size: int, hit: int, table: Any, whole: Any) -> bool:
    """Whether any one-step extension may have an IoU above `score`. No branch, so it vectorizes."""
    gain, bar = 1 + score, score * active * (1 - 1e-9)
    own, found = gain * hit - score * size, False
    for c in range(table.shape[1]):
        shared = gain * table[HITS, c] - score * table[SIZE, c]
        alone = gain * whole[HITS, c] - score * whole[SIZE, c]
        found |= (own + alone - shared > bar) | (shared > bar) | (own - shared > bar)
    return found


@helper
def _operands(index: Any, steps: Any) -> Any:
    operands = np.zeros((len(steps), len(index.present)), np.uint64)
    for place, step in enumerate(steps):
        for entry in range(index.concept_starts[step // 4], index.concept_starts[step // 4 + 1]):
            atom = np.int64(index.atoms[entry])
            operands[place, atom >> 6] |= np.uint64(1) << np.uint64(atom & 63)
    return operands


@kernel
def masks(index: Any, chains: Any) -> Any:
    """The bits of each chain, also for atoms that the fit samples lack."""
    bits = np.zeros((len(chains), len(index.present)), np.uint64)
    for row in range(len(chains)):
        steps = chains[row][chains[row] >= 0]
        _evaluate(steps, np.ones(len(steps), np.bool_), _operands(index, steps), bits[row])
    return bits


@kernel
def trimmed(index: Any, steps: Any) -> Any:
    """A chain without the steps that make no difference on the fit samples."""
    operands = _operands(index, steps)
    used = np.ones(len(steps), np.bool_)
    bits, trial = np.empty_like(index.present), np.empty_like(index.present)
    _evaluate(steps, used, operands, bits)
    for place in range(len(steps) - 1, -1, -1):
        used[place] = False
        same = _evaluate(steps, used, operands, trial)
        for word in range(len(bits)):
            same &= (trial[word] ^ bits[word]) & index.present[word] == 0
        used[place] = not same
    shorter = steps[used]
    if not used[0]:
        shorter[0] = shorter[0] // 4 * 4 + AND
    return shorter


@helper
def _evaluate(steps: Any, used: Any, operands: Any, bits: Any) -> bool:
    """Evaluate the used steps. False if there are none, or a later one would subtract first."""
    started = False
    for place in range(len(steps)):
        if not used[place]:
            continue
        operator, operand = steps[place] % 4, operands[place]
        if place and not started and operator == AND_NOT:
            return False
        for word in range(len(bits)):
            before = bits[word] if started else ~np.uint64(0)
            bits[word] = _applied(operator if started or not place else AND, before, operand[word])
        started = True
    return started


@helper
def is_set(bits: Any, atom: Any) -> bool:
    """Whether a formula holds in an atom."""
    place = np.uint64(atom)
    return (bits[place >> np.uint64(6)] >> (place & np.uint64(63))) & np.uint64(1) != 0


@kernel
def ious(bits: Any, sizes: Any, hits: Any) -> Any:
    """The IoU of each row of bits."""
    found, active = np.zeros(len(bits)), hits.sum()
    for row in range(len(bits)):
        size = hit = 0
        for word in range(bits.shape[1]):
            for atom in range(64 * word, min(64 * word + 64, len(sizes)) if bits[row, word] else 0):
                inside = is_set(bits[row], atom)
                size, hit = size + sizes[atom] * inside, hit + hits[atom] * inside
        found[row] = hit / max(active + size - hit, 1)
    return found
