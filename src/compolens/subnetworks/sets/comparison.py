"""How much two subnetworks share, beside what chance gives."""

from collections.abc import Sequence

import numpy as np

from compolens.core import names
from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.core.runtime import seeds
from compolens.stats.permutation import p_value
from compolens.subnetworks.sets.mask_set import MaskSet, require_same_weights
from compolens.subnetworks.sets.masking import Masks

_COLUMNS, _DRAWS = ["weight", "iou", "chance"], 9999


def overlap_of(own: MaskSet, b: MaskSet, within: MaskSet | None, pooled: bool) -> DataFrame:
    """The table of `overlap`, with chance from random masks."""
    own._require_same_features(b, within)
    require_same_weights(own._masks, b._masks, where_shared=True)
    if not (common := {name: m for name, m in own._masks.items() if name in b._masks}):
        raise ValueError(
            f"The subnetworks have no weight or site in common: one covers "
            f"{names.brief(own._masks, 2)}, and the other {names.brief(b._masks, 2)}."
        )
    masks = [common, *(other._covering(common) for other in (b, within) if other)]
    units = [[s._units.get(name) for name in common] for s in (own, b)]
    if pooled and all(x and y and x.same(y) for x, y in zip(*units, strict=True)):
        masks = [own._kept_units(each) for each in masks]
    searched = all(s._record["fingerprint"] and "listed" not in s._record for s in (own, b))
    return _table(masks, pooled=pooled, searched=searched)


def _table(masks: Sequence[Masks], *, pooled: bool, searched: bool) -> DataFrame:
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


def _p_value(counts: list[tuple[int, ...]]) -> float:
    rng = seeds.numpy_generator(0, "overlap")
    drawn = sum(rng.hypergeometric(q, total - q, p, _DRAWS) for total, p, q, _ in counts)
    return p_value(sum(row[3] for row in counts), drawn)
