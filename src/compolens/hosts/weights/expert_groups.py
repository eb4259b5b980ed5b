"""A model's experts as things that can be removed one at a time: of a mixture, or LoRA adapters."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compolens.core import names
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import is_a
from compolens.hosts.members import own_parameters
from compolens.hosts.overrides import Override
from compolens.hosts.weights.experts import expert_weights
from compolens.hosts.weights.naming import find_weights, maskable_weights

ADAPTERS = "adapters"


@dataclass(frozen=True, eq=False)
class Expert:
    """One expert.

    Attributes:
        layer: The name of the group in which it shares the work with others.
        removal: Under these overrides it adds nothing. The router is left as it is.
        stack: The module that holds the layer's experts along the first axis of its parameters.
    """

    layer: str
    name: int | str
    removal: list[Override]
    stack: nn.Module | None = None


def find_experts(
    host: Host, chosen: names.Patterns | Mapping[str, names.Patterns] | None
) -> list[Expert]:
    """Those that the user has named, or else the model's LoRA adapters, or else its mixtures."""
    found = (_adapters(host) or _of_mixtures(host)) if chosen is None else _named(host, chosen)
    changed = {change.owner for expert in found for change in expert.removal}
    if any(host.storage.kind((m, name)) for m in changed for name in own_parameters(m)):
        maskable_weights(host, "Removing an expert")
    if found or chosen is not None:
        return found
    raise ValueError(
        "The model has no LoRA adapters of peft, and no module named `experts`. Pass experts=: a "
        "glob over your modules, or over parameters that stack the experts along their first axis."
    )


def _named(host: Host, chosen: Any) -> list[Expert]:
    modules = {name: module for name, module in host.module.named_modules() if name}
    parameters = {
        f"{path}.{name}".lstrip("."): (module, name)
        for path, module in host.module.named_modules()
        for name in own_parameters(module)
    }
    everything, listing = [*modules, *parameters], "model.named_parameters()"

    def select(patterns: names.Patterns) -> list[str]:
        found = names.select(everything, patterns, kind="expert", listing=listing)
        return [n for n in found if not any(n.startswith(f"{outer}.") for outer in found)]

    def whole(paths: list[str]) -> list[Override]:
        inside = [n for n in parameters if any(f"{n}.".startswith(f"{path}.") for path in paths)]
        if not inside:
            raise ValueError(f"{names.brief(paths)} has no parameters, so it cannot be removed.")
        return [Override(*parameters[name], torch.zeros_like) for name in inside]

    if isinstance(chosen, Mapping):
        return [Expert("", str(name), whole(select(paths))) for name, paths in chosen.items()]
    found = select(chosen)
    if len(found) == 1 and isinstance(modules.get(found[0]), nn.ModuleList | nn.ModuleDict):
        found = [f"{found[0]}.{name}" for name, _ in modules[found[0]].named_children()]
    listed = [
        isinstance(modules.get(n.rpartition(".")[0]), nn.ParameterList | nn.ParameterDict)
        for n in found
    ]
    if all(name in parameters for name in found) and not any(listed):
        return _stacked("", [parameters[name] for name in found], None)
    parts = [path.rpartition(".") for path in found]
    return [Expert(layer, _label(name), whole([layer + dot + name])) for layer, dot, name in parts]


def _stacked(
    layer: str, held: list[tuple[nn.Module, str]], stack: nn.Module | None
) -> list[Expert]:
    counts = {own_parameters(module)[name].shape[:1] for module, name in held}
    if len(counts) > 1 or not min(counts):
        raise ValueError(
            f"The parameters {names.brief(name for _, name in held)} must each have the experts "
            "along their first axis. Or pass a dict from each expert's name to its parameters."
        )
    return [
        Expert(layer, n, [Override(*each, partial(_without_row, n)) for each in held], stack)
        for n in range(counts.pop()[0])
    ]


def _without_row(row: int, stacked: Tensor) -> Tensor:
    copy = stacked.clone()
    copy[row] = 0
    return copy


def _of_mixtures(host: Host) -> list[Expert]:
    weights, layers = find_weights(host), defaultdict(list)
    for name, part in expert_weights(weights).items():
        layers[part.layer].append((part.expert, weights[name].owners[0][0]))
    found = []
    for layer, members in layers.items():
        owners = list(dict.fromkeys(owner for _, owner in members))
        if (count := members[0][0].numel()) > 1:
            held = [
                (o, n)
                for o in owners
                for n, p in own_parameters(o).items()
                if p.shape[:1] == (count,)
            ]
            found += _stacked(layer, held, owners[0] if len(owners) == 1 else None)
            continue
        removals: dict[int, list[Override]] = defaultdict(list)
        for owner, number in {owner: int(number) for number, owner in members}.items():
            removals[number] += [
                Override(owner, n, torch.zeros_like) for n in own_parameters(owner)
            ]
        found += [Expert(layer, number, removals[number]) for number in sorted(removals)]
    return found


def _adapters(host: Host) -> list[Expert]:
    removals: dict[str, list[Override]] = defaultdict(list)
    layers: list[Any] = [m for m in host.modules() if is_a(m, "peft", "BaseTunerLayer")]
    for layer in layers:
        if not is_a(layer, "peft", "LoraLayer") or layer.lora_variant:
            raise ValueError(
                "Only plain LoRA adapters can be removed, not DoRA or other kinds. If zeroing "
                "some parameters removes yours, name them with experts=."
            )
        if layer.merged:
            raise ValueError("The adapters are merged. Call model.unmerge_adapter() first.")
        for name, last in layer.lora_B.items():
            removals[name] += [Override(last, n, torch.zeros_like) for n in own_parameters(last)]
        for name in layer.lora_embedding_B:
            removals[name].append(Override(layer.lora_embedding_B, name, torch.zeros_like))
    # An adapter may have trained copies of whole modules, which give way to the originals.
    for saved in (m for m in host.modules() if is_a(m, "peft", "AuxiliaryTrainingWrapper")):
        for name in removals.keys() & set(saved.active_adapters):  # type: ignore[arg-type]
            others = [active for active in saved.active_adapters if active != name]  # type: ignore[union-attr]
            removals[name].append(Override(saved, "active_adapters", partial(_instead, others)))
    return [Expert(ADAPTERS, name, removal) for name, removal in removals.items()]


def _instead(value: Any, _: Any) -> Any:
    return value


def _label(name: str) -> int | str:
    return int(name) if name.isdecimal() else name
