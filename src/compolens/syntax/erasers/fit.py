"""Fitting a scrubber: an eraser at each site in turn."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.checks import require_bytes, require_integer, warn
from compolens.core.data.batches import to_device
from compolens.core.data.groups import Groups, Identities, require_order
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.open_blocks import described, live_state
from compolens.hosts.sites.editing import Activation
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.run.passes import Passes, SkippingFailed
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.labels import Column, OfConcepts
from compolens.syntax.erasers.leace import Fit, Fitter
from compolens.syntax.erasers.matching import own_directions
from compolens.syntax.erasers.outliers import NormScreen, divided, norms_of
from compolens.syntax.erasers.scrubber import NOT_VERIFIED, Scrubber
from compolens.syntax.erasers.targets import PROBE_FOLDS, Labels, Targets, default_labels, mismatch

_COVARIANCE_LEFT = 0.01


@in_step
def fit_scrubber(
    model: Any,
    data: Any,
    *,
    sites: names.Patterns,
    labels: Labels | Any = None,
    forward: Forward | None = None,
    validation: Any = None,
    groups: Groups = None,
    spare_outliers: bool = True,
    batch_size: int | None = None,
    memory_budget: float = 2**31,
    seed: int = 0,
    accelerator: Any = None,
    progress: bool = True,
) -> Scrubber:
    """Fit LEACE at each site in the order of the forward pass, with the earlier erasers applied.

    Args:
        model: A model of any host. It is not changed.
        data: Batches, such as those of `label_tokens`, or examples with `batch_size`.
        sites: Names or globs over `compolens.sites(model)`.
        labels: `labels(batch)` gives integer classes `[batch, position]`, with -100 to leave a
            token out, or floats `[batch, position, k]`, with NaN. By default, `batch["tags"]`.
            Padding is always left out. It may also name a column, or be the `Concepts` of the
            examples. A label of a whole example then holds for all its tokens.
        forward: `forward(model, batch)` runs the model, where the default would not.
        validation: Labelled data for the probe alone. By default the probe checks erasers that
            are fitted on four fifths of `data`, which for several sites takes a second pass.
        groups: Examples that are not independent, as in `structural_test`. The probe is scored
            on other groups than it and the erasers saw. A list covers `data`, then `validation`.
        spare_outliers: Leave massive activations out of the fit and untouched, such as that of
            GPT-2's BOS token or SmolLM2's first word.
        batch_size: For data that comes as single examples; 32 by default.
        memory_budget: Bytes in which to keep one layer's activations on the model's device, so
            that no block runs again for a later site. Less is slower, with the same result.
        seed: Fixes which examples the probe holds out.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches.
        progress: Whether to show a bar.

    Examples:
        >>> data = cl.label_tokens(sentences, cl.features.morphology("Number"), tokenizer=model)
        >>> scrubber = cl.fit_scrubber(model, data, sites="blocks.*.hook_resid_post")
    """
    require_integer("seed", seed, minimum=0)
    require_bytes("memory_budget", memory_budget)
    of_concepts = hasattr(labels, "_labels") and not callable(labels)
    if not (labels is None or callable(labels) or isinstance(labels, str) or of_concepts):
        raise TypeError("labels must be a function of a batch, a column's name, or Concepts.")
    processes = ProcessGroup(accelerator, model)
    with fork_rng(seed), processes.fail_together():
        require_order(Identities(groups), source := Batches(data, batch_size))
        batches = list(source)
        held = []
        if validation is not None:
            held = list(Batches(validation, batch_size, name="validation", may_be_batched=True))
    if isinstance(labels, str):
        labels = Column(labels, batches, processes.gather)
    elif of_concepts and (processes.size > 1 or not source.in_order):
        raise ValueError("Concepts need all the examples in their order. Use a column instead.")
    elif of_concepts:
        labels = OfConcepts(labels, host_of(model), [*batches, *held])
    progress, labels = progress and processes.is_main, labels or default_labels
    options = (forward, spare_outliers, memory_budget, seed, progress, processes, groups)
    return FitArguments(batches, held, labels, sites, *options).stacked(model)


@dataclass(frozen=True)
class FitArguments:
    """The data and arguments of a fit, to repeat it on a subnetwork, a checkpoint or one site."""

    batches: Sequence[Any]
    validation: Sequence[Any]
    labels: Labels
    sites: names.Patterns
    forward: Forward | None
    spare_outliers: bool
    memory_budget: float
    seed: int
    progress: bool
    processes: ProcessGroup
    groups: Groups

    def stacked(self, model: Any) -> Scrubber:
        """One scrubber for all the sites."""
        host = host_of(model)
        return self._scrubber(host, self._fits(host, stacked=True), arguments=self)

    def site_by_site(self, model: Any) -> dict[str, Scrubber]:
        """A scrubber for each site alone."""
        host = host_of(model)
        fits = self._fits(host, stacked=False)
        return {site: self._scrubber(host, {site: fits[site]}, arguments=None) for site in fits}

    def _fits(self, host: Host, *, stacked: bool) -> dict[str, "_SiteFit"]:
        self.processes.require_same(
            weights=fingerprint(host) if self.processes.size > 1 else None,
            arguments=(self.sites, self.spare_outliers, self.seed, bool(self.validation)),
        )
        try:
            return self._attempt(host, stacked, self.memory_budget)
        except SkippingFailed:
            warn(
                "This model gives other activations when its earlier blocks are skipped, so the "
                "fit starts again with a whole pass for each site. That is slower, but as exact. "
                "Pass memory_budget=0 to do so from the start."
            )
        return self._attempt(host, stacked, 0)

    def _attempt(self, host: Host, stacked: bool, budget: float) -> dict[str, "_SiteFit"]:
        """Probe erasers that saw none of the probe's examples, and fit the final ones on all."""
        fits = self._chain(host, stacked, budget, fold=0)
        rounds = {site: [fit.figures] for site, fit in fits.items()}
        for fold in range(1, 1 if self.validation else PROBE_FOLDS):
            sites = [probe.pooled(rows) for rows in rounds.values()]
            more = PROBE_FOLDS / fold
            if not any(probe.undecided(row, sites if stacked else [row], more) for row in sites):
                break
            for site, fit in self._chain(host, stacked, budget, fold).items():
                rounds[site].append(fit.figures)
        if self._holds_out(stacked, len(fits)):
            fits = self._chain(host, stacked, budget, fold=None)
        return {
            site: replace(fit, figures=probe.pooled(rounds[site])) for site, fit in fits.items()
        }

    def _holds_out(self, stacked: bool, sites: int) -> bool:
        """Whether the probe's examples cannot join the fit, as a later site's probe needs them."""
        return stacked and sites > 1 and not self.validation

    def _chain(
        self, host: Host, stacked: bool, budget: float, fold: int | None
    ) -> dict[str, "_SiteFit"]:
        """One fit of all the sites, with a probe on this fold, if any."""
        every = [*self.batches, *self.validation]
        read_once = list(Batch.each(host, every))
        passes = Passes(host, read_once, self.sites, self.forward, budget)
        fits: dict[str, _SiteFit] = {}
        with ExitStack() as stack:
            with self.processes.fail_together():
                stack.enter_context(passes.open(self.seed))
            shapes = {
                site: read_once[0].by_example(site, torch.empty(shape, device="meta")).shape
                for site, shape in passes.shapes.items()
            }
            targets = self._targets(host, shapes, fold)
            final = fold is None or (fold == 0 and not self._holds_out(stacked, len(shapes)))
            for site in tqdm(passes.shapes, "Fitting", leave=False, disable=not self.progress):
                pairs = zip(read_once, passes.read(site), strict=True)
                read = (batch.by_example(site, x) for batch, x in pairs)
                fits[site] = _fit_site(site, read, targets[site], self, final)
                if stacked:
                    passes.edit(site, fits[site].erase)
            with self.processes.fail_together(SkippingFailed):
                passes.confirm()
        return fits

    def _targets(
        self, host: Host, shapes: dict[str, torch.Size], fold: int | None
    ) -> dict[str, Targets]:
        """Every site is checked before the first is fitted."""
        built: dict[tuple[bool, int], Targets] = {}
        found: dict[str, Targets] = {}
        for site, shape in shapes.items():
            if len(shape) not in (2, 3, 4):
                raise ValueError(f"{site!r} has shape {list(shape)}, not [batch, position, width].")
            axes = min(len(shape) - 1, 2)
            if (key := (host.on_decoder(site), axes)) not in built:
                if built:
                    raise ValueError(
                        f"{site!r} and {next(iter(found))!r} have different positions, so they "
                        "cannot share labels. Fit one scrubber inside the other's block."
                    )
                options: dict[str, Any] = {"site": site, "positions": shape[1:axes]}
                options |= {"seed": self.seed, "processes": self.processes, "groups": self.groups}
                options["fold"] = None if fold is None else (fold, PROBE_FOLDS)
                built[key] = Targets(host, self.batches, self.validation, self.labels, **options)
            found[site] = targets = built[key]
            with self.processes.fail_together():
                if shape[:axes] != targets.layouts[0]:
                    raise mismatch(site, targets.layouts[0], list(shape[:axes]))
            if 2 * targets.count < (width := math.prod(shape[axes:])):
                raise ValueError(
                    f"{site!r} has {width:,} dimensions, but there are only {targets.count:,} "
                    "labelled tokens. An eraser would only fit their noise. Use several tokens for "
                    "each dimension."
                )
        return found

    def _scrubber(
        self, host: Host, sites: dict[str, "_SiteFit"], arguments: "FitArguments | None"
    ) -> Scrubber:
        figures, rows = [site.figures for site in sites.values()], []
        for site in sites.values():
            exact = site.checks["covariance_left"] <= _COVARIANCE_LEFT
            row = site.checks | {name: site.figures[name] for name in probe.MEASURES}
            row["decodable"] = probe.decodable(site.figures)
            rows.append(row | {"verified": exact and probe.erased(site.figures, figures)})
        if failed := [row["site"] for row in rows if not row["verified"]]:
            warn(NOT_VERIFIED.format(names.brief(failed, 3)))
        if not self.spare_outliers and (far := [n for n, s in sites.items() if s.outlier]):
            warn(
                f"At {names.brief(far, 3)}, a token, such as the BOS or a first word, is up to "
                f"{max(sites[name].outlier for name in far):.0f} times as large as any ordinary "
                "one. The eraser and its controls would distort it, and harm the model for that "
                "reason alone. Leave out spare_outliers=False."
            )
        targets = next(iter(sites.values())).targets
        record = {
            "operation": "erasure",
            "names": targets.names,
            "settings": {"seed": self.seed, "validation": bool(self.validation)}
            | {"spare_outliers": self.spare_outliers, "sites": list(sites)}
            | described(host),
            "fingerprint": fingerprint(host),
            "checks": rows,
        }
        fits = {name: site.fit for name, site in sites.items()}
        labels = {"label_mean": targets.mean, "label_covariance": targets.covariance}
        scrubber = Scrubber._from_fits(record, fits, labels)
        scrubber._arguments, scrubber._fitted_state = arguments, live_state(host)
        scrubber._device, scrubber._labelled = host.device, targets.labelled
        return scrubber


@dataclass(frozen=True)
class _SiteFit:
    fit: Fit
    checks: dict[str, Any]
    figures: probe.Figures
    targets: Targets
    outlier: float

    def erase(self, activation: Activation) -> Activation:
        return self.fit.subspace.like(activation).set(activation)


def _read_site(
    site: str, activations: Iterator[Activation], targets: Targets, arguments: FitArguments
) -> tuple[Fitter, list[Tensor], list[Tensor], NormScreen]:
    """The statistics, the probe's tokens, the sampled ones, and the norms."""
    fitter, screen = None, NormScreen(spare=arguments.spare_outliers)
    held, sample = list[Sequence[Tensor]](), list[Sequence[Tensor]]()
    tokens_of = targets.fitted, targets.probed, targets.sampled, targets.left_out
    for x, layout, fitted, probed, sampled, left_out in zip(
        activations, targets.layouts, *tokens_of, strict=True
    ):
        if x.shape[: len(layout)] != layout:
            raise mismatch(site, layout, list(x.shape[: len(layout)]))
        shape, x = tuple(x.shape[len(layout) :]), x.reshape(layout.numel(), -1)
        fitter = fitter or Fitter(shape, targets.covariance.diagonal().sqrt(), x)
        if x.shape[1] != fitter.x_dim:
            raise ValueError(f"{site!r} differs in width between batches. Choose another site.")
        fitted, probed, sampled = to_device((fitted, probed, sampled), x.device)
        for kept, own in ((held, probed), (sample, sampled)):
            kept.append((x[own.places], targets.columns(own.values), own.examples))
        in_fit = torch.cat([fitted.places, probed.places[: 0 if arguments.validation else None]])
        norms = norms_of(x)
        screen.note(norms[in_fit], norms[left_out.to(x.device)])
        for tokens in screen.passed((x[fitted.places], targets.columns(fitted.values))):
            fitter.add(*tokens)
    assert fitter is not None
    return fitter, _joined(held), _joined(sample), screen


def _joined(rows: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*rows, strict=True)]


def _fit_site(
    site: str,
    activations: Iterator[Activation],
    targets: Targets,
    arguments: FitArguments,
    final: bool,
) -> _SiteFit:
    """Probe an eraser that lacks the probe's tokens. The `final` one then gets them too."""
    with (processes := arguments.processes).fail_together(SkippingFailed):
        fitter, held, sample, screen = _read_site(site, activations, targets, arguments)
    outliers, waiting = screen.finish(processes)
    limit, spared = outliers.limit if arguments.spare_outliers else math.inf, [held[1][:0]]
    for tokens in waiting:
        ordinary, massive = divided(tokens, limit)
        fitter.add(*ordinary)
        spared.append(massive[1])
    if processes.size > 1:
        fitter.pool(processes)
        gathered = _joined(processes.gather([*held, torch.cat(spared)]))
        *held, of_all = to_device(gathered, fitter.n.device)
        spared = [of_all]
    (x, labels, examples), massive = divided(tuple(held), limit)
    spared += [] if arguments.validation else [massive[1]]
    if not (
        fitter.mean_x.isfinite().all() and held[0].isfinite().all() and outliers.ratio < math.inf
    ):
        raise ValueError(f"The activations at {site!r} are NaN or infinite at labelled tokens.")
    reach = outliers.reach if arguments.spare_outliers and outliers.reach < math.inf else None
    trial = replace(fitter.subspace(), reach=reach).like(x)
    after = trial.set(x.view(-1, *trial.shape)).flatten(1).to(trial.mean)
    figures = probe.compare(
        x.to(after), after, targets.truth(labels), examples, classes=targets.classes
    )
    if final and not arguments.validation:
        fitter.add(x, labels)
    fit, left = fitter.finish()
    row = {"site": site, "rank": fit.subspace.rank, "tokens": fit.tokens, "covariance_left": left}
    fit = replace(fit, subspace=replace(fit.subspace, reach=reach))
    if final:
        *sample, order = _joined(processes.gather([part.cpu() for part in sample]))
        ordinary, _ = divided(tuple(part[order.argsort()] for part in sample), limit)
        fit = replace(fit, own_directions=own_directions(fit, *ordinary))
    if count := sum(map(len, spared)):
        fit = replace(fit, labels=targets.statistics_without(torch.cat(spared)))
    row |= {"spared": count} if arguments.spare_outliers else {}
    return _SiteFit(fit, row, figures, targets, outliers.ratio)
