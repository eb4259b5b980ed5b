"""How well learned modules match the true ones. After Schug et al. (2024), arXiv 2312.15001."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import pinv
from torch import Tensor

from compolens.core.checks import require_integer, warn
from compolens.core.data.codes import Codes, as_array, as_codes
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import numpy_generator
from compolens.hypernets import plots

Modules = Float[np.ndarray, "module input hidden"]

_DRAWS = 100
_BASE_GAIN = 0.75  # a base must cut the misfit to this share


def module_alignment(
    learned: Any,
    *,
    true_modules: Any,
    true_codes: Any,
    layout: Literal["in_out", "out_in"] | None = None,
    base: bool | None = None,
    seed: int = 0,
) -> "Alignment":
    """Match each true hidden unit to its closest learned unit, and return the lowest cosine.

    The order of the units, their scales and signs, and the basis of the codes do not matter.
    So mixtures of the true modules score 1. `match_modules` asks whether each has its own expert.

    Args:
        learned: The result of `recover_modules`; or a pair `(modules, codes)` of any linear
            hypernetwork; or the weights `[task, input, hidden]` that any hypernetwork generates.
        true_modules: `[module, input, hidden]`. The learner may have more modules and units.
        true_codes: `[task, module]`, for the same tasks in the same order.
        layout: The order of the learned weights: `"in_out"` as above, or `"out_in"` for torch's
            `[hidden, input]`. With it, they may also be flat. It is needed if another order fits
            far better than the first.
        base: Whether the learner adds its mixture to weights that all tasks share, which are then
            left out. By default they are if that fits clearly better, and the result says so.
        seed: Fixes the chance level.

    Examples:
        >>> alignment = cl.module_alignment(learned, true_modules=true_modules, true_codes=codes)
    """
    require_integer("seed", seed, minimum=0)
    truth = _as_modules(true_modules, "true_modules")
    if layout not in (None, "in_out", "out_in") or base not in (None, True, False):
        raise ValueError(f"layout is 'in_out' or 'out_in', and base True or False: {layout, base}.")
    stored, codes = _parts(learned, layout, truth.shape[1])
    modules = stored.swapaxes(1, 2) if layout == "out_in" else stored
    true = as_codes(true_codes, "true_codes", rows=len(modules if codes is None else codes))
    if true.shape[1] != len(truth) or modules.shape[1] != truth.shape[1]:
        raise ValueError(
            f"The shapes do not agree: true_modules {list(truth.shape)}, true_codes "
            f"{list(true.shape)}, learned {list(stored.shape)}. Modules are [module, input, "
            "hidden], and codes [task, module]. A torch Linear keeps its weight as [hidden, "
            "input]: for such learned weights, pass layout='out_in'."
        )
    if not (alive := truth.any((0, 1))).all():
        raise ValueError(f"Unit {alive.argmin()} of true_modules is all 0. Remove it.")
    if (rank := np.linalg.matrix_rank(true, 1e-6 * np.linalg.norm(true, 2))) < len(truth):
        raise ValueError(
            f"true_codes has rank {rank}, and {len(truth)} modules need rank {len(truth)}, so even "
            "the true modules would not align. compolens.check_support says which tasks to add."
        )
    best = _compare(truth, true, modules, codes, base)
    _check_other_layouts(best, truth, true, stored, codes, base, layout)
    truth, mapped = best.truth, best.mapped
    cosines, rng = _cosines(truth, mapped), numpy_generator(seed, "alignment")
    inputs = truth.shape[1]
    scrambled = (
        mapped[:, rng.permutation(inputs)] * rng.choice([-1, 1], (inputs, 1)) for _ in range(_DRAWS)
    )
    chance = np.stack([_cosines(truth, draw).max(1) for draw in scrambled])
    rows = [
        {"unit": unit, "match": int(row.argmax()), "cosine": float(row.max()), "chance": level}
        for unit, (row, level) in enumerate(zip(cosines, chance.mean(0).tolist(), strict=True))
    ]
    lowest = chance.min(1)
    record: dict[str, Any] = {"rows": rows, "chance": float(lowest.mean()), "base": best.base}
    record["chance_high"] = float(np.quantile(lowest, 0.95))
    return Alignment._build(record | {"settings": {"layout": layout, "base": base, "seed": seed}})


class _Comparison(NamedTuple):
    """Modules whose units have length 1. `base` says what was done about a shared base."""

    truth: Modules
    mapped: Modules
    base: str

    @property
    def misfit(self) -> float:
        return float(1 - _cosines(self.truth, self.mapped).max(1).mean())


def _compare(
    truth: Modules, true: Codes, modules: Modules, codes: Codes | None, base: bool | None
) -> _Comparison:
    if base is None:
        plain, based = (_compare(truth, true, modules, codes, each) for each in (False, True))
        return based if based.misfit < _BASE_GAIN * plain.misfit - 1e-6 else plain
    # What the learner generates for each true module alone. Least squares in this direction,
    # and without a ridge, is what makes the basis of the learned codes irrelevant.
    inverse, note = np.linalg.pinv(true, 1e-6), ""
    if base:
        centred, floor = true - true.mean(0), 1e-6 * np.linalg.norm(true, 2)
        direct, inverse = inverse, pinv(centred, atol=floor, rtol=0)
        note = "The learner's weights have a base that all tasks share, which was left out."
        # Where all codes have one sum, a shift of every module cannot be told from a base.
        if np.trace(unseen := direct @ true - inverse @ centred) > 0.5:
            truth = truth - np.tensordot(unseen, truth, 1)
            note += " These codes cannot tell it from a common part of the modules, so only the"
            note += " differences between modules were compared."
    mapped = np.tensordot(inverse if codes is None else inverse @ codes, modules, 1)
    return _Comparison(_unit_length(truth), _unit_length(mapped), note)


def _check_other_layouts(
    given: _Comparison,
    truth: Modules,
    true: Codes,
    stored: Modules,
    codes: Codes | None,
    base: bool | None,
    layout: str | None,
) -> None:
    """`stored` has the learned weights in the order in which the user gave them."""
    count, inputs = len(stored), truth.shape[1]
    if layout == "out_in":
        others = {
            "leave them flat and pass layout='in_out'": (truth, stored.reshape(count, inputs, -1))
        }
    else:
        swapped = stored.reshape(count, -1, inputs).swapaxes(1, 2)
        others = {"leave them flat and pass layout='out_in'": (truth, swapped)}
        if stored.shape[2] == truth.shape[2]:
            fix = "transpose true_modules and pass layout='out_in'"
            others[fix] = truth.swapaxes(1, 2), stored.swapaxes(1, 2)
    for fix, (other_truth, modules) in others.items():
        misfit = _compare(other_truth, true, modules, codes, base).misfit
        if misfit < min(given.misfit / 2, given.misfit - 0.1):
            message = (
                f"The learned weights fit far better in the other layout: a mean cosine of "
                f"{1 - misfit:.2f}, against {1 - given.misfit:.2f}. If that is their order, {fix}."
            )
            if layout is None:
                raise ValueError(f"{message} If not, pass layout='in_out'.")
            warn(message)
            return


class Alignment(TableResult, float):
    """A number from 0 to 1, where 1 means that every true unit was found.

    `to_frame()` has a row for each true `unit`: its `match`, their `cosine`, and `chance`.
    """

    @classmethod
    def _build(cls, record: dict[str, Any], tensors: dict[str, Tensor] | None = None) -> Self:
        built = cls(min(row["cosine"] for row in record["rows"]))
        built._record, built._tensors = record, {}
        return built

    @property
    def chance(self) -> float:
        """The mean alignment of the same learner with its inputs scrambled."""
        return self._record["chance"]

    @property
    def explanation(self) -> str:
        """The alignment beside chance."""
        mean = np.mean([row["cosine"] for row in self._record["rows"]])
        return (
            f"The alignment is {float(self):.4f} for the worst unit, and {mean:.4f} on average. "
            f"With scrambled inputs the worst unit gets {self.chance:.2f}, and less than "
            f"{self._record['chance_high']:.2f} in 95% of draws. {self._record['base']}"
        ).strip()

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each true unit's best cosine, beside chance."""
        return plots.cosines(self.to_frame(), ax)

    def __repr__(self) -> str:
        return f"Alignment({float(self):.4f}, chance={self.chance:.2f})"

    __str__ = __repr__


def _parts(learned: Any, layout: str | None, inputs: int) -> tuple[Modules, Codes | None]:
    def shaped(values: Any, name: str) -> Modules:
        if (flat := as_array(values, name)).ndim == 2 and layout and not flat.shape[1] % inputs:
            return flat.reshape(len(flat), *((-1, inputs) if layout == "out_in" else (inputs, -1)))
        return _as_modules(flat, name, " For flat weights, pass layout='in_out' or 'out_in'.")

    if hasattr(learned, "codes"):
        learned = learned.modules, learned.codes
    if not isinstance(learned, tuple):
        return shaped(learned, "learned"), None
    if len(learned) != 2:
        raise TypeError("learned must be a pair (modules, codes), or generated weights.")
    modules = shaped(learned[0], "the learned modules")
    codes = as_codes(learned[1], "the learned codes", empty=True)
    if codes.shape[1] != len(modules):
        raise ValueError(
            f"There are {len(modules)} learned modules, but the learned codes have shape "
            f"{list(codes.shape)}. They must be [task, module]."
        )
    return modules, codes


def _as_modules(values: Any, name: str, hint: str = "") -> Modules:
    if (modules := as_array(values, name)).ndim != 3 or not modules.size:
        raise ValueError(
            f"{name} has shape {list(modules.shape)}, not [module, input, hidden].{hint}"
        )
    return modules


def _unit_length(modules: Modules) -> Modules:
    return modules / np.maximum(np.sqrt(np.square(modules).sum((0, 1))), 1e-300)


def _cosines(truth: Modules, mapped: Modules) -> Float[np.ndarray, "true learned"]:
    return np.minimum(np.abs(np.tensordot(truth, mapped, ([0, 1], [0, 1]))), 1)
