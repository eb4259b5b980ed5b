"""The block in which chosen heads and neurons take other values: a source's, their mean or zero."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.twins import require_same_counts
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import Block, opened
from compolens.hosts.sites.editing import require_once
from compolens.hosts.weights.naming import unmasked
from compolens.run.shortcuts.logits import run_for_hooks
from compolens.units.blocks import require_reached
from compolens.units.calls import Call, real_or_all
from compolens.units.editor import Editor, Place
from compolens.units.hooks import Taps, as_a_mask, hooked, require_called
from compolens.units.means import Mean, Means
from compolens.units.positions import Chosen, Mask, widened
from compolens.units.replacement import Replacement
from compolens.units.taps import Values

# A source runs under all open blocks but the patches from sources, whose rows it would not fit.
_in_source: ContextVar[bool] = ContextVar("in_source", default=False)


@contextmanager
def patched(
    host: Host,
    taps: Taps,
    units: Mapping[str, Bool[Tensor, " width"]],
    description: str,
    *,
    source: Any = None,
    mean: Any = None,
    means: Mapping[str, Mean] | None = None,
    positions: Any = None,
    forward: Forward | None = None,
) -> Iterator[None]:
    """Patch the marked entries of each tap until the block ends. See `Subnetwork.ablated`.

    `means` are those that `mean` would give, where they are known already.
    """
    if source is not None and mean is not None:
        raise ValueError("Pass source= or mean=, not both: a unit can take only one value.")
    chosen = chosen_positions(taps, positions)
    taps = {name: tap for name, tap in taps.items() if units[name].any()}
    places = {name: Place(tap.name, chosen, units[name]) for name, tap in taps.items()}
    if source is None:
        values = {name: tap.when_masked for name, tap in taps.items()}
        means = means if mean is None else means_over(host, taps, mean_batches(mean), forward)
        values |= means or {}
        editors = {n: Editor(places[n], Replacement(units[n].shape, values[n])) for n in taps}
    else:
        editors = _from_source(host, taps, places, source, forward)
    # The last of these is in use. Each block that opens inside this one adds its own.
    stack, modules = [editors], set(host.modules())
    fired: set[str] = set()

    def edit(name: str, x: Values, call: Call) -> Values | None:
        if not in_effect() or (source is not None and _in_source.get()):
            return None
        fired.add(name)
        return stack[-1][name](x, call)

    @contextmanager
    def around_inner(inner: Block) -> Iterator[None]:
        """Run the source again under the new block, so that the blocks' order does not matter."""
        with ExitStack() as undo:
            if not (inner.around_inner or modules.isdisjoint(inner.modules)):
                stack.append(again := _from_source(host, taps, places, source, forward))
                undo.callback(stack.remove, again)
            yield
            if (last := stack[-1]) is not editors and last:
                require_reached(list(last.values()))

    to = "a source's values" if source is not None else "zero" if means is None else "their mean"
    content: list[Any] = [(e.place, str(chosen), e.replacement) for e in editors.values()]
    content += [tap.features.dictionary.tensors() for tap in taps.values() if tap.features]
    with as_a_mask(taps) as in_effect, hooked(host, taps, edit):
        block = Block(
            f"{description} set to {to}" + (f" at {chosen}" if chosen else ""),
            [tap.owner for tap in taps.values()],
            content,
            in_effect,
            None if source is None else around_inner,
        )
        with opened(block):
            yield
    if fired:
        require_called(taps, fired)
        require_reached(list(editors.values()))


def chosen_positions(taps: Taps, positions: Any) -> Chosen | None:
    """Check the argument `positions`."""
    if positions is None:
        return None
    if maps := [tap.name for tap in taps.values() if tap.channels_first]:
        raise ValueError(
            f"positions= counts tokens, but {maps[0]!r} is a convolution. Leave positions out."
        )
    return Chosen.of(positions)


class _SourceEditor(Editor):
    """Gives each of a prompt's tokens the value at the source's token of the same index.

    If both have regions, they meet by region instead.
    """

    def __init__(self, place: Place, values: Values, call: Call, batch: Batch) -> None:
        given = real_or_all(call.real, values.shape[:2])
        source = (
            call.layout(values.shape[:2]) if batch.regions and batch.regions.placeable else None
        )
        super().__init__(place, Replacement(values.shape[2:], values, given=given), source=source)
        self._host, self._given, self._source_ids = batch.host, given, call.ids
        self._call = Call()

    def __call__(self, x: Tensor, call: Call) -> Tensor:
        self._call = call
        return super().__call__(x, call)

    def _planned(self, prompt: Mask, width: int, values: Any) -> tuple[Mask, Any]:
        if self._source and self._layout:
            return super()._planned(prompt, width, values)
        given, ids = self._given, self._source_ids
        if len(prompt) > 1 and len(prompt) % len(given):
            raise ValueError(
                f"The source has {len(given)} rows, but the model runs on {len(prompt)}. Give "
                "one row for all, or open one block for each batch."
            )
        if (copies := len(prompt) // len(given)) > 1:
            given, values = (part.repeat_interleave(copies, 0) for part in (given, values))
            ids = None if ids is None else ids.repeat_interleave(copies, 0)
        prompt = prompt.expand(len(given), -1)
        require_same_counts(self._host, (self._call.ids, prompt), (ids, given), "source")
        real = widened(prompt, width)
        laid = values.new_zeros(*real.shape, values.shape[2])
        laid[real.to(laid.device)] = values[given.to(laid.device)]
        positions = self.place.positions
        return (real & positions.mask(prompt, width, self._layout) if positions else real), laid


def _from_source(
    host: Host, taps: Taps, places: Mapping[str, Place], source: Any, forward: Forward | None
) -> dict[str, Editor]:
    editors: dict[str, Editor] = {}
    calls: Counter[str] = Counter()
    batch = Batch.of_prompts(host, source, forward)

    def record(name: str, values: Values, call: Call) -> None:
        calls[taps[name].name] += 1
        editors[name] = _SourceEditor(places[name], values.clone(), call, batch)

    token = _in_source.set(True)
    try:
        with _reading(host, taps, record, forward) as run:
            run(Batch(host, batch.source))
    finally:
        _in_source.reset(token)
    require_called(taps, editors)
    require_once(calls)
    return editors


def means_over(
    host: Host,
    taps: Taps,
    data: Any,
    forward: Forward | None,
    *,
    by_position: bool = False,
    seed: int = 0,
) -> dict[str, Mean]:
    """Each tap's mean over these batches, without any weight mask."""
    means = Means(taps, by_position=by_position)

    def add(name: str, values: Values, call: Call) -> None:
        real = batch.real_at(taps[name].name)  # the user's forward= may not pass the mask on
        fits = real is not None and real.shape == values.shape[:2]
        means.add(name, values, Call(real=real) if fits else call)

    with unmasked(host.model), _reading(host, taps, add, forward, seed) as run:
        for given in data:
            run(batch := Batch(host, given))
    return means.result()


def mean_batches(data: Any) -> Batches:
    """Read the argument that has the inputs to take means over."""
    return Batches([data] if isinstance(data, Mapping) else data, name="mean")


@contextmanager
def _reading(
    host: Host, taps: Taps, read: Callable[..., None], forward: Forward | None, seed: int = 0
) -> Iterator[Callable[[Batch], None]]:
    host.require_idle()
    run = run_for_hooks(host, forward)
    with torch.inference_mode(False), frozen(host, seed), torch.no_grad(), hooked(host, taps, read):
        yield run
