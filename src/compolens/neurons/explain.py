"""Explaining units, from their activations or from a model."""

import tempfile
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import digest
from compolens.core.data.groups import as_numbers
from compolens.core.data.stream import Batches
from compolens.core.names import Patterns, brief
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.open_blocks import described
from compolens.hosts.sites.axes import UnitAxis, leading_tokens
from compolens.hosts.sites.editing import select_sites
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.neurons.activations.collector import Collector, Real, Values
from compolens.neurons.activations.pooling import Pool, require_pool
from compolens.neurons.concepts.arrays import as_numpy
from compolens.neurons.concepts.atoms import chunks
from compolens.neurons.concepts.vocabulary import Concepts, require_concepts
from compolens.neurons.dependence.repeats import activation_keys, input_keys
from compolens.neurons.dependence.thumbnails import Thumbnails
from compolens.neurons.inputs import with_images
from compolens.neurons.options import Options, Threshold, require_same_samples
from compolens.neurons.results.explanations import Explanations
from compolens.neurons.results.sites import SiteExplanations
from compolens.neurons.search.exact import require_feasible
from compolens.neurons.search.run import search
from compolens.neurons.search.tables import Index
from compolens.run.reading import stream
from compolens.units.dictionaries.known_features import noted

_VALUES_AT_ONCE = 2**24


def explain(
    activations: Any,
    concepts: Concepts,
    *,
    length: int = 3,
    beam: int | None = 10,
    xor: bool = True,
    held_out: float = 0.2,
    groups: Any = None,
    top_fraction: float | None = None,
    threshold: Threshold = None,
    min_active: float = 0.0,
    units: Sequence[int] | Any = None,
    unit_dim: int = 1,
    mask: Any = None,
    pool: Pool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Explanations:
    """Find, for each unit, a formula over the concepts that has a high IoU with it, and test it.

    Args:
        activations: A tensor or array `[sample, unit, *position]`, bool or float. Float maps
            that are smaller than the concepts' masks are upsampled bilinearly.
        concepts: The concepts of the same samples, in the same order.
        length: The most concepts in a formula, up to 50. The best at each shorter length is kept.
        beam: The width of the beam search, or `None` for the exact best formula.
        xor: Whether a formula may use `XOR`, where that is clearly better. Without it, the
            operators are the paper's: `OR`, `AND` and `AND NOT`.
        held_out: The share of samples that the formulas are not fitted on, and about the size of
            each fold of the cross-fit. With 0, all samples are fitted, each formula has the length
            that fits best, and no control is run, as in the paper.
        groups: A label for each sample. Those that depend on each other, such as frames of one
            video, need the same label: they are then held out and permuted together. By default
            near copies are one group. Exact repeats always are.
        top_fraction: A unit counts as active at this share of its values, the highest ones.
            The default is 0.005.
        threshold: Instead, a unit is active above this value. Give one for all units or one for
            each; or a tuple `(low, high)` of either, for `low < value <= high`.
        min_active: Units that are active at a smaller share of the positions are not explained.
        units: The numbers of the units to explain, or a `Subnetwork` of them. By default all.
        unit_dim: The axis of the units: -1 for a TransformerLens cache.
        mask: `[sample, *position]`, false on padding, which is then left out of every count.
        pool: Reduces each sample's positions to one value, for concepts of whole samples. Pool
            here and not beforehand, so that the controls know each sample's length.
        seed: Decides the split and the permutations.
        progress: Whether to show a bar.

    Examples:
        >>> found = cl.explain(activations, concepts, length=2)
    """
    units = units._numbers_at(None, "", None) if hasattr(units, "_numbers_at") else units
    options = Options.of(locals())
    require_pool(pool)
    if not hasattr(activations, "shape") or len(activations.shape) < 2:
        raise TypeError(
            "activations must be a tensor or array [sample, unit, *position]. From a cache, "
            "pass one site: cache['blocks.0.mlp.hook_post'], with unit_dim=-1."
        )
    require_concepts(concepts)
    require_same_samples("activations", activations, concepts.shape[0])
    require_same_samples("mask", mask, concepts.shape[0])
    with tempfile.TemporaryFile() as file:
        collector = Collector(concepts, options, file)
        for part in chunks(activations.shape, _VALUES_AT_ONCE):
            values = _units_second(_tensor(activations[part]), unit_dim)
            real = None if mask is None else _tensor(mask[part])
            _add(collector, values, np.arange(part.start, part.stop), real, None, pool)
        collector.close(partial(activation_keys, activations))
        return search(collector, {"unit_dim": unit_dim, "mask": mask is not None, "pool": pool})


@in_step
def explain_neurons(
    model: Any,
    data: Any,
    concepts: Concepts,
    *,
    site: str | None = None,
    sites: Patterns | None = None,
    length: int = 3,
    beam: int | None = 10,
    xor: bool = True,
    held_out: float = 0.2,
    groups: Any = None,
    top_fraction: float | None = None,
    threshold: Threshold = None,
    min_active: float = 0.0,
    units: Sequence[int] | Any = None,
    unit_dim: int | None = None,
    encode: Callable[[Tensor], Tensor] | None = None,
    pool: Pool | None = None,
    mask: Callable[[Any], Tensor] | None = None,
    index: Callable[[Any], Any] | None = None,
    preprocess: Callable[[Any], Any] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    accelerator: Any = None,
    progress: bool = True,
) -> Any:
    """Run the model over the data once, and explain the units of one site, or of several.

    The arguments that are not listed here are those of `explain`.

    Args:
        model: A model of any host. It runs in evaluation mode.
        data: Batches or single examples, in the concepts' order. Images may be
            paths or PIL images.
        concepts: The concepts of the same samples.
        site: One of `compolens.sites(model)`. The result is an `Explanations`.
        sites: Instead, names or globs of several. The result is a `SiteExplanations`.
        unit_dim: The axis of the units. By default the model shows where its channels are.
        encode: Turns the site's activation into the units to explain, such as `sae.encode`.
        mask: `mask(batch)` is false on padding. By default the batch's attention mask.
        index: `index(batch)` gives each example's index among the concepts' samples, for data
            that comes in another order.
        preprocess: Turns a PIL image into the model's input. By default that of the concepts, or
            `model.preprocess`.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches,
            with `index`, and the concepts of all samples.

    Examples:
        >>> found = cl.explain_neurons(model, images, concepts, site="layer4", batch_size=64)
    """
    processes = ProcessGroup(accelerator, model)
    progress = progress and processes.is_main
    options = Options.of(locals())
    data, concepts = with_images(model, data, concepts, preprocess)
    host, batches = host_of(model), Batches(data, batch_size)
    names = _site_names(host, site, sites)
    if index is None and processes.size > 1:
        raise ValueError(
            "Each process has only some of the samples. Have each batch carry their indices among "
            "the concepts' samples, and pass index=lambda batch: ..."
        )
    if index is None and not batches.in_order:
        raise ValueError(
            "This loader shuffles, so its samples would get the wrong concepts. Use "
            "shuffle=False, or have each batch carry its indices and pass index=lambda batch: ..."
        )
    require_pool(pool)
    require_concepts(concepts)
    done, leading, seen = 0, leading_tokens(host), dict[int, str]()
    thumbnails = Thumbnails(concepts)

    def at(site: str) -> Options:
        """A subnetwork's units are looked up at each site."""
        if not hasattr(units, "_numbers_at"):
            return options
        run = partial(Batch(host, next(batches.peek())).run, forward)
        return replace(options, units=units._numbers_at(host, site, run, encode))

    by_site = {name: at(name) for name in names}
    names = [name for name, own in by_site.items() if not hasattr(units, "only") or own.units]
    if not names:
        raise ValueError(f"The subnetwork has no unit at {brief(by_site)}. Explain another site.")

    def visit(batch: Batch, activations: dict[str, Tensor]) -> None:
        nonlocal done
        for name, own in each.items():
            raw = activations.pop(name)
            values = batch.by_example(name, raw if encode is None else encode(raw))
            ids, real = None, None
            if values.ndim > 2:
                custom = forward is not None
                ids, real = (None, mask(batch.given)) if mask else _tokens(batch, name, custom)
            values = own.units_second(raw, values, real, unit_dim)
            if encode is not None and not done:
                own.dictionary = noted(encode, name, raw, own.unit_shape)
            samples = as_numpy(index(batch.given)) if index else np.arange(done, done + len(values))
            # A site with as many tokens as a convolution has pixels comes before the leading ones.
            own.collector.leading = 0 if values.shape[2:].numel() in own.axes.map_sizes else leading
            _add(own.collector, values, samples, real, ids, pool)
        keys = input_keys(batch.source, forward is not None)
        seen.update(zip(samples.tolist(), keys, strict=False))
        if groups is None and held_out:
            thumbnails.add(batch.source, samples)
        done += len(values)

    @contextmanager
    def first_pass() -> Iterator[None]:
        with ExitStack() as watching:
            for name, own in each.items():
                watching.enter_context(own.axes.watching(host.sites()[name]))
            yield

    settings: dict[str, Any] = {"sites": sites and names}
    settings |= {"pool": pool, "unit_dim": unit_dim, "batch_size": batch_size}
    functions = {"encode": encode, "mask": mask, "index": index, "preprocess": preprocess}
    settings |= {name: f is not None for name, f in (functions | {"forward": forward}).items()}
    with ExitStack() as files:

        def file() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile())

        each = {name: _Site(name, Collector(concepts, by_site[name], file())) for name in names}
        how: dict[str, Any] = {"forward": forward, "seed": seed, "progress": progress}
        with processes.fail_together():
            stream(host, batches, names, visit, stop_early=True, first_pass=first_pass(), **how)
        source, found, inputs = concepts._source, {}, ChainMap(*processes.gather(seen))
        of_images = thumbnails.groups(processes)
        settings["masks_as_given"] = (
            len(source.position) == 2 and not source.frames and hasattr(model, "preprocess")
        )
        for name, own in each.items():
            if processes.size > 1:
                collector = own.collector
                searching = (length, beam, xor, top_fraction, threshold, min_active, seed)
                processes.require_same(
                    weights=fingerprint(host),
                    concepts=(concepts.names, concepts.shape),
                    arguments=(names, pool, searching),
                    splits=digest([collector.groups, collector.folds, collector.units]),
                )
                collector.gather(processes, file())
            own.collector.close(lambda _: inputs, of_images)
            about = {"site": name, "unit_shape": own.unit_shape} | own.dictionary | described(host)
            tokenizer = getattr(model, "tokenizer", None)
            found[name] = search(own.collector, settings | about, processes, tokenizer)
            for part, chosen in (("seen", own.collector.fit), ("kept_apart", ~own.collector.fit)):
                keys = [key for n, key in sorted(inputs.items()) if chosen[n]]
                found[name]._tensors[part] = as_numbers(keys)
            found[name]._tensors |= own.collector.profiles.kept(concepts, own.collector.fit)
    return found[names[0]] if sites is None else SiteExplanations._of(found)


class _Site:
    """One site's activations, and where its units lie in them.

    Attributes:
        unit_shape: The shape in which a value for each unit broadcasts to the site.
    """

    unit_shape: list[int]

    def __init__(self, name: str, collector: Collector) -> None:
        self.name, self.collector, self.axes = name, collector, UnitAxis()
        self.dictionary: dict[str, Any] = {}  # the settings' entry for it

    def units_second(self, raw: Tensor, values: Tensor, real: Any, axis: int | None) -> Values:
        """The values, of which `raw` is the form before any `encode`."""
        if axis is None and real is not None and real.ndim == 2 and values.ndim > 3:
            self.unit_shape = list(values.shape[2:])
            return _units_second(_heads_side_by_side(values, real, self.name), -1)
        axis = _axis(self.axes, raw, values, self.name) if axis is None else axis
        moved = _units_second(values, axis)
        self.unit_shape = [moved.shape[1]] + [1] * (values.ndim - 1 - axis % values.ndim)
        return moved


def _site_names(host: Host, site: str | None, sites: Patterns | None) -> list[str]:
    if (site is None) == (sites is None):
        raise TypeError("Pass either site=, with one of compolens.sites(model), or sites=.")
    found = list(select_sites(host, sites if site is None else site))  # type: ignore[arg-type]
    if sites is None and len(found) > 1:
        raise ValueError(f"site={site!r} matches {brief(found)}. Choose one site, or pass sites=.")
    return found


def _add(collector: Collector, values: Values, *rest: Any) -> None:
    first, options, concepts = not collector.started, collector.options, collector.concepts
    collector.add(values, *rest)
    if first and options.beam is None:  # refuse a hopeless search before reading more data
        index = Index.of(concepts._columns, concepts._atoms.weights(collector.fit))
        require_feasible(index, len(collector.units), options.length)


def _tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(np.require(values, requirements=("C", "W")))


def _units_second(values: Tensor, unit_dim: int) -> Values:
    if values.ndim < 2 or not -values.ndim < unit_dim < values.ndim or unit_dim == 0:
        raise ValueError(
            f"Activations of shape {tuple(values.shape)} need samples on axis 0 and units on "
            f"another axis, but unit_dim is {unit_dim}."
        )
    if not values.numel():
        raise ValueError(f"The activations are empty: their shape is {tuple(values.shape)}.")
    return values.movedim(unit_dim, 1)


def _axis(axes: UnitAxis, raw: Tensor, values: Tensor, site: str) -> int:
    """The site's axis of units, unless `encode` has changed other axes than that one."""
    usual = 1 if values.ndim > 3 else -1
    if values.ndim != raw.ndim:
        return usual
    changed = [axis for axis in range(raw.ndim) if values.shape[axis] != raw.shape[axis]]
    if len(changed) == 1 and changed[0] in (1, raw.ndim - 1):
        return changed[0]
    return usual if changed else axes.of(raw, site)


def _tokens(batch: Batch, site: str, own_forward: bool) -> tuple[Tensor | None, Tensor | None]:
    """The batch's token ids and which of them are not padding; `None` for what is unknown."""
    if batch.host.on_decoder(site):
        return None, batch.output_real
    if own_forward:
        first = batch.prompts
        if isinstance(first, Mapping) and "input_ids" not in first:
            return None, first.get("attention_mask")
        if not isinstance(first, Tensor | Mapping):
            raise ValueError(
                "With forward=, compolens cannot tell which of this batch's positions are "
                "padding. Pass mask=lambda batch: ..., or token ids with an attention_mask."
            )
    return batch.ids, None if batch.ids is None else batch.real


def _heads_side_by_side(values: Tensor, real: Real, site: str) -> Tensor:
    if values.shape[:2] != real.shape or site.endswith(("hook_pattern", "hook_attn_scores")):
        raise ValueError(f"{site!r} has no vector for each token. Choose another site.")
    return values.flatten(2)
