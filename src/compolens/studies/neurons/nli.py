"""Neurons in inference models: Mu and Andreas (2020), "Compositional Explanations of Neurons"."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.batches import to_device
from compolens.core.runtime.seeds import fork_rng, numpy_generator
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.pretrained import load_encoder
from compolens.neurons.causal.adversarial import paste_test
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.report.neurons import GUIDE
from compolens.studies.common.fine_tuning import Plan, fine_tune
from compolens.studies.common.output import Output
from compolens.studies.neurons.findings import Findings, strongest_pastes
from compolens.studies.neurons.nli_models import Logits, Pooled, Recurrent, Texts
from compolens.tasks import nli
from compolens.tasks.nli import Pair

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_PROBE_PAIRS, _MIN_PAIRS = 10_000, 100
_PUBLISHED = (
    "Mu and Andreas trained the LSTM on all of SNLI, to an accuracy of 0.79. They are reported "
    "to find a correlation of -0.60 between fitted IoU and accuracy: the best explained units "
    "encode shortcuts."
)


@dataclass(frozen=True, kw_only=True)
class Preset:
    """All settings of a run, except its seed, its model and its data.

    Attributes:
        lstm: The arguments of `Recurrent`. As published, embeddings start with a deviation of 1.
            The short presets start them smaller; findings/README.md says what that changes.
        explained: How many of the LSTM's units get a formula. By default all.
        transformer_epochs: With 0, only the paper's LSTM runs.
    """

    name: str
    generated: int  # how many pairs to generate, when no data is given
    max_training: int
    lstm_epochs: int
    lstm: dict[str, Any] = field(default_factory=dict)
    lstm_rate: float = 1e-3
    explained: int | None = None
    transformer_epochs: int = 2
    length: int
    trials: int
    beam: int = 10
    resumes: bool = False


_QUICK = Preset(
    name="quick",
    generated=10_000,
    max_training=10_000,
    lstm_epochs=3,
    lstm={"hidden": 48, "units": 192, "spread": 0.1},
    lstm_rate=3e-3,
    length=5,
    trials=200,
)
# The published sizes and rate.
_MEDIUM = Preset(
    name="medium",
    generated=20_000,
    max_training=20_000,
    lstm_epochs=4,
    lstm={"spread": 0.1},
    explained=256,
    transformer_epochs=0,
    length=5,
    trials=200,
    resumes=True,
)
_PAPER = Preset(
    name="paper",
    generated=33_000,
    max_training=550_000,
    lstm_epochs=6,
    length=30,
    trials=1000,
    resumes=True,
)
PRESETS = {preset.name: preset for preset in (_QUICK, _MEDIUM, _PAPER)}


def run(
    out: Path, preset: Preset, *, model: str = MODEL, data: Path | None = None, **options: Any
) -> None:
    """Train both classifiers, explain their last hidden layers, and write results and report."""
    output = Output("neurons-nli", out, preset, **options)
    if not output.main:  # there is one seed, so nothing to share out
        return
    seed, device = output.seed, output.device
    train, validation, probe = _pairs(data, preset, seed)
    encoder = load_encoder(model, device=device, pretrained=True, seed=seed)
    texts = [pair.texts for pair in probe]
    parsed = [pair.tagged for pair in probe if pair.tagged]
    concepts = Concepts.from_pairs(parsed if len(parsed) == len(probe) else texts)
    concepts = concepts.with_neighbors(encoder)
    with fork_rng(seed):
        lstm = Recurrent([pair.texts for pair in train], **preset.lstm)
        transformer = Pooled(encoder)
    search: dict[str, Any] = {"length": preset.length, "beam": preset.beam, "seed": seed}
    search["xor"] = False  # the paper's three operators
    search["groups"] = nli.families(probe)
    # Each classifier, with its batch size, learning rate and epochs.
    recipes: dict[str, Any] = {
        "LSTM": (lstm, 100, preset.lstm_rate, preset.lstm_epochs),
        "Transformer": (transformer, 32, 2e-4, preset.transformer_epochs),
    }
    findings = {}
    for name, (classifier, size, rate, epochs) in recipes.items():
        if not epochs:
            continue
        print(f"\n{name}", flush=True)
        batches, checks = (_labelled(classifier, p, size, seed) for p in (train, validation))
        plan = Plan(epochs * len(batches), rate, validate_every=len(batches))
        training: dict[str, Any] = {"seed": seed, "checkpoint": output.checkpoint(name.lower())}
        training["train_mode"] = classifier is lstm
        fine_tune(classifier.to(device), _loss, batches, checks, plan, **training)
        parts = [texts[start : start + 64] for start in range(0, len(texts), 64)]
        with torch.no_grad():
            predicted = torch.cat([_logits(classifier, part) for part in parts]).argmax(1)
        correct = (predicted.cpu() == torch.tensor([pair.label for pair in probe])).double().numpy()
        inputs = [classifier.batch(part) for part in parts]
        some = {"units": preset.explained} if classifier is lstm else {}
        found = classifier.explain(inputs, concepts, **search, **some)
        pasting: dict[str, Any] = {"forward": _logits, "trials": preset.trials, "seed": seed}
        attack = partial(paste_test, classifier, texts, concepts, **pasting)
        weights = classifier.head.weight[:, : len(found)]
        pastes = strongest_pastes(found, weights, attack)
        findings[name] = Findings(found, correct, weights, nli.LABELS, pastes)
        print(f"Accuracy {correct.mean():.3f}.")
        findings[name].save(output.folder / name.lower())

    source = "generated pairs" if data is None else f"pairs from {data.resolve().name}"
    results = {"model": model, "data": source, "training_pairs": len(train)}
    output.write_results(results | {name.lower(): f.record() for name, f in findings.items()})
    lead = (
        f"We trained on {len(train):,} {source} to say whether a premise entails a "
        f"hypothesis. Then we searched, on {len(probe):,} other pairs, for the logical formula "
        f"over {len(concepts.names):,} concepts that best matches each unit. NEIGHBORS(word) is "
        f"that word or one of the five nearest to it in the embeddings of {model}."
    )
    intros = {
        "LSTM": "The hidden layer of the paper's classifier. A unit is active above 0, and is "
        "explained if that is so for at least 5% of the pairs.",
        "Transformer": f"The last MLP of {model}, fine-tuned with a linear head on each neuron's "
        "mean over the tokens. A neuron is active in the tenth of the pairs where that is highest.",
    }
    sections = [
        result.sections(
            name, f"{intros[name]} Accuracy: {result.correct.mean():.2f}.", _PUBLISHED, texts
        )
        for name, result in findings.items()
    ]
    scores, units = zip(*sections, strict=True)
    output.write_report("What do these neurons respond to?", lead, [*scores, GUIDE, *units])


def _pairs(data: Path | None, preset: Preset, seed: int) -> tuple[list[Pair], ...]:
    """The pairs for training, for choosing the epoch, and for explaining the units."""
    if data is None:
        train, probe = nli.split(nli.generate(preset.generated, seed), 0.3, seed)
    else:
        train, probe = nli.read_splits(data.expanduser(), seed)
    if min(len(train), len(probe)) < _MIN_PAIRS:
        raise ValueError(
            f"The study needs at least {_MIN_PAIRS} pairs to train on and {_MIN_PAIRS} to probe "
            f"with, but has {len(train)} and {len(probe)}."
        )
    kept = numpy_generator(seed, "training").permutation(len(train))[: preset.max_training]
    return *nli.split([train[index] for index in sorted(kept)], 0.05, seed), probe[:_PROBE_PAIRS]


def _labelled(classifier: Any, pairs: Sequence[Pair], size: int, seed: int) -> list[Any]:
    """Batches of pairs with premises of about one length, so that they need little padding."""
    order = numpy_generator(seed, "batches").permutation(len(pairs))
    ordered = sorted((pairs[index] for index in order), key=lambda pair: len(pair.premise) // 20)
    count, batches = math.ceil(len(ordered) / size), []
    for index in range(count):  # of equal sizes, as batch norm fails on a last batch of one
        part = ordered[len(ordered) * index // count : len(ordered) * (index + 1) // count]
        labels = torch.tensor([pair.label for pair in part])
        batches.append((classifier.batch([pair.texts for pair in part]), labels))
    return batches


def _loss(classifier: Any, batch: Any) -> Float[Tensor, ""]:
    """Cross-entropy in training. In validation the error rate, whose minimum comes much later."""
    logits, labels = classifier(**batch[0]), batch[1]
    if torch.is_grad_enabled():
        return F.cross_entropy(logits, labels)
    return (logits.argmax(1) != labels).float().mean()


def _logits(classifier: Any, pairs: Texts) -> Logits:
    return classifier(**to_device(classifier.batch(pairs), host_of(classifier).device))
