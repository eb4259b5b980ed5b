"""The samples that a result keeps for each unit, and where the unit and its formula hold on them.

Each position has two flags. They are saved as runs, each one number: `4 * length + flags`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8

ACTIVE, HOLDS = 1, 2
LONGEST_RUN = 2**13 - 1
TOP, OF_EACH_KIND = 6, 2
MOST_ACTIVE, UNIT_ALONE, FORMULA_ALONE = "most active", "unit alone", "formula alone"
ROLES = [MOST_ACTIVE] * TOP + [UNIT_ALONE] * OF_EACH_KIND + [FORMULA_ALONE] * OF_EACH_KIND
SHOWN = len(ROLES)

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
    """

    sample: int
    role: str
    flags: UInt8[np.ndarray, "*position"] | None
    peak: int | None = None
    value: float | None = None
    context: Float[np.ndarray, " token"] | None = None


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
        found.append(Example(int(samples[slot]), ROLES[slot], flags[slot], *top))
    return found
