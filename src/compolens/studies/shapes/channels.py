"""Formulas for the channels of a subroutine's subnetwork, and what its ablation does to them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.explain import explain
from compolens.neurons.formula import Formula
from compolens.neurons.results.explanations import Explanations
from compolens.run.reading import read_activations
from compolens.stats.permutation import FALSE_DISCOVERY_RATE
from compolens.studies.common.output import Rows
from compolens.studies.common.subroutines import Case, late_blocks
from compolens.studies.shapes import models
from compolens.studies.shapes.presets import Preset
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.tasks.shapes import Problems, ShapeTask

Means = Float[Tensor, "image channel"]

BOTH, NEITHER = "both", "neither"
_ACTIVE = 1 / 3  # between the share of images with one part of the rule, and with both
_CLEAR_LEAD = 0.1  # by how much a formula's held-out IoU must exceed chance


def analyse(model: Any, result: StructuralTest, case: Case, *, preset: Preset) -> dict[str, Rows]:
    """`formulas` has a row for each state and channel, `kept` for each ablation and channel."""
    task, seed = case.task, case.seed
    problems = task.mixed(preset.explained, "channels")
    concepts, images = _concepts(task, problems), problems.images.flatten(0, 1)
    output = ".hook_resid_post" if hasattr(model, "hook_dict") else ""
    sites = [name + output for name in late_blocks(model, min(preset.masked_shares))]
    read = partial(_means, model, images.split(4 * preset.batch_size), sites)
    channels = [
        (site, i) for site, part in read(nullcontext()).items() for i in range(part.shape[1])
    ]

    def explained(state: str, means: dict[str, Means]) -> tuple[Explanations, Rows]:
        options: dict[str, Any] = {"top_fraction": _ACTIVE, "seed": seed, "progress": False}
        found = explain(torch.cat(list(means.values()), 1), concepts, length=2, **options)
        rows = [
            {"state": state, "site": channels[row.unit][0], "channel": channels[row.unit][1]}
            | {"formula": row.formula, "held_out_iou": row.held_out_iou}
            | {"chance_iou": row.chance_iou, "names": _named(row, task.subroutines)}
            for row in found.to_frame().dropna(subset="iou").itertuples()
        ]
        return found, rows

    found, intact = explained("intact", whole := read(nullcontext()))
    named = [row for row in intact if row["names"] != NEITHER]
    lead = partial(_leads, named, concepts, found.held_out)
    formulas, kept, before = list(intact), [], lead(whole)
    for name, masks in result.subnetworks.items():
        for index, mask in enumerate(masks):
            alive = Subnetwork({w: model.get_parameter(w) != 0 for w in mask.masks})
            control = mask.control(seed=seed + index, within=alive)
            for kind, own in (("", mask), ("random ", control)):
                if index == 0:
                    formulas += explained(f"{name}: {kind}subnetwork", read(own.only(model)))[1]
                shares = (lead(read(own.ablated(model))) / before.clamp(min=1e-6)).tolist()
                kept += [
                    {"subroutine": name, "seed": index, "random": bool(kind), "kept": share}
                    | {key: row[key] for key in ("site", "channel", "names")}
                    for row, share in zip(named, shares, strict=True)
                ]
    return {"formulas": formulas, "kept": kept}


def _concepts(task: ShapeTask, problems: Problems) -> Concepts:
    """The parts of the rule, and distractors that a channel could respond to instead."""
    has, shapes = problems.has.flatten(0, 1), problems.shapes.flatten()
    masks = {name: has[:, i] for i, name in enumerate(task.subroutines) if name != "number"}
    if "number" in task.subroutines:  # the right count varies by problem, so use thresholds
        masks |= {f"number>{n}": shapes > n for n in shapes.unique()[:-1].tolist()}
    ink = (problems.images.flatten(0, 1) < 255).any(1).float()
    places, area = torch.arange(task.size, device="cpu").float(), ink.sum((1, 2))
    measures = {"large": problems.sides.flatten().float(), "inky": area}
    measures |= {"right": ink.sum(1) @ places / area, "low": ink.sum(2) @ places / area}
    measures["dark"] = (255 - problems.images.flatten(0, 1)).sum((1, 2, 3)) / area
    return Concepts.from_masks(masks | {k: v > v.median() for k, v in measures.items()})


def _means(
    model: Any, images: Sequence[Tensor], sites: list[str], block: AbstractContextManager[None]
) -> dict[str, Means]:
    """Each channel's mean over positions. In these layers every position sees the whole image."""
    options: dict[str, Any] = {"sites": sites, "forward": models.embed, "progress": False}
    with block:
        parts = [
            {
                site: (x.mean((2, 3)) if x.ndim == 4 else x.mean(1)).cpu()
                for site, x in read_activations(model, [batch], **options).items()
            }
            for batch in images
        ]
    return {site: torch.cat([part[site] for part in parts]) for site in sites}


def _named(row: Any, subroutines: Sequence[str]) -> str:
    """The subroutine that a formula is about, if the formula clearly beats chance."""
    clear = row.q_value <= FALSE_DISCOVERY_RATE and row.held_out_iou > row.chance_iou + _CLEAR_LEAD
    words = {concept.partition(">")[0] for concept in Formula.parse(row.formula).concepts}
    named = [name for name in subroutines if name in words and clear]
    return BOTH if len(named) > 1 else named[0] if named else NEITHER


def _leads(
    rows: Rows,
    concepts: Concepts,
    held_out: Bool[Tensor, " image"],
    means: dict[str, Means],
) -> Float[Tensor, " channel"]:
    """Held-out IoU above chance. Thresholds are refitted, so that a shift alone has no effect."""
    leads = []
    for row in rows:
        values = means[row["site"]][:, row["channel"]]
        active = (values > values[~held_out].quantile(1 - _ACTIVE))[held_out]
        true = Formula.parse(row["formula"]).evaluate(concepts)[held_out]
        p, q, both = (float(mask.float().mean()) for mask in (active, true, active & true))
        leads.append(both / (p + q - both) - p * q / (p + q - p * q))
    return torch.tensor(leads, device="cpu")
