"""Formulas for the neurons that the demo's structural test found."""

import re
from dataclasses import dataclass
from typing import Any

import pandas
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.examples import examples_of
from compolens.core.data.padding import last_real
from compolens.core.runtime.linear import faster_products
from compolens.hosts.adapters.base import Host
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.explain import explain
from compolens.stats.permutation import FALSE_DISCOVERY_RATE
from compolens.subnetworks.selection.patching import taps_of
from compolens.subnetworks.selection.unit_labels import layers_of
from compolens.subnetworks.selection.units import groups_of
from compolens.subnetworks.structural.result import StructuralTest
from compolens.units.calls import Call, real_or_all
from compolens.units.hooks import hooked

_KINDS = {"tense": ("tense", "time"), "number": ("number",)}  # the concepts that bear on each


@dataclass(frozen=True)
class Formulas:
    """A row for each explained neuron.

    Attributes:
        table: Its `about` is the subroutine that a formula bears on, if it beats chance.
    """

    table: pandas.DataFrame

    @property
    def explanation(self) -> str:
        """How many formulas are about the neuron's own subroutine."""
        return "\n".join(
            f"{(rows['about'] == name).sum()} of the top {len(rows)} {name} neurons respond to "
            f"{name} and not to the other part. The first, {rows['neuron'].iloc[0]}, is best "
            f"described as “{rows['formula'].iloc[0]}”."
            for name, rows in self.table.groupby("subroutine", sort=False)
        )


def explain_top_neurons(
    host: Host, test: StructuralTest, batches: list[Any], count: int, seed: int
) -> Formulas:
    """Explain each neuron at the last token. It is active above its midrange."""
    units = next(iter(test.subnetworks.values()))[0]._units
    top = pandas.concat(
        pandas.concat(subnetwork.units() for subnetwork in found)
        .query("kind == 'neuron'")
        .groupby(["layer", "unit"], as_index=False)["score"]
        .sum()
        .nlargest(count, "score")
        .assign(subroutine=name)
        for name, found in test.subnetworks.items()
    )
    kinds, labels = groups_of(units), list(zip(top["layer"], top["unit"], strict=True))
    mlps = {layer: g for g, layer in layers_of(units).items() if kinds[g].kind == "neuron"}
    values = _activations(host, units, batches, [(mlps[layer], unit) for layer, unit in labels])
    middle = values.quantile(values.new_tensor([0.05, 0.95]), dim=0).mean(0)
    rows = examples_of(batches)
    options: Any = {"threshold": middle, "groups": [row["noun"] for row in rows], "seed": seed}
    concepts = Concepts.from_sets(map(_concepts, rows))
    found = explain(values, concepts, length=2, held_out=0.4, progress=False, **options).to_frame()
    table = found[["formula", "held_out_iou", "chance_iou"]].assign(
        about=list(map(_about, found["formula"], found["q_value"]))
    )
    table.insert(0, "neuron", [f"layer {layer}, neuron {neuron}" for layer, neuron in labels])
    table.insert(0, "subroutine", top["subroutine"].tolist())
    return Formulas(table)


@torch.no_grad()
def _activations(
    host: Host, units: Any, batches: list[Any], neurons: list[tuple[str, int]]
) -> Float[Tensor, "prompt neuron"]:
    seen: dict[str, Tensor] = {}
    parts = []

    def read(name: str, values: Tensor, call: Call) -> None:
        columns = last_real(real_or_all(call.real, values.shape[:2])).to(values.device)
        seen[name] = values[range(len(values)), columns]

    with hooked(host, taps_of(host, units), read), faster_products(host.module):
        for batch in batches:
            host.final_states(Batch(host, batch["text"]).inputs)
            parts.append(torch.stack([seen[group][..., n].cpu() for group, n in neurons], 1))
    return torch.cat(parts).float()


def _concepts(row: dict[str, Any]) -> set[str]:
    time, rest = row["text"].lower().split(", ")
    others = [word for word in rest.split() if word != "the" and not word.startswith(row["noun"])]
    return {
        "tense:past" if row["past"] else "tense:present",
        "number:plural" if row["plural"] else "number:singular",
        f"time:{time.replace(' ', '_')}",
        f"template:{row['template']}",
        *(f"word:{word}" for word in others),
    }


def _about(formula: Any, q_value: float) -> str:
    if not q_value <= FALSE_DISCOVERY_RATE:
        return "nothing"
    kinds = set(re.findall(r"(\w+):", formula))
    return " and ".join(name for name, own in _KINDS.items() if kinds & set(own)) or "wording"
