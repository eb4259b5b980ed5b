"""The settings of one mask search: their defaults, their checks, and grids of them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple

from compolens.core import names
from compolens.core.checks import require_integer
from compolens.subnetworks.selection.units import Granularity
from compolens.subnetworks.training.gates import ContinuousSparsification, Gate, HardConcrete

Method = Literal["continuous_sparsification", "hard_concrete", "magnitude"]
Search = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Any]]

TUNABLE = ("penalty", "learning_rate", "initial_score", "magnitude_prior")
_MOST_ENTRIES = 50_000_000  # the rate has not been tried on more, so it falls no further


class _MethodSpec(NamedTuple):
    """All that differs between the methods. Defaults are in the order of `TUNABLE`."""

    gate: type[Gate] | None  # None: nothing is trained, and the largest weights are kept
    with_density: tuple[float, ...]
    without_density: tuple[float, ...] | None  # None: the method needs a density


METHODS: dict[Method, _MethodSpec] = {
    "continuous_sparsification": _MethodSpec(
        ContinuousSparsification, (0.3, 0.1, 2.0, 1.0), (1.0, 0.05, 0.5, 0.5)
    ),
    "hard_concrete": _MethodSpec(HardConcrete, (0.3, 0.2, 2.0, 1.0), (1.0, 0.2, 1.0, 1.0)),
    "magnitude": _MethodSpec(None, (0.0, 1.0, 0.0, 1.0), None),
}
# Edges start from a ranking, so their scores begin around 0.
_FOR_EDGES = METHODS["continuous_sparsification"]._replace(
    with_density=(0.3, 0.1, 0.0, 1.0), without_density=(1.0, 0.1, 0.0, 1.0)
)


@dataclass(frozen=True)
class Settings:
    """All that decides which mask a search finds, besides the model, the data and the loss."""

    method: Method
    granularity: Granularity
    weights: list[str] | None
    steps: int
    seed: int
    densities: list[float]
    penalty: float
    learning_rate: float
    initial_score: float
    magnitude_prior: float

    @property
    def trains(self) -> bool:
        """Whether the method learns its mask from a loss."""
        return METHODS[self.method].gate is not None

    def record(self, density: float | None) -> dict[str, Any]:
        """The arguments of `find_subnetwork` for the result at one density."""
        record = dataclasses.asdict(self) | {"density": density}
        unused = [] if self.trains else [*TUNABLE, "steps", "seed"]
        if len(self.densities) < 2:
            unused.append("densities")
        return {key: value for key, value in record.items() if key not in unused}


def resolve(
    *,
    method: Method = "continuous_sparsification",
    granularity: Granularity = "weight",
    weights: names.Patterns | None = None,
    steps: int = 200,
    seed: int = 0,
    density: float | Iterable[float] | None = None,
    **tuned: float | None,
) -> Settings:
    """Check the user's arguments, and fill in the defaults."""
    if unknown := [name for name in tuned if name not in TUNABLE]:
        raise TypeError(f"There is no setting {names.brief(unknown)}. See find_subnetwork.")
    if method not in list(METHODS):
        raise ValueError(f"method must be one of {names.brief(METHODS)}, not {method!r}.")
    densities = as_densities(density)
    if granularity == "edge" and method != "continuous_sparsification":
        raise ValueError(
            "Edges have no magnitude, and a mask that is trained under noise overshoots the model "
            "without it. Leave out method=."
        )
    spec = _FOR_EDGES if granularity == "edge" else METHODS[method]
    defaults = spec.with_density if densities else spec.without_density
    if defaults is None:
        raise ValueError(f"method={method!r} needs the share to keep. Add density=, such as 0.1.")
    require_integer("seed", seed, minimum=0)
    require_integer("steps", steps, minimum=max(len(densities), 1))
    values = dict(zip(TUNABLE, defaults, strict=True))
    for name, value in tuned.items():
        if value is not None:
            values[name] = _number(name, value)
    patterns = None if weights is None else names.as_list(weights)
    return Settings(method, granularity, patterns, int(steps), int(seed), densities, **values)


def resolve_for(entries: int, **arguments: Any) -> Settings:
    """`resolve`, with the default learning rate lowered to suit a mask on so many single weights.

    Adam moves every score by about the rate, so the more there are, the more one step changes the
    model. A sparse mask or a short run has further to go in each step. The exponents are empirical.
    """
    settings = resolve(**arguments)
    scales = settings.method == "continuous_sparsification" and settings.densities
    if not scales or arguments.get("learning_rate") is not None:
        return settings
    steps, density = settings.steps / len(set(settings.densities)), min(settings.densities)
    rate = 3 / (min(entries, _MOST_ENTRIES) ** (1 / 3) * density ** (1 / 2) * steps ** (1 / 4))
    rate = min(float(f"{rate:.2g}"), settings.learning_rate)
    return dataclasses.replace(settings, learning_rate=rate)


def grid(search: Search | None, allowed: Sequence[str]) -> list[dict[str, Any]]:
    """The changes to the settings that a search tries. Without a search, one empty change."""
    if search is None:
        return [{}]
    if isinstance(search, Mapping):
        for name, values in search.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise TypeError(f"search[{name!r}] must list the values to try: [{values!r}].")
        points = itertools.product(*search.values())
        changes = [dict(zip(search, point, strict=True)) for point in points]
    else:
        changes = [dict(change) for change in search]
    if not any(changes):
        raise ValueError("search is empty. Give values to try, such as {'penalty': [0.3, 1, 3]}.")
    if unknown := sorted({name for change in changes for name in change} - set(allowed)):
        raise ValueError(
            f"search cannot vary {names.brief(unknown)}, only {names.brief(allowed, 10)}."
        )
    return changes


def as_densities(density: Any) -> list[float]:
    """The argument `density` as a checked list."""
    if density is None:
        return []
    listed = list(density) if isinstance(density, Iterable) else [density]
    if not listed or not all(isinstance(d, Real) and 0 < float(d) <= 1 for d in listed):
        raise ValueError(
            "density is the share of entries to keep: above 0 and at most 1, such as 0.1, or a "
            f"list of such shares. Got {density!r}."
        )
    return [float(d) for d in listed]


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, not {value!r}.")
    if name == "learning_rate" and value <= 0:
        raise ValueError(f"learning_rate must be above 0, not {value!r}.")
    if name in ("penalty", "magnitude_prior") and value < 0:
        raise ValueError(f"{name} must be 0 or more, not {value!r}.")
    return float(value)
