"""Edits that make a formula true, each with a random edit of the same size and place."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, UInt8
from torch import Tensor

from compolens.neurons.concepts.neighbors import split_name
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.formula import NEIGHBORS, Formula
from compolens.vision import pictures
from compolens.vision.images import ImageFiles

MIN_COVERAGE = 0.01  # the least share of a donor image in which the formula must hold
PATCH_SIDES = (0.33, 1.0)  # as shares of the image's side
_SHOWN_SIDE = 224
_SIDES = ("pre:tok:", "hyp:tok:")

Picture = Float[Tensor, "channel height width"]


class NothingToPaste(ValueError):
    """The formula describes nothing that can be pasted into these samples."""


@dataclass(frozen=True)
class Edit:
    """One sample after each paste, and what was pasted: a word, or the sample it was cut from."""

    pasted: Any
    control: Any
    source: int | str
    control_source: int | str


def image_at(samples: Any, index: int) -> Picture:
    """An image of a dataset, whose items may also hold a label."""
    item = samples[index]
    image = item[0] if isinstance(item, tuple | list) else item
    if not isinstance(image, Tensor) or image.ndim != 3:
        raise TypeError(
            "samples must hold preprocessed images [channel, height, width], or "
            f"(premise, hypothesis) as text, but sample {index} is a {type(image).__name__}."
        )
    return image


def visible(
    versions: Sequence[Picture], samples: Any, concepts: Concepts, sample: int
) -> UInt8[Tensor, "version height width 3"]:
    """A sample and its edits as pictures. If it has a file, that gives their true colours."""
    stacked = torch.stack(list(versions)).float().cpu()
    if (scale := _SHOWN_SIDE / max(stacked.shape[2:])) < 1:
        stacked = F.interpolate(stacked, scale_factor=scale, mode="area")
    frames = concepts._source.frames
    if isinstance(samples, ImageFiles) and frames and stacked.shape[1] == 3:
        box, turned = frames.boxes[sample], bool(frames.turned[sample])
        true = pictures.picture(samples.files[sample], box, turned=turned)
        pixels = torch.tensor(np.array(true.resize([*stacked.shape[:1:-1]])), device="cpu") / 255
        spread, mean = torch.std_mean(stacked[0], (1, 2), keepdim=True)
        wanted = torch.std_mean(pixels.permute(2, 0, 1), (1, 2), keepdim=True)
        stacked = ((stacked - mean) / spread.clamp(min=1e-6) * wanted[0] + wanted[1]).clamp(0, 1)
    elif versions[0].dtype == torch.uint8:
        stacked /= 255
    column = np.array(pictures.picture(torch.cat(list(stacked), 1)))  # so all share one scale
    return torch.from_numpy(column).unflatten(0, (len(versions), -1))


class ImagePaster:
    """Cuts the region where a formula holds from a donor image, and pastes it on a recipient."""

    def __init__(self, samples: Any, concepts: Concepts, formula: Formula) -> None:
        if len(concepts.shape) not in (1, 3):
            raise ValueError("Images need concepts of shape [sample, height, width] or [sample].")
        self._samples, self._concepts, self._holds = samples, concepts, concepts._truth(formula)
        covered = concepts._coverage(formula) / np.prod(concepts.shape[1:])
        self.donors = np.flatnonzero(covered >= MIN_COVERAGE)

    def edit(
        self, recipient: int, donors: Sequence[int], others: Sequence[int], rng: np.random.Generator
    ) -> Edit | None:
        """The control has the patch's outline, size and place, and another image's pixels."""
        donors, others = ([s for s in pool if s != recipient] for pool in (donors, others))
        if not donors or not others:
            return None
        donor, other = int(rng.choice(donors)), int(rng.choice(others))
        image = image_at(self._samples, recipient)
        size = np.array(image.shape[1:])
        region = self._region(donor, size).to(image.device)
        rows, columns = (region.any(axis).nonzero()[:, 0] for axis in (1, 0))
        box = (..., slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1))
        cut = np.array(region[box].shape)
        scaled = np.maximum(cut * rng.uniform(*PATCH_SIDES) / (cut / size).max(), 1).astype(int)
        top, left = rng.integers(size - scaled + 1)
        place = (..., slice(top, top + scaled[0]), slice(left, left + scaled[1]))
        alpha = _resized(region[None][box], scaled)

        def with_patch_from(sample: int) -> Picture:
            patch, result = _resized(image_at(self._samples, sample)[box], scaled), image.clone()
            result[place] = torch.lerp(image[place].float(), patch, alpha).to(image.dtype)
            return result

        return Edit(with_patch_from(donor), with_patch_from(other), donor, other)

    def _region(self, sample: int, size: np.ndarray) -> Bool[Tensor, "height width"]:
        mask = self._holds[self._concepts._atoms.at([sample])]
        grid = torch.from_numpy(mask).view(1, *self._concepts.shape[1:] or (1, 1))
        return F.adaptive_max_pool2d(grid.float(), tuple(size.tolist()))[0] > 0


class WordPaster:
    """Inserts a word that turns a formula true into a premise or a hypothesis."""

    donors = None

    def __init__(self, samples: Any, concepts: Concepts, formula: Formula) -> None:
        self._samples, self._concepts = samples, concepts

        def names_in(leaf: Formula) -> list[str]:
            near = concepts._neighbors[leaf._name] if leaf._kind == NEIGHBORS else []
            return [leaf._name, *near]

        already = concepts._truth(formula)
        wanted = [n for leaf, sign in formula._literals() if sign >= 0 for n in names_in(leaf)]
        # For each word, the atoms in which adding it turns the formula from false to true.
        self._turns = {
            name: ~already
            & formula._truth(lambda leaf, n=name: concepts._atoms_of(leaf) | (n in names_in(leaf)))  # type: ignore[misc]
            for name in wanted
            if name.startswith(_SIDES)
        }
        if not self._turns:
            raise NothingToPaste(f"{formula} names no word to insert, such as hyp:tok:nobody.")
        self._others = {
            side: [n for n in concepts.names if n.startswith(side) and n not in self._turns]
            for side in _SIDES
        }

    def edit(
        self, recipient: int, _donors: Any, _others: Any, rng: np.random.Generator
    ) -> Edit | None:
        """The control has another of the concepts' words in the same place."""
        atom = self._concepts._atoms.at([recipient])[0, 0]
        if not (names := [name for name, turns in self._turns.items() if turns[atom]]):
            return None
        side, word = split_name(names[rng.integers(len(names))])
        if not (others := self._others[side]):
            return None
        other = split_name(others[rng.integers(len(others))])[1]
        pair, which = list(self._samples[recipient]), _SIDES.index(side)
        text = pair[which]
        at = rng.choice([match.start() for match in re.finditer(r"\S+", text)] or [0])
        pasted, control = (
            (*pair[:which], f"{text[:at]}{new} {text[at:]}", *pair[which + 1 :])
            for new in (word, other)
        )
        return Edit(pasted, control, word, other)


def _resized(picture: Tensor, size: np.ndarray) -> Picture:
    return F.interpolate(picture[None].float(), size.tolist(), mode="bilinear", antialias=True)[0]
