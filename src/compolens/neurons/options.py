"""The arguments that `explain` and `explain_neurons` share, checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from compolens.core.checks import require_integer
from compolens.neurons.concepts.arrays import as_numpy

MAX_LENGTH, MAX_BEAM = 50, 10_000
TOP_FRACTION = 0.005

Threshold = Any  # a number, one for each unit, or a tuple (low, high) of either


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `compolens.explain`."""

    length: int
    beam: int | None
    xor: bool
    top_fraction: float | None
    threshold: Threshold
    min_active: float
    units: Sequence[int] | None
    held_out: float
    groups: Any
    seed: int
    progress: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the options out of all the arguments of a call."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        require_integer("length", self.length, minimum=1, maximum=MAX_LENGTH)
        require_integer("seed", self.seed, minimum=0)
        if self.beam is not None:
            require_integer("beam", self.beam, minimum=1, maximum=MAX_BEAM)
        if self.top_fraction is not None and self.threshold is not None:
            raise ValueError("Give top_fraction or threshold, not both.")
        if not isinstance(self.fraction, Real) or not 0 < self.fraction < 1:
            raise ValueError(f"top_fraction must lie between 0 and 1, not {self.top_fraction!r}.")
        if not isinstance(self.held_out, Real) or not 0 <= self.held_out < 1:
            raise ValueError(
                f"held_out is a share of the samples, from 0 to below 1, not {self.held_out!r}."
            )
        if not isinstance(self.min_active, Real) or not 0 <= self.min_active < 1:
            raise ValueError(f"min_active must be at least 0 and below 1, not {self.min_active!r}.")

    @property
    def fraction(self) -> float:
        """The share of a unit's values that are active, if no threshold is given."""
        return TOP_FRACTION if self.top_fraction is None else self.top_fraction

    @property
    def ends(self) -> tuple[Any, ...]:
        """The threshold as `(low, high)`, with an infinite end where none was given."""
        if isinstance(self.threshold, tuple):
            return self.threshold
        return -math.inf if self.threshold is None else self.threshold, math.inf

    def chosen_units(self, count: int) -> Int[np.ndarray, " unit"]:
        """The units to explain, out of the site's `count`."""
        units = np.arange(count) if self.units is None else np.atleast_1d(as_numpy(self.units))
        valid = units.ndim == 1 and units.dtype.kind in "iu" and len(set(units)) == len(units) > 0
        if not valid or not 0 <= units.min() <= units.max() < count:
            raise ValueError(
                f"units must be distinct integers from 0 to {count - 1}, not {self.units!r}."
            )
        return units.astype(np.int64)

    def bounds(self, count: int) -> Float[np.ndarray, "2 unit"]:
        """Each chosen unit's `(low, high]`. With `top_fraction`, `low` is -inf at first."""
        try:
            low, high = (np.broadcast_to(as_numpy(e).astype(np.float32), count) for e in self.ends)
        except (TypeError, ValueError):
            low = high = np.full(1, np.nan)
        if not (low < high).all():
            raise ValueError(
                f"threshold must be a number, one for each of the {count} units, or a tuple "
                f"(low, high) of either with low < high. Got {repr(self.threshold)[:100]}."
            )
        return np.stack([low, high])[:, self.chosen_units(count)]


def require_same_samples(name: str, samples: Any, expected: int) -> None:
    """Refuse an argument whose length is not the concepts' number of samples. `None` passes."""
    if samples is not None and len(samples) != expected:
        raise ValueError(
            f"{name} has {len(samples)} samples, but the concepts have {expected}. "
            "Pass the same samples, in the same order. If the concepts came from a list with a "
            "label map for each image, build them with layered=False."
        )
