"""What a subnetwork's dropped units were set to when it was found, which is what it holds for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.results.result import Record, Tensors
from compolens.run.head_means import AT_MEAN
from compolens.units.positions import Chosen, recorded_positions, restored_positions

Means = Mapping[str, Float[Tensor, " width"]]  # for each group of units

_SEVERAL = "several"
_EVERYWHERE = (None, recorded_positions(slice(None)))
_TO_ZERO = "To use zeros all the same, take subnetwork.with_ablation('zero')."
_NEEDS = {
    "counterfactual": (
        "was found with its dropped units at their counterfactual values. Pass those inputs, as "
        "in only(model, source=batch['counterfactual']). Where no source fits, as in causal_test, "
        "take subnetwork.with_ablation('mean', model=model, data=batches)."
    ),
    "mean": (
        "was found with its dropped units at their means, and does not hold those. Pass the data, "
        "as in only(model, mean=batches), or take subnetwork.with_ablation('mean', model=model, "
        "data=batches)."
    ),
    "heads_at_mean": (
        "was found inside compolens.heads_at_mean, which acts at all positions. For some, pass the "
        "data, as in only(model, mean=batches, positions=-1)."
    ),
    _SEVERAL: "joins subnetworks that were found with different ablations. Pass source= or mean=.",
}


@dataclass(frozen=True, eq=False)
class OwnAblation:
    """How one subnetwork was ablated.

    Attributes:
        kind: An `Ablation`; `"heads_at_mean"` if that block was open; `"several"` after joining
            different ones; `None` if no run of the model chose the subnetwork.
        positions: Where, as a result's settings record them; `"several"` after joining different
            ones.
    """

    kind: str | None = None
    positions: Any = None
    means: Means = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Mapping[str, Any], means: Means) -> "OwnAblation":
        """That of a search or a ranking with these settings."""
        kind = settings.get("ablation")
        if kind is None and "steps" in settings:
            blocks = (block["description"] for block in settings.get("interventions", ()))
            kind = "heads_at_mean" if any(b.startswith(AT_MEAN) for b in blocks) else "zero"
        return cls(kind, settings.get("positions"), {g: m.cpu() for g, m in means.items()})

    @property
    def is_zero(self) -> bool:
        """Whether zeros in the weights do the same."""
        return self.kind in (None, "zero") and self.everywhere

    @property
    def everywhere(self) -> bool:
        """Whether it holds for all tokens."""
        return self.positions in _EVERYWHERE

    def place(self) -> Any:
        """Its positions, as an argument; `None` for all. Refuses if it cannot tell."""
        if self.positions == _SEVERAL:
            raise ValueError(
                "This subnetwork joins subnetworks that were found at different positions. Open a "
                "block for each, or choose with positions= in only, ablated or with_ablation. For "
                "all tokens, that is slice(None)."
            )
        return None if self.everywhere else restored_positions(self.positions)

    def in_words(self) -> str:
        """A sentence on its positions, unless it holds for all."""
        if self.positions == _SEVERAL:
            return " Its parts were found at different positions."
        return "" if self.everywhere else f" It holds only at {Chosen.of(self.place())}."

    def joined(self, other: "OwnAblation") -> "OwnAblation":
        """For a combination of two subnetworks."""
        if self.kind is None or other.kind is None:
            return other if self.kind is None else self
        alike = self.positions == other.positions or (self.everywhere and other.everywhere)
        positions = self.positions if alike else _SEVERAL
        if self.kind != other.kind:
            return OwnAblation(_SEVERAL, positions)
        # A group with two different means has none.
        both = {**self.means, **other.means}
        means = {g: m for g, m in both.items() if torch.equal(m, self.means.get(g, m))}
        return OwnAblation(self.kind, positions, means)

    def means_for(self, groups: Any) -> Means | None:
        """What the units of these groups are set to; `None` for zero. Refuses if it cannot tell."""
        if self.kind == "mean" and groups and self.means.keys() >= set(groups):
            return self.means
        if self.kind in _NEEDS:
            raise ValueError(f"This subnetwork {_NEEDS[self.kind]} {_TO_ZERO}")
        return None

    def require_zero(self) -> None:
        """Refuse to build the subnetwork into a model's weights, unless that keeps what it does."""
        if not self.is_zero:
            advice = _TO_ZERO if self.everywhere else _TO_ZERO[:-2] + ", positions=slice(None))."
            raise ValueError(
                "This subnetwork was not found by setting units to zero at all positions, so a "
                f"pruned copy would compute something else. Use only(model). {advice}"
            )

    def packed(self, prefix: str) -> tuple[Record, Tensors]:
        """What a saved result holds of it."""
        record = {"ablation": {"kind": self.kind, "positions": self.positions}}
        return record, {f"{prefix}means/{group}": m.clone() for group, m in self.means.items()}

    @classmethod
    def unpacked(cls, record: Record, tensors: Tensors, prefix: str) -> "OwnAblation":
        """The inverse of `packed`. Without an entry of its own, it follows from the settings."""
        start = f"{prefix}means/"
        means = {key.removeprefix(start): m for key, m in tensors.items() if key.startswith(start)}
        own = record.pop("ablation", None)
        return cls(**own, means=means) if own else cls.of(record["settings"], means)
