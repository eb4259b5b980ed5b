"""Does the sum of module vectors make the model do a task that it was never shown?"""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.spatial.distance import cdist
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer
from compolens.core.data.batches import count_examples
from compolens.core.data.codes import Codes, as_codes
from compolens.core.data.groups import Grouping, Groups
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import derive, fork_rng
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.sites.editing import editing
from compolens.hosts.weights.fingerprint import difference
from compolens.hypernets import plots
from compolens.hypernets.probes.reading import in_order
from compolens.hypernets.probes.task_vectors import Replace, TaskVectors
from compolens.run.ready import Function, called
from compolens.run.runner import Runner
from compolens.run.scorer import Score, Scorer
from compolens.run.scores.metric import accuracy_of
from compolens.run.shortcuts.budget import Budget
from compolens.stats.estimate import Estimate, Sample, known
from compolens.stats.verdicts import DOES_NOT, INCONCLUSIVE, Finding, clearly_above, too_few
from compolens.units.calls import token_places
from compolens.units.positions import Chosen, OnePerRow, one_position, token_columns
from compolens.units.taps import tap_at

COMPOSES, _OWN = "composes", "own vector"
_CONTROLS = ("unpatched", "nearest seen", "shuffled", "random")
_LEFT = 0.3  # of the sums' length
_DRAWS = 20
_MIN_EXPLAINED = 0.25  # a lookup table gets 0 or less


def task_vector_test(
    model: Any,
    data: Any,
    *,
    vectors: TaskVectors,
    true_codes: Any,
    score: Score | None = None,
    metric: Function | None = None,
    prompted: Any = None,
    groups: Groups = None,
    position: int | str | None = None,
    replace: Replace = "subspace",
    margin: float = 0.1,
    controls: int = 3,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "TaskVectorTest":
    """Patch in combinations that the vectors were not fitted on, and score the model at them.

    Args:
        model: A model of any host. It is not changed.
        data: Prompts that do not show their task, with its answers. A loader must not shuffle.
        vectors: From `fit_task_vectors`.
        true_codes: The task to patch into each example, `[example, module]`.
        score: `score(model, batch)` gives accuracies from 0 to 1, best one for each example.
        metric: In its place, a number for each example that is above 0 where it is right.
        prompted: The same examples with their task shown. They tell whether the model can do the
            task, and how it holds it. Without them, the verdict is `"inconclusive"`.
        groups: Examples that are not independent: a label for each, a column's name or a function
            of an example. Intervals count groups.
        position: By default that of the fit.
        replace: As for `TaskVectors.applied`.
        margin: The accuracy by which the composed vectors must beat every control. Unlike the
            other tests' margins, it is not a share of the lead over chance.
        controls: The number of shuffled, and of random, sets of vectors.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Fixes the controls.
        progress: Whether to show a bar.

    Examples:
        >>> result = cl.task_vector_test(
        ...     model, batches, vectors=vectors, true_codes=new_codes, score=score, prompted=shown
        ... )
    """
    if not isinstance(vectors, TaskVectors):
        raise TypeError("vectors must come from fit_task_vectors.")
    score = accuracy_of(metric, score, "logit_diff")
    if not 0 < margin < 1:
        raise ValueError(f"margin lies between 0 and 1, not at {margin}.")
    require_integer("controls", controls, minimum=1)
    require_integer("seed", seed, minimum=0)
    host, site = host_of(model), vectors.settings["site"]
    position = one_position(vectors.settings["position"] if position is None else position)
    vectors._require_fitting(host)
    with fork_rng(seed):
        batches = list(in_order(data, batch_size))
        shown = None if prompted is None else list(in_order(prompted, batch_size))
    sizes = [count_examples(batch) or 1 for batch in batches]
    true = as_codes(true_codes, "true_codes", rows=sum(sizes), empty=True)
    places = [_place(batch, site, position) for batch in Batch.each(host, batches)]
    rows = torch.arange(len(true), device="cpu").split(sizes)

    sums, nearest = vectors._composed(true), _nearest(vectors, true)
    patches = [("composed", vectors, sums), ("nearest seen", vectors, nearest)]
    for own_seed in (derive(seed, index) for index in range(controls)):
        shuffled = _shuffled(vectors, true, (nearest - sums).norm(dim=1), own_seed)
        random = vectors.control(kind="random", seed=own_seed)
        patches.append(("shuffled", shuffled, shuffled._composed(true)))
        patches.append(("random", random, random._composed(true)))

    runner = Runner(
        host, {site: tap_at(host, site, [-1])}, {}, "counterfactual", None, Budget.of(1)
    )
    parts = zip(rows, places, strict=True)

    def conditions(score: Score, batch: Batch) -> list[Any]:
        own, place = next(parts)
        with runner.resuming(partial(called, score, batch)) as unpatched:
            found = [unpatched]
            for _, source, targets in patches:
                with source._patched(host, targets[own], place, replace):
                    found.append(called(score, batch))
        bar.update()
        return found

    runs, explained = [], None
    bar = tqdm(desc="Patching", total=len(batches), leave=False, disable=not progress)
    with frozen(host, seed) as reseed, bar:
        if shown:
            reader = _Reader(host, vectors, score)
            runs.append(("prompted", Scorer(host, reader, {"data": shown}, reseed)()["data"]))
            _require_one_each(runs, len(true))
            patches.append((_OWN, vectors, means := reader.task_means(true)))
            explained = _explained(vectors, sums, means, true)
        plain = Scorer(host, score, {"data": batches}, reseed, groups=groups)
        names = ["unpatched", *(name for name, *_ in patches)]
        runs += zip(names, plain.several("data", conditions), strict=True)
    _require_one_each(runs, len(true))
    grouping = plain.grouping("data")
    settings = {"site": site, "position": position, "replace": replace, "margin": margin}
    settings |= {"controls": controls, "seed": seed, **described(host)}
    accuracies = _accuracies(runs, grouping)
    table = [
        {"condition": name, **accuracy.as_score(), "examples": len(true)}
        for name, accuracy in accuracies.items()
    ]
    finding = _judge(accuracies, explained, margin, grouping.distinct)
    if finding.verdict == DOES_NOT and difference(vectors._record["fingerprint"], host):
        reason = "But the vectors are another model's, so their sums may fail for that alone."
        finding = Finding(INCONCLUSIVE, f"{finding.reason} {reason} Fit them on this one.")
    record = {"rows": table, "explained": explained, "tested_on": str(grouping)}
    return TaskVectorTest._build(record | finding._asdict() | {"settings": settings})


class TaskVectorTest(TableResult):
    """What `task_vector_test` found.

    `to_frame()` has the `score` of each `condition`, with its 95% interval over `examples`. The
    `own vector` is the mean activation of the task's own prompts, patched in the same way.
    """

    @property
    def verdict(self) -> str:
        """`"composes"`, `"does not"` or `"inconclusive"`, at this site and position."""
        return self._record["verdict"]

    @property
    def scores(self) -> dict[str, float]:
        """By condition."""
        return {row["condition"]: row["score"] for row in self._record["rows"]}

    @property
    def explanation(self) -> str:
        """The verdict and its reason."""
        tested = f"\nTested on {size}." if (size := self._record["tested_on"]) else ""
        return f"Verdict: {self.verdict}. {self._record['reason']}{tested}"

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the scores with their intervals."""
        return plots.conditions(self.to_frame(), ax)

    def __repr__(self) -> str:
        return f"TaskVectorTest(verdict={self.verdict!r}, composed={self.scores['composed']:.2f})"


class _Reader:
    """Scores prompts, and keeps their activations at the place of the fit."""

    def __init__(self, host: Host, vectors: TaskVectors, score: Score) -> None:
        self._host, self._score, self._kept = host, score, list[Tensor]()
        self._site, self._position = (vectors.settings[key] for key in ("site", "position"))

    def __call__(self, model: Any, batch: Any) -> Any:
        calls: list[Tensor] = []
        read = Batch(self._host, batch)

        def keep(x: Tensor, _: Any) -> None:
            if not calls:  # later ones generate
                x = read.by_example(self._site, x)
                places = token_places(read, self._site, self._position, x.shape[:2])
                calls.append(x[torch.arange(len(x), device="cpu"), places].flatten(1))

        with editing(self._host, self._site, keep, copies=False):
            scores = self._score(model, batch)
        self._kept += calls
        return scores

    def task_means(self, codes: Codes) -> Tensor:
        """For each example, the mean over those of its task."""
        read = torch.cat(self._kept).cpu().double()
        if len(read) != len(codes):
            raise ValueError(
                f"score ran the model on {len(read)} rows for {len(codes)} prompted examples. "
                "Its first run on a batch must have a row for each prompt."
            )
        groups = torch.from_numpy(np.unique(codes, axis=0, return_inverse=True)[1].ravel())
        sums = torch.zeros_like(read).index_add_(0, groups, read)
        return sums[groups] / groups.bincount()[groups, None]


def _require_one_each(runs: list[tuple[str, np.ndarray]], codes: int) -> None:
    if odd := [len(scores) for _, scores in runs if len(scores) != codes]:
        raise ValueError(f"There are {codes} codes, but {odd[0]} scores.")


def _place(batch: Batch, site: str, position: int | str) -> Chosen | OnePerRow:
    """Each prompt's token, which stays the same if `score` pads anew or appends an answer."""
    real = batch.real_at(site)
    if isinstance(position, int) and (real is None or position >= real.shape[1]):
        return Chosen([position])  # the token may be a generated one
    if real is None:
        raise ValueError(f"{site!r} has no regions on this data. Give position= as an index.")
    return OnePerRow(token_columns(real.cpu(), position, batch, site), real.cpu())


def _nearest(vectors: TaskVectors, codes: Codes) -> Tensor:
    """The mean activation of the most similar task of the fit, which takes no composing."""
    distances = cdist(codes, vectors._tensors["codes"].numpy())
    if (seen := distances.min(1) < 1e-6).any():
        raise ValueError(
            f"The vectors were fitted on the code {codes[seen.argmax()].tolist()}, so it cannot "
            "show composition. Leave it out of the fit or out of the test."
        )
    return vectors._tensors["means"][distances.argmin(1)]


def _shuffled(
    vectors: TaskVectors, codes: Codes, steps: Float[Tensor, " example"], seed: int
) -> TaskVectors:
    """Shuffled vectors with other sums. Merely swapping a task's modules would be no control.

    `steps` are the distances from each sum to its nearest seen task, as a scale.
    """
    sums, draws = vectors._composed(codes), []
    for attempt in range(_DRAWS):
        control = vectors.control(kind="shuffled", seed=derive(seed, attempt) if attempt else seed)
        if not (same := int(((control._composed(codes) - sums).norm(dim=1) < steps / 10).sum())):
            return control
        draws.append((same, control))
    return min(draws, key=lambda draw: draw[0])[1]


def _explained(
    vectors: TaskVectors,
    sums: Float[Tensor, "example width"],
    own: Float[Tensor, "example width"],
    codes: Codes,
) -> float:
    """The R² of the sums for the new tasks' own activations, against the mean of the fit.

    Scores cannot replace this. A linear readout that is right on the tasks of the fit is right on
    their sums too, however the model holds the new tasks.
    """
    means, counts = vectors._tensors["means"], vectors._tensors["counts"].double()
    centre = counts @ means / counts.sum()
    actual, predicted = own - centre, sums - centre
    if np.ptp(np.append(codes.sum(1), vectors._tensors["codes"].sum(1))) > 1e-6:
        # All modules' mean direction may only count them, as the length of a prompt does.
        modules = vectors._tensors["vectors"]
        count = torch.nn.functional.normalize(modules.mean(0), dim=0)
        rest = [x - (x @ count).outer(count) for x in (actual, predicted)]
        if rest[1].norm() > _LEFT * predicted.norm():
            actual, predicted = rest
        elif apart := float(2 * modules.var(0).nan_to_num().sum()):
            # The sums lie along that direction, as that of all modules does. Then an error is small
            # if it is so beside the distance between two modules.
            return 1 - float((actual - predicted).square().sum(1).mean()) / apart
    total = float(actual.square().sum())
    return 1 - float((actual - predicted).square().sum()) / total if total else 0.0


def _accuracies(runs: list[tuple[str, np.ndarray]], grouping: Grouping) -> dict[str, Estimate]:
    """By condition. The runs of one condition are its seeds."""
    found = {}
    for name in ("prompted", _OWN, "composed", *_CONTROLS):
        if by_seed := [scores for condition, scores in runs if condition == name]:
            found[name] = Sample(np.stack(by_seed), seeds=name, groups=grouping.groups).mean()
    return found


def _judge(
    accuracies: dict[str, Estimate], explained: float | None, margin: float, examples: int
) -> Finding:
    def beats(name: str, control: str, tries: int = 1) -> bool:
        return clearly_above(accuracies[name] - accuracies[control], margin, tries=tries)

    def falls_short(name: str, control: str, tries: int = 1) -> bool:
        lead = accuracies[name] - accuracies[control]
        low = clearly_above(known(margin), accuracies[name])
        return low or clearly_above(known(margin), lead, tries=tries)

    def unsettled(doubt: str) -> Finding:
        return Finding(INCONCLUSIVE, f"{seen} {doubt}")

    score = {name: f"{accuracy.value:.2f}" for name, accuracy in accuracies.items()}
    best = max(_CONTROLS, key=lambda name: accuracies[name].value)
    seen = (
        f"The composed vectors score {score['composed']}, and the best control, {best}, "
        f"{score[best]}."
    )
    if reason := too_few(examples):
        return unsettled(f"{reason}.")
    if explained is None:
        return unsettled("Pass prompted=, to show that the model does these tasks, and how.")
    seen += f"\nThe tasks' own vectors score {score[_OWN]}, and the sums explain "
    seen += f"{explained:.0%} of them." if explained > 0 else "nothing of them."
    if not beats("prompted", "unpatched"):
        return unsettled(
            f"Nothing shows that the model can do these tasks: it scores {score['prompted']} with "
            f"the task shown, and {score['unpatched']} without."
        )
    if not beats(_OWN, "unpatched"):
        return unsettled(
            f"The own vectors do not clearly beat the unpatched {score['unpatched']}, so this "
            "place may not hold the task. Try another site, position or replace=."
        )
    # A control that does as well as the own vector says nothing against the sum.
    tries = len(_CONTROLS)
    if any(beats(_OWN, c, tries) and falls_short("composed", c, tries) for c in _CONTROLS):
        return Finding(DOES_NOT, seen)
    if explained < _MIN_EXPLAINED:
        return unsettled(
            f"It takes {_MIN_EXPLAINED:.0%} to show that the model itself holds these tasks as "
            "sums, since sums can work on a lookup table too. Try another site."
        )
    for name, control in itertools.product(("composed", _OWN, "prompted"), (best, *_CONTROLS)):
        if beats(name, control):
            continue
        if falls_short(name, control):
            return unsettled(
                f"The {control} control does about as well as {name}. Use a score that only the "
                "whole combination passes."
            )
        return unsettled(
            f"The lead of {name} over {control} cannot be told from the margin of {margin:g}. "
            "Add examples, or raise controls=."
        )
    return Finding(COMPOSES, seen)
