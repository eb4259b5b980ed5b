"""Each reader's gradient, summed over the steps, and its product with each writer's change."""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.hosts.residual.norms import precise
from compolens.units.calls import Call
from compolens.units.edges.passes import Tokens
from compolens.units.edges.wiring import INPUT, LOGITS, ByReader, Flat, Point, Wiring, Written
from compolens.units.taps import Values


class Gradients:
    """For one call of the model.

    A gradient is taken after a head's projection, where it is narrow. The way back through the
    weights is linear, so it is taken once, on the sum. Only the norm differs from step to step:
    its Jacobian is `scale * (centring - outer(unit, unit) / width)`, at the standardized `unit`.

    Attributes:
        start: The input of the first block in the next pass.
        probes: Zeros that the pass has added at each reader, to take the gradient of.
    """

    def __init__(self, wiring: Wiring, tokens: Tokens) -> None:
        self._wiring, self._tokens = wiring, tokens
        self.start: Values | None = None
        self.probes: dict[Point, Flat] = {}
        self._streams: dict[str, Flat] = {}
        self._sums: dict[Point, Flat] = {}
        self._units: dict[str, list[Flat]] = defaultdict(list)
        self._along: dict[Point, list[Float[Tensor, "token reader"]]] = defaultdict(list)

    def __call__(self, point: Point, x: Values, call: Call) -> Values | None:
        """Set the input, note the stream, or add a probe."""
        if point.role == "stream":
            self._streams[point.group] = precise(self._tokens.picked(x.detach()))
        if point.role != "read":
            return self.start if point == INPUT else None
        self.probes[point] = x.new_zeros(len(self._tokens.places), x.shape[2], requires_grad=True)
        return self._tokens.added(x, self.probes[point])

    def add(self, gradients: dict[Point, Flat]) -> None:
        """Count the gradients of one pass."""
        sublayers = self._wiring.sublayers
        for group, stream in self._streams.items():
            self._units[group].append(sublayers[group].norm.standardized(stream))
        for point, gradient in gradients.items():
            gradient = precise(gradient)
            if point != LOGITS:
                norm = sublayers[point.group].norm
                gradient = gradient * norm.scale(self._streams[point.group])
                read = (self._units[point.group][-1] * norm.gain)[:, None]
                if projection := self._wiring.projections.get(point):
                    matrices = projection.matrices()
                    read = torch.nn.functional.linear(read[:, 0], matrices.flatten(0, 1))
                    read = read.unflatten(1, matrices.shape[:2])
                    read = read.repeat_interleave(projection.repeats, 1)
                along = (gradient.view_as(read) * read).sum(2) / len(norm.gain)
                self._along[point].append(along * (norm.epsilon is not None))
            self._sums[point] = gradient + self._sums.get(point, 0)

    def times(self, changes: Written) -> Float[Tensor, "example edge"]:
        """For each edge, its writer's change times its reader's gradient, summed over tokens."""
        found, counts = [], self._tokens.counts
        for group, (readers, writers) in self._wiring.graph.shapes.items():
            total = changes.new_zeros(len(counts), readers, writers)
            for point in (point for point in self._sums if point.group == group):
                gradient = self._at_stream(point).to(changes)
                rows = zip(
                    gradient.split(counts, 1), changes[:writers].split(counts, 1), strict=True
                )
                products = torch.stack([g.flatten(1) @ c.flatten(1).T for g, c in rows])
                projection = self._wiring.projections.get(point)
                total[:, projection.readers if projection else slice(None)] += products
            found.append(total.flatten(1))
        return torch.cat(found, 1)

    def _at_stream(self, point: Point) -> ByReader:
        gradient = self._sums[point]
        if point == LOGITS:
            return gradient[None]
        norm = self._wiring.sublayers[point.group].norm
        if projection := self._wiring.projections.get(point):
            matrices = norm.centred(projection.matrices() * norm.gain)
            by_head = gradient.unflatten(1, (len(projection.readers), -1)).transpose(0, 1)
            back = by_head @ matrices.repeat_interleave(projection.repeats, 0)
        else:
            back = norm.centred(gradient * norm.gain)[None]
        along, units = torch.stack(self._along[point], 2), torch.stack(self._units[point.group], 1)
        return back.sub_((along @ units).transpose(0, 1))
