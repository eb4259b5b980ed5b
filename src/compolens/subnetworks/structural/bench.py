"""The order of a structural test's steps, for learned masks and for ranked units."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from compolens.batch.answers import has_answers
from compolens.batch.batch import Batch
from compolens.batch.twins import has_counterfactual
from compolens.core.checks import warn
from compolens.core.data.batches import as_tensor
from compolens.core.data.prompts import digest_with_regions
from compolens.core.data.stream import Batches
from compolens.core.results.checkpoints import Checkpoint
from compolens.core.runtime.seeds import fork_rng
from compolens.hosts.adapters.base import Host
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import run_identity
from compolens.run.head_means import ablation_of
from compolens.run.ready import with_options
from compolens.run.runner import Ablation, Run, Runner
from compolens.run.scorer import Scorer
from compolens.run.scores.metric import Metric
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.fused_gelu import fused_gelu
from compolens.run.shortcuts.prefix import PrefixCache
from compolens.stats.verdicts import INCONCLUSIVE, Finding
from compolens.subnetworks.plots import EMPTIED
from compolens.subnetworks.selection.features import hashes_of
from compolens.subnetworks.selection.patching import taps_of
from compolens.subnetworks.selection.units import Selection, counts_of
from compolens.subnetworks.structural.attribution import Attribution
from compolens.subnetworks.structural.checks.constant_answers import AnswerCheck, check_answers
from compolens.subnetworks.structural.checks.one_circuit import one_circuit, only_relayed
from compolens.subnetworks.structural.checks.readout import only_voiced
from compolens.subnetworks.structural.checks.sham import Sham, objection
from compolens.subnetworks.structural.experiment import Experiment, Plan
from compolens.subnetworks.structural.learned import LearnedMasks
from compolens.subnetworks.structural.progress import Progress
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.structural.states import MaskedWeights, PatchedUnits
from compolens.subnetworks.structural.verdict import Criteria, withdrawn
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training.job import Job
from compolens.subnetworks.training.loop import require_reached
from compolens.units.positions import restored_positions


@dataclass
class Outcome:
    """All that was measured. `shams` is `None` for learned masks."""

    experiment: Experiment
    ablation: str
    check: AnswerCheck = field(default_factory=AnswerCheck)
    shams: dict[str, Any] | None = None
    objections: dict[str, Any] = field(default_factory=dict)

    def result(
        self, settings: dict[str, Any], left_out: dict[str, Finding], seen: dict[str, int]
    ) -> StructuralTest:
        """The verdict, with the subroutines `left_out` and the counts of `seen` test examples."""
        experiment, (obstacle, caveat), shams = self.experiment, self.check, self.shams
        evidence = experiment.evidence()
        finding = partial(evidence.finding, ablation=self.ablation, ranked=shams is not None)
        findings = {
            name: Finding(INCONCLUSIVE, obstacle)
            if obstacle
            else withdrawn(
                finding(name), self.objections.get(name) or objection(name, (shams or {}).get(name))
            )
            for name in evidence.baselines
        }
        result = StructuralTest._build(
            {
                "settings": settings,
                "findings": findings | left_out,
                "left_out": list(left_out),
                "caveats": [caveat] if caveat else [],
                "tested_on": {name: str(own) for name, own in evidence.groupings.items()},
                "seen": seen,
                "scores": evidence.rows(),
                "runs": experiment.runs(),
                "overlap": experiment.overlaps(),
                "search": experiment.search,
            }
            | ({"sham": shams} if shams and not obstacle else {})
        )
        result.subnetworks = {name: experiment.found.get(name, []) for name in findings}
        return result


@dataclass
class Bench:
    """The model and its held-out data, on which subnetworks are put to the test.

    Attributes:
        obstacle: One that the data shows, before anything has run.
        cache: The activations before the first masked weight, for training and for scoring.
    """

    host: Host
    selection: Selection
    metric: Metric
    validation: Scorer
    test: Scorer
    criteria: Criteria
    budget: Budget
    match_magnitude: bool
    obstacle: str | None

    def __post_init__(self) -> None:
        self.cache = PrefixCache(self.host, self.budget)
        self._cached = lambda: self.cache.around(self.selection.owners())
        self._alive = Subnetwork(alive := self.selection.alive())
        if self.selection.granularity == "edge":
            self._alive = Subnetwork._of(alive, "edge", self.selection.units)

    def learn(self, jobs: Mapping[str, Job], plan: Plan, *, retry: bool) -> Outcome:
        """Train masks. That takes long, so the baselines come first, and warn if they are poor."""
        job, weights = next(iter(jobs.values())), self.selection.weights
        if job.masks_weights:
            states = MaskedWeights(self.host.model, self._alive, self._cached)
            outcome = self._outcome(states, ablation_of(self.host, weights))
        else:
            positions = restored_positions(job.positions)
            runner = self._runner(job.ablation, job.loss, job.mean_data, positions)
            outcome = self._outcome(
                PatchedUnits(runner, self._alive, self._margin(), Progress()), job.ablation
            )
        experiment, masks = outcome.experiment, LearnedMasks(jobs)
        if obstacle := self._check(outcome):
            if plan.stop_early:
                return outcome
            advice = "The masks are trained all the same; stop_early=True skips them."
            warn(f"The verdict will be inconclusive. {obstacle} {advice}")
        for name in tqdm(jobs, "Structural test", disable=not plan.progress, leave=False):
            experiment.add_learned(name, masks.find, plan.candidates, plan.seeds, retry=retry)
            experiment.measure()
        require_reached([name for name in weights if name not in masks.reached])
        return self._past_the_readout(outcome)

    def rank(
        self,
        train: Mapping[str, Batches],
        ablation: Ablation | None,
        plan: Plan,
        checkpoint: Path | None,
        edges: Runner | None,
    ) -> Outcome:
        """Rank units, and score all states in one go over the test data."""
        ablation = ablation or self._default_ablation()
        positions = restored_positions(plan.candidates[0][1].positions)
        runner = edges or self._runner(ablation, self.metric.values, train.values(), positions)
        with self.test.processes.fail_together():
            saved = self._checkpoint(checkpoint, runner, train, plan) if checkpoint else None
            done = Progress(saved)
        with done.kept():
            return self._ranked(runner, train, plan, done)

    def _ranked(
        self, runner: Runner, train: Mapping[str, Batches], plan: Plan, done: Progress
    ) -> Outcome:
        host, test, metric = self.host, self.test, self.metric.values
        ablation = runner.ablation
        outcome = self._outcome(PatchedUnits(runner, self._alive, self._margin(), done), ablation)
        experiment, outcome.shams = outcome.experiment, {}
        if plan.stop_early and self._check(outcome):
            return outcome
        attribution = Attribution(host, self.selection, {"ablation": ablation} | described(host))
        attribution.measure(runner, metric, train, test, plan, done)
        if self.selection.granularity == "feature":  # most never fire, and would be no control
            experiment.pool = attribution.with_any_effect()
        experiment.add_ranked(attribution.find, plan.candidates, plan.seeds)
        shams = {name: Sham.of(name, attribution, experiment.chosen[name]) for name in train}
        scores = iter(
            experiment.measure([s for sham in shams.values() if sham for s in sham.states])
        )
        criteria = self.criteria.for_gaps() if experiment.gaps else self.criteria
        pooled = any(test.processes.gather(test.pooled))  # a batch's mean hides its halves
        for name, sham in shams.items():
            found = sham and sham.record(
                experiment.gaps or experiment.scores,
                [next(scores), next(scores)],
                criteria,
                test.grouping(name),
            )
            outcome.shams[name] = None if pooled else found
        if not plan.stop_early:
            self._check(outcome)
        if not outcome.check.obstacle:
            outcome.objections = one_circuit(
                host, test, self.selection, attribution, experiment, criteria.margin
            )
        return self._past_the_readout(outcome)

    def _past_the_readout(self, outcome: Outcome) -> Outcome:
        if not outcome.check.obstacle:
            found = {name: seeds[0] for name, seeds in outcome.experiment.found.items()}
            baselines = outcome.experiment.evidence().baselines
            if outcome.shams and (relayed := only_relayed(found)):
                outcome.objections = dict.fromkeys(found, relayed)
            outcome.objections |= {
                name: f"{why}. So this may be one ability, cut in two by its answers"
                for name, why in only_voiced(self.host, self.test, found, baselines).items()
            }
        return outcome

    def _margin(self) -> Run | None:
        """What shows how far patching moves an example, of which an accuracy shows only flips."""
        metric, batches = self.metric, itertools.chain(*self.test.batches.values())
        runs_plainly = with_options(metric.values) and all(map(has_answers, batches))
        return metric.margin or (metric.values if runs_plainly else None)

    def _outcome(self, states: Any, ablation: str) -> Outcome:
        magnitudes_from = self.host.model if self.match_magnitude else None
        experiment = Experiment(states, self.validation, self.test, self.criteria, magnitudes_from)
        return Outcome(experiment, ablation)

    def _runner(
        self, ablation: Ablation, run: Any, mean_data: Any, positions: Any = None
    ) -> Runner:
        host, units = self.host, self.selection.units
        taps, counts = taps_of(host, units), counts_of(units)
        runner = Runner(host, taps, counts, ablation, positions, self.budget)
        with runner.open():
            runner.take_means(run, itertools.chain(*mean_data), self.test.processes)
        return runner

    def _checkpoint(
        self, folder: Path, runner: Runner, train: Mapping[str, Batches], plan: Plan
    ) -> Checkpoint:
        """Each process has its own, since it remembers what its own batches gave."""
        host, processes, metric = self.host, self.test.processes, self.metric.values
        every_other = {g: torch.arange(n, device="cpu") % 2 == 0 for g, n in runner.counts.items()}
        with fork_rng(0), torch.no_grad(), runner.open():  # a loader may draw random numbers
            sets: list[Any] = [
                *train.values(),
                *self.validation.batches.values(),
                *self.test.batches.values(),
            ]
            data = [
                reduce(lambda seen, batch: digest_with_regions(batch, seen), batches, "")
                for batches in sets
            ]
            values = [
                as_tensor(found).double()
                for function, batches in ((metric, sets[0]), (self.test.score, sets[-1]))
                for batch in itertools.islice(batches, 1)
                for found in runner.each(function, Batch(host, batch), [{}, every_other])
            ]
        run = run_identity(host) | {"data": data, "processes": processes.size}
        run |= {"ablation": runner.ablation, **dataclasses.asdict(plan.candidates[0][1])}
        run |= hashes_of(self.selection.units)
        losses = [float(part.mean()) for part in values]
        return Checkpoint(folder / f"ranked-{processes.rank}", "RankedCheckpoint", run, losses)

    def _check(self, outcome: Outcome) -> str | None:
        """Why no subnetwork could lead to a verdict, if none could."""
        outcome.experiment.measure()
        evidence = outcome.experiment.evidence()
        outcome.check = AnswerCheck(evidence.obstacle(EMPTIED[outcome.ablation]) or self.obstacle)
        if not outcome.check.obstacle:
            # Its passes differ only in their output, so all before that runs once.
            with self.cache.around([]), self.cache.recording(), fused_gelu(self.host):
                outcome.check = check_answers(self.host, self.test, evidence.baselines)
            self.cache.clear()
        return outcome.check.obstacle

    def _default_ablation(self) -> Ablation:
        given = {name: has_counterfactual(parts[0]) for name, parts in self.test.batches.items()}
        if len(set(given.values())) > 1:
            raise ValueError(
                f"The data of {max(given, key=given.__getitem__)!r} has counterfactuals, but that "
                f"of {min(given, key=given.__getitem__)!r} has none. Give all subroutines some, "
                "or pass ablation='mean'."
            )
        return "counterfactual" if all(given.values()) else "mean"
