"""Copy-paste adversarial examples: does adding what a unit detects change the prediction?"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer
from compolens.core.data.batches import digest, to_device
from compolens.core.names import nearest
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.hosts.adapters.detect import host_of, in_step
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.neurons.causal.mediation import UnitWatch
from compolens.neurons.causal.paste_result import PasteTest
from compolens.neurons.causal.pastes import (
    ImagePaster,
    NothingToPaste,
    WordPaster,
    image_at,
    visible,
)
from compolens.neurons.concepts.files.class_tables import read_classes
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.dependence.splits import group_ids
from compolens.neurons.formula import Formula
from compolens.neurons.inputs import with_images
from compolens.neurons.options import require_same_samples
from compolens.neurons.results.explanations import Explanations

_EXAMPLES, _SHOWN = 8, 6


@in_step
def paste_test(
    model: Any,
    samples: Any,
    concepts: Concepts,
    *,
    formula: Formula | str | None = None,
    target: int | str,
    explanations: Explanations | None = None,
    unit: int | None = None,
    dictionaries: Mapping[str, Any] | None = None,
    class_names: Any = None,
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
        formula: What to paste. By default that of `unit`.
        target: The class, by its index or its name.
        explanations: The result of `explain_neurons` at one site, which has `unit`.
        unit: Usually one that drives the target: see `class_drivers`. The result then has its
            response, and how much of the change is undone by holding it at its old values.
        dictionaries: `{site: sae}`, if the units were explained with `encode=sae.encode`.
        class_names: A class table. By default `model.class_names`, or the config's `id2label`.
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
        >>> result = cl.paste_test(model, images, concepts, explanations=found, unit=83, target=207)
    """
    require_integer("trials", trials, minimum=1)
    require_integer("batch_size", batch_size, minimum=1)
    require_same_samples("samples", samples, concepts.shape[0])
    if (unit is None) != (explanations is None) or (unit is None and formula is None):
        raise TypeError("Pass explanations= and unit= together, or formula=, or all three.")
    if dictionaries is not None and unit is None:
        raise TypeError("dictionaries= is for holding a feature. Pass explanations= and unit= too.")
    if explanations is not None and unit is not None:
        if not isinstance(explanations, Explanations):
            raise TypeError("explanations must be those of one site. Of several, pass found[site].")
        formula = explanations.formula(unit) if formula is None else formula
    formula = formula if isinstance(formula, Formula) else Formula.parse(formula)  # type: ignore[arg-type]
    samples, concepts = with_images(model, samples, concepts, preprocess)
    text = isinstance(samples[0], tuple | list) and isinstance(samples[0][0], str)
    paster = (WordPaster if text else ImagePaster)(samples, concepts, formula)
    host, rng = host_of(model), numpy_generator(seed, "paste")
    names = _class_names(model, class_names)
    label = _class_index(target, names)
    watch = None
    if explanations is not None:
        watch = UnitWatch(host, explanations, unit, dictionaries, text, seed)

    def item(sample: int) -> Any:
        return tuple(samples[sample]) if text else image_at(samples, sample)

    def logits_of(items: Sequence[Any]) -> Tensor:
        logits = _logits(host, list(items), forward)
        if logits.ndim != 2 or label >= logits.shape[1] or logits.isnan().any():
            raise ValueError(
                f"The model must give logits [sample, class], with a class {label} and no NaN, "
                f"but gave shape {tuple(logits.shape)}. Check target= and forward=."
            )
        if class_names is not None and names.keys() != set(range(logits.shape[1])):
            raise ValueError(
                f"class_names has {len(names)} names for {logits.shape[1]} classes. It needs one "
                "for each, numbered from 0."
            )
        return logits

    def not_yet_target(pool: Any) -> Any:
        """In random order, each sample not classified as the target, with its class."""
        order = rng.permutation(pool).tolist()
        for start in range(0, len(order), batch_size):
            part = order[start : start + batch_size]
            predicted = logits_of(list(map(item, part))).argmax(1).tolist()
            yield from ((i, c) for i, c in zip(part, predicted, strict=True) if c != label)

    rows: list[dict[str, Any]] = []
    examples: list[Any] = []
    shown: list[tuple[int, list[Any]]] = []
    with frozen(host, seed), torch.no_grad(), watch.runner.open() if watch else nullcontext():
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
            versions = [(item(sample), edit.pasted, edit.control) for sample, _, edit in part]
            originals, pasted, controls = zip(*versions, strict=True)
            if watch:
                logits, measures = watch.compare(logits_of, originals, pasted, controls, label)
            else:
                logits, measures = [logits_of(pasted), logits_of(controls)], [{}] * len(part)
            outcomes = zip(*(own.argmax(1).tolist() for own in logits), measures, strict=True)
            for (sample, before, edit), own, (after, control, measured) in zip(
                part, versions, outcomes, strict=True
            ):
                shown.append((len(rows), list(own)))
                rows.append(
                    {"sample": sample, "pasted": edit.source, "pasted_random": edit.control_source}
                    | {"before": before, "after": after, "after_random": control}
                    | measured
                )
                if after == label and len(examples) < _EXAMPLES:
                    examples.append(edit.pasted if text else edit.pasted.cpu())
            shown = sorted(shown, key=lambda entry: rows[entry[0]]["after"] != label)[:_SHOWN]
    if not rows:
        raise NothingToPaste(
            f"Nothing can be pasted for {formula}. Of the samples not yet classified as {target}, "
            "none can supply a patch of it, or be edited to make it true. Try another unit."
        )
    settings = {"formula": str(formula), "target": label, "seed": seed, "trials": trials}
    settings |= {
        "unit": None if unit is None else int(unit),
        "class_names": class_names is not None,
    }
    settings |= {"explanations": explanations and explanations.settings["site"]}
    settings |= {"batch_size": batch_size, "groups": groups is not None}
    settings |= {"dictionaries": dictionaries is not None}
    settings |= {"preprocess": preprocess is not None, "forward": forward is not None}
    settings |= described(host)
    record: dict[str, Any] = {
        "settings": settings,
        "trials": rows,
        "pairs": examples if text else [],
    }
    seen = {label, *(row[when] for row in rows for when in ("before", "after", "after_random"))}
    record["classes"] = {str(index): names[index] for index in sorted(seen & set(names))}
    record["shown"] = [] if text else [trial for trial, _ in shown]
    images = {} if text else {f"example/{i}": image for i, image in enumerate(examples)}
    for place, (trial, three) in enumerate([] if text else shown):
        images[f"shown/{place}"] = visible(three, samples, concepts, rows[trial]["sample"])
    return PasteTest._build(record, images)


def _class_names(model: Any, given: Any) -> dict[int, str]:
    if given is not None:
        table = read_classes(given, where="class_names")
        return {index: name or str(index) for index, name in table if isinstance(index, int)}
    config = getattr(model, "config", None)
    given = getattr(model, "class_names", None) or getattr(config, "id2label", None) or ()
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    return {int(index): str(name) for index, name in pairs}


def _class_index(target: Any, names: dict[int, str]) -> int:
    """A name may also be one of several that are separated by commas, as ImageNet's are."""
    if not isinstance(target, str):
        require_integer("target", target, minimum=0)
        return int(target)
    if not names:
        raise ValueError(
            f"The model has no names for its classes. For {target!r}, pass class_names=."
        )
    found = [index for index, name in names.items() if name == target]
    found = found or [index for index, name in names.items() if target in name.split(", ")]
    if len(found) > 1:
        raise ValueError(f"{target!r} names the classes {found}. Pass one of those indices.")
    if not found:
        raise ValueError(
            f"No class is {target!r}. Nearest: {nearest(list(names.values()), target)}."
        )
    return found[0]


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
