"""The samples that a result keeps for each unit, and where the unit and its formula hold on them.

Each position has two flags. They are saved as runs, each one number: `4 * length + flags`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, UInt8

ACTIVE, HOLDS = 1, 2
LONGEST_RUN = 2**13 - 1
TOP, OF_EACH_KIND = 6, 2
MOST_ACTIVE, UNIT_ALONE, FORMULA_ALONE = "most active", "unit alone", "formula alone"
ROLES = [MOST_ACTIVE] * TOP + [UNIT_ALONE] * OF_EACH_KIND + [FORMULA_ALONE] * OF_EACH_KIND
SHOWN = len(ROLES)
_HEAT_SIDE = 16

Numbers = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Example:
    """One unit on one sample.

    Attributes:
        role: Why it is shown.
        flags: `ACTIVE` and `HOLDS` at each position; `None` if the result has no regions.
        peak: In a top sample, the position of the highest value, before any upsampling.
        value: That value.
        context: In a top sentence, the values around the peak.
        heat: In a map, the activation from 0 to 255, which is the unit's highest value.
    """

    sample: int
    role: str
    flags: UInt8[np.ndarray, "*position"] | None
    peak: int | None = None
    value: float | None = None
    context: Float[np.ndarray, " token"] | None = None
    heat: UInt8[np.ndarray, "row column"] | None = None


def heat_shape(grid: Sequence[int]) -> tuple[int, ...]:
    """That in which the maps of a site are kept."""
    step = -(-max(grid) // _HEAT_SIDE)
    return tuple(-(-side // step) for side in grid)


def heat_maps(
    maps: Float[np.ndarray, "shown row column"], low: float, high: float
) -> UInt8[np.ndarray, "shown row column"]:
    """Scaled from `low` to `high`, and shrunk with their peaks kept."""
    low = low if np.isfinite(low) else maps.min(initial=high, where=np.isfinite(maps))
    small = F.adaptive_max_pool2d(torch.from_numpy(maps), heat_shape(maps.shape[1:])).numpy()
    return np.rint(255 * ((small - low) / max(high - low, 1e-30)).clip(0, 1)).astype(np.uint8)


def examples(numbers: Numbers, row: int) -> list[Example]:
    """Those of the unit in this row of a result's tensors."""
    samples, flags = numbers["top_samples"][row, :TOP], [None] * SHOWN
    start, stop = numbers["region_starts"][row : row + 2]
    if len(runs := numbers["regions"][start:stop]):
        samples, shape = numbers["shown_samples"][row], numbers["region_shape"].tolist()
        flags = list(np.repeat((runs % 4).astype(np.uint8), runs // 4).reshape(SHOWN, *shape))
    found = []
    for slot in np.flatnonzero(samples >= 0).tolist():
        top = []
        if slot < TOP:
            top = [numbers[name][row, slot].item() for name in ("top_positions", "top_values")]
            top += [numbers["top_contexts"][row, slot]] if "top_contexts" in numbers else []
        heat = numbers["heat"][row, slot] if "heat" in numbers else None
        found.append(Example(int(samples[slot]), ROLES[slot], flags[slot], *top, heat=heat))  # type: ignore[misc]
    return found
