"""How much two subnetworks share, beside what chance gives."""

from collections.abc import Sequence

import numpy as np

from compolens.core import names
from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.core.runtime import seeds
from compolens.stats.permutation import p_value
from compolens.subnetworks.masking import Masks

_COLUMNS, _DRAWS = ["weight", "iou", "chance"], 9999


def overlap_table(masks: Sequence[Masks], *, pooled: bool, searched: bool) -> DataFrame:
    """The table of `overlap`, for two sets of masks and perhaps a third to count within."""
    counts = []
    for name in masks[0]:
        first, second, *pool = (own[name] for own in masks)
        total = int(pool[0].count_nonzero()) if pool else first.numel()
        first, second = (first & pool[0], second & pool[0]) if pool else (first, second)
        counts.append((total, *(int(m.count_nonzero()) for m in (first, second, first & second))))
    totals, p, q, shared = np.array(counts).T
    table = frame({"either": p + q, "shared": shared, "expected": p * (q / totals.clip(1))})
    if pooled:
        table = frame([table.sum()]).astype({"shared": int})
        table["p_value"] = np.nan if searched else _p_value(counts)
    else:
        table["weight"] = list(masks[0])
    for column, part in (("iou", "shared"), ("chance", "expected")):
        table[column] = table[part] / (table["either"] - table[part])
    return table[["shared", "expected", "iou", "chance", "p_value"] if pooled else _COLUMNS]


def against(table: DataFrame, unrelated: Sequence[DataFrame]) -> DataFrame:
    """That table, with chance taken from the tables of unrelated subnetworks."""
    import pandas

    others = pandas.concat(unrelated)
    if "weight" in table:
        return table.assign(chance=table["weight"].map(others.groupby("weight")["iou"].mean()))
    return table.assign(
        expected=others["shared"].mean(),
        chance=others["iou"].mean(),
        p_value=p_value(table["iou"].item(), others["iou"]),
    )


def require_same_weights(a: Masks, b: Masks, *, where_shared: bool = False) -> None:
    """Refuse subnetworks that cannot be compared or combined."""
    compared = a.keys() & b.keys() if where_shared else a.keys() | b.keys()
    shapes = [{(n, mask.shape) for n, mask in masks.items() if n in compared} for masks in (a, b)]
    if differing := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise ValueError(
            f"The subnetworks cover different weights or shapes: {names.brief(differing)}. "
            "Find both on one model with the same weights= argument."
        )


def _p_value(counts: list[tuple[int, ...]]) -> float:
    rng = seeds.numpy_generator(0, "overlap")
    drawn = sum(rng.hypergeometric(q, total - q, p, _DRAWS) for total, p, q, _ in counts)
    return p_value(sum(row[3] for row in counts), drawn)
