"""Which expert is which module, where the true modules' weights are known."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.linalg import orth
from scipy.optimize import linear_sum_assignment
from scipy.special import betaincinv

from compolens.core.checks import require_integer
from compolens.core.data.codes import as_array
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import Patterns, brief
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import numpy_generator
from compolens.hypernets import plots
from compolens.hypernets.experts.adapter_weights import laid_out, lora_layers
from compolens.stats.verdicts import require_shares

Vectors = Float[np.ndarray, "vector entry"]

MAX_COUNT, _DRAWS, _FADED = 1024, 100, 1e-3
_MOSTLY, _TRACE = 0.8, 0.2  # a share of a squared length, and a cosine


def match_modules(
    experts: Any,
    true_modules: Any,
    *,
    layers: Patterns | None = None,
    base: Any = None,
    threshold: float = 0.9,
    seed: int = 0,
) -> "ModuleMatch":
    """Pair experts with true modules one to one, so that the sum of their cosines is largest.

    Scale and sign do not matter. Weights are compared entry by entry, so the order of the hidden
    units does; `module_alignment` is for a learner that may have reordered them.

    Args:
        experts: The learned weights, `[expert, ...]`, or a dict of them by name. Or a peft model,
            whose LoRA adapters are the experts.
        true_modules: `[module, ...]` in the same layout, or a dict. For adapters on several layers,
            each is a dict by layer, or they are another peft model's adapters.
        layers: Of a peft model, globs of the layers to compare. By default those that
            `true_modules` names, or else all that have adapters in either model.
        base: Weights that every expert includes and the modules do not. They are subtracted.
            0 says that there are none.
        threshold: The cosine from which a module counts as found.
        seed: Fixes the chance levels.

    Examples:
        >>> match = cl.match_modules(expert_weights, true_modules)
    """
    require_integer("seed", seed, minimum=0)
    require_shares(threshold=threshold)
    left_out: list[str] = []
    if lora_layers(experts):
        experts, true_modules, left_out = laid_out(experts, true_modules, layers)
    elif layers is not None:
        raise ValueError("layers= is for a peft model, and experts has no adapters. Leave it out.")
    names, learned = _named(experts, "experts")
    modules, true = _named(true_modules, "true_modules")
    _require_same_layout(learned.shape[1:], true.shape[1:])
    if base is not None:
        shared = as_array(base, "base")
        if shared.shape != learned.shape[1:] and (shared.ndim or shared):
            raise ValueError(f"base has shape {list(shared.shape)}, which is not an expert's.")
        learned = learned - shared
    if not (alive := true.reshape(len(true), -1).any(1)).all():
        raise ValueError(f"Module {modules[alive.argmin()]!r} is all 0. Remove it.")
    a, b = _directions(true), _directions(learned)
    # Weight decay leaves a spare expert as a faint copy of one that works.
    lengths = np.linalg.norm(learned.reshape(len(b), -1), axis=1)
    b[((np.abs(b @ b.T) > threshold) & (lengths[:, None] < _FADED * lengths)).any(1)] = 0
    cosines, rng = np.abs(a @ b.T).clip(max=1), numpy_generator(seed, "matching")
    matched, scores = _matching(cosines)
    _require_best_reading(learned, true, scores.mean(), base_known=base is not None)

    basis = orth(b.T, 1e-5)
    span = np.linalg.norm(a @ basis, axis=1).clip(max=1)
    chance, rotated = _chance_scores(a, b, basis, rng)
    statuses, carriers = _statuses(a, b, basis, matched, cosines >= threshold)
    rows = [
        {"module": module, "expert": names[matched[m]] if matched[m] >= 0 else None}
        | {"score": float(scores[m]), "chance": float(chance[m]), "rotated": float(rotated[m])}
        | {"span": float(span[m]), "status": statuses[m]}
        for m, module in enumerate(modules)
    ]
    alike = np.abs(np.triu(a @ a.T, 1)).max() >= threshold
    record = {"rows": rows, "experts": names, "carriers": carriers, "alike": bool(alike)}
    record |= {"span_chance": float(np.sqrt(basis.shape[1] / a.shape[1])), "left_out": left_out}
    record |= {
        "settings": {
            "base": base is not None,
            "layers": layers,
            "threshold": threshold,
            "seed": seed,
        }
    }
    return ModuleMatch._build(record, {"cosines": torch.from_numpy(cosines)})


class ModuleMatch(TableResult):
    """What `match_modules` found.

    `to_frame()` has a row for each `module`: its `expert` and their cosine, the `score`; the score
    of unrelated experts (`chance`) and of random mixtures of these experts (`rotated`); the cosine
    with the best mixture (`span`); and a `status`: found, weak, split, merged, mixed or missing.
    """

    @property
    def score(self) -> float:
        """The mean over the modules."""
        return float(self.to_frame()["score"].mean())

    @property
    def cosines(self) -> Float[np.ndarray, "module expert"]:
        """All cosines, without their signs."""
        return self._tensors["cosines"].numpy().copy()

    @property
    def explanation(self) -> str:
        """Which modules have an expert, and what became of the others."""
        table, experts = self.to_frame(), self._record["experts"]
        means, status = table[["score", "chance", "rotated"]].mean(), table["status"]
        lines = [
            f"{(status == 'found').sum()} of {len(table)} modules have an expert of their own. The "
            f"mean score is {means.score:.2f}. Unrelated experts get {means.chance:.2f}, and "
            f"random mixtures of these experts {means.rotated:.2f}."
        ]
        if modules := table["module"][status == "missing"].tolist():
            lines.append(f"Missing, in no expert: the modules {brief(modules, 12)}.")
        merged: dict[int, list[Any]] = {}
        for row, carriers in zip(self._record["rows"], self._record["carriers"], strict=True):
            if row["status"] == "split":
                over = brief(experts[e] for e in carriers)
                lines.append(
                    f"Module {row['module']!r} is split or copied over the experts {over}."
                )
            elif len(carriers) == 1:
                merged.setdefault(carriers[0], []).append(row)
        for expert, rows in merged.items():
            if any(row["status"] == "merged" for row in rows):
                both = brief(row["module"] for row in rows)
                lines.append(
                    f"Merged with another in expert {experts[expert]!r}: the modules {both}."
                )
        if modules := table["module"][status == "weak"].tolist():
            lines.append(
                f"Weak, with one expert but a low score: the modules {brief(modules, 12)}."
            )
        if len(mixed := table[status == "mixed"]):
            lines.append(
                f"The experts merely span the modules {brief(mixed['module'].tolist())}: each is "
                f"spread over several, whose best mixture has a cosine of "
                f"{mixed['span'].mean():.2f} (by chance, {self._record['span_chance']:.2f})."
            )
        if left_out := self._record.get("left_out"):
            lines.append(f"Not compared: what the adapters change in {brief(left_out)}.")
        if self._record["alike"]:
            lines.append("Some true modules are so alike that a high score says little.")
        return "\n".join(lines)

    def to_frame(self) -> DataFrame:
        """The table. The class describes its columns."""
        table = super().to_frame()
        numbered = all(isinstance(name, int) for name in self._record["experts"])
        return table.astype({"expert": "Int64"}) if numbered and table["expert"].hasnans else table

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot all cosines, with the experts in the order of their modules."""
        rows, experts = self._record["rows"], self._record["experts"]
        pairs = {
            m: experts.index(r["expert"]) for m, r in enumerate(rows) if r["expert"] in experts
        }
        order = list(dict.fromkeys([*pairs.values(), *range(len(experts))]))
        labels = [
            f"{r['module']}" if r["status"] == "found" else f"{r['module']} ({r['status']})"
            for r in rows
        ]
        columns, dots = [str(experts[e]) for e in order], (list(pairs), range(len(pairs)))
        return plots.matching(self.cosines[:, order], labels, columns, dots, ax)

    def __repr__(self) -> str:
        found = [row["status"] == "found" for row in self._record["rows"]]
        return f"ModuleMatch(found={sum(found)} of {len(found)}, score={self.score:.2f})"


def _named(values: Any, name: str) -> tuple[list[Any], np.ndarray]:
    by_name = isinstance(values, Mapping | torch.nn.ParameterDict)
    listed = isinstance(values, torch.nn.ParameterList)
    if isinstance(values, torch.nn.Module) and not (by_name or listed):
        raise TypeError(f"{name} is a model without peft's adapters. Pass its experts' weights.")
    array = as_array(list(values.values()) if by_name else list(values) if listed else values, name)
    if array.ndim < 2 or not array.size or array[0].size < 2:
        raise ValueError(
            f"{name} has shape {list(array.shape)}. It needs a row of weights for each."
        )
    if len(array) > MAX_COUNT:
        raise ValueError(
            f"{name} has {len(array):,} rows, and the limit is {MAX_COUNT:,}. Is it transposed?"
        )
    if not by_name:
        return list(range(len(array))), array
    return [key if isinstance(key, int) else str(key) for key in values], array


def _require_same_layout(expert: tuple[int, ...], module: tuple[int, ...]) -> None:
    one_is_flat = min(len(expert), len(module)) == 1 and np.prod(expert) == np.prod(module)
    if expert != module and not one_is_flat:
        raise ValueError(
            f"An expert has shape {list(expert)}, and a module {list(module)}. They must be the "
            "same. A torch Linear keeps its weight transposed, and a LoRA expert is B @ A."
        )


def _directions(weights: np.ndarray) -> Vectors:
    flat = weights.reshape(len(weights), -1)
    return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-300)


def _matching(cosines: Float[np.ndarray, "module expert"]) -> tuple[np.ndarray, np.ndarray]:
    """Each module's expert and score. Without an expert, -1 and 0."""
    rows, columns = linear_sum_assignment(cosines, maximize=True)
    matched, scores = np.full(len(cosines), -1), np.zeros(len(cosines))
    matched[rows], scores[rows] = columns, cosines[rows, columns]
    return matched, scores


def _require_best_reading(
    learned: np.ndarray, true: np.ndarray, score: float, *, base_known: bool
) -> None:
    def fit(experts: np.ndarray, modules: np.ndarray) -> float:
        return _matching(np.abs(_directions(modules) @ _directions(experts).T))[1].mean()

    readings = {}
    if not base_known and min(len(learned), len(true)) > 2:
        fix = "without their mean. If they include a shared base, pass it as base=, or else base=0"
        readings[fix] = fit(learned - learned.mean(0), true - true.mean(0))
    if len(shape := max(learned.shape[1:], true.shape[1:], key=len)) in (2, 3):
        turned = (*shape[:-2], shape[-1], shape[-2])
        swapped, other = (x.reshape(len(x), *turned).swapaxes(-1, -2) for x in (learned, true))
        fix = "transposed. A torch Linear keeps its weight as [out, in]. Transpose them, or "
        fix += "flatten both experts and modules to compare them as they are"
        readings[fix] = max(fit(swapped, true), fit(learned, other))
    for fix, other_score in readings.items():
        if 1 - other_score < min((1 - score) / 2, 0.9 - score):
            raise ValueError(
                f"The experts score {score:.2f} as given, but {other_score:.2f} {fix}."
            )


def _chance_scores(
    modules: Vectors, experts: Vectors, basis: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "2 module"]:
    """The mean scores with the experts rotated at random: in the whole space, and in their span."""
    (size, rank), inside = basis.shape, experts @ basis
    ours, near = modules @ orth(modules.T, 1e-5), modules @ basis
    # Past this many dimensions, a random rotation only shrinks the cosines by a known factor.
    drawn = min(size, max(4 * (rank + len(modules)), 256))
    draws = max(min(_DRAWS, 2**22 // (len(modules) + len(experts)) ** 2), 3)
    totals = np.zeros((2, len(modules)))
    for _ in range(draws):
        whole, within = (np.linalg.qr(rng.standard_normal((n, rank))).Q for n in (drawn, rank))
        whole, signs = whole[: ours.shape[1]] * np.sqrt(drawn / size), rng.choice([-1, 1], rank)
        for total, turned in zip(totals, (ours @ whole, near @ within), strict=True):
            total += _matching(np.abs(turned * signs @ inside.T))[1]
    return totals / draws


def _statuses(
    modules: Vectors, experts: Vectors, basis: np.ndarray, matched: np.ndarray, close: np.ndarray
) -> tuple[list[str], list[list[int]]]:
    """Each module's status, and the experts that carry it.

    Modules may resemble each other, so an expert's content is measured along the part of each
    module that no other has. `close` marks the cosines that reach the threshold.
    """
    (size, rank), count = basis.shape, len(modules)
    own = _directions(np.linalg.pinv(modules @ modules.T, 1e-10, hermitian=True) @ modules)
    content = np.square(own @ experts.T)
    noise = betaincinv(0.5, (size - 1) / 2, 1 - 0.01 / content.size)
    clear = content > max(noise, _TRACE**2)
    in_span, by_chance = np.square(own @ basis).sum(1), 0.5
    if 0 < rank < size:
        by_chance = max(betaincinv(rank / 2, (size - rank) / 2, 1 - 0.01 / count), _TRACE**2)
    strong = content * (content > noise / 2)  # mere noise would add up over many modules
    belongs = clear & (content >= _MOSTLY * strong.sum(0))
    belongs &= close | ~close.any(1, keepdims=True)  # beside a whole expert, only a copy counts
    statuses, carriers = [], []
    for m in range(count):
        best, holders = int(content[m].argmax()), np.flatnonzero(belongs[m]).tolist()
        alone = clear[m, best] and content[m, best] >= _MOSTLY * strong[m].sum()
        if len(holders) > 1:
            status = "split"
        elif matched[m] >= 0 and close[m, matched[m]] and content[:, matched[m]].argmax() == m:
            status, holders = "found", [int(matched[m])]
        elif not (clear[m].any() or in_span[m] > by_chance):
            status = "missing"
        elif holders and alone and (in_span[m] < 0.95 or rank == size):
            status = "weak"
        elif alone and clear[:, best].sum() > 1 and in_span[m] < _MOSTLY:
            status, holders = "merged", [best]
        else:
            status, holders = "mixed", []
        statuses.append(status)
        carriers.append(holders)
    return statuses, carriers
