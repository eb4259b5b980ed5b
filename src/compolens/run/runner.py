"""Running a metric on a batch under patches, with as little work as gives the same result.

A unit's value becomes `z + gate * (v - z)`, where `z` is what it computes in this very pass and `v`
is its value on the batch's counterfactual, its mean, or zero. To get `v`, the user's own function
runs on the counterfactual, so however it runs the model, the two runs match call for call.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.regions import at_partners
from compolens.batch.tokens import remembering_tokens
from compolens.batch.twins import meeting_by_region, require_same_counts, twin_of
from compolens.core.data.batches import digest
from compolens.core.runtime.linear import faster_products
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.open_blocks import open_on
from compolens.run.head_means import require_no_rival_means
from compolens.run.patches import chosen_positions
from compolens.run.ready import called
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.fused_gelu import fused_gelu
from compolens.run.shortcuts.last_token import KeptKeys, LastToken
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.run.shortcuts.replay import PAYS_FROM, Replays, as_tensors, signature
from compolens.run.shortcuts.reuse import SharedProducts
from compolens.units.calls import Call
from compolens.units.hooks import Taps, UnitEdit, as_a_mask, hooked, require_called
from compolens.units.means import Mean, Means
from compolens.units.patch import patch
from compolens.units.positions import Mask
from compolens.units.taps import Values

Ablation = Literal["counterfactual", "mean", "zero"]
Run = Callable[[Any, Any], Any]  # of the model and a batch: a loss, a score or a metric
# For a layer's name and the number of rows there: a gate by [unit] or [row, unit], or None.
Gates = Callable[[str, int], Tensor | None]
Choice = Mapping[str, Bool[Tensor, " unit"]]  # for some layers, the units to ablate
Recorded = dict[str, list[tuple[Values, Call]]]  # for each layer, call by call
Pass = Callable[[Batch, Tensor], Tensor]  # of a batch and one argument
CountedEdit = Callable[[str, int, Values, Call], Values | None]  # with the number of the call


class Paired(NamedTuple):
    """A batch and its counterfactual, if one is needed, both checked and read as tensors."""

    own: Any
    other: Any


def require_ablation(ablation: Any) -> None:
    """Refuse an unknown kind."""
    if ablation not in get_args(Ablation):
        raise ValueError(f"ablation must be 'counterfactual', 'mean' or 'zero', not {ablation!r}.")


class Runner:
    """Call `prepare` for each batch, and then `run` for each choice of gates, inside `open()`.

    Attributes:
        counts: The number of units at each tap.
        means: Under mean ablation, what `take_means` found.
        on_counterfactual: What `run` gave on the counterfactual of the batch that is prepared.
    """

    def __init__(
        self,
        host: Host,
        taps: Taps,
        counts: Mapping[str, int],
        ablation: Ablation,
        positions: Any = None,
        budget: Budget | None = None,
    ) -> None:
        require_ablation(ablation)
        if taps and any(block.on_edges for block in open_on(host.modules())):
            raise ValueError(
                "Units cannot be ranked or searched inside a block that patches edges. Close it."
            )
        if ablation != "counterfactual":
            require_no_rival_means(host, taps)
        self.device, budget = host.device, budget or Budget(0)
        # Products are kept by their weight's address, which only a plain weight keeps to itself.
        self._shared = SharedProducts(host.module, budget if host.storage.plain else Budget(0))
        # Hooks beside the weights of every block leave no whole block to skip.
        at_sites = all(tap.weight is None for tap in taps.values())
        self._prefix = PrefixCache(host, budget if at_sites else Budget(0))
        self._host, self._taps, self.ablation = host, taps, ablation
        self._positions = chosen_positions(taps, positions)
        self._constants = {name: tap.when_masked for name, tap in taps.items()}
        self.counts, self._replays = counts, Replays(host)
        self._replays.possible &= not any(tap.features for tap in taps.values())  # the user's code
        self._passes: Counter[str] = Counter()  # so far, on each shape of batch
        self.means: dict[str, Mean] = {}
        self.on_counterfactual: Any = None
        self._recorded: Recorded = {}
        self._masks: dict[Any, tuple[Any, Mask]] = {}
        self._partners: dict[Any, tuple[Any, tuple[Tensor, Mask]]] = {}
        self._by_region = False  # whether the prepared batch meets its counterfactual by region
        self._empty: bool | None = None  # whether no chosen token has had a value so far
        self._edit: UnitEdit | None = None
        self._unproven = True  # until a counterfactual is seen to change some unit
        # A GPU waits for launches, which fewer tokens do not save.
        at_the_end = self._positions and repr(self._positions.given) == "[-1]"
        on_weights = all(tap.weight is not None for tap in taps.values())
        wanted = bool(at_the_end and on_weights and self.device.type == "cpu")
        self._kept_keys = KeptKeys(host, wanted=wanted)

    @contextmanager
    def open(self) -> Iterator[None]:
        """The block in which the hooks are in place. They act only from a `run` on."""
        try:
            with self._hooked():
                yield
        finally:
            self._edit, self._recorded = None, {}
        if self._empty:
            raise ValueError(
                f"No token was ablated: at {self._positions}, every prompt or its counterfactual "
                "has none. Choose another position, or join the region with its neighbour."
            )

    def take_means(
        self, run: Run, batches: Iterable[Any], processes: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """Under mean ablation, take the means from these batches. Otherwise do nothing."""
        if self.ablation != "mean":
            return
        means, host = Means(self._taps), self._host
        with processes.fail_together(), faster_products(host.module):
            for batch in batches:
                self._read(run, Batch(host, batch), means.add)
        self.means = means.result(processes)
        self._constants = dict(self.means)

    def prepare(self, run: Run, batch: Batch) -> Batch:
        """Under counterfactual ablation, run the counterfactual. Returns the batch for `run`."""
        if isinstance(pair := batch.source, Paired):
            self._record(run, pair.other)
            return Batch(self._host, pair.own)
        if self.ablation == "counterfactual":
            self._record(run, other := batch.read(twin_of))
            self._by_region = meeting_by_region(batch, other)
            if self._unproven and digest(other.source) != digest(dict(batch.source)):
                self._require_effect(run, batch)
        return batch

    def shortened(self, run: Run, batch: Batch, count: int) -> LastToken | None:
        """Prepare a batch for `count` passes that need only its last token, if they do."""
        if not self._kept_keys.suits(run, batch, count):
            return None

        def half_patched(own: Batch) -> Any:
            return self.run(run, own, lambda name, _: torch.full((1,), 0.5, device="cpu"))

        def doubled(own: LastToken, other: LastToken | None = None) -> Any:
            self._record(run, other)
            return half_patched(own.times(2))

        both = [batch, batch.read(twin_of)] if self.ablation == "counterfactual" else [batch]
        usual = lambda: half_patched(self.prepare(run, batch))  # noqa: E731
        shorten = partial(self._kept_keys.shortened, both, doubled, usual)
        with self._shared.active(), self._shared.keeping(briefly=True):
            short, *other = self.edited(shorten, lambda *_: None) or [None]
        if short:
            self._record(run, *other or [None])
        return short

    def paired(self, run: Run, batch: Batch, tensors: Any) -> Paired | None:
        """Make the checks that wait for the device, so that a graph can do without them."""
        host, other = self._host, None
        if self._names:  # regions lie elsewhere in each batch, which a graph cannot follow
            return None
        if self._positions and (host.encoder_decoder or not self._has_positions(tensors)):
            return None
        if self.ablation == "counterfactual":
            if meeting_by_region(batch, batch.read(twin_of)):
                return None
            if self._unproven:
                self.prepare(run, batch)
            other = as_tensors(run, batch.read(twin_of))
        self._by_region = False
        return Paired(tensors, other)

    def run(self, run: Run, batch: Batch, gates: Gates | None) -> Any:
        """`run(model, batch)` under these gates. They stay on for the backward pass."""

        def patching(name: str, number: int, x: Values, call: Call) -> Values | None:
            if gates is None or (gate := gates(name, len(x))) is None:
                return None
            if not isinstance(batch, LastToken):
                return self._blended(x, *self._target(name, number, x, call), gate, call)
            x = x.unflatten(0, (batch.copies, -1))
            gate = gate.unflatten(0, (batch.copies, -1)) if gate.ndim > 1 else gate
            return self._blended(x, *self._target(name, number, x[0], call), gate).flatten(0, 1)

        return self._counted(run, batch, patching)

    def passes(
        self, name: Hashable, run: Run, batch: Batch, function: Pass, count: int
    ) -> Callable[[Tensor], Tensor] | None:
        """Prepare a batch, and return `function(batch, argument)` as a graph to call `count` times.

        `None` if the passes must run as usual. All passes of a batch go one way, so that rounding
        cannot show an effect where there is none.
        """
        replays = self._replays
        if not replays.still_valid() or (tensors := as_tensors(run, batch)) is None:
            return None
        self._passes[key := signature(tensors)] += count
        if self._passes[key] < PAYS_FROM or not (pair := self.paired(run, batch, tensors)):
            return None
        if pair.other is not None:
            if not (recorded := replays.run(run, partial(self._record, run), [pair.other])):
                return None
            self._recorded, self.on_counterfactual = recorded
        # The graph reads the counterfactual's values in place.
        places = tuple(x.data_ptr() for calls in self._recorded.values() for x, _ in calls)

        def on_any(given: Any, argument: Tensor) -> list[Tensor]:
            return [function(self._batch(given), argument)]

        def replayed(argument: Tensor) -> Tensor:
            inputs, given = (tensors, argument), (batch, argument)
            found = replays.run((name, run, places), on_any, inputs, given)
            return function(*given) if found is None else found[0].clone()

        return replayed

    @contextmanager
    def sharing(self, run: Run, batch: Batch, count: int) -> Iterator[Callable[[Choice], Any]]:
        """Prepare a batch for `count` runs without gradients, and yield the function that runs one.

        What a run has in common with the intact one or the counterfactual is not computed again.
        """
        if replayed := self.passes("choice", run, batch, partial(self._marked, run), count):
            yield lambda choice: replayed(self._marks(choice).to(self.device, non_blocking=True))
            return
        short = self.shortened(run, batch, count)
        under = partial(self._under, run, short or batch)
        with self.resuming(lambda: under({}), lambda: short or self.prepare(run, batch)) as intact:
            yield lambda choice: under(choice) if choice else intact

    @contextmanager
    def resuming(
        self, intact: Callable[[], Any], before: Callable[[], Any] = lambda: None
    ) -> Iterator[Any]:
        """Yield `intact()`. Later passes in the block reuse its work, and that of `before()`."""
        try:
            skipping = self._prefix.around(tap.module for tap in self._taps.values())
            with self._shared.active(), skipping, remembering_tokens():
                with self._shared.keeping():
                    before()
                    with self._prefix.recording():
                        result = intact()
                yield result
        finally:
            self._shared.clear()
            self._prefix.clear()

    def edited(self, function: Callable[[], Any], edit: UnitEdit) -> Any:
        """`function()` without gradients, while `edit` reads or replaces the values at each tap."""
        self._edit = edit
        try:
            with torch.no_grad():
                return function()
        finally:
            self._edit = None

    def each(self, run: Run, batch: Batch, choices: Iterable[Choice]) -> list[Any]:
        """`run` with each choice of units ablated. Equal choices, given on the CPU, run once."""
        choices = [{name: marks for name, marks in c.items() if marks.any()} for c in choices]
        keys = [digest([list(choice), choice]) for choice in choices]
        distinct = dict(zip(keys, choices, strict=True))
        if short := self.shortened(run, batch, len(distinct)):
            found = short.stacked(partial(self._marked, run), map(self._marks, distinct.values()))
        else:
            with self.sharing(run, batch, len(distinct)) as under:
                found = list(map(under, distinct.values()))
        known = dict(zip(distinct, found, strict=True))
        return [known[key] for key in keys]

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        def edit(name: str, x: Values, call: Call) -> Values | None:
            return self._edit(name, x, call) if self._edit and in_effect() else None

        with (
            as_a_mask(self._taps) as in_effect,
            hooked(self._host, self._taps, edit),
            fused_gelu(self._host),
        ):
            yield

    def _under(self, run: Run, batch: Batch, choice: Choice) -> Any:
        """The same gates for every row. A layer without any is left alone."""
        return self.run(run, batch, lambda name, _: choice.get(name))

    def _counted(self, run: Run, batch: Batch, edit: CountedEdit) -> Any:
        calls: Counter[str] = Counter()

        def counted(name: str, x: Values, call: Call) -> Values | None:
            calls[name] += 1
            return edit(name, calls[name], x, call)

        self._edit, self._masks = counted, {}
        result = called(run, batch)
        require_called(self._taps, calls)
        return result

    def _marked(self, run: Run, batch: Batch, marks: Bool[Tensor, "*copy unit"]) -> Any:
        parts = marks.split(list(self.counts.values()), -1)
        return self._under(run, batch, dict(zip(self.counts, parts, strict=True)))

    def _marks(self, choice: Choice) -> Bool[Tensor, " unit"]:
        """Those of all layers, side by side."""
        joined = torch.zeros(sum(self.counts.values()), dtype=torch.bool, device="cpu")
        for name, part in zip(self.counts, joined.split(list(self.counts.values())), strict=True):
            if name in choice:
                part.copy_(choice[name])
        return joined

    def _record(self, run: Run, other: Any) -> tuple[Recorded, Any]:
        """Keep the units' values on a counterfactual, if there is one."""
        recorded: Recorded = {}

        def record(name: str, values: Values, call: Call) -> None:
            recorded.setdefault(name, []).append((values.clone(), Call(**vars(call))))

        self._recorded, self._by_region, self._partners = recorded, False, {}
        if other is not None:
            self.on_counterfactual = self._read(run, self._batch(other), record)
            require_called(self._taps, recorded)
        return recorded, self.on_counterfactual

    @property
    def _names(self) -> list[str]:
        return self._positions.names if self._positions else []

    def _has_positions(self, batch: Any) -> bool:
        assert self._positions
        real = Batch(self._host, batch).real
        return real is None or bool(self._positions.mask(real, real.shape[1]).any())

    def _batch(self, given: Any) -> Batch:
        return given if isinstance(given, Batch) else Batch(self._host, given)

    def _chosen(self, x: Values, call: Call, paired: Mask | None) -> Mask:
        """The positions to ablate. Layers that meet the same tokens share one mask."""
        assert self._positions
        key = id(call.real), id(call.ids), id(paired), call.past, x.shape[:2]
        if key not in self._masks:
            chosen, may_lack = call.mask(self._positions, x), self._may_lack(call)
            if not (may_lack or self._replays.capturing or chosen.any()):
                raise ValueError(f"A batch of shape {list(x.shape[:2])} has no {self._positions}.")
            chosen = chosen if paired is None else chosen & paired.to(chosen.device)
            if self._empty is not False:  # a region may be empty in a whole batch, but not in all
                self._empty = bool((may_lack or paired is not None) and not chosen.any())
            # They are held, so that no other tensors get their ids.
            self._masks[key] = (call.real, call.ids, paired), chosen
        return self._masks[key][1]

    def _may_lack(self, call: Call) -> bool:
        """Whether it is no fault if this call has none of the positions."""
        return bool(self._names or call.past or call.generation)

    def _read(self, run: Run, batch: Batch, read: UnitEdit) -> Any:
        return self.edited(partial(called, run, batch), read)

    def _target(self, name: str, number: int, x: Values, call: Call) -> tuple[Tensor, Mask | None]:
        """What the units are set to, and which tokens have such a value, unless all do."""
        if self.ablation != "counterfactual":
            value = self._constants[name]
            return x.new_zeros(()) if value is None else value.to(x), None
        recorded = self._recorded[name]
        if number > len(recorded) > 1:
            raise ValueError(
                f"{name!r} ran more often on the prompts than on their counterfactuals, so the "
                "runs cannot be matched. Use a function that runs the model a fixed number of "
                "times, without gradient checkpointing."
            )
        values, theirs = recorded[min(number, len(recorded)) - 1]
        if self._by_region and (met := self._meeting(x, call, values, theirs)):
            return at_partners(values, met[0]), met[1]
        # Text that only the user's function can tokenize has not been checked yet.
        if call.real is not None and theirs.real is not None and call.real.is_cpu:
            self._require_same_padding(call, theirs)
        if values.shape != x.shape:
            self._require_same_padding(call, theirs)
            raise ValueError(
                f"At {name!r} the prompts give shape {list(x.shape)}, and their counterfactuals "
                f"{list(values.shape)}. They must match, also in what the model generates."
            )
        return values, None

    def _meeting(
        self, x: Values, call: Call, values: Values, theirs: Call
    ) -> tuple[Int[Tensor, "batch position"], Mask] | None:
        """Each token's partner in the counterfactual, and whether it has one."""
        own, other = call.layout(x.shape[:2]), theirs.layout(values.shape[:2])
        if own is None or other is None:
            return None
        if (key := (id(own), id(other), *self._names)) not in self._partners:
            partners = own.partners(other, (x.shape[1], values.shape[1]), self._names).to(x.device)
            self._partners[key] = (own, other), (partners, partners >= 0)
        return self._partners[key][1]

    def _require_same_padding(self, call: Call, theirs: Call) -> None:
        if self._by_region:  # a step of a generation, whose masks hold the prompts too
            return
        if call.real is not None and theirs.real is not None and len(call.real) == len(theirs.real):
            own, other = (call.ids, call.real), (theirs.ids, theirs.real)
            require_same_counts(self._host, own, other, "counterfactual")

    def _blended(
        self, x: Values, target: Tensor, paired: Mask | None, gate: Tensor, call: Call | None = None
    ) -> Values:
        """Without a `call`, every token is at a chosen position."""
        gate = gate.to(x.device)
        if (size := x.shape[-1] // gate.shape[-1]) > 1:
            gate = gate.repeat_interleave(size, -1)
        gate = gate.unsqueeze(-2)
        where = self._chosen(x, call, paired) if self._positions and call else paired
        return patch(x, target, gate if where is None else gate * where.to(x.device)[..., None])

    def _require_effect(self, run: Run, batch: Batch) -> None:
        """Refuse a function that does not read the entry that the counterfactual replaces."""
        calls: Counter[str] = Counter()

        def compare(name: str, x: Values, call: Call) -> None:
            calls[name] += 1
            if self._unproven:
                self._unproven = torch.equal(x, self._target(name, calls[name], x, call)[0])

        self._read(run, batch, compare)
        if self._unproven:
            raise ValueError(
                "The counterfactuals change none of the chosen units. The loss or metric must run "
                "the model on the batch's 'text', 'input_ids' or 'images', as logit_diff does and "
                "minimal_pairs does not. Otherwise use ablation='mean'."
            )
