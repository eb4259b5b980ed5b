"""Explanations in words."""

from collections import Counter

from compolens.core.lazy_types import DataFrame
from compolens.stats.permutation import FALSE_DISCOVERY_RATE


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


def evidence(passing: int, units: int, tested: int, powerless: int, remedy: str) -> str:
    """How many units beat chance, unless the test could not have shown it for most."""
    rate = f"on held-out samples, at a false discovery rate of {FALSE_DISCOVERY_RATE}"
    if not passing and 2 * powerless > tested:
        who = "none of the" if powerless == tested else f"only {tested - powerless} of the"
        return (
            f"The test has too little power to tell: {who} {tested} units would pass it, even with "
            f"a perfect formula{'' if powerless == tested else ', and those do not'}. {remedy}"
        )
    words = f"{passing} of {units} units beat chance {rate}."
    if powerless:
        words += f" Not even a perfect formula would pass for {powerless} of the rest. {remedy}"
    return words


def one_unit(row: DataFrame) -> list[str]:
    """A heading, and a line of scores, for a row of `Explanations._ranked()`."""
    if row["status"] != "explained":
        return [f"Unit {row['unit']}: {row['status']}", "It has no formula."]
    longer = row["short_formula"] != row["formula"]
    line = f"{'The full formula has an ' * longer}IoU {'of ' * longer}{row['iou']:.3f} fitted"
    if row["q_value"] == row["q_value"]:
        outcome = "does not beat chance" if row["testable"] else "too few samples to test it"
        line += (
            f" ({row['shuffled_iou']:.3f} with shuffled concepts), {row['held_out_iou']:.3f} held "
            f"out ({row['chance_iou']:.3f} by chance); q = {row['q_value']:.2g}, "
            f"{'beats chance' if row['q_value'] <= FALSE_DISCOVERY_RATE else outcome}"
        )
    return [f"Unit {row['unit']}: {row['short_formula']}", f"{line}."]
