"""`Concepts`: the named masks that formulas are made of."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from scipy import sparse
from torch import Tensor

from compolens.core.data.tables import frame
from compolens.core.lazy_types import DataFrame
from compolens.core.names import as_list, brief, nearest, select
from compolens.core.results.result import displayed
from compolens.core.results.saved import PathLike
from compolens.neurons.concepts import arrays, atoms, colors, in_batches, neighbors, sentences
from compolens.neurons.concepts.atoms import Atoms
from compolens.neurons.concepts.files import broden, coco, folders, label_images
from compolens.neurons.concepts.source import Source
from compolens.neurons.formula import CONCEPT, NEIGHBORS, Formula, node
from compolens.stats.verdicts import require_shares
from compolens.vision.images import ImageFiles, Size


class Concepts:
    """Named concepts, each true or false at every position of every sample.

    Build them with a `from_` method, and put several kinds together with `a + b`. A concept of a
    whole sample is true at all of its positions. They are held compressed: about a byte for each
    position, however many concepts there are.
    """

    _source: Source
    _neighbors: dict[str, list[str]]

    def __init__(self, *_: Any) -> None:
        raise TypeError("Build concepts with Concepts.from_masks or another from_ method.")

    @classmethod
    def from_masks(cls, masks: Mapping[str, Any]) -> Self:
        """From a bool tensor or array `[sample, *position]`, or `[sample]`, for each name."""
        return cls._of(arrays.from_masks(masks))

    @classmethod
    def from_label_maps(
        cls,
        maps: Any,
        names: Any,
        *,
        ignore: Any = (),
        layered: bool | None = None,
        preprocess: Callable[[Any], Any] | None = None,
        size: int | Size | None = None,
    ) -> Self:
        """From integer labels.

        Args:
            maps: A tensor or array `[sample, *position]`, or a list of them: layers that may
                overlap, such as objects and their parts, and that share one numbering.
            names: A class table, as in `from_folders`. For layers with numberings of their own,
                add up several `Concepts`.
            ignore: Labels that stand for no concept. Their positions still count, and
                `NOT c` is true there.
            layered: Whether a list holds layers, or a map for each sample. By default PIL images
                are samples. So are matrices of several sizes, or with `preprocess`. Other arrays
                are layers.
            preprocess: For maps of whole images, as in `from_folders`. Without it, the maps must
                already have the resize and crop of the model's input.
            size: The size of the masks after `preprocess`.
        """
        return cls._of(arrays.from_label_maps(maps, names, ignore, layered, preprocess, size))

    @classmethod
    def from_folders(
        cls,
        images: PathLike,
        labels: PathLike,
        *,
        names: Any = None,
        preprocess: Callable[[Any], Any],
        size: int | Size | None = None,
        color_table: Any = None,
        ignore: Any = (),
        label_suffix: str = "",
        stems: tuple[str, str] | None = None,
        orientation: Literal["displayed", "stored"] | None = None,
        progress: bool = True,
    ) -> Self:
        """From a folder of images and a folder of label PNGs, which are paired by their names.

        The samples are the images, sorted by path. Pass `concepts.images` as the data.

        Args:
            images: The folder of images, with its subfolders.
            labels: The folder of label maps: grey, palette or RGB.
            names: `names[i]` is the class with the grey value or palette index `i`. Or a mapping
                in either direction, a table, or its JSON or CSV file.
            preprocess: What turns a PIL image into the model's input, such as
                `model.preprocess`. The masks get its resize and crop.
            size: The size of the masks. By default half that of the model's input.
            color_table: For RGB labels: `{name: (r, g, b)}`, a colour for each of `names`, or a
                table or file. A colour may be in hex.
            ignore: Values, colours or names that stand for no concept.
            label_suffix: What a label's stem has after its image's, such as `"_L"`.
            stems: How an image and its label are named, where that does not show: with `*` for
                what they have in common, as in `("*_left", "*_ids")`.
            orientation: As in `from_coco`.
            progress: Whether to show a bar.
        """
        classes = label_images.Classes(names, color_table, ignore)
        options = (preprocess, size, label_suffix, stems, orientation, progress)
        return cls._of(folders.read(images, labels, classes, *options))

    @classmethod
    def from_sets(cls, sets: Iterable[Iterable[str]]) -> Self:
        """From a set for each sample: the names of the concepts that the whole sample has."""
        return cls._of(arrays.from_sets(sets))

    @classmethod
    def from_coco(
        cls,
        annotations: PathLike,
        *,
        preprocess: Callable[[Any], Any],
        images: PathLike | None = None,
        masks: PathLike | None = None,
        size: int | Size | None = None,
        supercategories: bool = False,
        orientation: Literal["displayed", "stored"] | None = None,
        progress: bool = True,
    ) -> Self:
        """From a COCO file: polygons, run-length masks or panoptic segments.

        The samples are the file's images, in its order. Pass `concepts.images` as the data.

        Args:
            annotations: The JSON file.
            preprocess: What turns a PIL image into the model's input, such as
                `model.preprocess`. The masks get its resize and crop.
            images: The folder of images, if it is not in its usual place.
            masks: The folder of panoptic PNG files, if it is not in its usual place.
            size: The size of the masks. By default half that of the model's input.
            supercategories: Whether to add concepts such as `super:animal`.
            orientation: How photographs with an EXIF orientation were annotated. By default the
                annotated sizes decide; where they cannot, it must be given.
            progress: Whether to show a bar.
        """
        options = (preprocess, images, masks, size, supercategories, orientation, progress)
        return cls._of(coco.read(annotations, *options))

    @classmethod
    def from_broden(
        cls,
        folder: PathLike,
        *,
        preprocess: Callable[[Any], Any] | None = None,
        categories: Sequence[str] | None = None,
        prefix: str = "",
        size: int | Size | None = None,
        progress: bool = True,
    ) -> Self:
        """From a folder in the format of Broden (Bau et al., 2017), in the order of its index.

        Args:
            folder: Holds `index.csv`, `label.csv` and `images/`.
            preprocess: As in `from_coco`. Without it the masks stay as they are stored, and
                there is no `concepts.images`.
            categories: The columns to read, such as `["object", "color"]`. By default all.
            prefix: Keeps the images whose path starts with this, such as `"ade20k/"`.
            size: The size of the masks after `preprocess`.
            progress: Whether to show a bar.
        """
        return cls._of(broden.read(folder, preprocess, categories, prefix, size, progress))

    @classmethod
    def from_parses(
        cls, parses: Iterable[Any], *, tokenizer: Any = None, words: int = 2000
    ) -> Self:
        """Concepts of each token: `tok:dog`, `pos:NOUN`, `tag:NN`, `dep:obj`, `feat:Number=Sing`.

        Args:
            parses: Sentences from `compolens.read_conllu`, lists of `(word, tag)`, or plain text.
            tokenizer: A TransformerLens or nnsight model, or a fast Hugging Face tokenizer. Each
                token then gets the concepts of its word, and special tokens such as BOS are
                left out. Without it, a position is a word.
            words: How many of the commonest words become concepts, in lower case.
        """
        return cls._of(sentences.from_parses(parses, tokenizer, words))

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Any, Any]], *, words: int = 2000) -> Self:
        """Concepts of each (premise, hypothesis): `pre:tok:dog`, `hyp:tag:nn`, and their overlap.

        Args:
            pairs: Each sentence is plain text, a list of `(word, tag)`, or from `read_conllu`.
            words: How many of the commonest words become concepts, in lower case.
        """
        return cls._of(sentences.from_pairs(pairs, words))

    def with_neighbors(
        self,
        embeddings: Any,
        *,
        vocabulary: Sequence[str] | Mapping[str, int] | None = None,
        tokenizer: Any = None,
        count: int = 5,
    ) -> Self:
        """The same concepts, with `NEIGHBORS(word)`: that word or one of the nearest, by cosine.

        Args:
            embeddings: A matrix `[word, dimension]`, a mapping from words to vectors, or a
                model, whose input embeddings are then averaged over each word's tokens.
            vocabulary: The word of each row of a matrix.
            tokenizer: For a model that holds none.
            count: How many neighbors a word has, among the words that are concepts.
        """
        found = neighbors.nearest_words(self.names, embeddings, vocabulary, tokenizer, count)
        return self._of(self._source, found)

    def with_colors(self, *, images: Any = None, progress: bool = True) -> Self:
        """The same concepts, with each pixel's colour: `color:red` and ten others.

        Args:
            images: Paths, PIL images, or pixels that are not normalized, for concepts that have
                no `images` of their own.
            progress: Whether to show a bar.
        """
        return self + self._of(colors.read(self._source, images, progress))

    def select(self, *patterns: str) -> Self:
        """Only the concepts whose names match, as in `select("pos:*", "feat:*", "!pos:X")`.

        `NEIGHBORS(word)` then covers only words that are kept.
        """
        wanted = [pattern for given in patterns for pattern in as_list(given)]
        listing = {"kind": "concept", "listing": "concepts.names"}
        kept = select(self.names, wanted, default=self.names, **listing)
        columns = [self._column_of[CONCEPT, name] for name in kept]
        source, left = replace(self._source, names=kept, atoms=self._atoms.only(columns)), set(kept)
        near = {n: [w for w in words if w in left] for n, words in self._neighbors.items()}
        return self._of(source, {name: words for name, words in near.items() if name in left})

    def pooled(self, *, min_share: float = 0.0) -> Self:
        """As concepts of whole samples, for a class token or for units with `pool=`.

        Args:
            min_share: A sample has a concept that is true at more than this share of it.
        """
        require_shares(min_share=min_share)
        counts = self._atoms.positions().tocoo()
        enough = counts.data > min_share * self._atoms.per_sample()[counts.row]
        members = atoms.true_at(np.column_stack([counts.row, counts.col])[enough], counts.shape)
        builder = atoms.Builder(len(self.names))
        builder.add([atoms.Layer.of_sets(np.arange(self.shape[0])[:, None], members)])
        whole = replace(self._source, position=(), atoms=builder.finish(), parses=None)
        return self._of(whole, self._neighbors)

    @property
    def names(self) -> list[str]:
        """The names, in the order that breaks ties in a search."""
        return list(self._source.names)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(sample, *position)`."""
        return (len(self._atoms.segments), *self._source.position)

    @property
    def neighbors(self) -> dict[str, list[str]]:
        """For each name, the other concepts that `NEIGHBORS(name)` covers."""
        return copy.deepcopy(self._neighbors)

    @property
    def images(self) -> ImageFiles:
        """A dataset of the preprocessed images, in the concepts' order. `.files` has the paths."""
        if self._source.images is None:
            raise AttributeError(
                "Only from_folders, from_coco and from_broden, with preprocess=, give images."
            )
        return self._source.images

    def to_frame(self) -> DataFrame:
        """A row for each `concept`, with how many `samples` and `positions` have it."""
        occurs = self._atoms.positions()
        counts = {"samples": (occurs > 0).sum(0), "positions": occurs.sum(0)}
        return frame({"concept": self.names} | counts)

    def __getitem__(self, samples: Any) -> Self:
        """The concepts and `images` of some samples: a slice, their indices, or a bool for each.

        Examples:
            >>> first, rest = concepts[:20], concepts[20:]
        """
        index = samples if isinstance(samples, slice) else arrays.as_numpy(samples)
        if not isinstance(index, slice) and (index.ndim != 1 or index.dtype.kind not in "biu"):
            raise TypeError(
                "Index concepts with a slice, a list of sample numbers, or a bool for each sample, "
                f"not {repr(samples)[:60]}. To choose by name, use select()."
            )
        numbers = () if isinstance(index, slice) or index.dtype == bool else index.tolist()
        if 2 < len(numbers) == self.shape[0] and set(numbers) == {0, 1}:
            raise TypeError("A mask must be of bools. As numbers, 0 and 1 are two samples.")
        if not len(chosen := np.arange(self.shape[0])[index]):
            raise ValueError(f"That leaves none of the {self.shape[0]} samples. Choose some.")
        return self._of(self._source.of_samples(chosen), self._neighbors)

    __iter__ = None  # or Python would iterate by `__getitem__`

    def __add__(self, other: "Concepts") -> Self:
        if not isinstance(other, Concepts):
            return NotImplemented
        if self.shape[0] != other.shape[0] or len({self.shape[1:], other.shape[1:]} - {()}) > 1:
            raise ValueError(
                f"Concepts of shapes {self.shape} and {other.shape} cannot be added. They need "
                "the same samples, and the same positions unless one describes whole samples."
            )
        return self._of(self._source.joined(other._source), self._neighbors | other._neighbors)

    def __repr__(self) -> str:
        return f"Concepts({len(self._source.names)} concepts, shape={self.shape})"

    def _repr_html_(self) -> str:
        return displayed("Concepts", self._description(), self.to_frame())

    def _description(self) -> str:
        samples, *position = self.shape
        each = f", each of {' by '.join(map(str, position))} positions" if position else ""
        return f"{len(self._source.names):,} concepts over {samples:,} samples{each}."

    @classmethod
    def _of(cls, source: Source, near: dict[str, list[str]] | None = None) -> Self:
        if not source.names:
            raise ValueError("There are no concepts. Give at least one.")
        if wrong := [name for name in source.names if not isinstance(name, str) or not name]:
            raise TypeError(f"A concept's name must be text, and not empty: {brief(wrong)}.")
        if twice := [name for name, count in Counter(source.names).items() if count > 1]:
            raise ValueError(f"Duplicate concept names: {brief(twice)}. Rename or merge them.")
        built = object.__new__(cls)
        built._source, built._neighbors = source, near or {}
        return built

    @property
    def _atoms(self) -> Atoms:
        return self._source.atoms

    @cached_property
    def _leaves(self) -> list[Formula]:
        """What a formula can be made of: each concept, then each concept with its neighbors."""
        plain = [node(CONCEPT, name=name) for name in self._source.names]
        return plain + [node(NEIGHBORS, name=name) for name in self._neighbors]

    @cached_property
    def _columns(self) -> sparse.csc_array:
        """True at [atom, leaf] where the leaf holds."""
        members, column = self._atoms.members, self._column_of
        pairs = [
            (column[CONCEPT, member], index)
            for index, (name, near) in enumerate(self._neighbors.items())
            for member in (name, *near)
        ]
        unions = atoms.true_at(pairs, (members.shape[1], len(self._neighbors)))
        return sparse.hstack([members, members @ unions], format="csc")

    @cached_property
    def _column_of(self) -> dict[tuple[str, str], int]:
        return {(leaf._kind, leaf._name): index for index, leaf in enumerate(self._leaves)}

    def _atoms_of(self, leaf: Formula) -> Bool[np.ndarray, " atom"]:
        if (CONCEPT, leaf._name) not in self._column_of:
            raise ValueError(
                f"Unknown concept {leaf._name!r}. Nearest names: {nearest(self.names, leaf._name)}."
            )
        if (column := self._column_of.get((leaf._kind, leaf._name))) is None:
            raise ValueError(f"{leaf} needs an embedding of its word. Call with_neighbors().")
        return self._columns[:, [column]].toarray()[:, 0]

    def _truth(self, formula: Formula) -> Bool[np.ndarray, " atom"]:
        holds = formula._truth(self._atoms_of)
        holds[0] = False  # padding
        return holds

    def _evaluate(self, formula: Formula) -> Bool[Tensor, "sample *position"]:
        holds, result = self._truth(formula), np.empty(self._atoms.segments.shape, bool)
        for chunk in atoms.chunks(self.shape):
            result[chunk] = holds[self._atoms.at(chunk)]
        return torch.from_numpy(result).view(self.shape)

    def _labels(self, samples: np.ndarray, ids: Any, real: Any) -> Bool[Tensor, "... concept"]:
        """For `fit_scrubber`, which imports nothing of this instrument."""
        return in_batches.labels(self._source, samples, ids, real)

    def _coverage(self, formula: Formula) -> Int[np.ndarray, " sample"]:
        return self._atoms.per_sample(self._truth(formula))


def require_concepts(concepts: Any) -> None:
    """Refuse anything else in their place."""
    if not isinstance(concepts, Concepts):
        raise TypeError(
            f"concepts must be a Concepts, not a {type(concepts).__name__}. "
            "Build one with Concepts.from_masks or another from_ method."
        )
