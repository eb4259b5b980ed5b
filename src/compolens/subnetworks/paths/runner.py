"""Patching only the paths that lead through some receivers (after Wang et al., 2022).

One pass patches the senders, and notes what the receivers then do. In a second pass the senders
are intact, and the receivers do what was noted. So the change takes every path that meets a
receiver, directly or by way of other units, and no other path.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from compolens.batch.batch import Batch
from compolens.hosts.adapters.base import Host
from compolens.run.patches import chosen_positions
from compolens.run.runner import Ablation, CountedEdit, Gates, Run, Runner
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.subnetworks.paths.ends import End, Swap
from compolens.units.calls import Call
from compolens.units.hooks import Taps, UnitEdit, hooked, require_called
from compolens.units.patch import patch
from compolens.units.taps import Values

Received = dict[str, list[Values]]  # at each of the receivers' taps, call by call


class PathRunner(Runner):
    """A runner whose units act only through the receivers."""

    def __init__(
        self,
        host: Host,
        taps: Taps,
        counts: Mapping[str, int],
        ablation: Ablation,
        positions: Any,
        budget: Budget,
        receivers: End,
    ) -> None:
        super().__init__(host, taps, counts, ablation, positions, budget)
        # These shortcuts do not know of the receivers' hooks.
        self._kept_keys.on = False
        self._replays.possible, self._prefix = False, PrefixCache(host, Budget(0))
        self._receivers = receivers
        self._at = chosen_positions(receivers.taps, receivers.positions)
        self._receive: UnitEdit | None = None
        self._sent = self._reached = False

    @contextmanager
    def open(self) -> Iterator[None]:
        """The receivers' hooks come first, so that no unit sends to itself."""

        def edit(name: str, x: Values, call: Call) -> Values | None:
            return self._receive(name, x, call) if self._receive else None

        try:
            with (
                self._receivers.opened(),
                hooked(self._host, self._receivers.taps, edit),
                super().open(),
            ):
                yield
        finally:
            self._receive = None

    def run(self, run: Run, batch: Batch, gates: Gates | None) -> Any:
        """`run(model, batch)`, where the gates act only on the paths through the receivers."""
        opened: list[Tensor] = []

        def noting(name: str, rows: int) -> Tensor | None:
            self._sent = True
            if gates and (gate := gates(name, rows)) is not None:
                opened.append(gate)
                return gate
            return None

        plain = super().run
        value, received = self._watched(lambda: plain(run, batch, noting))
        if not opened:
            return value
        value = self.swapped(run, batch, {}, self._receivers.own, received)[0]
        # A unit with no path has a gradient of zero, where it would have none.
        idle = [0 * gate.sum().to(value.device) for gate in opened if gate.requires_grad]
        return value + sum(idle) if idle else value

    def swapped(
        self,
        run: Run,
        batch: Batch,
        senders: Swap,
        receivers: Swap | None = None,
        to: Received | None = None,
    ) -> tuple[Any, Received]:
        """One pass, and what reached the receivers.

        The `senders` take their counterfactual values, and the `receivers` those of another pass.
        """

        def send(name: str, number: int, x: Values, call: Call) -> Values | None:
            self._sent = True
            if name not in senders:
                return None
            target, paired = self._target(name, number, x, call)
            return self._blended(x, senders[name](x, target), paired, x.new_ones(1), call)

        def receive(name: str, number: int, x: Values, call: Call) -> Values | None:
            if not (receivers and to and name in receivers):
                return None
            if number > len(to[name]) or to[name][number - 1].shape != x.shape:
                raise ValueError(
                    "The metric must run the model alike in each pass: as often, on as many "
                    "tokens, and without gradient checkpointing."
                )
            changed = receivers[name](x, to[name][number - 1])
            if not self._at:
                return changed
            if not (where := call.mask(self._at, x)).any() and not self._at.names:
                raise ValueError(f"A batch of shape {list(x.shape[:2])} has no {self._at}.")
            return patch(x, changed, where.to(x.device)[..., None])

        return self._watched(lambda: self._counted(run, batch, send), receive)

    def edited(self, function: Callable[[], Any], edit: UnitEdit) -> Any:
        """As usual, with the receivers left alone."""
        self._receive = None
        return super().edited(function, edit)

    def _watched(
        self, function: Callable[[], Any], edit: CountedEdit | None = None
    ) -> tuple[Any, Received]:
        received: Received = {}
        calls: Counter[str] = Counter()

        def receive(name: str, x: Values, call: Call) -> Values | None:
            calls[name] += 1
            self._reached |= self._sent
            received.setdefault(name, []).append(x.clone())
            return edit(name, calls[name], x, call) if edit else None

        self._receive, self._sent = receive, False
        value = function()
        require_called(self._receivers.taps, calls)
        if not self._reached:
            raise ValueError(
                "No receiver runs after a sender, so no path leads from one to the other. The "
                "senders must be the earlier units."
            )
        return value, received
