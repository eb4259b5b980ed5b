"""Does removing the units that name a concept hurt where that concept is, and not elsewhere?"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm.auto import tqdm

from compolens.core.checks import require_integer
from compolens.core.data.batches import Batches, count_examples, to_device
from compolens.core.data.groups import Grouping, Groups, Identities, unseen
from compolens.core.results.intervals import Sample
from compolens.core.results.verdicts import require_shares
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import interventions
from compolens.hosts.running.frozen import frozen
from compolens.hosts.running.scoring import Score, Scorer
from compolens.interventions.silencing import silenced
from compolens.neurons.activations.repeats import input_key
from compolens.neurons.causal.result import CONDITIONS, PARTS, ConceptTest
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.explanations import Explanations
from compolens.neurons.formula import CONCEPT, OR, node
from compolens.neurons.inputs import IMAGE_BATCH, with_images
from compolens.vision.images import ImageFiles

Blocks = list[Callable[[], AbstractContextManager[None]]]
Scores = Float[np.ndarray, "condition part sample"]  # NaN where a sample is not in a part
_ALL_SEEN = (
    "The formulas were fitted on all of these samples, so the units were chosen for them. "
    "Use other samples, or explain with held_out= above 0."
)


def concept_test(
    model: Any,
    data: Any,
    concepts: Concepts,
    *,
    explanations: Explanations,
    concept: str | list[str],
    score: Score | None = None,
    groups: Groups = None,
    chance: float = 0.0,
    margin: float = 0.02,
    controls: int = 5,
    preprocess: Callable[[Any], Any] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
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
        score: `score(model, batch)` gives each example's accuracy. The default needs no labels:
            it is the share of the intact model's predicted probability that stays in place. For
            a language model, that is taken over the tokens with the concept, and over the others.
        groups: Samples that are not independent: a label for each, a column's name or a function
            of an example. Intervals count groups.
        chance: The score of guessing.
        margin: The smallest damage that counts, as a share of the lead over chance.
        controls: How many sets of random units to silence.
        preprocess: As in `explain_neurons`.
        forward: `forward(model, batch)` gives logits, where the default would not.
        batch_size: Cuts a dataset, a tensor or a list of strings into batches.
        seed: Draws the random units.
        progress: Whether to show a bar.
    """
    require_shares(chance=chance, margin=margin)
    require_integer("controls", controls, minimum=2)
    if not isinstance(explanations, Explanations):
        raise TypeError("explanations must be those of one site. Of several, pass found[site].")
    site, units, shape = explanations._silencing(concept)
    named = concepts.select(concept).names  # type: ignore[arg-type]
    holds = concepts._truth(node(OR, [node(CONCEPT, name=name) for name in named]))
    data, concepts = with_images(model, data, concepts, preprocess)
    batch_size = batch_size or (IMAGE_BATCH if isinstance(data, ImageFiles) else None)
    host, batches = host_of(model), Batches(data, batch_size)
    if not batches.in_order:
        raise ValueError("This loader shuffles, so its samples would get the wrong concepts.")
    chosen = [units, *(_random_units(units, seed, draw) for draw in range(controls))]
    blocks: Blocks = [partial(silenced, host, site, marks, shape) for marks in chosen]
    parts, done, scoring = [], 0, _Scoring(host, concepts, holds, blocks, forward)
    reader, examples = Identities(groups), []
    with frozen(host, seed) as reseed, torch.no_grad():
        for batch in tqdm(batches, "Silencing", batches.count, leave=False, disable=not progress):
            rows = np.arange(done, done := done + (count_examples(batch) or 0))
            if done <= concepts.shape[0]:
                examples += reader.of(batch, len(rows))
                batch = to_device(batch, host.device)
                scorer = score and Scorer(host, score, {"data": [batch]}, reseed)
                parts.append(
                    scoring.own(scorer, rows) if scorer else scoring.agreement(batch, rows)
                )
    if done != concepts.shape[0]:
        raise ValueError(f"The data has {done} samples, but the concepts {concepts.shape[0]}.")
    reader.require_all_used()
    keys = [input_key(example, forward is not None) for example in examples]
    new = unseen(keys, explanations._tensors.get("seen"), _ALL_SEEN).numpy()
    grouping = Grouping.of(examples)
    scores, samples, groupings = np.concatenate(parts, 2), {}, {}
    for index, part in enumerate(PARTS):
        counted = new & ~np.isnan(scores[0, index])
        own, groupings[part] = scores[:, index, counted], grouping.where(counted)
        if not own.size:
            raise ValueError(f"No sample is {part}, {concept!r}. Use new data with both kinds.")
        for condition, rows in zip(CONDITIONS, np.split(own, [1, 2]), strict=True):
            samples[condition, part] = Sample(rows, part, condition, groupings[part].groups)
    settings: dict[str, Any] = {"model": type(host.module).__name__, "site": site}
    settings |= {"concept": concept}
    settings |= {"units": units.nonzero()[:, 0].tolist(), "chance": chance, "margin": margin}
    settings |= {"controls": controls, "batch_size": batch_size, "seed": seed}
    functions = {"score": score, "preprocess": preprocess, "forward": forward}
    settings |= {name: function is not None for name, function in functions.items()}
    left_out = int((~new).sum())
    return ConceptTest._judged(samples, groupings, left_out, settings | interventions(host))


def _random_units(units: Tensor, seed: int, draw: int) -> Tensor:
    """As many as are marked, from the others as far as there are enough."""
    order = numpy_generator(seed, "random units", draw).permutation(len(units))
    order = order[np.argsort(units.numpy()[order], kind="stable")]
    return torch.from_numpy(np.isin(np.arange(len(units)), order[: int(units.sum())]))


class _Scoring:
    """Scores a batch intact and under each block, where the concept is and where it is not."""

    def __init__(
        self, host: Host, concepts: Concepts, holds: Any, blocks: Blocks, forward: Forward | None
    ) -> None:
        self._host, self._concepts, self._holds, self._forward = host, concepts, holds, forward
        self._blocks, self._present = blocks, concepts._atoms.per_sample(holds) > 0

    def own(self, scorer: Scorer, rows: np.ndarray) -> Scores:
        """By the user's score."""
        scores = np.stack([scorer()["data"], *(scorer(block())["data"] for block in self._blocks)])
        if scorer.pooled or scores.shape[1] != len(rows):
            raise ValueError("score must give a value for each example, and not a batch's mean.")
        return self._by_sample(scores, rows)

    def agreement(self, batch: Any, rows: np.ndarray) -> Scores:
        """By one less the total variation distance from the intact model's prediction."""
        intact = self._predicted(batch, len(rows))
        kept = [intact.new_ones(intact.shape[:-1])]
        for block in self._blocks:
            with block():
                kept.append(self._predicted(batch, len(rows)).minimum(intact).sum(-1))
        scores = torch.stack(kept).clamp(max=1).numpy(force=True).astype(float)
        if scores.ndim == 2:
            return self._by_sample(scores, rows)
        _, real = self._host.real_tokens(batch) or (None, None)
        mask = np.ones(scores.shape[1:], bool) if real is None else real.numpy(force=True) != 0
        if len(self._concepts.shape) != 2:
            return self._by_sample((scores * mask).sum(2) / mask.sum(1), rows)
        return self._by_token(scores, mask, rows)

    def _predicted(self, batch: Any, count: int) -> Float[Tensor, "sample *position label"]:
        output = self._host.call(batch, self._forward)
        hidden = hasattr(output, "last_hidden_state") and not hasattr(output, "logits")
        logits = main_output(output).float()
        if hidden or logits.ndim not in (2, 3) or len(logits) != count or logits.shape[-1] < 2:
            raise ValueError(
                "The default score needs logits over two or more classes, and this model gives "
                "none. Pass score=, or a forward= that returns them."
            )
        if logits.isnan().any():
            raise ValueError("The model gave NaN. Run it in float32.")
        return logits.softmax(-1)

    def _by_sample(self, scores: Float[np.ndarray, "condition sample"], rows: Any) -> Scores:
        present = self._present[rows]
        return np.where(np.stack([present, ~present]), scores[:, None], np.nan)

    def _by_token(self, scores: np.ndarray, real: np.ndarray, rows: np.ndarray) -> Scores:
        """Each sentence's mean over its tokens with the concept, and over its other tokens."""
        atoms, parses = self._concepts._atoms.at(rows), self._concepts._source.parses
        if parses:  # their positions do not count the padding
            fits = real.sum(1).tolist() == [len(parses[row][1].ids) for row in rows]
            columns = (real.cumsum(1) - 1).clip(0, atoms.shape[1] - 1)
        else:
            width = real.shape[1]
            fits = width == atoms.shape[1] or (width < atoms.shape[1] and real[:, 0].all())
            columns = np.broadcast_to(np.arange(width), real.shape)
        if not fits:
            raise ValueError(
                f"The tokens of samples {rows[0]} to {rows[-1]} are not the concepts' positions. "
                "Give the same text, in the same order and with the same padding."
            )
        atoms = np.take_along_axis(atoms, columns, 1) * real
        parts = np.stack([self._holds[atoms], ~self._holds[atoms] & (atoms > 0)])
        with np.errstate(invalid="ignore"):
            return (scores[:, None] * parts).sum(3) / parts.sum(2)
