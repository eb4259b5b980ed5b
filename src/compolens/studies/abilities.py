"""Which abilities of a pretrained language model share their heads and neurons?"""

import itertools
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pandas import DataFrame

from compolens.core.data.batches import digest, to_device
from compolens.core.lazy_types import Axes
from compolens.core.results import plots
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.pretrained import load_decoder
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.report.page import Figure, Section, Table
from compolens.run.scores import accuracy
from compolens.studies.common.output import Output, Rows
from compolens.subnetworks.ranking.run import rank_units
from compolens.subnetworks.structural.data.subroutine import Subroutine
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.structural.run import structural_test
from compolens.tasks import abilities

MODEL = "openai-community/gpt2"
_COMPETENCE, _FEWEST = 0.8, 20
_KINDS = ["head", "neuron"]


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed and its model.

    Attributes:
        prompts: For each ability. A fifth each rank the units and validate, and the rest test.
        density: The share of all heads and neurons that the structural test removes.
        top: How many of the most important heads, and neurons, are compared between abilities.
    """

    name: str
    prompts: int
    seeds: int
    steps: int
    density: float = 0.01
    top: tuple[int, int] = (8, 100)
    abilities: tuple[str, ...] = abilities.ABILITIES
    resumes: bool = False


PRESETS = {
    "quick": Preset("quick", 100, 1, 2, abilities=("tense", "number", "reflexive", "gender")),
    "medium": Preset("medium", 160, 1, 3, resumes=True),
    "paper": Preset("paper", 1000, 3, 10, resumes=True),
}


def run(out: Path, preset: Preset, *, model: str = MODEL, **options: Any) -> None:
    """Find each ability's units, remove them, score all abilities, and write the report."""
    output = Output("abilities", out, preset, **options)
    if not output.main:  # there is nothing to share out
        return
    decoder, seed = load_decoder(model, device=output.device), output.seed
    data, scores = _competent(decoder, preset, seed)
    print(DataFrame(scores).to_string(index=False, float_format="{:.2f}".format), flush=True)
    if len(data) < 2:
        raise ValueError(f"{model} has fewer than two of these abilities. Use a larger model.")

    def test(checkpoint: Path | None) -> StructuralTest:
        settings: Any = {"granularity": _KINDS, "density": preset.density, "steps": preset.steps}
        with warnings.catch_warnings():  # they are about verdicts, and the study gives none
            warnings.simplefilter("ignore", UserWarning)
            settings |= {"seeds": preset.seeds, "seed": seed, "checkpoint": checkpoint}
            settings["positions"] = slice(None)  # as in the rankings that it stands beside
            return structural_test(decoder, data, method="attribution", **settings)

    # A name does not identify a model: a folder's weights may have been replaced.
    found_on = digest(fingerprint(host_of(decoder)))
    result = output.remembered_result((model, found_on, "test"), StructuralTest, test)
    result.save(output.folder / "test")
    shared = output.remembered(
        (model, found_on, "overlap"), partial(_overlap, decoder, data, preset, seed)
    )
    print(_matrix(result.damage, "removed", "tested_on", "damage").round(2).to_string(), flush=True)
    record = {"model": model, "abilities": scores, "overlap": shared}
    output.write_results(record | {"damage": result.damage.to_dict("records")})
    _write_report(output, model, scores, result, DataFrame(shared))


def _competent(model: Any, preset: Preset, seed: int) -> tuple[dict[str, Subroutine], Rows]:
    """The abilities that the model has, judged without the test prompts."""
    host, scores = host_of(model), []
    data: dict[str, Subroutine] = {}

    def encode(text: str) -> list[int]:
        return model.tokenizer.encode(text, add_special_tokens=False)

    for name in preset.abilities:
        rows, score = abilities.examples(name, preset.prompts, seed, encode), np.nan
        if len(rows) >= 2 * _FEWEST:
            options: Any = {"shares": (0.2, 0.2, 0.6), "batch_size": 64, "seed": seed}
            own = Subroutine.split(rows, groups="group", **options)
            with torch.no_grad():
                batches = (to_device(b, host.device) for b in [*own.train, *own.validation])
                right = torch.cat([accuracy.logit_diff(model, batch) for batch in batches])
            score = right.float().mean().item()
            data |= {name: own} if score >= _COMPETENCE else {}
        scores.append(
            {"ability": name, "prompts": len(rows), "accuracy": score, "tested": name in data}
        )
    return data, scores


def _overlap(model: Any, data: dict[str, Subroutine], preset: Preset, seed: int, _: Any) -> Rows:
    """The share of one ability's top units that are among another's, ranked on other prompts.

    Chance draws as many units from each layer, since all abilities favour some layers.
    """
    tables = {
        (name, part): rank_units(
            model, getattr(own, part), granularity=_KINDS, steps=preset.steps, seed=seed
        ).to_frame()
        for name, own in data.items()
        for part in ("train", "validation")
    }
    rows = []
    for kind, count in zip(_KINDS, preset.top, strict=True):
        own = {key: table[table["kind"] == kind] for key, table in tables.items()}
        sizes = next(iter(own.values())).groupby("layer").size()
        for first, second in itertools.product(data, repeat=2):
            shares, chances = [], []
            for parts in itertools.permutations(("train", "validation")):
                a, b = (own[key].head(count) for key in zip((first, second), parts, strict=True))
                shares.append(len(a.merge(b, on=["layer", "unit"])) / len(a))
                expected = a.groupby("layer").size() * b.groupby("layer").size() / sizes
                chances.append(expected.sum() / len(a))
            row = {"kind": kind, "first": first, "second": second}
            rows.append(row | {"shared": np.mean(shares), "chance": np.mean(chances)})
    return rows


def _matrix(table: DataFrame, rows: str, columns: str, values: str) -> DataFrame:
    order = table[rows].unique()
    return table.pivot(index=rows, columns=columns, values=values).loc[order, order]


def _plot_overlap(table: DataFrame, kind: str, count: int) -> Axes:
    shares = _matrix(table[table["kind"] == kind], "first", "second", "shared")
    names, label = list(shares.index), f"Share of the top {count} {kind}s"
    ax = plots.heat_map(None, shares, names, names, label, cmap="Blues", vmin=0, vmax=1)
    for (row, column), value in np.ndenumerate(shares):
        style: Any = {"color": "white" if value > 0.6 else "black", "fontsize": 8}
        ax.text(column, row, f"{value:.2f}", ha="center", va="center", **style)
    return ax


def _write_report(
    output: Output, model: str, scores: Rows, result: StructuralTest, shared: DataFrame
) -> None:
    lead = (
        f"We found the heads and neurons that {model} needs for each of several abilities, and "
        "asked how far they are the same. Each prompt has a twin that calls for the other answer. "
        "To remove a unit is to give it the value that it has on the twin."
    )
    caption = f"An ability is tested if the model is right on {_COMPETENCE:.0%} of its prompts."
    overlaps = [
        Figure.of(
            _plot_overlap(shared, kind, count),
            f"The {kind}s that two abilities share. The diagonal compares two sets of prompts for "
            "one ability, and so is about the most that can be expected. Random units of the same "
            f"layers share at most {shared[shared['kind'] == kind]['chance'].max():.2f}.",
        )
        for kind, count in zip(_KINDS, output.preset.top, strict=True)
    ]
    removal = (
        "Here each ability's units are those that matter to it more than to any other, which "
        "favours separate parts. Each cell has the control: as many random units of each layer. "
        "Other prompts choose other units, so confirm damage off the diagonal with more seeds."
    )
    no_verdict = (
        "Units are patched at all positions, cue words included. So this shows what each ability "
        "needs, and not that it is a module. The structural test asks that, at the last token."
    )
    sections = [
        Section("The abilities", [Table.of(DataFrame(scores), caption)]),
        Section("Shared units", overlaps),
        Section("Removal", [Figure.of(result.plot_damage(), removal), no_verdict]),
    ]
    output.write_report("Which abilities share their units?", lead, sections)
