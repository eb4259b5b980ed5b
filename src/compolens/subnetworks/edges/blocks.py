"""The block in which chosen edges carry a source's values."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import Block, open_on, opened
from compolens.hosts.residual.norms import precise
from compolens.units.calls import Call
from compolens.units.edges.check import checked_wiring
from compolens.units.edges.graph import Graph
from compolens.units.edges.passes import Patching, Recording, Tokens, gates_of
from compolens.units.edges.wiring import INPUT, LOGITS, Point, gap, tolerance
from compolens.units.hooks import as_a_mask
from compolens.units.taps import Tap, Values

Patched = Mapping[str, Bool[Tensor, "reader writer"]]

_TWO_SOURCES = (
    "A block that patches edges cannot be nested with another that has a source. Join two sets "
    "of edges with | or &, and ablate heads and neurons to zero or to their means."
)


@contextmanager
def patched_edges(
    host: Host, patched: Patched, description: str, source: object, forward: Forward | None
) -> Iterator[None]:
    """Patch the marked edges until the block ends. See `Subnetwork.ablated`."""
    if any(block.around_inner for block in open_on(host.modules())):
        raise ValueError(_TWO_SOURCES)
    batch, modules = Batch.of_prompts(host, source, forward), set(host.modules())
    stack: list[object] = []  # only the last one acts

    @contextmanager
    def installed() -> Iterator[Recording]:
        stack.append(own := object())
        try:
            with _hooked(
                batch, patched, forward, lambda: stack[-1] is own and in_effect()
            ) as found:
                yield found
        finally:
            stack.remove(own)

    @contextmanager
    def around_inner(inner: Block) -> Iterator[None]:
        """Start again behind the new block's hooks, so that the blocks' order does not matter."""
        if modules.isdisjoint(inner.modules):
            yield
            return
        if inner.around_inner:
            raise ValueError(_TWO_SOURCES)
        with installed():
            yield

    with as_a_mask({"": Tap("", host.module)}) as in_effect, installed() as recorded:
        content = [dict(patched), recorded.values[INPUT]]
        words = f"{description} set to a source's values"
        with opened(Block(words, modules, content, in_effect, around_inner, on_edges=True)):
            yield


def require_graph(host: Host, found: Graph, expected: Graph) -> None:
    """Refuse a model with other edges."""
    if found != expected:
        raise ValueError(
            f"These are the edges of a {expected}, but this {type(host.module).__name__} has a "
            f"{found}. Use the model that they were found in."
        )


@contextmanager
def _hooked(
    source: Batch, patched: Patched, forward: Forward | None, acts: Callable[[], bool]
) -> Iterator[Recording]:
    host, wiring, recorded = source.host, checked_wiring(source, source, forward), Recording()
    require_graph(host, wiring.graph, Graph.of({g: marks.shape for g, marks in patched.items()}))
    with torch.inference_mode(False), frozen(host, 0), torch.no_grad(), wiring.hooked(recorded):
        source.predict(forward)
    gates = gates_of(wiring, {group: marks.cpu() for group, marks in patched.items()})
    running: list[Patching] = []

    def edit(point: Point, x: Values, call: Call) -> Values | None:
        if not acts():
            return None
        if point == INPUT:
            recorded.require_aligned(host, x, call, "source")
            with torch.no_grad():
                baseline = wiring.all_written(recorded.at(tokens := Tokens.all_in(x)))
            running[:] = [Patching(wiring, tokens, baseline, gates)]
        if not running:
            raise ValueError(
                "Edges are patched in whole passes, and this one skips the first block."
            )
        if point != LOGITS:
            return running[0](point, x, call)
        # Hooks of the user's own may have come since the wiring was checked.
        whole = precise(x) + running[0].changes.sum(0).view_as(x).to(x.device)
        if gap(whole, precise(recorded.values[LOGITS]).expand_as(x)) > tolerance(host):
            raise ValueError(
                "Dropout, or a hook that was added inside this block of edges, changes the stream. "
                "Call model.eval(), and add such hooks before the block."
            )
        return running.pop()(point, x, call)

    with wiring.hooked(edit):
        yield recorded
