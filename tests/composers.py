"""Networks whose way of putting parts together is known, and a simulation of their verdicts.

Run this file for the table of docs/composition.md.
"""

import itertools
import sys
from collections import Counter

import numpy as np
import torch
from torch import nn

import compolens as cl

WIDTH = 32
TRUTH = {"sum": "additive", "table": "combined", "xor": "combined", "joint": "joint"}


class Composer(nn.Module):
    """Two sites, each with a rotated code. An input is its levels, and noise for each site.

    Args:
        kind: One of `TRUTH`.
        sizes: The number of levels of each factor.
        misread: A combination whose input is taken for another.
        misplaced: A combination that the second site confuses with another.
        special: Combinations that have codes of their own in a sum.
    """

    def __init__(self, kind, sizes, seed=0, *, misread=None, misplaced=None, special=()):
        super().__init__()
        self.kind, self.sizes, self.misread, self.misplaced = kind, sizes, misread, misplaced
        self.width = width = max(WIDTH, 2 * sum(sizes))
        draws = torch.Generator().manual_seed(seed)
        cells = torch.tensor(list(itertools.product(*map(range, sizes))))

        def codes(count):
            x = torch.randn(width, count, generator=draws)
            return torch.linalg.qr(x)[0].T if count <= width else (x / x.norm(dim=0)).T

        def sums():
            parts = codes(sum(sizes)).split(sizes)
            return sum(part[column] for part, column in zip(parts, cells.T, strict=True))

        answers = torch.arange(len(cells))
        if kind == "table":
            answers = torch.randperm(len(cells), generator=draws)
        elif kind == "xor":
            answers = cells.sum(1) % min(sizes)
        early = codes(len(cells)) if kind == "joint" else sums()
        late = sums() if kind == "sum" else codes(int(answers.max()) + 1)
        for levels in special:
            late[self.cell(levels)] = 2 * codes(1)[0]
        self.answers = answers.tolist()
        for name, x in {"early": early, "late": late, "table": answers}.items():
            self.register_buffer(name, x)
        self.first, self.last = nn.Identity(), nn.Identity()

    def cell(self, levels):
        return int(np.ravel_multi_index(levels, self.sizes))

    def forward(self, x):
        cell, noise = x[:, 0].long(), x[:, 1:].unflatten(1, (2, -1))
        if self.misread:
            cell = cell.where(cell != self.cell(self.misread), 0)
        cell = _nearness(self.first(self.early[cell] + noise[:, 0]), self.early).argmax(1)
        if self.misplaced:
            cell = cell.where(cell != self.cell(self.misplaced), 0)
        return _nearness(self.last(self.late[self.table[cell]] + noise[:, 1]), self.late)

    def rows(self, groups=30, seed=0, noise=0.08, share=1.0):
        """Each group has each combination with this chance, and half of its noise in common."""
        draws, rows = torch.Generator().manual_seed(seed), []
        for group in range(groups):
            shared = torch.randn(2 * self.width, generator=draws)
            for cell, levels in enumerate(itertools.product(*map(range, self.sizes))):
                own = noise * (shared + torch.randn(2 * self.width, generator=draws)) / 2**0.5
                if torch.rand((), generator=draws) < share:
                    rows.append(
                        {"input": torch.cat([torch.tensor([cell * 1.0]), own]), "group": group}
                        | {"answer": self.answers[cell], **dict(zip("abcd", levels, strict=False))}
                    )
        return rows

    def tested(self, rows=None, **options):
        options = {"groups": "group", "progress": False, "batch_size": 512} | options
        rows = self.rows() if rows is None else rows
        return cl.composition_test(self, rows, factors=list("abcd"[: len(self.sizes)]), **options)


def _nearness(x, codes):
    return x @ codes.T - codes.square().sum(1) / 2


def verdicts(kind, sizes, groups, noise, seeds):
    """How often each verdict comes."""
    found = Counter()
    for seed in seeds:
        model = Composer(kind, sizes, seed)
        found[model.tested(model.rows(groups, seed, noise), seed=seed).verdict] += 1
    return found


def with_exceptions(count, examples, seeds):
    """The same for a sum on a grid of 6 by 6, of which so many have codes of their own."""
    found = Counter()
    for seed in seeds:
        special = np.random.default_rng(seed).permutation(np.argwhere(np.ones((6, 6))))[:count]
        model = Composer("sum", (6, 6), seed, special=special.tolist())
        model.early = model.late
        found[model.tested(model.rows(examples, seed, 0.1), groups=None, seed=seed).verdict] += 1
    return found


if __name__ == "__main__":
    runs, first = map(int, sys.argv[1:] or (20, 0))
    for count, examples in [*itertools.product((0, 1), (2, 4)), (12, 10), (18, 10), (24, 10)]:
        found = with_exceptions(count, examples, range(first, first + 2 * runs))
        print(f"{count} exceptions, {examples} examples of each: {dict(found)}", flush=True)
    print("| Groups | Noise | Right | Inconclusive | Wrong |\n|---|---|---|---|---|")
    for groups, noise in itertools.product((10, 30), (0.1, 0.2, 0.3)):
        total = Counter()
        for kind, sizes in itertools.product(TRUTH, [(2, 2), (3, 4), (2, 2, 2)]):
            found = verdicts(kind, sizes, groups, noise, range(first, first + runs))
            right, open_ = found[TRUTH[kind]], found["inconclusive"]
            total.update(right=right, open=open_, wrong=runs - right - open_)
            if right < runs:
                print(groups, noise, kind, sizes, dict(found), file=sys.stderr)
        shares = (f"{total[key] / total.total():.1%}" for key in ("right", "open", "wrong"))
        print(f"| {groups} | {noise} | {' | '.join(shares)} |", flush=True)
