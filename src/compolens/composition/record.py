"""The figures of a finished test, as plain data."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from compolens.composition.bench import Bench
from compolens.composition.grid import at
from compolens.composition.parts import fit_parts, interaction
from compolens.composition.trial import Trial
from compolens.composition.verdict import CONTROLS, Judge
from compolens.core.data.groups import Numbers
from compolens.core.results.result import Record, Tensors
from compolens.hosts.sites.blocks import block_outputs
from compolens.stats.verdicts import INCONCLUSIVE, what_would_settle


def recorded(judge: Judge, trial: Trial, bench: Bench, halves: Numbers) -> tuple[Record, Tensors]:
    """All that a `CompositionTest` holds, but for its settings."""
    grid, plan, sites = judge.grid, judge.plan, list(judge.outcomes)
    verdict, reason = judge.verdict()

    def is_open(copies: int) -> bool:
        return replace(judge, copies=copies).verdict().verdict == INCONCLUSIVE

    if verdict == INCONCLUSIVE and not is_open(30):
        reason += f". {what_would_settle(grid.grouping, is_open)}"
    record: Record = {"verdict": verdict, "reason": reason, "working": judge.working}
    record |= {"arrivals": [judge.arrival(f) for f in range(grid.table.ndim)]}
    record |= {"rows": [_site_row(judge, trial, site, halves) for site in sites]}
    record |= {"combinations": _combinations(judge), "labels": _labels(bench, sites)}
    record |= {"where": bench.where, "at_output": bench.at_output}
    record |= {"levels": [factor.labels for factor in grid.factors], "sound": bool(plan.sound)}
    record |= {"intact": plan.intact.as_score(), "chance": plan.chance}
    record |= {"examples": len(grid.levels), "groups": grid.grouping.count}
    record |= {"cases": int(plan.judged.sum()), "bins": len(set(plan.cases.bin[plan.judged]))}
    record |= {"shapes": [_shape(bench, trial, site) for site in sites]}
    tensors: Tensors = {}
    for n, x in enumerate(trial.vectors[site] for site in sites):
        for f, part in enumerate(fit_parts(grid, grid.levels[plan.usable], x[plan.usable])):
            tensors |= {f"{n}/mean": part.mean, f"{n}/{f}/read": part.readout.clone()}
            tensors |= {f"{n}/{f}/write": part.directions.clone()}
    return record, tensors


def _site_row(judge: Judge, trial: Trial, site: str, halves: Numbers) -> dict[str, Any]:
    grid, measured = judge.grid, judge.plan.judged.any()
    shares = {
        name: judge.share(site, name).value if measured else np.nan
        for name in judge.outcomes[site].right
    }
    ends = judge.share(site, "recombined").as_score() if measured else {}
    row = {"site": site, "recombined": shares.pop("recombined")}
    row |= {end: ends.get(end, np.nan) for end in ("low", "high")}
    row |= {"control": max(shares[name] for name in CONTROLS if name in shares)}
    row |= {"interaction": interaction(grid, trial.vectors[site], halves)}
    for f, factor in enumerate(grid.factors):
        row[f"{factor.name} alone"] = share.value if (share := judge.alone(site, f)) else np.nan
    distance = trial.distance(site, judge.plan.judged) if measured else np.nan
    return row | shares | {"distance": distance}


def _combinations(judge: Judge) -> list[dict[str, Any]]:
    grid, plan = judge.grid, judge.plan
    cases = {tuple(target): among for target, among in judge.targets()}
    counts = np.zeros(grid.table.shape, int)
    np.add.at(counts, tuple(grid.levels.T), 1)
    rows = []
    for levels in grid.combinations:
        among, accuracy = cases.get(tuple(levels)), float(at(plan.accuracy, levels))
        row = {"levels": levels.tolist(), "answer": grid.answers[at(grid.table, levels)]}
        row |= {"examples": int(at(counts, levels)), "accuracy": accuracy}
        row |= {"cases": 0 if among is None else int(among.sum())}
        row["recombined"] = [
            np.nan if among is None else float(own.right["recombined"][among].mean())
            for own in judge.outcomes.values()
        ]
        why: tuple[str, str | None] = ("", None)
        if accuracy <= 0.5:
            why = (INCONCLUSIVE, None) if among is None else judge.diagnosis(among)
        rows.append(row | {"failure": why[0], "site": why[1]})
    return rows


def _shape(bench: Bench, trial: Trial, site: str) -> list[int]:
    return [size if size > 0 else trial.vectors[site].shape[1] for size in bench.taps[site].shape]


def _labels(bench: Bench, sites: list[str]) -> list[str]:
    """What each site is called in a sentence: a block by its number, if that tells it apart."""
    blocks = set(block_outputs(bench.choice.host)) & set(sites)
    numbers = {site: "".join(re.findall(r"\d+\.?", site)).rstrip(".") for site in blocks}
    simple = len(set(filter(str.isdigit, numbers.values()))) == len(blocks)
    named = {site: f"the {site}" for site in sites if bench.taps[site].on_input}
    named |= {site: f"block {number}" for site, number in numbers.items() if simple}
    return [named.get(site, repr(site)) for site in sites]
