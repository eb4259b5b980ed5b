"""Explanations in words."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from compolens.core.lazy_types import DataFrame
from compolens.stats.permutation import FALSE_DISCOVERY_RATE


def subject(settings: Mapping[str, Any]) -> str:
    """The model, the site and the threshold."""
    site = settings.get("site") or ", ".join(settings.get("sites") or ())
    named = {"Model": settings.get("model"), "Site": site}
    low, high = settings.get("threshold"), settings.get("upper_threshold")
    active = "above a threshold of its own" if isinstance(low, list) else "where it is true"
    if share := settings["top_fraction"]:
        active = f"at the highest {100 * share:.3g}% of its values"
    elif isinstance(low, float | int):
        active = f"above {low:.4g}"
    if high is not None:
        bound = "up to a limit of its own" if isinstance(high, list) else f"up to {high:.4g}"
        active = bound if low is None else f"{active} and {bound}"
    parts = [f"{name}: {value}." for name, value in named.items() if value]
    return " ".join([*parts, f"Threshold: a unit is active {active}."])


def scores(table: DataFrame, evidence: str | None) -> str:
    """The mean scores of `Explanations.to_frame()`, after what its test has shown, if one ran."""
    found = table[table["status"] == "explained"]
    others = Counter(table["status"]) - Counter(found["status"])
    left = ", ".join(f"{count} {status}" for status, count in others.items())
    left = f" Not explained: {left}." if left else ""
    if others["inhibited"]:
        left += (
            " An inhibited unit's top values are mostly negative, and after a function like GELU"
            " those come from its most negative inputs; threshold=0 leaves them out."
        )
    if found.empty:
        return f"No unit has a formula.{left}"
    means = found.mean(numeric_only=True)
    if evidence is None:
        return (
            f"{len(found)} of {len(table)} units have a formula, with a mean IoU of "
            f"{means['iou']:.3f}. No control was run, so any of them may be chance.{left}"
        )
    return (
        f"{evidence} Mean IoU: {means['iou']:.3f} fitted ({means['shuffled_iou']:.3f} with "
        f"shuffled concepts), {means['held_out_iou']:.3f} held out ({means['chance_iou']:.3f} by "
        f"chance).{left}"
    )


def evidence(passing: int, units: int, tested: int, powerless: int, noun: str, remedy: str) -> str:
    """How many units beat chance, unless the test could not have shown it for most."""
    if not passing and 2 * powerless > tested:
        who = "none of the" if powerless == tested else f"only {tested - powerless} of the"
        return (
            f"The test has too little power to tell, with too few {noun}: {who} {tested} units "
            f"would pass it, even with a perfect match"
            f"{'' if powerless == tested else ', and those do not'}. {remedy}"
        )
    words = f"{passing} of {units} units beat chance"
    words += f", at a false discovery rate of {FALSE_DISCOVERY_RATE}."
    if powerless:
        words += f" For {powerless} of the rest there are too few {noun} to tell. {remedy}"
    return words


def outcome(row: DataFrame) -> str:
    """Of the test, for a row of `Explanations._ranked()`."""
    return "beats chance" if row["passes"] else row["too_few"] or "does not beat chance"


def one_unit(row: DataFrame) -> list[str]:
    """A heading, and a line of scores, for such a row."""
    if row["status"] != "explained":
        return [f"Unit {row['unit']}: {row['status']}", "It has no formula."]
    line = f"IoU {row['iou']:.3f} fitted"
    if row["q_value"] == row["q_value"]:
        line += (
            f" ({row['shuffled_iou']:.3f} with shuffled concepts), {row['held_out_iou']:.3f} held "
            f"out ({row['chance_iou']:.3f} by chance); q = {row['q_value']:.2g}, {outcome(row)}"
        )
    return [f"Unit {row['unit']}: {row['formula']}", f"{line}."]
