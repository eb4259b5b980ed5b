"""Copy-paste adversarial examples: does adding what a unit detects change the prediction?"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer
from compolens.core.data.batches import digest, to_device
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import Result
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.neurons import plots
from compolens.neurons.activations.splits import group_ids
from compolens.neurons.causal.pastes import ImagePaster, NothingToPaste, WordPaster, image_at
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.formula import Formula
from compolens.neurons.inputs import with_images
from compolens.neurons.options import require_same_samples
from compolens.stats.estimate import Sample
from compolens.stats.permutation import sign_test

_EXAMPLES = 8
_PASTES = {"formula": "after", "random": "after_random"}


class PasteTest(Result):
    """What `paste_test` found."""

    @property
    def examples(self) -> list[Any]:
        """Up to 8 edited samples that the model classified as the target: images or pairs."""
        images = [self._tensors[name] for name in sorted(self._tensors)]
        return images or [tuple(pair) for pair in self._record["pairs"]]

    @property
    def trials(self) -> DataFrame:
        """Each `sample`, what was pasted, and the class `before`, `after` and `after_random`."""
        return frame(self._record["trials"])

    @property
    def p_value(self) -> float:
        """Of an exact one-sided sign test: does the formula's paste beat the random one?"""
        return sign_test(*map(self._successes, _PASTES))

    @property
    def explanation(self) -> str:
        """The success rate beside its control."""
        ours, random = (self._successes(paste).mean() for paste in _PASTES)
        return (
            f"Pasting in {self.settings['formula']} turns {ours:.0%} of {len(self.trials)} "
            f"predictions to class {self.settings['target']}, and a random paste {random:.0%} "
            f"(p = {self.p_value:.2g}). Nothing checks that the true label stays the same."
        )

    def to_frame(self) -> DataFrame:
        """The `success` rate of each `paste`, with its exact 95% interval over the `trials`."""
        rates = {paste: Sample(self._successes(paste)[None] * 1.0).mean() for paste in _PASTES}
        count = len(self._record["trials"])
        rows = [(paste, *rate.as_score().values(), count) for paste, rate in rates.items()]
        return frame(rows, ["paste", "success", "low", "high", "trials"])

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot both success rates."""
        return plots.paste_rates(self.to_frame(), ax)

    def __repr__(self) -> str:
        ours, random = (self._successes(paste).mean() for paste in _PASTES)
        return (
            f"PasteTest(success={ours:.2f}, random={random:.2f}, p_value={self.p_value:.2g}, "
            f"trials={len(self._record['trials'])})"
        )

    def _successes(self, paste: str) -> np.ndarray:
        return np.array(
            [t[_PASTES[paste]] == self.settings["target"] for t in self._record["trials"]]
        )


@in_step
def paste_test(
    model: Any,
    samples: Any,
    concepts: Concepts,
    *,
    formula: Formula | str,
    target: int,
    trials: int = 200,
    groups: Any = None,
    preprocess: Callable[[Any], Any] | None = None,
    forward: Forward | None = None,
    batch_size: int = 32,
    seed: int = 0,
    progress: bool = True,
) -> PasteTest:
    """Paste what a formula describes into samples, and count how often the model says `target`.

    An image gets a patch of another image, in which the formula holds. A sentence pair gets a
    word that turns the formula true. Each also gets a random paste, as the control. Samples
    that the model already classifies as the target are neither edited nor used for patches.

    Args:
        model: A classifier of any host.
        samples: In the concepts' order: preprocessed images, as a tensor, list or dataset;
            paths or PIL images; or a list of `(premise, hypothesis)` as text.
        concepts: The concepts of the same samples.
        formula: Usually that of a unit which drives the target: see `class_drivers`.
        target: The index of the class.
        trials: The most samples to edit.
        groups: A label for each sample, such as its video. One sample of a group is edited, as
            trials must be independent. Equal samples are one group.
        preprocess: As in `explain_neurons`.
        forward: `forward(model, batch)` gives logits for a tensor of images or a list of pairs.
            Pairs need it unless the model holds a tokenizer.
        batch_size: How many samples run at once.
        seed: Decides the samples, the patches and their places.
        progress: Whether to show a bar.

    Examples:
        >>> result = cl.paste_test(model, images, concepts, formula=found.formula(83), target=207)
    """
    require_integer("target", target, minimum=0)
    require_integer("trials", trials, minimum=1)
    require_integer("batch_size", batch_size, minimum=1)
    require_same_samples("samples", samples, concepts.shape[0])
    formula = formula if isinstance(formula, Formula) else Formula.parse(formula)
    samples, concepts = with_images(model, samples, concepts, preprocess)
    text = isinstance(samples[0], tuple | list) and isinstance(samples[0][0], str)
    paster = (WordPaster if text else ImagePaster)(samples, concepts, formula)
    host, rng = host_of(model), numpy_generator(seed, "paste")

    def item(sample: int) -> Any:
        return tuple(samples[sample]) if text else image_at(samples, sample)

    def classes(items: Sequence[Any]) -> list[int]:
        logits = _logits(host, list(items), forward)
        if logits.ndim != 2 or target >= logits.shape[1] or logits.isnan().any():
            raise ValueError(
                f"The model must give logits [sample, class], with a class {target} and no NaN, "
                f"but gave shape {tuple(logits.shape)}. Check target= and forward=."
            )
        return logits.argmax(1).tolist()

    def not_yet_target(pool: Any) -> Any:
        """In random order, each sample not classified as the target, with its class."""
        order = rng.permutation(pool).tolist()
        for start in range(0, len(order), batch_size):
            part = order[start : start + batch_size]
            predicted = classes(list(map(item, part)))
            yield from ((i, c) for i, c in zip(part, predicted, strict=True) if c != target)

    rows: list[dict[str, Any]] = []
    examples: list[Any] = []
    with frozen(host, seed), torch.no_grad():
        donors, others = [], []
        recipients = _one_of_each(
            not_yet_target(len(samples)), item, group_ids(groups, len(samples))
        )
        if paster.donors is not None:
            recipients = list(islice(recipients, trials + 1))
            donors = [sample for sample, _ in islice(not_yet_target(paster.donors), trials)]
            others = [sample for sample, _ in recipients]
        attempts = ((i, old, paster.edit(i, donors, others, rng)) for i, old in recipients)
        edits = islice((attempt for attempt in attempts if attempt[2]), trials)
        bar = iter(tqdm(edits, "Pasting", trials, leave=False, disable=not progress))
        while part := list(islice(bar, batch_size)):
            outcomes = classes([e.pasted for *_, e in part]), classes([e.control for *_, e in part])
            for (sample, before, edit), after, control in zip(part, *outcomes, strict=True):
                rows.append(
                    {"sample": sample, "pasted": edit.source, "pasted_random": edit.control_source}
                    | {"before": before, "after": after, "after_random": control}
                )
                if after == target and len(examples) < _EXAMPLES:
                    examples.append(edit.pasted if text else edit.pasted.cpu())
    if not rows:
        raise NothingToPaste(
            f"Nothing can be pasted for {formula}. Of the samples not yet classified as {target}, "
            "none can supply a patch of it, or be edited to make it true. Try another unit."
        )
    settings = {"formula": str(formula), "target": target, "seed": seed, "trials": trials}
    settings |= {"batch_size": batch_size, "groups": groups is not None}
    settings |= {"preprocess": preprocess is not None, "forward": forward is not None}
    settings |= described(host)
    record = {"settings": settings, "trials": rows, "pairs": examples if text else []}
    images = {} if text else {f"example/{i}": image for i, image in enumerate(examples)}
    return PasteTest._build(record, images)


def _one_of_each(candidates: Any, item: Callable[[int], Any], groups: np.ndarray) -> Any:
    seen: set[Any] = set()
    for sample, before in candidates:
        if not seen & (ties := {groups[sample], digest(item(sample))}):
            yield sample, before
        seen |= ties


def _logits(host: Host, items: list[Any], forward: Forward | None) -> Tensor:
    batch = torch.stack(items).to(host.device) if isinstance(items[0], Tensor) else items
    if forward:
        return main_output(forward(host.model, batch))
    if not isinstance(batch, Tensor):
        if getattr(host.model, "tokenizer", None) is None:
            raise TypeError("Pass forward=lambda model, pairs: ..., as the model has no tokenizer.")
        sides = map(list, zip(*batch, strict=True))
        batch = to_device(host.tokenizer(*sides, padding=True, return_tensors="pt"), host.device)
    return main_output(Batch(host, batch).run())
