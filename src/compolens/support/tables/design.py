"""How many effects of levels a table can tell apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from compolens.support.tables.cells import Cells, Rows

TOLERANCE = 1e-10


def gram(rows: Rows, sizes: Sequence[int], pairs: Any = None) -> Float[np.ndarray, "level level"]:
    """`X.T @ X` for the one-hot form of whole rows. `pairs` are their counts, if known."""
    cells, ends = Cells(sizes, 2), np.cumsum([0, *sizes])
    matrix = np.diag(
        np.concatenate([np.bincount(c, None, n) for c, n in zip(rows.T, sizes, strict=True)])
    )
    if pairs is None and cells.groups:
        pairs = cells.counts(rows)
    for index, (a, b) in enumerate(cells.groups):
        matrix[ends[a] : ends[a + 1], ends[b] : ends[b + 1]] = cells.block(pairs, index)
    return (matrix + np.triu(matrix, 1).T).astype(float)


def rank(matrix: Float[np.ndarray, "level level"]) -> int:
    """The rank of the one-hot rows that have this `gram`."""
    scale = np.sqrt(matrix.diagonal().clip(1))
    return int((np.linalg.eigvalsh(matrix / np.outer(scale, scale)) > TOLERANCE).sum())
