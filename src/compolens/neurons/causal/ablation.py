"""Does removing the units that name a concept hurt where that concept is, and not elsewhere?"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer, warn
from compolens.core.data.batches import count_examples
from compolens.core.data.groups import Grouping, Groups, Identities, as_numbers, connected, unseen
from compolens.core.data.stream import Batches
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward, main_output
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.neurons.activations.pooling import pooled
from compolens.neurons.causal.result import CONDITIONS, PARTS, ConceptTest
from compolens.neurons.concepts.in_batches import atoms_at
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence.near_copies import Profiles
from compolens.neurons.dependence.repeats import input_key
from compolens.neurons.formula import CONCEPT, OR, node
from compolens.neurons.inputs import with_images
from compolens.neurons.results.explanations import Explanations
from compolens.run.ready import Function, called
from compolens.run.runner import Choice, Runner
from compolens.run.scorer import Score, Scorer
from compolens.run.scores.metric import Metric
from compolens.run.shortcuts.budget import Budget
from compolens.stats.estimate import Sample
from compolens.stats.verdicts import require_shares, too_few
from compolens.units.calls import Call
from compolens.units.hooks import firing, hooked
from compolens.units.patch import patch
from compolens.units.taps import tap_at

Scores = Float[np.ndarray, "condition part sample"]  # NaN where a sample is not in a part
_ALL_SEEN = (
    "The formulas were fitted on all of these samples, so the units were chosen for them. "
    "Use other samples, or explain with held_out= above 0."
)
_MOSTLY_COPIES = (
    "{} of these {} samples are near copies of those that the formulas were fitted on, so the "
    "units were chosen for them. Split a video into stretches, and not frame by frame. If the "
    "samples are independent of those, say so by passing groups=."
)


@in_step
def concept_test(
    model: Any,
    data: Any,
    concepts: Concepts,
    *,
    explanations: Explanations,
    concept: str | list[str],
    regions: bool = False,
    dictionaries: Mapping[str, Any] | None = None,
    score: Score | None = None,
    metric: Function | None = None,
    groups: Groups = None,
    chance: float = 0.0,
    margin: float = 0.02,
    controls: int = 5,
    preprocess: Callable[[Any], Any] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    cache_gb: float = 1.0,
    seed: int = 0,
    progress: bool = True,
) -> ConceptTest:
    """Silence the units whose formula names a concept, and score samples with it and without it.

    The control silences as many other units of the site, drawn at random.

    Args:
        model: The model that was explained.
        data: As in `explain_neurons`. Samples that the formulas were fitted on are left out.
        concepts: The concepts of the same samples.
        explanations: The result of `explain_neurons` at one site.
        concept: A name, a glob or a list of them. The units are `explanations.units(concept)`.
        regions: For a concept that nearly every image has: compare its region with the rest of
            the image. A model that gives a map of classes is scored in each of the two. In any
            other, the units are silenced in one and then in the other.
        dictionaries: `{site: sae}`, if the units were explained with `encode=sae.encode`.
        score: `score(model, batch)` gives each example's accuracy. The default needs no labels:
            it is the share of the intact model's predicted probability that stays in place. For
            a language model, that is taken over the tokens with the concept, and over the others.
        metric: In its place, a number for each example that is above 0 where it is right.
        groups: Samples that are not independent: a label for each, a column's name or a function
            of an example. Intervals count groups. Without it, near copies are one group, and
            those of samples that the formulas were fitted on are left out.
        chance: The score of guessing.
        margin: The smallest damage that counts, as a share of the lead over chance.
        controls: How many sets of random units to silence.
        preprocess: As in `explain_neurons`.
        forward: `forward(model, batch)` gives logits, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        cache_gb: Gigabytes in which to keep what runs before the site, on the CPU.
        seed: Draws the random units.
        progress: Whether to show a bar.

    Examples:
        >>> result = cl.concept_test(model, images, concepts, explanations=found, concept="water")
    """
    require_shares(chance=chance, margin=margin)
    require_integer("controls", controls, minimum=2)
    if not isinstance(explanations, Explanations):
        raise TypeError("explanations must be those of one site. Of several, pass found[site].")
    site, units, shape, known = explanations._silencing(concept, dictionaries)
    named = concepts.select(concept).names  # type: ignore[arg-type]
    holds = concepts._truth(node(OR, [node(CONCEPT, name=name) for name in named]))
    data, concepts = with_images(model, data, concepts, preprocess)
    score = score if metric is None else Metric.of(metric, None, score).accuracy
    data = list(data) if isinstance(data, Iterator) else data  # it is read twice
    host, batches = host_of(model), Batches(data, batch_size)
    if not batches.in_order:
        raise ValueError("This loader shuffles, so its samples would get the wrong concepts.")
    # First the data alone, so that no time goes into a test that cannot tell anything.
    reader, examples = Identities(groups), []
    for batch in batches:
        examples += reader.of(batch, count_examples(batch) or 0)
    if len(examples) != concepts.shape[0]:
        raise ValueError(
            f"The data has {len(examples)} samples, but the concepts {concepts.shape[0]}."
        )
    reader.require_all_used()
    keys = [input_key(example, forward is not None) for example in examples]
    new = unseen(keys, explanations._tensors.get("seen"), _ALL_SEEN).numpy()
    grouping, grid = Grouping.of(examples), explanations.settings["grid"] if regions else None
    if regions and not len(concepts.shape) - 1 == len(grid or ()) == 2:
        raise ValueError("regions=True needs masks of images, and units that are maps.")
    _check_numbers(concepts, holds, new, grouping, concept, regions, by_token=score is None)
    taps, counts = {site: tap_at(host, site, shape, known)}, {site: len(units)}
    dead = explanations.to_frame().query("status == 'dead'")["unit"]
    live = torch.from_numpy(~np.isin(np.arange(len(units)), dead))
    if known:  # most features are silent, and often few of them were explained
        with frozen(host, seed), firing(host, taps) as fired:
            for read in Batch.each(host, batches):
                called(score, read) if score else read.run(forward)
        live = fired.get(site, live).cpu()
    chosen = [units, *(_random_units(units, live, seed, draw) for draw in range(controls))]
    runner = Runner(host, taps, counts, "zero", budget=Budget.of(cache_gb))
    scoring = _Scoring(runner, concepts, holds, [{site: marks} for marks in chosen], grid)
    scores, done = np.full((len(chosen) + 1, len(PARTS), len(new)), np.nan), 0
    profiles, explained = Profiles(), explanations.settings
    with frozen(host, seed) as reseed, torch.no_grad(), runner.open():
        for batch in tqdm(batches, "Silencing", batches.count, leave=False, disable=not progress):
            rows = np.arange(done, done := done + (count_examples(batch) or 0))
            read = Batch(host, batch)
            if concepts._source.parses and len(concepts.shape) == 2 and read.ids is not None:
                atoms_at(concepts._source, rows, read.ids, read.real)  # refuses other texts
            if not new[rows].any():
                continue
            scorer = score and Scorer(host, score, {"data": [batch]}, reseed)
            note = partial(_note_profile, profiles, rows, explained)
            with hooked(host, taps, note) if groups is None else nullcontext():
                scores[..., rows] = (
                    scoring.own(scorer, rows) if scorer else scoring.agreement(read, rows, forward)
                )
    if len(noted := profiles.samples):
        near, theirs = -1 - np.arange(len(new)), concepts[noted]
        near[noted] = profiles.groups(theirs)
        # The search itself kept its held-out samples apart from their copies.
        beyond = new & ~np.isin(as_numbers(keys), explanations._tensors.get("kept_apart", ()))
        if beyond.any():
            copied = beyond[noted] & profiles.copies_of(explanations._tensors, theirs, near[noted])
            if 2 * copied.sum() > new.sum():
                raise ValueError(_MOSTLY_COPIES.format(copied.sum(), new.sum()))
            new[noted[copied]] = False
        ties = zip(grouping.groups, near, strict=True)
        grouping = Grouping(connected([[*enumerate(own)] for own in ties]), grouping.equal)
    samples, groupings = {}, {}
    for index, part in enumerate(PARTS):
        counted = new & ~np.isnan(scores[0, index])
        own, groupings[part] = scores[:, index, counted], grouping.where(counted)
        if not own.size:
            raise ValueError(f"No sample is {part}, {concept!r}. Use new data with both kinds.")
        # The two regions of one image are not independent.
        test = "regions" if regions else part
        for condition, rows in zip(CONDITIONS, np.split(own, [1, 2]), strict=True):
            samples[condition, part] = Sample(rows, test, condition, groupings[part].groups)
    settings: dict[str, Any] = {"site": site, "concept": concept, "regions": scoring.regions}
    settings |= {"units": units.nonzero()[:, 0].tolist(), "chance": chance, "margin": margin}
    settings |= {"controls": controls, "batch_size": batch_size, "seed": seed}
    functions = {"score": score, "preprocess": preprocess, "forward": forward}
    settings |= {name: function is not None for name, function in functions.items()}
    left_out = int((~new).sum())
    return ConceptTest._judged(samples, groupings, left_out, settings | described(host))


def _note_profile(
    profiles: Profiles, rows: np.ndarray, explained: Any, _: str, x: Tensor, call: Call
) -> None:
    """Keep what tells near copies, from a batch's first pass, which is the intact one."""
    if len(x) != len(rows) or rows[0] in profiles.samples:
        return
    if pool := explained.get("pool"):
        profiles.add(pooled(x.mT, call.real_in(x), pool)[0], rows, None)
    elif len((grid := explained.get("grid")) or ()) == 2 and x.shape[1] >= math.prod(grid):
        profiles.add(x[:, -math.prod(grid) :].mT.unflatten(2, grid), rows, None)
    else:
        profiles.add(x.mT, rows, call.real_in(x))


def _check_numbers(
    concepts: Concepts,
    holds: Bool[np.ndarray, " atom"],
    new: Bool[np.ndarray, " sample"],
    grouping: Grouping,
    concept: Any,
    regions: bool,
    *,
    by_token: bool,
) -> None:
    """Refuse a test with no sample on one side, and warn of one with too few."""
    inside, outside = (concepts._atoms.per_sample(own) > 0 for own in (holds, ~holds))
    sides = [inside, outside if by_token and len(concepts.shape) == 2 else ~inside]
    remedy = "Use more samples that were not explained, such as concepts[indices] and their data."
    for part, side in zip(PARTS, [inside & outside] * 2 if regions else sides, strict=True):
        counted = new & side
        if part != PARTS[0] and len(concepts.shape) == 3 and not regions:
            remedy = "Pass regions=True to compare its region with the rest of each image."
        if not counted.any():
            raise ValueError(
                f"No sample is {part}, {concept!r}, among the {new.sum()} that the formulas were "
                f"not fitted on. {remedy}"
            )
        if reason := too_few(grouping.where(counted).distinct):
            message = f"The verdict will be inconclusive: {part}, {concept!r}, {reason}. {remedy}"
            warn(message)
            return


def _random_units(units: Tensor, live: Tensor, seed: int, draw: int) -> Tensor:
    """As many as are marked, from the other live ones as far as there are enough."""
    order = numpy_generator(seed, "random units", draw).permutation(len(units))
    order = order[np.argsort((2 * units + ~live).numpy()[order], kind="stable")]
    return torch.from_numpy(np.isin(np.arange(len(units)), order[: int(units.sum())]))


class _Scoring:
    """Scores a batch under each choice of units, where the concept is and where it is not.

    Attributes:
        regions: Where the regions are taken: at the `"site"`, in the `"output"`, or `False`.
    """

    def __init__(
        self, runner: Runner, concepts: Concepts, holds: Any, choices: list[Choice], grid: Any
    ) -> None:
        self._runner, self._concepts, self._holds, self._choices = runner, concepts, holds, choices
        self._grid, self.regions = grid, grid is not None and "site"
        self._present = concepts._atoms.per_sample(holds) > 0
        self._partly = concepts._atoms.per_sample(~holds) > 0

    def own(self, scorer: Scorer, rows: np.ndarray) -> Scores:
        """By the user's score."""
        each = partial(self._runner.each, choices=[{}, *self._choices])
        each = partial(self._by_region, rows=rows) if self.regions else each
        scores = np.stack(scorer.several("data", each))
        if scorer.pooled or scores.shape[1] != len(rows):
            raise ValueError("score must give a value for each example, and not a batch's mean.")
        return self._by_sample(scores, rows)

    def agreement(self, batch: Batch, rows: np.ndarray, forward: Forward | None) -> Scores:
        """By one less the total variation distance from the intact model's prediction."""
        maps = bool(self.regions)
        predict = lambda *_: _predicted(batch.run(forward), len(rows), maps)  # noqa: E731
        with self._runner.sharing(predict, batch, len(self._choices)) as under:
            intact = under({})
            if maps and intact.ndim < 4:
                changed = self._silenced_by_region(predict, rows)
            else:
                changed = map(under, self._choices)
            kept = [other.minimum(intact).sum(-1) for other in changed]
        scores = torch.stack([torch.ones_like(kept[0]), *kept]).clamp(max=1)
        if scores.ndim == 4:
            self.regions, inside = "output", self._shares(rows, scores.shape[2:]).to(scores)
            sides = torch.stack([inside, 1 - inside])
            means = (scores[:, None] * sides).sum((3, 4)) / sides.sum((2, 3))
            return self._with_both_regions(means.numpy(force=True).astype(float), rows)
        if scores.ndim == 3 and maps:
            raise ValueError("regions=True needs logits [sample, class], or a map of them.")
        if scores.ndim == 2:
            return self._by_sample(scores.numpy(force=True).astype(float), rows)
        real = torch.ones_like(scores[0], dtype=torch.bool) if batch.real is None else batch.real
        values, mask = scores.numpy(force=True).astype(float), real.numpy(force=True)
        if len(self._concepts.shape) != 2:
            return self._by_sample((values * mask).sum(2) / mask.sum(1), rows)
        # Each sentence's mean over its tokens with the concept, and over its other tokens.
        atoms = atoms_at(self._concepts._source, rows, batch.ids, real)
        parts = np.stack([self._holds[atoms], ~self._holds[atoms] & (atoms > 0)])
        with np.errstate(invalid="ignore"):
            return (values[:, None] * parts).sum(3) / parts.sum(2)

    def _by_region(self, run: Any, batch: Batch, rows: np.ndarray) -> list[Any]:
        with self._runner.resuming(lambda: self._runner.run(run, batch, None)) as intact:
            return [intact, *self._silenced_by_region(partial(called, run, batch), rows)]

    def _silenced_by_region(self, function: Callable[[], Any], rows: np.ndarray) -> Iterator[Any]:
        """For each choice of units: silenced in the concept's region, and then outside it."""
        inside = self._shares(rows, self._grid).flatten(1)

        def silence(gates: Tensor, marks: Choice, site: str, x: Tensor, _: Any) -> Tensor:
            gates = F.pad(gates, (x.shape[1] - math.prod(self._grid), 0))  # a ViT's leading tokens
            return patch(x, x.new_zeros(()), (gates[..., None] * marks[site]).to(x))

        for choice, gates in product(self._choices, (inside, 1 - inside)):
            yield self._runner.edited(function, partial(silence, gates, choice))

    def _shares(self, rows: np.ndarray, size: Any) -> Float[Tensor, "sample row column"]:
        """How much of each cell of a grid the concept covers."""
        mask = torch.from_numpy(self._holds[self._concepts._atoms.at(rows)])
        return F.adaptive_avg_pool2d(mask.view(-1, *self._concepts.shape[1:]).float(), tuple(size))

    def _with_both_regions(self, scores: Scores, rows: np.ndarray) -> Scores:
        return np.where(self._present[rows] & self._partly[rows], scores, np.nan)

    def _by_sample(self, scores: Float[np.ndarray, "run sample"], rows: Any) -> Scores:
        if self.regions:
            paired = np.concatenate([scores[:1], scores]).reshape(-1, len(PARTS), len(rows))
            return self._with_both_regions(paired, rows)
        present = self._present[rows]
        return np.where(np.stack([present, ~present]), scores[:, None], np.nan)


def _predicted(output: Any, count: int, maps: bool) -> Float[Tensor, "sample *position label"]:
    """The probabilities of the classes."""
    hidden = hasattr(output, "last_hidden_state") and not hasattr(output, "logits")
    several = type(output) in (tuple, list) and sum(isinstance(x, Tensor) for x in output) > 1
    logits = main_output(output).float()
    logits = logits.movedim(1, -1) if maps and logits.ndim == 4 else logits
    usable = 2 <= logits.ndim <= 3 + maps and len(logits) == count and logits.shape[-1] > 1
    if logits.isnan().any():
        raise ValueError("The model gave NaN. Run it in float32.")
    shares = usable and bool((logits >= 0).all() & (logits <= 1).all() & logits.any())
    if shares and ((logits.sum(-1) - 1).abs() < 0.02).all():
        return logits
    if hidden or several or shares or not usable:
        raise ValueError(
            "The default score needs one output, with logits or probabilities over two or more "
            "classes. Pass score=, or a forward= that returns those."
        )
    return logits.softmax(-1)
