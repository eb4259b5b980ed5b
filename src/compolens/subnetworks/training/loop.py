"""The loop that trains a mask."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.core import names
from compolens.core.data.batches import count_examples, leaves
from compolens.core.data.groups import Identities, as_numbers
from compolens.core.data.prompts import digest_with_regions
from compolens.core.results.checkpoints import Checkpoint
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import difference, fingerprint, run_identity
from compolens.run.head_means import ablation_of
from compolens.run.ready import about
from compolens.run.shortcuts.block import taking_shortcuts
from compolens.subnetworks.selection.idle import PATIENCE
from compolens.subnetworks.selection.units import Selection, select
from compolens.subnetworks.sets.own_ablation import OwnAblation
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.subnetworks.training import memory, schedule
from compolens.subnetworks.training.backward.gradient_checkpointing import checkpointing
from compolens.subnetworks.training.checkpoint import State
from compolens.subnetworks.training.gates import EXCLUDED, Gate, ScoreState, Step
from compolens.subnetworks.training.job import Job, mean_loss, scalar_loss
from compolens.subnetworks.training.masks.soft_masks import SoftMasks
from compolens.subnetworks.training.masks.unit_gates import UnitGates
from compolens.subnetworks.training.masks.unit_masks import UnitMasks
from compolens.subnetworks.training.pruning import Kept, Scores, keep_best, keep_largest
from compolens.subnetworks.training.replayed import ReplayedPasses, Shapes, Soft
from compolens.subnetworks.training.restoring import Restoring
from compolens.subnetworks.training.schedule import DensityEstimator, Round
from compolens.subnetworks.training.settings import Settings
from compolens.units.gating import Gating, Transforms, changing

_REPORT_EVERY = 10  # steps between reads of the loss, each of which waits for the device


class Training:
    """One search for a mask, with one choice of settings.

    Attributes:
        selection: The weights and their units.
        state: The scores, masks and history so far.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
        with job.processes.fail_together():
            edges = job.matching and job.matching.edges()
            self.selection = edges or select(job.host, settings.weights, settings.granularity)
            _require_no_means(job, self.selection)
            self._room = memory.spare_room(
                self.selection,
                settings,
                job.memory_budget,
                accumulate=job.accumulate,
                validates=job.validation is not None,
            )
        self.state = State()
        self._job, self._settings = job, settings
        self._fingerprint = fingerprint(job.host)
        self._open = described(job.host)
        job.processes.require_same(settings=(settings, job.accumulate), weights=self._fingerprint)
        self._pass = job.steps_in_a_pass()
        self._checkpoint: Checkpoint | None = None
        self._seen = ""  # a hash of this process's batches
        self._pending: list[tuple[Tensor, Any]] = []
        steps = settings.steps // len(schedule.rounds(settings))
        self._shapes = Shapes.of(job, steps) if self._room.gradients else None
        self._restoring = Restoring(job, settings, self.selection, steps, self._pass)
        self._unread: list[Any] = []
        self._examples: set[int] = set()  # their hashes, so that a path test can leave them out

    def run(self) -> list[Subnetwork]:
        """A subnetwork per target density in the user's order, or one if there is no target."""
        job, settings = self._job, self._settings
        if not settings.trains:
            self.state.reached.update(self.selection.weights)  # no weight needs a gradient
            sizes = self.selection.magnitudes() if self.selection.units else None
            return [
                self._result(keep_largest(self.selection, density), sizes, density, 0)
                for density in settings.densities
            ]
        rounds = schedule.rounds(settings)
        with (
            torch.inference_mode(False),
            torch.enable_grad(),  # TransformerLens notebooks often switch gradients off for good
            frozen(job.host, settings.seed) as self._reseed,
            job.cache.around(self.selection.owners()),
        ):
            batches = self._resume(self._batches())
            hidden, done = job.label is None, len(self.state.history)
            with tqdm(
                desc=job.label, total=settings.steps, initial=done, disable=hidden, leave=False
            ) as self._bar:
                for round_ in rounds[len(self.state.finished) :]:
                    self._train(round_, batches)
        scores: dict[int, Any] = self.state.final_scores
        if job.matching:
            scores = dict.fromkeys(scores, job.matching.order(self.state.finished))
        found = {
            round_.density: self._result(kept, scores.get(index), round_.density, round_.stop)
            for index, (round_, kept) in enumerate(zip(rounds, self.state.finished, strict=True))
        }
        return [found[density] for density in settings.densities] or [found[None]]

    def _batches(self) -> Iterator[list[Any]]:
        """This process's batches for each step. At the end of a pass it may have none."""
        job = self._job
        batches = job.batches.steps(
            self._settings.seed, job.accumulate, self._pass * (job.processes.size > 1)
        )
        for step in itertools.count():
            self._reseed("batch", step)
            own = next(batches)
            self._restoring.note(step, own)
            if self.selection.units and not job.matching and step < (self._pass or math.inf):
                self._unread += own
            yield own

    def _resume(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Take up a checkpoint's state, and return the batches from where it stopped."""
        if self._job.checkpoint is None:
            return batches
        job, processes, first = self._job, self._job.processes, next(batches)
        self._reseed("validation")
        validation = reduce(
            lambda seen, batch: digest_with_regions(batch, seen), job.validation or (), ""
        )
        run = dataclasses.asdict(self._settings) | run_identity(job.host)
        run |= {"ablation": job.ablation, "accumulate": job.accumulate}
        run |= {} if job.positions is None else {"positions": job.positions}
        run["validation"] = processes.gather(validation)
        losses = self._losses_on(first)
        self._checkpoint = Checkpoint(self._job.checkpoint, "Checkpoint", run, losses)
        with processes.fail_together():
            if found := self._checkpoint.load():
                self.state = State.unpacked(*found)
                if (known := found[0].get("fingerprint")) and difference(known, job.host):
                    raise self._checkpoint.mismatch("the model's parameters")
        processes.require_same(checkpoints=len(self.state.history))
        batches = itertools.chain([first], batches)
        for batch in itertools.islice(batches, len(self.state.history)):
            self._seen = digest_with_regions(batch, self._seen)
            self._read_examples()
            for part in batch if self._shapes else ():  # the same batches must get graphs as before
                self._shapes.fitted(part)  # type: ignore[union-attr]
        if processes.gather(self._seen) != self.state.data.split(" ") and self.state.history:
            raise self._checkpoint.mismatch("the data, its order or the number of processes")
        devices = self.selection.devices()
        self.state.learned = {
            group: ScoreState(*(part.to(devices[group], copy=True) for part in learned))
            for group, learned in self.state.learned.items()
        }
        return batches

    def _losses_on(self, batches: list[Any]) -> list[float]:
        """The loss of the whole model, which may be 0 by design, and under two fixed soft masks."""
        job, weights, losses = self._job, self.selection.weights.values(), []
        for mask in (None, _damped_in_turn, partial(torch.mul, other=0.1)):
            self._reseed("batch", 0)
            transforms: Transforms = {
                w: Gating(0, partial(mask, w.parameter.new_ones(len(w.parameter))))
                if w.kind
                else mask
                for w in weights
                if mask
            }
            with changing(job.host, transforms):
                losses.append(mean_loss(job.host, job.loss, batches, job.processes, checked=False))
        return losses

    def _train(self, round_: Round, batches: Iterator[Any]) -> None:
        settings, state = self._settings, self.state
        fresh = not state.learned
        if fresh:
            within = state.finished[-1] if state.finished else None
            if matching := self._job.matching:
                state.learned = matching.initial_scores(settings, round_.density, within)
            else:
                state.learned = schedule.initial_scores(self.selection, settings, within)
            self._require_density_left(round_)
        estimator = DensityEstimator(self.selection, state.learned, round_.density or 1)
        gate = round_.gate(len(state.history), settings)
        if fresh:
            state.initial_gate = float(estimator.soft(gate.sharpness))
        soft, job = self._gates(gate)
        replayed = ReplayedPasses(job, soft, self._shapes)
        weights = self.selection.weights.values()
        shortcuts = taking_shortcuts(job.host, weights, own_loss=about(job.loss) is None)
        with (
            soft.applied(job.host),
            shortcuts,
            nullcontext() if job.matching else checkpointing(job.host),
        ):
            state.means = soft.means if isinstance(soft, UnitGates) else {}
            for step in range(len(state.history), round_.stop):
                batch = next(batches)
                last, loss = self._losses(job, batch, soft, replayed, step)
                next_gate = round_.gate(step + 1, settings)
                number, penalty = step + 1 - round_.start, settings.penalty / self.selection.size
                update = Step(number, gate, next_gate, settings.learning_rate, penalty)
                if round_.density:
                    goal = round_.goal(step + 1, state.initial_gate)
                    update = update._replace(shift=estimator.shift(goal, update))
                soft.update(last, update)
                gate, density = next_gate, estimator.hard()
                figures = torch.stack([loss.to(density), density])
                self._pending.append((figures, batch if self._checkpoint else None))
                self._after_step(job, step + 1, round_, soft)

    def _gates(self, gate: Gate) -> tuple[Soft, Job]:
        """The gates on the weights or on the units' values, and the job whose loss sees them."""
        job, state = self._job, self.state
        parts = self.selection, state.learned, state.reached, gate
        scale = state.scale if _uses_float16(job) else None
        if job.masks_weights and self.selection.units:
            return UnitMasks(*parts, scale=scale, processes=job.processes), job
        if job.masks_weights:
            cached = self._room.gated_weights
            return SoftMasks(*parts, scale=scale, processes=job.processes, cache_gated=cached), job
        self._reseed("means")
        gates = UnitGates(job, *parts, steps=self._settings.steps, scale=scale)
        return gates, dataclasses.replace(job, loss=gates.loss)

    def _losses(
        self, job: Job, batches: list[Any], soft: Soft, replayed: ReplayedPasses, step: int
    ) -> tuple[Tensor | None, Tensor]:
        """Backpropagate the batches. Returns the last one's loss if it is left, and the total."""
        last, reseed = None, partial(self._reseed, "loss", step)
        reseed()
        loss = partial(scalar_loss, job.host, job.loss)
        total = torch.zeros((), device=job.host.device)

        def weighted(batch: Any, share: Any) -> Float[Tensor, ""]:
            with soft.recording():
                value = soft.gradients.reentrant.forward(loss, batch, job.host.module, reseed)
            _require_attached(value)
            return value.float() * share

        for number, (batch, share) in enumerate(zip(batches, job.shares(batches), strict=True), 1):
            if last is not None:
                soft.gradients.add(last)
            value = replayed.backpropagate(weighted, batch, share, last=number == len(batches))
            last = weighted(batch, share) if value is None else None
            total += (value if last is None else last).detach()  # type: ignore[union-attr]
        return last, total

    def _after_step(self, job: Job, done: int, round_: Round, soft: Soft) -> None:
        """Whatever is due once `done` steps are done: checks, validation, reports, a checkpoint."""
        state, steps = self.state, self._settings.steps
        last = done == round_.stop
        validating = job.validation is not None and (last or done % max(steps // 5, 1) == 0)
        saving = last or done % (job.checkpoint_every or max(steps // 10, 1)) == 0
        saving = saving and self._checkpoint is not None
        if job.require_reach and done == min(steps, PATIENCE, self._pass or PATIENCE):
            self._gather_reached()
            # One expert of a list may get no token, as long as its layer is reached.
            groups = self.selection.groups().values()
            if self.selection.granularity != "expert":
                groups = {name: [name] for name in self.selection.weights}.values()
            require_reached([group[0] for group in groups if state.reached.isdisjoint(group)])
        self._bar.update()
        if not (last or validating or saving or job.callback or done % _REPORT_EVERY == 0):
            return
        self._record()
        row = state.history[-1]
        if last or validating or saving:
            self._require_finite_scores()
            self._gather_reached()
            if soft.gradients.scale is not None:
                state.scale = float(soft.gradients.scale)
        if last:
            soft.use({})
            scores = {group: learned.scores for group, learned in state.learned.items()}
            state.learned.clear()  # frees Adam's moments before the mask needs room
            if self.selection.units:
                state.final_scores[len(state.finished)] = scores
            state.finished.append(self._binarize(scores, round_.density))
            row["density"] = self.selection.density(state.finished[-1])
            if self._restoring.draws:
                state.restored[str(done)] = self._restoring.measure(
                    job, soft, state.finished[-1], scores, self._reseed
                )
        if job.validation is not None and validating:
            scores = {group: learned.scores for group, learned in state.learned.items()}
            soft.use(state.finished[-1] if last else self._binarize(scores, None))
            self._reseed("validation")
            row["validation_loss"] = job.validation_loss()
            if not last:
                soft.use(round_.gate(done, self._settings))
        if self._checkpoint and saving:
            state.data = " ".join(job.processes.gather(self._seen))
            with job.processes.fail_together():
                if job.processes.is_main:
                    self._checkpoint.save(*state.packed())
        self._bar.set_postfix(loss=row["loss"], density=row["density"], refresh=False)
        if job.callback:
            job.callback(dict(row))

    def _record(self) -> None:
        figures = torch.stack([figure for figure, _ in self._pending])
        figures[:, 0] = self._job.processes.sum(figures[:, 0])
        for (loss, density), (_, batch) in zip(figures.tolist(), self._pending, strict=True):
            step = len(self.state.history) + 1
            if not math.isfinite(loss):
                raise FloatingPointError(
                    f"The loss is {loss} at step {step}. Look for NaN in the data, a batch with "
                    "no targets, log(0) or a division by zero in the loss, or overflow in float16."
                )
            row = {"step": step, "loss": loss, "density": density, "validation_loss": None}
            self.state.history.append(row)
            if self._checkpoint:
                self._seen = digest_with_regions(batch, self._seen)
        self._pending.clear()
        self._read_examples()

    def _read_examples(self) -> None:
        """Not at each step, since it waits for the device."""
        for batch in self._unread:
            if not any(isinstance(x, Tensor) and x.ndim > 3 for x in leaves(batch)):  # no images
                known = Identities().of(batch, count_examples(batch) or 1)
                keys = [key for own in known if own.prompts for key in own.inputs()]
                self._examples.update(as_numbers(keys).tolist())
        self._unread.clear()

    def _gather_reached(self) -> None:
        self.state.reached.update(*self._job.processes.gather(sorted(self.state.reached)))

    def _binarize(self, scores: dict[str, Tensor], density: float | None) -> Kept:
        if density is None:
            return {group: values > 0 for group, values in scores.items()}
        kept = keep_best(scores, self.selection.unit_sizes(), round(density * self.selection.size))
        for outer in self.state.finished[-1:]:  # rounding to whole units must not break the nesting
            kept = {group: units & outer[group].to(units.device) for group, units in kept.items()}
        return kept

    def _result(
        self, kept: Kept, scores: Scores | None, density: float | None, steps: int
    ) -> Subnetwork:
        record = self._settings.record(density)
        if self._settings.trains or not self._job.masks_weights:
            record |= self._job.record()
        seen: dict[str, Any] = {}
        if matching := self._job.matching:
            record["metric"], seen["seen"] = matching.ranking.settings["metric"], matching.seen
        if examples := set().union(*self._job.processes.gather(self._examples)):
            seen["ranked_on"] = sorted(examples)
        found = Subnetwork._of(
            self.selection.masks(kept),
            self.selection.granularity,
            self.selection.units,
            scores,
            OwnAblation.of(record | self._open, self.state.means),
            fingerprint=self._fingerprint,
            restoration=self.state.restored.get(str(steps)),
            settings=record | self._open,
            history=self.state.history[:steps],
            **seen,
        )
        found._effects = matching.ranking._tensors["effect"] if matching else None
        return found

    def _require_density_left(self, round_: Round) -> None:
        if round_.density and not self.state.finished and self.selection.masked:
            alive = {group: state.scores > EXCLUDED for group, state in self.state.learned.items()}
            if (room := self.selection.density(alive)) < round_.density - 1 / self.selection.size:
                raise ValueError(
                    f"density={round_.density} is more than the {room:.4g} that the open mask "
                    "leaves. Density is a share of all selected entries, masked or not: lower it."
                )

    def _require_finite_scores(self) -> None:
        if broken := [g for g, state in self.state.learned.items() if state.scores.sum().isnan()]:
            raise FloatingPointError(
                f"The gradient for {names.brief(broken)} turned NaN by step "
                f"{len(self.state.history)}. Look for sqrt, log or a norm at zero in the loss."
            )


def require_reached(unreached: list[str]) -> None:
    """Refuse weights that got no gradient: the penalty alone would decide their masks."""
    if unreached:
        raise ValueError(
            f"The loss does not reach {names.brief(unreached)}: they got no gradient, so "
            f"their masks would mean nothing. Leave them out, as in weights=[..., "
            f"'!{unreached[0]}'], or look for detach() or no_grad() in the loss."
        )


def _require_no_means(job: Job, selection: Selection) -> None:
    if job.positions is not None and ablation_of(job.host, selection.weights) != "zero":
        raise ValueError(
            "heads_at_mean acts on masks that hold for all tokens. With positions=, close that "
            "block and pass ablation='mean'."
        )


def _damped_in_turn(weight: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The columns times 1, 0.6, 0.2, 1, and so on."""
    columns = torch.arange(weight.shape[-1], device=weight.device)
    return weight * (1 - 0.4 * (columns % 3)).to(weight.dtype)


def _uses_float16(job: Job) -> bool:
    kind = job.host.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
    dtypes = (job.host.dtype, *(p.dtype for p in job.host.module.parameters()))
    return autocast or torch.float16 in dtypes


def _require_attached(loss: Float[Tensor, ""]) -> None:
    if not loss.requires_grad:
        raise ValueError(
            "The loss is detached: no gradient leads from it to the selected weights. Run the "
            "model that the loss is given, without detach(), no_grad() or argmax, and select "
            "weights that this run uses."
        )
