"""`beam_search` for many units at once, as torch operations on any device.

All sums are integers, and ties fall in the same order, so it finds the very same formulas.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy import sparse
from torch import Tensor

from compolens.neurons.activations.on_device import VALUES_AT_ONCE, moved
from compolens.neurons.search.tables import AND, EXTRA, HITS, OR, SIZE, Index

_SCIPY_READS = ("cpu",)

Sums = Int[Tensor, "... 3"]  # of a formula's size, hits and hash


class BatchedBeam:
    """An `Index` on a device."""

    def __init__(self, index: Index, device: torch.device) -> None:
        counts = np.diff(index.concept_starts)
        self._starts, self._counts = moved(index.concept_starts, device), moved(counts, device)
        self._atoms, self._sizes = moved(index.atoms, device), moved(index.sizes, device)
        self._concepts = moved(np.repeat(np.arange(len(counts)), counts), device)
        self._hashes, self._members = moved(index.hashes, device), None
        if device.type in _SCIPY_READS:
            entries = (np.ones(len(index.atoms), np.int64), index.concepts, index.atom_starts)
            self._members = sparse.csc_array(entries, (len(counts), len(index.sizes)))

    def entries(self, width: int) -> int:
        """The size of the largest tensor, for each unit."""
        return 3 * width * max(len(self._sizes), 3 * len(self._counts))

    def search(
        self, hits: Int[Tensor, "unit atom"], length: int, width: int
    ) -> tuple[Float[Tensor, "unit length"], Int[Tensor, "unit length step"]]:
        """The best IoU and chain at each length. A chain's unused steps are -1."""
        units, steps = len(hits), 3 * len(self._counts)
        row = torch.arange(units, device=hits.device)[:, None]
        weights = torch.stack(torch.broadcast_tensors(self._sizes, hits, self._hashes), -1)
        active = hits.sum(1, keepdim=True)
        # The beam starts with the formula that is always true. `fresh` entries get extended.
        bits = (self._sizes > 0).expand(units, 1, -1)
        sums, chains = hits.new_zeros(units, 1, 3), hits.new_full((units, 1, length), -1)
        fresh = torch.ones_like(active, dtype=torch.bool)
        whole, best = self._tables(bits, weights), []
        for level in range(length):
            shared, own = self._tables(bits, weights) if level else whole, sums[:, :, None]
            extended = torch.stack([own + whole - shared, shared, own - shared], 3)
            extended *= fresh[:, :, None, None, None]
            if level == 0:
                extended[:, :, :, :AND] = extended[:, :, :, AND + 1 :] = 0
            candidates = torch.cat([sums, extended.flatten(1, 3)], 1)
            scores, chosen = _best(candidates, active, width)
            new = chosen - sums.shape[1]  # negative for an entry that stays
            parents, step = torch.where(new < 0, chosen, new // steps), new % steps
            step += step // 3  # from three operators for each concept to four
            fresh = (new >= 0) & (scores > 0)
            sums = candidates[row, chosen] * (scores > 0)[:, :, None]
            chains = chains[row, parents]
            chains[:, :, level] = step.where(fresh, -1)
            best.append((scores[:, 0], chains[:, 0]))
            if level + 1 < length:
                bits = self._extended(bits[row, parents], step)
        found, best_chains = zip(*best, strict=True)
        return torch.stack(found, 1), torch.stack(best_chains, 1)

    def _tables(
        self, bits: Bool[Tensor, "unit beam atom"], weights: Int[Tensor, "unit atom 3"]
    ) -> Int[Tensor, "unit beam concept 3"]:
        """The sums over `formula AND concept`. GPUs have no product of integer matrices."""
        by_atom = bits.movedim(2, 0).contiguous(), weights.movedim(1, 0).contiguous()
        inside = by_atom[0][..., None] * by_atom[1][:, :, None]
        if self._members is not None:
            sums = torch.from_numpy(self._members @ inside.flatten(1).numpy())
            return sums.unflatten(1, inside.shape[1:]).movedim(0, 2)
        tables = inside.new_zeros(len(self._counts), *inside.shape[1:])
        size = max(VALUES_AT_ONCE // inside[0].numel(), 1)
        for atoms, concepts in zip(
            self._atoms.split(size), self._concepts.split(size), strict=True
        ):
            tables.index_add_(0, concepts, inside.index_select(0, atoms))
        return tables.movedim(0, 2)

    def _extended(
        self, bits: Bool[Tensor, "unit beam atom"], steps: Int[Tensor, "unit beam"]
    ) -> Bool[Tensor, "unit beam atom"]:
        concepts, operators = steps.flatten() // 4, steps[:, :, None] % 4
        counts = self._counts[concepts]
        owner = torch.repeat_interleave(counts)
        offsets = self._starts[concepts] - counts.cumsum(0) + counts
        entries = torch.arange(len(owner), device=owner.device) + offsets[owner]
        operand = bits.new_zeros(len(concepts), bits.shape[2])
        operand[owner, self._atoms[entries]] = True
        operand = operand.view(bits.shape)
        return torch.where(operators == OR, bits | operand, bits & (operand == (operators == AND)))


def _best(
    candidates: Sums, active: Int[Tensor, "unit 1"], width: int
) -> tuple[Float[Tensor, "unit beam"], Int[Tensor, "unit beam"]]:
    """The highest IoUs and their places. Of candidates with one mask, only the first counts."""
    hits = candidates[..., HITS]
    scores = hits.double() / (active + candidates[..., SIZE] - hits).clamp(min=1)
    hashes, order = candidates[..., EXTRA].sort(stable=True)
    repeated = torch.zeros_like(hits, dtype=torch.bool)
    repeated.scatter_(1, order[:, 1:], hashes[:, 1:] == hashes[:, :-1])
    scores, places = scores.masked_fill(repeated, 0).sort(descending=True, stable=True)
    return scores[:, :width], places[:, :width]
