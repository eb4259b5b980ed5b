"""The two ends of a set of paths: a subnetwork's units, or a part's directions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.runtime import seeds
from compolens.core.runtime.precision import full_precision
from compolens.hosts.adapters.base import Host
from compolens.hosts.residual.norms import precise
from compolens.subnetworks.selection.patching import taps_of
from compolens.subnetworks.selection.unit_labels import layers_of
from compolens.subnetworks.selection.units import groups_of
from compolens.subnetworks.sets import controls
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.units.edges.check import checked_wiring
from compolens.units.positions import recorded_positions
from compolens.units.taps import Tap, Values, tap_at

# For each tap: from its values and some others, the values in which the chosen units are those.
Swap = Mapping[str, Callable[[Values, Values], Values]]
Marks = Mapping[str, Bool[Tensor, " unit"]]

_INPUTS = {"q": "queries", "k": "keys", "v": "values"}


@runtime_checkable
class PartLike(Protocol):
    """A `compolens.Part`."""

    factor: str
    shape: tuple[int, ...]
    readout: Float[Tensor, "rank width"]
    directions: Float[Tensor, "rank width"]

    def _place(self, host: Host) -> tuple[str, Any]: ...


class End(ABC):
    """The senders, or the receivers.

    Attributes:
        positions: Those at which they were found.
        own: Swaps them.
        record: What they are, as plain data with a `description`.
        scarce: Whether a random draw must take some of the units themselves.
    """

    taps: dict[str, Tap]
    positions: Any
    own: Swap
    record: dict[str, Any]
    scarce = False

    @abstractmethod
    def random(self, seed: int) -> Swap:
        """Swaps as many others, at the same taps."""

    def opened(self) -> AbstractContextManager[None]:
        """The block in which the taps show these units."""
        return nullcontext()


def end_of(host: Host, given: Any, called: str, first: Batch, via: str | None = None) -> End:
    """Read the argument that is so `called`. `first` is a batch of the data."""
    if isinstance(given, Subnetwork):
        return Units(host, given, called) if via is None else HeadInputs(given, called, first, via)
    if not isinstance(given, PartLike):
        raise TypeError(
            f"{called} must be a Subnetwork or one of a composition test's parts(), not a "
            f"{type(given).__name__}. For heads, use Subnetwork.from_heads(model, [(9, 6)])."
        )
    if via is not None:
        raise ValueError("via= names an input of heads, and a part has none. Leave it out.")
    return Directions(host, given)


class Units(End):
    """Heads, neurons, channels or features.

    Attributes:
        kept: The units, for the layers that have any.
        pool: What random ones are drawn from.
    """

    def __init__(self, host: Host, subnetwork: Subnetwork, called: str) -> None:
        if subnetwork.granularity in ("weight", "expert", "edge"):
            raise ValueError(
                f"A path runs between heads, neurons or features, but {called} is made of "
                f"{subnetwork.granularity}s. Find it with granularity='head' or 'neuron'."
            )
        self.subnetwork = here = subnetwork._on(host)
        here._weights_in(host)
        self.kept = {group: marks for group, marks in here._kept_units().items() if marks.any()}
        if not self.kept:
            raise ValueError(f"{called} keeps no unit, so there is no path.")
        taps, groups = taps_of(host, here._units), groups_of(here._units)
        self.taps = {group: taps[group] for group in self.kept}
        self.pool = {group: ~marks for group, marks in self.kept.items()}
        self.positions = subnetwork._ablation.place()
        self.own = self._swap(self.kept)
        layers = layers_of(here._units)
        listed = {group: marks.nonzero()[:, 0].tolist() for group, marks in self.kept.items()}
        words = f"{sum(len(own) * groups[g].heads for g, own in listed.items()):,} units"
        if here.granularity == "head":
            heads = [f"{layer}.{head}" for layer, head in here.heads]
            words = f"head{'s' * (len(heads) > 1)} {', '.join(heads)}" if len(heads) < 9 else words
        elif here.granularity != "mixed":
            words = words.replace("unit", here.granularity)
            words += f" in {names.brief([layers[group] for group in listed], 3)}"
        self.record = {"description": words, "units": listed}
        self.record |= {"positions": recorded_positions(self.positions)}

    @property
    def scarce(self) -> bool:  # type: ignore[override]
        """Whether a random draw must take some of the units themselves."""
        return any(self.pool[group].sum() < marks.sum() for group, marks in self.kept.items())

    def random(self, seed: int) -> Swap:
        """Swaps as many other units of the same layers."""
        return self._swap(
            {
                group: controls.draw(
                    own, self.pool[group], None, seeds.numpy_generator(seed, group)
                )
                for group, own in self.kept.items()
            }
        )

    def keep_apart(self, other: "Units") -> None:
        """Refuse units that are at both ends, and leave the other end's out of the controls."""
        self.subnetwork._require_comparable(other.subnetwork)
        for group in self.kept.keys() & other.kept.keys():
            size = max(len(self.kept[group]), len(other.kept[group]))  # query heads may be grouped
            theirs = other.kept[group].repeat_interleave(size // len(other.kept[group]))
            theirs = theirs.view(len(self.kept[group]), -1).any(1)
            if (self.kept[group] & theirs).any():
                raise ValueError(
                    f"Some units of {group!r} are both senders and receivers. Take them out of "
                    "one, as with receivers - senders."
                )
            self.pool[group] &= ~theirs

    def _swap(self, marks: Marks) -> Swap:
        return {group: partial(_units_from, own) for group, own in marks.items()}


class HeadInputs(Units):
    """Only the queries, the keys or the values of some heads."""

    def __init__(self, subnetwork: Subnetwork, called: str, first: Batch, via: str) -> None:
        if not (isinstance(via, str) and via and set(via) <= set(_INPUTS)):
            raise ValueError(f"via must be 'q', 'k', 'v' or several, as in 'kv', not {via!r}.")
        if subnetwork.granularity != "head":
            raise ValueError(f"via= names an input of heads, so {called} must be heads alone.")
        self._wiring = wiring = checked_wiring(first, first)
        self._letters = [letter for letter in _INPUTS if letter in via]
        self._points = {
            f"{group} {point.part}": (group, point)
            for group, tap in taps_of(first.host, subnetwork._on(first.host)._units).items()
            for point in wiring.projections
            if tap.weight and tap.weight.name == wiring.sublayers[point.group].output.name
        }
        super().__init__(first.host, subnetwork, called)
        self.taps = {name: wiring.taps[self._points[name][1]] for name in self.own}
        inputs = " and ".join(_INPUTS[letter] for letter in self._letters)
        self.record["description"] = f"the {inputs} of {self.record['description']}"

    def opened(self) -> AbstractContextManager[None]:
        """The block in which each query head has keys and values of its own."""
        shared = any(own.repeats > 1 for own in self._wiring.projections.values())
        return self._wiring.hooked(lambda *_: None) if shared else nullcontext()

    def _swap(self, marks: Marks) -> Swap:
        swap, heads = {}, self._wiring.graph.heads
        for name, (group, point) in self._points.items():
            if group in marks:
                own = marks[group].repeat_interleave(heads // len(marks[group]))
                readers = torch.cat([own & (letter in self._letters) for letter in _INPUTS])
                if (slots := readers[self._wiring.projections[point].readers]).any():
                    swap[name] = partial(_units_from, slots)
        return swap


class Directions(End):
    """One part of a composition test."""

    def __init__(self, host: Host, part: PartLike) -> None:
        site, self.positions = part._place(host)
        self._site, self._size = site, part.readout.shape
        self.taps = {site: tap_at(host, site, part.shape)}
        self.own = self._swap(part.readout, part.directions)
        self.record = {
            "description": f"the {part.factor} part at {site!r}",
            "rank": len(part.readout),
        }
        self.record |= {"positions": recorded_positions(self.positions)}

    def random(self, seed: int) -> Swap:
        """Swaps as many random directions."""
        drawn = torch.randn(self._size, generator=seeds.generator(seed, self._site), device="cpu")
        basis = torch.linalg.qr(drawn.T).Q.T
        return self._swap(basis, basis)

    def _swap(self, readout: Tensor, directions: Tensor) -> Swap:
        pooled = self.taps[self._site].channels_first

        def swap(x: Values, other: Values) -> Values:
            change = precise(other) - precise(x)
            change = change.mean(1, keepdim=True) if pooled else change
            with full_precision(x):
                return (x + change @ readout.to(change).T @ directions.to(change)).to(x.dtype)

        return {self._site: swap}


def _units_from(marks: Bool[Tensor, " unit"], x: Values, other: Values) -> Values:
    entries = marks.to(x.device, non_blocking=True).repeat_interleave(x.shape[2] // len(marks))
    return torch.where(entries, other, x)
