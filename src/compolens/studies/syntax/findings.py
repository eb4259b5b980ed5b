"""Whether the three findings of Kumon and Yanaka hold, seed by seed.

The findings are those of the paper's abstract. The criteria are our own.
"""

from collections.abc import Sequence
from typing import Any

from compolens.stats.verdicts import DOES_NOT
from compolens.studies.syntax.one_seed import Outcome
from compolens.syntax.causal.verdict import RELIES

MIN_SEEDS = 3
_MUCH_BETTER, _SURVIVES, _LEARNED, _GENERALIZES = 0.1, 0.25, 0.8, 0.1
# Each finding, and the claims that must all hold for it. The claims are keys of results.json.
FINDINGS = {
    "1. The model depends on syntax": (
        "The whole model relies on a broad feature: to generalize or, if it hardly does, on the "
        "test sentences",
    ),
    "2. A subnetwork generalizes much better, and partly by a non-compositional route": (
        f"The subnetwork generalizes clearly more than {_MUCH_BETTER} above the whole model and "
        "above a masked untrained model",
        f"Clearly more than {_SURVIVES:.0%} of that survives each narrow erasure, verified",
    ),
    "3. Its generalization comes slowly, and the non-compositional route early": (
        f"The subnetwork reaches {_LEARNED:.0%} of its last score later on generalization than on "
        "the test sentences",
        "What survives the narrow erasures is half there by the earlier of those checkpoints",
    ),
}

Holds = bool | None  # None if the data cannot tell


def judge(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """A row per finding, with its verdict and each claim's answer for each seed."""
    answers = [_claims(outcome) for outcome in outcomes]
    rows = []
    for index, (finding, claims) in enumerate(FINDINGS.items()):
        seeds = [_all(answer[index]) for answer in answers]
        by_claim = {c: [answer[index][i] for answer in answers] for i, c in enumerate(claims)}
        rows.append({"finding": finding, "verdict": verdict(seeds), "claims": by_claim})
    return rows


def verdict(seeds: Sequence[Holds]) -> str:
    """A finding reproduces, or does not, only if all seeds agree."""
    if len(seeds) < MIN_SEEDS or all(holds is None for holds in seeds):
        return "inconclusive"
    if all(seeds):
        return "reproduces"
    if all(holds is False for holds in seeds):
        return "does not reproduce"
    counts = [seeds.count(answer) for answer in (True, False, None)]
    return "inconclusive ({} seeds for, {} against, {} unclear)".format(*counts)


def _claims(outcome: Outcome) -> list[list[Holds]]:
    final = outcome.final
    scores = final.to_frame().fillna({"feature": ""})
    cell = scores.set_index(["model", "feature", "condition", "split"]).to_dict("index")
    whole = cell.get(("whole", "", "intact", "generalization"))
    split = "generalization" if whole and whole["low"] >= _GENERALIZES else "test"
    broad = [
        row.verdict
        for row in final.findings.itertuples()
        if (row.model, row.split) == ("whole", split) and row.feature.startswith("broad")
    ]
    depends = True if RELIES in broad else False if set(broad) == {DOES_NOT} else None
    if whole is None:
        return [[depends], [None, None], [None, None]]

    masked = cell["subnetwork", "", "intact", "generalization"]
    control = outcome.masks["untrained, masked"]
    better = _above(masked, *(max(whole[end], control) + _MUCH_BETTER for end in ("low", "high")))
    if masked["low"] < _GENERALIZES:
        return [[depends], [better, None], [None, None]]
    narrow = [name for name in final.verdicts if name.startswith("narrow")]
    survivals: list[Holds] = []
    for name in narrow:
        erased = cell["subnetwork", name, "erased", "generalization"]
        survives = _above(erased, _SURVIVES * masked["low"], _SURVIVES * masked["high"])
        checks = final.checks
        own = checks[(checks["model"] == "subnetwork") & (checks["feature"] == name)]
        survivals.append(None if survives and not own["verified"].all() else survives)
    survives = _all(survivals)

    table = outcome.sweep.to_frame().query("model == 'subnetwork'")
    curves = table[table["condition"] == "intact"].pivot(index="step", columns="split")["score"]
    reached = (curves >= _LEARNED * curves.iloc[-1]).idxmax()
    slower: Holds = bool(reached["generalization"] > reached["test"])
    if reached["generalization"] == reached["test"] == curves.index[0]:
        slower = None  # both were there before the first checkpoint
    erased = table.query("condition == 'erased' and split == 'generalization'")
    left = erased[erased["feature"].isin(narrow)].groupby("step")["score"].min()
    early = survives and bool(left[reached["test"]] >= left.iloc[-1] / 2)
    return [[depends], [better, survives], [slower, early]]


def _above(score: dict[str, float], low: float, high: float) -> Holds:
    return True if score["low"] > high else False if score["high"] < low else None


def _all(answers: Sequence[Holds]) -> Holds:
    return False if False in answers else None if None in answers or not answers else True
