"""One forward pass, in which the writers are recorded or some edges are patched."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from compolens.batch.twins import require_same_counts
from compolens.hosts.adapters.base import Host
from compolens.hosts.residual.norms import precise
from compolens.units.calls import Call, real_or_all
from compolens.units.edges.wiring import INPUT, LOGITS, ByReader, Flat, Point, Wiring, Written
from compolens.units.taps import Values


@dataclass(frozen=True, eq=False)
class Tokens:
    """Some of a batch's tokens, row after row.

    Attributes:
        places: Their indices among all tokens.
        counts: How many each row has.
    """

    places: Int[Tensor, " token"]
    counts: list[int]

    @classmethod
    def of(cls, marks: Bool[Tensor, "batch position"]) -> "Tokens":
        """The marked ones. This waits for the device."""
        return cls(marks.flatten().nonzero()[:, 0], marks.sum(1).tolist())

    @classmethod
    def all_in(cls, x: Values) -> "Tokens":
        """Every one."""
        return cls(torch.arange(x.shape[:2].numel(), device=x.device), [x.shape[1]] * len(x))

    def picked(self, x: Float[Tensor, "... width"]) -> Flat:
        """A copy of their values."""
        return x.flatten(0, -2).index_select(0, self.places.to(x.device))

    def added(self, x: Values, change: Flat) -> Values:
        """The values with a change at these tokens."""
        return x.flatten(0, 1).index_add(0, self.places.to(x.device), change.to(x)).view_as(x)


class Recording:
    """The writers' values in one pass, before they are split by head, which takes more room."""

    def __init__(self) -> None:
        self.values: dict[Point, Values] = {}
        self.call = Call()

    def __call__(self, point: Point, x: Values, call: Call) -> None:
        """Keep what passes this point."""
        if point == INPUT:
            self.call = Call(**vars(call))
        if point.role in ("heads", "write") or point == LOGITS:
            self.values[point] = x.detach().clone()

    def at(self, tokens: Tokens) -> dict[Point, Flat]:
        """The values of these tokens. A single row stands for all."""
        rows = len(tokens.counts)
        return {p: precise(tokens.picked(x.expand(rows, -1, -1))) for p, x in self.values.items()}

    def require_aligned(self, host: Host, x: Values, call: Call, called: str) -> None:
        """Refuse a pass whose tokens do not lie where the recorded ones do."""
        own, shape = self.call, self.values[INPUT].shape
        fits = shape[0] in (1, len(x)) and not call.past
        if fits and call.real is not None and own.real is not None:
            theirs = own.real.expand(len(call.real), -1)
            require_same_counts(host, (call.ids, call.real), (own.ids, theirs), called)
        fits = fits and shape[1:] == x.shape[1:]
        if not (
            fits and (real_or_all(call.real, x.shape[:2]) == real_or_all(own.real, shape[:2])).all()
        ):
            raise ValueError(
                f"The model runs on shape {list(x.shape[:2])}, and the {called} has "
                f"{list(shape[:2])}. Edges are patched token by token, so both need the same rows, "
                "tokens and padding. That rules out generate, regions of other lengths and, in a "
                "block, answers of several tokens: score those with faithfulness."
            )


@dataclass(frozen=True, eq=False)
class Gate:
    """The patched edges into one point.

    Attributes:
        slots: Which of its readers have any.
        opened: For those, 1 for each writer whose edge is patched.
    """

    slots: Int[Tensor, " reader"]
    opened: Float[Tensor, "reader writer"]


def gates_of(wiring: Wiring, patched: Mapping[str, Bool[Tensor, "..."]]) -> dict[Point, Gate]:
    """On the model's device, from marks on the CPU for the edges into some groups."""
    gates, device = {}, wiring.host.device
    for point in wiring.taps:
        if point.role != "read" or point.group not in patched:
            continue
        marks = patched[point.group].reshape(wiring.graph.shapes[point.group])
        if projection := wiring.projections.get(point):
            marks = marks[projection.readers]
        if len(slots := marks.any(1).nonzero()[:, 0]):
            parts = (slots, marks[slots].float())
            gates[point] = Gate(*(part.to(device, non_blocking=True) for part in parts))
    return gates


class Patching:
    """A pass in which a reader gets, for each patched edge, the writer's baseline less its output.

    No reader has a copy of the stream. The change goes through the norm and the head's own
    weights, and is added to what the model computes.

    Attributes:
        values: Those of the tokens, at the points so far.
        changes: Each writer's baseline less its output, for the writers so far.
    """

    def __init__(
        self, wiring: Wiring, tokens: Tokens, baseline: Written, gates: Mapping[Point, Gate]
    ) -> None:
        self._wiring, self._tokens, self._baseline, self._gates = wiring, tokens, baseline, gates
        self.values: dict[Point, Flat] = {}
        self.changes = torch.empty_like(baseline)

    def __call__(self, point: Point, x: Values, call: Call) -> Values | None:
        """Note a writer, or patch a reader."""
        wiring = self._wiring
        if point.role == "read":
            gate = self._gates.get(point)
            return None if gate is None else self._tokens.added(x, self._change(point, gate))
        self.values[point] = precise(self._tokens.picked(x))
        if point.role == "write":
            own = wiring.graph.written_by(point.group)
            written = wiring.written(point.group, self.values).to(self.changes)
            self._note(own, self._baseline[own] - written)
        return None

    def _note(self, writers: slice, change: Written) -> None:
        self.changes[writers] = change

    def _summed(self, opened: Float[Tensor, "reader writer"]) -> ByReader:
        return torch.tensordot(opened, self.changes[: opened.shape[1]], 1)

    def _change(self, point: Point, gate: Gate) -> Flat:
        moved = self._summed(gate.opened.to(self.changes))
        if point == LOGITS:
            return moved[0]
        norm = self._wiring.sublayers[point.group].norm
        stream = self.values[Point(point.group, "stream")]
        moved = norm.standardized(moved.to(stream).add_(stream)) - norm.standardized(stream)
        if not (projection := self._wiring.projections.get(point)):
            return moved[0] * norm.gain
        slots = gate.slots.to(stream.device)
        matrices = projection.matrices()[slots // projection.repeats].mul_(norm.gain)
        change = (moved @ matrices.mT).transpose(0, 1)
        whole = change.new_zeros(len(stream), len(projection.readers), change.shape[2])
        return whole.index_copy(1, slots, change).flatten(1)
