"""Running a metric with some edges patched, and integrating its gradient over all of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.batch.batch import Batch
from compolens.batch.twins import twin_of
from compolens.core.data.batches import digest
from compolens.hosts.open_blocks import open_on
from compolens.run.ready import about, called, with_options
from compolens.run.row_order import require_row_order
from compolens.run.runner import Choice, Gates, Run, Runner
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.fused_gelu import fused_gelu
from compolens.run.shortcuts.replay import is_known
from compolens.run.shortcuts.same_prefix import SamePrefix, skipping
from compolens.subnetworks.edges.gradients import Gradients
from compolens.subnetworks.selection.units import by_group
from compolens.units.calls import Call, running_prompt
from compolens.units.edges.check import checked_wiring
from compolens.units.edges.passes import Patching, Recording, Tokens, gates_of
from compolens.units.edges.soft import SoftPatching
from compolens.units.edges.wiring import INPUT, LOGITS, Edit, Point, Wiring, Written
from compolens.units.taps import Values


@dataclass(eq=False)
class _Pair:
    """One of the calls that a metric makes of the model, on the prompts and on their twins."""

    wiring: Wiring
    twin: Recording = field(default_factory=Recording)
    own: Recording = field(default_factory=Recording)
    prefix: SamePrefix = field(default_factory=SamePrefix)
    skipped: Tokens | None = None  # those that may be read, and so must be as in the twin

    @property
    def tokens(self) -> Tokens:
        assert self.prefix.tokens
        return self.prefix.tokens

    @cached_property
    def baseline(self) -> Written:
        return self.wiring.all_written(self.twin.at(self.tokens))

    def skipped_wrongly(self) -> bool:
        """Whether the heads differ at tokens that were skipped, as under a mask of the user's."""
        if self.skipped is None:
            return False
        pick, heads = self.skipped.picked, (p for p in self.own.values if p.group[0] == "a")
        unequal = [(pick(self.own.values[p]) != pick(self.twin.values[p])).any() for p in heads]
        return bool(torch.stack(unequal).any())

    def shrunk(self) -> int:
        """Drop what only a ranking needs, and count the bytes that are left."""
        size = self.baseline.nbytes + self.prefix.nbytes
        self.twin, self.own = Recording(), Recording()
        return size


class EdgeRunner(Runner):
    """A runner whose units are edges. They take their values on the counterfactual.

    Args:
        first: A batch, on which the model's wiring is found and checked.
        budget: For the batches that `prepare` meets again.

    Attributes:
        intact: What `run` gives without any patch, on the batch that is prepared.
    """

    def __init__(self, first: Batch, budget: Budget | None = None) -> None:
        host = first.host
        if any(block.around_inner for block in open_on(host.modules())):
            raise ValueError(
                "Edges cannot be ranked, searched or measured inside a block that has a source. "
                "Close it, or ablate its heads and neurons to zero or to their means."
            )
        self.intact: Any = None
        self._budget = budget if budget and host.device.type == "cpu" else Budget(0)
        self._known: dict[str, tuple[list[_Pair], Any]] = {}
        self._skips = bool(host.causal) and is_known(host)
        self.wiring = checked_wiring(first, first.read(twin_of))
        super().__init__(host, {}, self.wiring.graph.counts, "counterfactual")
        self._pairs: list[_Pair] = []
        self._running: tuple[_Pair, Edit] | None = None
        self._next: Callable[[], tuple[_Pair, Edit]] | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        """The block in which the hooks are in place."""

        def edit(point: Point, x: Values, call: Call) -> Values | None:
            if point == INPUT and self._next:
                self._running = self._next()
            return self._running[1](point, x, call) if self._running else None

        layers = self.wiring.tokenwise() if self._skips else set()
        with (
            skipping(layers, lambda: self._running[0].prefix if self._running else None),
            self.wiring.hooked(edit),
            fused_gelu(self._host),
        ):
            try:
                yield
            finally:
                self._pairs = []

    def prepare(self, run: Run, batch: Batch) -> Batch:
        """Run the counterfactual, and the batch itself. `run` must be the same in each call."""
        # A function of the user's may read what a digest cannot.
        key = digest(batch.source) if self._budget.room and about(run) else None
        if key in self._known:
            self._pairs, self.intact = self._known[key]
            return batch
        self.intact = self._prepared(run, batch)
        if self._budget.take(sum(pair.shrunk() for pair in self._pairs) if key else 0) and key:
            self._known[key] = self._pairs, self.intact
        return batch

    def run(self, run: Run, batch: Batch, gates: Gates | None) -> Any:
        """`run(model, batch)`, with each edge patched as far as its gate says, in all rows."""
        assert gates
        opened: Any = {group: gates(group, 1) for group in self.counts}
        return self._each_call(
            run, batch, lambda pair: SoftPatching(self.wiring, pair.tokens, pair.baseline, opened)
        )

    @contextmanager
    def sharing(self, run: Run, batch: Batch, count: int) -> Iterator[Callable[[Choice], Any]]:
        """Prepare a batch, and yield the function that runs it with a choice of edges patched."""
        intact = self._prepared(run, batch)

        def under(choice: Choice) -> Any:
            needed, unread = self._needed(choice)
            gates = gates_of(self.wiring, needed)

            def patching(pair: _Pair) -> Edit:
                pair.prefix.unread = unread
                return Patching(self.wiring, pair.tokens, pair.baseline, gates)

            return self._each_call(run, batch, patching)

        yield lambda choice: under(choice) if choice else intact

    def integrated(
        self, run: Run, batch: Batch, steps: int, opening: float, checked: Run
    ) -> Float[Tensor, "example edge"]:
        """Each edge's effect, by gradients on the way from the twin's embedding to the prompt's.

        `checked(values, batch)` refuses a metric that has not one value for each example.
        """
        count = len(checked(self._prepared(run, batch), batch))
        if any(len(pair.tokens.counts) != count for pair in self._pairs):
            raise ValueError(
                f"The metric has {count} values, but the model runs on other numbers of rows. Use "
                "method='exact', or a metric that runs the model on one row for each example."
            )
        sums = {pair: Gradients(self.wiring, pair.tokens) for pair in self._pairs}
        for step in range(steps):
            for pair, own in sums.items():
                prompt, twin = pair.own.values[INPUT], pair.twin.values[INPUT]
                own.start = prompt.lerp(twin, opening * (steps - step) / steps)
            self._add_gradients(run, batch, sums, check=not (step or about(run)))
        total: Any = 0
        while self._pairs:
            pair = self._pairs.pop()
            changes = self.wiring.all_written(pair.own.at(pair.tokens)).sub_(pair.baseline)
            total = total + sums.pop(pair).times(changes)
        return total / steps

    def _add_gradients(
        self, run: Run, batch: Batch, sums: dict[_Pair, Gradients], *, check: bool
    ) -> None:
        with torch.enable_grad():
            value = (values := self._each_call(run, batch, sums.__getitem__)).sum()
        for pair, own in sums.items() if check else ():
            require_row_order(values, own.probes[LOGITS], pair.tokens.counts)
        if not value.requires_grad:
            raise ValueError(
                "The metric is detached: no gradient leads from it to the edges. Leave out "
                "detach(), no_grad() and argmax, or rank with method='exact'."
            )
        probes = [probe for own in sums.values() for probe in own.probes.values()]
        found = iter(torch.autograd.grad(value, probes, materialize_grads=True))
        for own in sums.values():
            own.add({point: next(found) for point in own.probes})

    @torch.no_grad()
    def _prepared(self, run: Run, batch: Batch) -> Any:
        """Run the twins, and then the prompts. Returns what those gave."""
        twin, self._pairs = batch.read(twin_of), []

        def recording() -> tuple[_Pair, Edit]:
            self._pairs.append(pair := _Pair(self.wiring))
            return pair, pair.twin

        def comparing(pair: _Pair) -> Edit:
            def edit(point: Point, x: Values, call: Call) -> None:
                if point == INPUT:
                    self._choose_tokens(pair, x, call, ours=bool(with_options(run)))
                pair.own(point, x, call)

            return edit

        self.on_counterfactual = self._called(run, twin, recording)
        intact = self._each_call(run, batch, comparing)
        if any(pair.skipped_wrongly() for pair in self._pairs):
            self._skips = False
            return self._prepared(run, batch)
        if self._unproven and digest(twin.source) != digest(dict(batch.source)):
            raise ValueError(
                "The counterfactuals change nothing in the model. The metric must run it on the "
                "batch's 'text', 'input_ids' or 'images', as logit_diff does."
            )
        return intact

    def _choose_tokens(self, pair: _Pair, x: Values, call: Call, *, ours: bool) -> None:
        """Those at which a patch can change something. Only our metrics surely read no padding."""
        twin = pair.twin
        twin.require_aligned(self._host, x, call, "counterfactual")
        differs = (x != twin.values[INPUT]).any(2)
        self._unproven = self._unproven and not differs.any()
        marks = differs.cumsum(1) > 0
        read = call.real_in(x) if ours else torch.ones_like(marks)
        if running_prompt() is None:  # otherwise an answer's tokens count as padding
            marks &= read
        if self._skips and marks.any():
            pair.prefix.tokens, pair.skipped = Tokens.of(marks), Tokens.of(read & ~marks)
        else:
            pair.prefix.tokens = Tokens.all_in(x)

    def _needed(self, choice: Choice) -> tuple[Choice, set[nn.Module]]:
        """The patches without those into nodes that nothing reads, and the layers of such nodes."""
        graph, marks = self.wiring.graph, self._marks(choice)
        read, patched = graph.read(~marks), by_group(marks, self.counts)
        unread: set[nn.Module] = set()
        for group, own in self.wiring.sublayers.items():
            nodes = read[graph.written_by(group)]
            if not nodes.any():
                unread.update(module for entry in own.entries for module in entry.modules())
            if not (own.after and nodes.any()):  # through that norm, each head scales the others
                patched[group].view(-1, len(nodes), graph.shapes[group][1])[:, ~nodes] = False
        return patched, unread

    def _each_call(self, run: Run, batch: Batch, edit: Callable[[_Pair], Edit]) -> Any:
        """Run the metric on the prompts, with an edit for each of its calls of the model."""
        waiting = self._pairs[::-1]
        unmatched = ValueError(
            "The metric must call the model, and as often on the prompts as on their "
            "counterfactuals, without gradient checkpointing."
        )

        def following() -> tuple[_Pair, Edit]:
            if not waiting:
                raise unmatched
            return (pair := waiting.pop()), edit(pair)

        result = self._called(run, batch, following)
        if waiting or not self._pairs:
            raise unmatched
        return result

    def _called(self, run: Run, batch: Batch, begin: Callable[[], tuple[_Pair, Edit]]) -> Any:
        self._next = begin
        try:
            return called(run, batch)
        finally:
            self._next = self._running = None


def require_edge_options(ablation: str, cache_gb: float, **others: Any) -> None:
    """Refuse the arguments that edges have no use for."""
    given = [name for name, value in others.items() if value is not None]
    given += ["ablation"] * (ablation != "counterfactual") + ["cache_gb"] * (cache_gb != 1)
    if given:
        raise ValueError(
            "All edges take their counterfactual values, at all positions, and one batch is held "
            f"at a time. Leave out {given[0]}=."
        )
