"""The channels of a ResNet: Mu and Andreas (2020), "Compositional Explanations of Neurons"."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.utils.data import Dataset
from tqdm.auto import trange

from compolens.core.names import brief
from compolens.neurons.causal.adversarial import paste_test
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.explain import explain_neurons
from compolens.neurons.formula import CONCEPT, node
from compolens.report.neurons import GUIDE
from compolens.studies.common.output import Output
from compolens.studies.neurons.findings import Findings, strongest_pastes
from compolens.tasks import scenes
from compolens.vision.hooked_resnet import HookedResNet
from compolens.vision.images import Framing

MODEL = "timm/resnet18.a1_in1k"
_FOLDS = 5
_PUBLISHED = (
    "Mu and Andreas, with a ResNet-18 trained on Places365 and 22,210 images of Broden, report a "
    "fitted IoU that rises from 0.059 at length 1 to 0.099 at length 10, and a correlation of "
    "0.31 between fitted IoU and accuracy. They held no images out."
)


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed, its model and its data."""

    name: str
    scenes: int  # how many to generate, when no data is given
    trials: int
    length: int = 10
    beam: int = 10


PRESETS = {
    "quick": Preset("quick", 3000, 200),
    "medium": Preset("medium", 3000, 200),  # the short run is large enough for a trial
    "paper": Preset("paper", 22_210, 1000),
}


def run(
    out: Path, preset: Preset, *, model: str = MODEL, data: Path | None = None, **options: Any
) -> None:
    """Explain the last block's channels, analyse them, and write the results and the report."""
    output = Output("neurons-vision", out, preset, **options)
    if not output.main:  # there is one seed, so nothing to share out
        return
    resnet, seed = HookedResNet.from_pretrained(model, device=output.device), output.seed
    if data is None:
        images, concepts, classes, source = _generated(resnet, preset.scenes, seed)
    else:
        images, concepts, classes, source = _from_files(resnet, data.expanduser())
    pooled: list[Tensor] = []

    def record_means(maps: Tensor) -> Tensor:
        pooled.append(maps.mean((2, 3)).cpu())
        return maps

    site = f"blocks.{len(resnet.blocks) - 1}.hook_resid_post"
    search: dict[str, Any] = {"length": preset.length, "beam": preset.beam, "seed": seed}
    search["xor"] = False  # the paper's three operators
    found = explain_neurons(
        resnet, images, concepts, site=site, encode=record_means, batch_size=8, **search
    )
    attack = partial(
        paste_test, resnet, images, concepts, trials=preset.trials, batch_size=8, seed=seed
    )
    weights: Any = resnet.fc.weight
    findings = Findings(
        found,
        _head_correct(torch.cat(pooled), _largest(concepts, classes), seed),
        weights,
        resnet.class_names or [f"class {index}" for index in range(len(weights))],
        strongest_pastes(found, weights, attack),
    )
    findings.save(output.folder)
    output.write_results({"model": model, "data": source} | findings.record())
    lead = (
        f"We searched for the logical formula that best matches each of the {len(found)} channels "
        f"at {site} of {model}, over {len(concepts.names)} concepts in {len(images):,} {source}."
    )
    intro = (
        "These images have no labels among the model's classes. So accuracy here is that of a "
        "linear head that we train to name each image's scene or largest object, scored by "
        "cross-validation. Class weights and pastes use the model's own head."
    )
    scores, units = findings.sections("ResNet", intro, _PUBLISHED, images)
    output.write_report("What do these channels detect?", lead, [scores, GUIDE, units])


class _Scenes(Dataset[Tensor]):
    def __init__(self, count: int, seed: int, preprocess: Any) -> None:
        self._count, self._seed, self._preprocess = count, seed, preprocess

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        return self._preprocess(scenes.draw(index, seed=self._seed).image)


def _generated(resnet: HookedResNet, count: int, seed: int) -> tuple[Any, Concepts, list[str], str]:
    framing = Framing(resnet.preprocess, None)
    layers = np.empty((3, count, *framing.size), np.uint8)
    for index in trange(count, desc="Drawing scenes", leave=False):
        layers[:, index] = [framing(layer) for layer in scenes.draw(index, seed=seed).labels]
    concepts = Concepts.from_label_maps(list(layers), scenes.NAMES)
    images = _Scenes(count, seed, resnet.preprocess)
    return images, concepts, list(scenes.SHAPES), "generated scenes"


def _from_files(resnet: HookedResNet, data: Path) -> tuple[Any, Concepts, list[str], str]:
    if (data / "index.csv").is_file():
        # As in the paper, use only ADE20K's images if the folder has them.
        prefix = "ade20k/" if (data / "images" / "ade20k").is_dir() else ""
        concepts = Concepts.from_broden(data, preprocess=resnet.preprocess, prefix=prefix)
        places = [name for name in concepts.names if name.endswith("-s")]
        classes = places or [name for name in concepts.names if not name.endswith("-c")]
        return concepts.images, concepts, classes, "Broden images"
    concepts = Concepts.from_coco(_coco_file(data), preprocess=resnet.preprocess)
    return concepts.images, concepts.with_colors(), concepts.names, "COCO images"


def _coco_file(data: Path) -> Path:
    if data.is_file():
        return data
    files = sorted([*data.glob("*.json"), *data.glob("annotations/*.json")])
    files = [file for file in files if file.stem.startswith(("instances", "panoptic"))] or files
    if len(files) != 1:
        has = f"several: {brief(map(str, files))}" if files else "neither"
        raise FileNotFoundError(
            "--data must be a COCO annotation file, a folder with one, or a Broden folder with "
            f"index.csv. {data} has {has}."
        )
    return files[0]


def _largest(concepts: Concepts, classes: list[str]) -> Int[np.ndarray, " sample"]:
    """The class that covers most of each image; -1 if none is there."""
    labels, most = np.full(concepts.shape[0], -1), np.zeros(concepts.shape[0], np.int64)
    for index, name in enumerate(classes):
        covered = concepts._coverage(node(CONCEPT, name=name))
        labels[covered > most], most = index, np.maximum(covered, most)
    return labels


def _head_correct(
    features: Float[Tensor, "sample unit"], labels: Int[np.ndarray, " sample"], seed: int
) -> Float[np.ndarray, " sample"]:
    """Whether a linear head, trained on the other folds, gets each labelled sample's label."""
    known, correct = labels >= 0, np.full(len(labels), np.nan)
    if len(np.unique(labels[known])) < 2:
        raise ValueError("Give --data a set in which the largest objects are of several classes.")
    x, y = features.double().numpy()[known], labels[known]
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    folds = KFold(min(_FOLDS, len(y)), shuffle=True, random_state=seed)
    correct[known] = cross_val_predict(head, x, y, cv=folds) == y
    return correct
