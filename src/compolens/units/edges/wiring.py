"""Where a model's writers and readers are hooked, and what each writer adds to the stream."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.hosts.adapters.base import Host
from compolens.hosts.residual.layers import Layer, Sublayer
from compolens.hosts.residual.projections import Projection, output_matrices, ungrouped
from compolens.units.calls import Call
from compolens.units.edges.graph import Graph
from compolens.units.hooks import hooked
from compolens.units.taps import Tap, Values, tap_at, tap_of

Flat = Float[Tensor, "token width"]
Written = Float[Tensor, "writer token width"]
ByReader = Float[Tensor, "reader token width"]


class Point(NamedTuple):
    """One hook.

    Attributes:
        group: `input`, or a group of the `Graph`.
        role: `"stream"` is the input of the group's norm, and `"read"` where a change to that is
            made. `"write"` is the group's result: for heads, before their output projection,
            unless a norm comes after it. Those values are then the `"heads"`.
        part: Tells several projections apart.
    """

    group: str
    role: Literal["stream", "read", "heads", "write"]
    part: int = 0


INPUT, LOGITS = Point("input", "write"), Point("logits", "read")
Edit = Callable[[Point, Values, Call], Values | None]


class Wiring:
    """The hooks of one model.

    Attributes:
        width: That of the stream.
        sublayers: For each group but the logits.
        projections: For the points at which heads read.
    """

    def __init__(self, host: Host, layers: list[Layer]) -> None:
        self.host, self.layers = host, layers
        self.graph = Graph(len(layers), layers[0].heads, all(own.parallel for own in layers))
        self.width = len(layers[0].mlp.norm.gain)
        self.sublayers: dict[str, Sublayer] = {}
        self.projections: dict[Point, Projection] = {}
        self.taps = {INPUT: Tap(layers[0].name, layers[0].module, on_input=True)}
        for number, layer in enumerate(layers):
            self._add(f"a{number}", f"m{number}", layer)
        self.taps[LOGITS] = tap_at(host, layers[-1].site, (-1,))

    @contextmanager
    def hooked(self, edit: Edit) -> Iterator[None]:
        """Replace the values at each point by what `edit` returns, unless that is `None`."""
        points = {str(point): point for point in self.taps}
        taps = {name: self.taps[point] for name, point in points.items()}
        with ExitStack() as stack:
            for layer in self.layers:
                outputs = {
                    tap_of(self.host, p.weight, "output").module: p for p in layer.projections
                }
                stack.enter_context(ungrouped(layer.attention.entries[0], outputs))
            with hooked(self.host, taps, lambda name, x, call: edit(points[name], x, call)):
                yield

    def tokenwise(self) -> set[nn.Module]:
        """The projections and the parts of the MLPs, which take each token by itself."""
        weights = [own.output for own in self.sublayers.values()]
        weights += [projection.weight for projection in self.projections.values()]
        entries = (entry for layer in self.layers for entry in layer.mlp.entries)
        return {w.owners[0][0] for w in weights} | {m for e in entries for m in e.modules()}

    def written(self, group: str, values: Mapping[Point, Flat]) -> Written:
        """What each of a group's writers adds to the stream, but for a constant."""
        result = values[Point(group, "write")]
        if group[0] != "a":
            return result[None]
        own, heads = self.sublayers[group], self.graph.heads
        mixed = values[Point(group, "heads")] if own.after else result
        each = mixed.unflatten(1, (heads, -1)).transpose(0, 1) @ output_matrices(own.output, heads)
        if not own.after:
            return each
        # At the scale of this pass the norm is linear. The heads share the bias, which it scales.
        each = each + (result - each.sum(0)) / heads
        return own.after.centred(each) * (own.after.scale(result) * own.after.gain)

    def all_written(self, values: Mapping[Point, Flat]) -> Written:
        """The same for all writers, on the device of the first."""
        first = values[INPUT]
        found = first.new_empty(len(self.graph.writers), *first.shape)
        for group in ("input", *self.sublayers):
            found[self.graph.written_by(group)] = self.written(group, values)
        return found

    def _add(self, heads: str, mlp: str, layer: Layer) -> None:
        host, taps = self.host, self.taps
        self.sublayers |= {heads: layer.attention, mlp: layer.mlp}
        for group in (heads, mlp):
            taps[Point(group, "stream")] = Tap(
                layer.name, self.sublayers[group].norm.module, on_input=True
            )
        for part, projection in enumerate(layer.projections):
            self.projections[point := Point(heads, "read", part)] = projection
            taps[point] = tap_of(host, projection.weight, "output")
        after = layer.attention.after
        taps[Point(heads, "heads" if after else "write")] = tap_of(
            host, layer.attention.output, "input"
        )
        if after:
            taps[Point(heads, "write")] = Tap(layer.name, after.module, on_input=True)
        for part, entry in enumerate(layer.mlp.entries):
            taps[Point(mlp, "read", part)] = Tap(layer.name, entry, on_input=True)
        last = tap_of(host, layer.mlp.output, "output")
        after = layer.mlp.after
        taps[Point(mlp, "write")] = replace(last, module=after.module) if after else last


def gap(found: Float[Tensor, "... width"], expected: Float[Tensor, "... width"]) -> Tensor:
    """The error as a share of each token's length, averaged, since a few tokens are very long."""
    lengths = expected.norm(dim=-1).clamp(min=torch.finfo(expected.dtype).tiny)
    return ((found - expected).norm(dim=-1) / lengths).mean()


def tolerance(host: Host, roundings: int = 12) -> float:
    """The `gap` that rounding can explain. By default, that of a whole pass."""
    device = host.device.type
    cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else host.dtype
    return max(2e-3, roundings * torch.finfo(cast).eps)
