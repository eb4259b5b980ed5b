"""The runs of a causal test: each eraser, its controls and its swaps, and their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
from tqdm.auto import tqdm

from compolens.core.checks import require_integer
from compolens.core.data.groups import Grouping, Groups, groups_by_set
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.core.runtime.seeds import derive, fork_rng
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.sites.blocks import from_first_block_with
from compolens.run.ready import called, with_options
from compolens.run.scorer import Score, Scorer, Scores
from compolens.run.scores.metric import accuracy_of
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.logits import run_for_hooks
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.stats.estimate import Sample, known
from compolens.stats.verdicts import INCONCLUSIVE, Baseline, Finding, what_would_settle
from compolens.syntax.causal import verdict, verification
from compolens.syntax.causal.correlates import Correlates
from compolens.syntax.causal.distance import Distance
from compolens.syntax.causal.labelled import LabelledSplit, Unlabelled
from compolens.syntax.causal.result import CausalTest
from compolens.syntax.causal.swap import Donor, Source, Swap, donors_from
from compolens.syntax.erasers.fit import FitArguments
from compolens.syntax.erasers.scrubber import Scrubber
from compolens.syntax.erasers.targets import default_labels


class _Eraser(NamedTuple):
    """A scrubber for the model as it is now, or a `borrowed` one that was fitted on another."""

    feature: str
    site: str
    scrubber: Scrubber
    fit: FitArguments | None
    borrowed: bool


class _Edited(NamedTuple):
    """By split, the scores under one edit and how far it moved the activations."""

    scores: Scores
    moved: dict[str, float]


class _Runs(NamedTuple):
    """One eraser's runs, and what the checks of a verdict need for more of them."""

    by_condition: dict[str, list[_Edited]]
    on_split: Callable[..., Float[np.ndarray, " example"]]
    donors: list[Donor]
    everywhere: bool  # whether all tokens were swapped, for lack of labels


@dataclass
class Experiment:
    """Collects the rows of the tables, model by model. Its fields are those of `causal_test`."""

    data: Mapping[str, Any]
    scrubbers: Mapping[str, Scrubber]
    score: Score
    groups: Groups | Mapping[str, Groups]
    chance: float | None
    margin: float
    controls: int
    batch_size: int | None
    seed: int
    accelerator: Any
    progress: bool

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick the fields out of all the arguments of a call."""
        own = {field.name: arguments[field.name] for field in fields(cls)}
        own["score"] = accuracy_of(arguments["metric"], own["score"], "exact_match")
        if isinstance(own["scrubbers"], Scrubber):
            own["scrubbers"] = {"feature": own["scrubbers"]}
        return cls(**own)

    def __post_init__(self) -> None:
        data, named, margin, chance = self.data, self.scrubbers, self.margin, self.chance
        if not _is_named(data) or any(key in data for key in ("input_ids", "sentence_good")):
            raise TypeError("data must name its splits: {'test': batches, 'generalization': ...}.")
        if not _is_named(named) or not all(isinstance(s, Scrubber) for s in named.values()):
            raise TypeError("scrubbers must be {feature name: Scrubber}, from fit_scrubber.")
        if not 0 < margin < 1 or not 0 <= (chance or 0) < 1:
            raise ValueError(f"margin and chance lie between 0 and 1, not {margin} and {chance}.")
        require_integer("controls", self.controls, minimum=1)
        require_integer("seed", self.seed, minimum=0)
        self._processes = ProcessGroup(self.accelerator)
        with fork_rng(self.seed), self._processes.fail_together():
            given = {k: Batches(v, self.batch_size, name=f"data[{k!r}]") for k, v in data.items()}
            self.groups = groups_by_set(self.groups, given)
            self.data = {split: list(batches) for split, batches in given.items()}
        if chance is None and (known := with_options(self.score)):
            self.chance = known.chance
        self.progress = self.progress and self._processes.is_main
        self._open: dict[str, Any] = {}
        self._tables: dict[str, list[dict[str, Any]]] = {"scores": [], "findings": [], "checks": []}

    def require_fit_data(self, caller: str) -> None:
        """Refuse scrubbers that cannot be fitted again."""
        if any(scrubber._arguments is None for scrubber in self.scrubbers.values()):
            raise ValueError(
                f"{caller} fits each scrubber again, but one that was loaded or copied has no "
                "data. Pass the scrubbers as fit_scrubber returns them."
            )

    def run(self, model: Any, subnetwork: Any, at: dict[str, Any], by_site: bool = False) -> None:
        """Add the rows of one model and its subnetwork. `at` has their further columns."""
        if subnetwork is not None and not hasattr(subnetwork, "only"):
            raise TypeError(f"subnetwork must be a Subnetwork, not a {type(subnetwork).__name__}.")
        host = host_of(model)
        self._open |= described(host)
        blocks: dict[str, Any] = {"whole": nullcontext()}
        if subnetwork:
            blocks["subnetwork"] = subnetwork.only(model)
        sites = [site for scrubber in self.scrubbers.values() for site in scrubber.sites]
        changed = from_first_block_with(host, map(host.sites().get, sites))
        prefix = PrefixCache(host, Budget.of(1))
        skipping = partial(prefix.around, changed)
        with frozen(host, self.seed) as reseed:
            scorer = Scorer(
                host, self.score, self.data, reseed, self._processes, groups=self.groups
            )
            for state, block in blocks.items():
                with block:
                    with prefix.recording(), skipping():
                        intact = {split: scorer(only=split)[split] for split in self.data}
                    listed: list[dict[str, Any]] = []
                    for eraser in tqdm(
                        self._fitted(host, by_site, refit="step" in at),
                        "Erasing in the " + ("whole model" if state == "whole" else state),
                        sum(len(s.sites) if by_site else 1 for s in self.scrubbers.values()),
                        leave=False,
                        disable=not self.progress,
                    ):
                        key = at | ({"site": eraser.site} if by_site else {}) | {"model": state}
                        edited = self._edited(host, scorer, eraser, skipping)
                        for split in self.data:
                            own = intact[split], scorer.grouping(split)
                            self._add(host, key, eraser, split, *own, edited, key not in listed)
                        listed.append(key)
                        named = key | {"feature": eraser.feature}
                        checks = [named | row for row in eraser.scrubber._checks]
                        self._tables["checks"] += checks
                prefix.clear()

    def result(self, along: str | None) -> CausalTest:
        """All rows so far. `along` is the column of a sweep."""
        settings = {"along": along, "chance": self.chance, "margin": self.margin}
        settings |= {"controls": self.controls, "seed": self.seed, "batch_size": self.batch_size}
        return CausalTest._build(self._tables | {"settings": settings | self._open})

    def _fitted(self, host: Host, by_site: bool, refit: bool) -> Iterator[_Eraser]:
        """Each feature's scrubbers for the model as it is now."""
        for feature, given in self.scrubbers.items():
            own = all(self._processes.gather(given._was_fitted_on(host))) and not refit
            fit = given._arguments and replace(given._arguments, progress=self.progress)
            if fit and (by_site or not own) and fit.processes.size > self._processes.size:
                raise ValueError(
                    f"The scrubber for {feature!r} must be fitted again, and its data is spread "
                    "over processes. Make this call in all of them, with accelerator=."
                )
            if by_site:
                found = fit.site_by_site(host.model)
            else:
                found = {"": given if own or fit is None else fit.stacked(host.model)}
            for site, scrubber in found.items():
                yield _Eraser(feature, site, scrubber, fit, borrowed=not (own or fit))

    def _edited(
        self,
        host: Host,
        scorer: Scorer,
        eraser: _Eraser,
        skipping: Callable[[], AbstractContextManager[None]],
    ) -> _Runs:
        """The runs of each condition. Mean ablation stands for chance, if that is unknown."""
        model, scrubber = host.model, eraser.scrubber
        distance = Distance(host, scrubber._fits, self._processes)

        def under(edit: AbstractContextManager[None], run: Any = called) -> _Edited:
            found = _Edited({}, {})
            with skipping(), distance.around(edit):
                for split in self.data:
                    (found.scores[split],) = scorer.several(split, lambda *call: [run(*call)])
                    found.moved[split] = distance.take()
            return found

        seeds = [derive(self.seed, "control", index) for index in range(self.controls)]
        edited = {"erased": [under(scrubber.applied(model))]}
        edited["random"] = [under(scrubber._control(s, host.device).applied(model)) for s in seeds]
        source = self._other_examples(host, eraser)
        donors = donors_from(host, scrubber._subspaces, source, self.seed)
        subspaces = {site: fit.swapped for site, fit in scrubber._fits.items()}
        swap = Swap(host, subspaces, donors, self.seed)
        edited["swapped"] = [under(swap.applied(), swap.scored)]
        if self.chance is None:
            edited["mean-ablated"] = [under(scrubber.mean_ablation().applied(model))]

        def on_split(split: str, edit: AbstractContextManager[None], run: Any = called) -> Any:
            with skipping(), edit:
                return scorer.several(split, lambda *call: [run(*call)])[0]

        return _Runs(edited, on_split, donors, not source.labelled)

    def _other_examples(self, host: Host, eraser: _Eraser) -> Source:
        """Those of the fit, since the feature need not vary within a split."""
        if (fit := eraser.fit) is None:
            batches = [batch for split in self.data.values() for batch in split]
            tagged = self._labelled(host, eraser, batches)
            with suppress(Unlabelled):
                masks = tagged.read(lambda _: None, for_probe=False).labelled
                return Source(batches, masks, run_for_hooks(host, None), self._processes)
            return Source(batches, (), partial(called, self.score), self._processes)
        processes = fit.processes if self._processes.size > 1 else SINGLE_PROCESS
        run = run_for_hooks(host, fit.forward)
        return Source(fit.batches, eraser.scrubber._labelled, run, processes)

    def _labelled(self, host: Host, eraser: _Eraser, batches: Sequence[Any]) -> LabelledSplit:
        fit = eraser.fit
        reading = (fit.labels, fit.forward) if fit else (default_labels, None)
        return LabelledSplit(host, eraser.scrubber, batches, *reading, self.seed, self._processes)

    def _add(
        self,
        host: Host,
        key: dict[str, Any],
        eraser: _Eraser,
        split: str,
        intact: Float[np.ndarray, " example"],
        grouping: Grouping,
        edited: _Runs,
        first: bool,
    ) -> None:
        scores = {"intact": Sample(intact[None], groups=grouping.groups).mean()}
        moved, sizes = {"intact": 0.0}, {"examples": len(intact), "groups": grouping.count}
        for condition, runs in edited.by_condition.items():
            seeds = "controls" if condition == "random" else None
            rows = np.stack([run.scores[split] for run in runs])
            scores[condition] = Sample(rows, seeds=seeds, groups=grouping.groups).mean()
            moved[condition] = fmean(run.moved[split] for run in runs)
        for condition in scores if first else edited.by_condition:
            row = key | {"feature": None if condition == "intact" else eraser.feature}
            row |= {"condition": condition, "split": split, **scores[condition].as_score()}
            self._tables["scores"].append(row | sizes | {"moved": moved[condition]})
        chance = scores["mean-ablated"] if self.chance is None else known(self.chance)
        baseline = Baseline(scores["intact"], chance, self.margin, grouping.distinct)
        labelled = self._labelled(host, eraser, self.data[split])
        erased, control, swapped = (scores[name] for name in ("erased", "random", "swapped"))
        doubt = partial(verification.doubt, labelled)
        finding = verdict.judge(baseline, erased, control, swapped, doubt, borrowed=eraser.borrowed)
        if finding.verdict == verdict.RELIES:
            under = partial(edited.on_split, split)
            correlates = Correlates(labelled, under, edited.donors, grouping.groups)
            if reason := correlates.doubt(baseline, swapped):
                finding = Finding(INCONCLUSIVE, f"erasing and swapping it both hurt, but {reason}")
            elif edited.everywhere:
                finding = finding._replace(reason=f"{finding.reason}. {verdict.ANY_TOKEN}")
        if finding.reason.endswith(verdict.OPEN):
            scored = (baseline, erased, control, swapped)
            settle = what_would_settle(grouping, partial(verdict.is_open, *scored))
            finding = finding._replace(reason=f"{finding.reason}. {settle}")
        row = key | {"feature": eraser.feature, "split": split, "verdict": finding.verdict}
        effect = control - erased
        row |= {"effect": effect.value, "low": effect.lower(), "high": effect.upper()}
        self._tables["findings"].append(row | {"reason": finding.reason})


def _is_named(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(k, str) for k in value)
