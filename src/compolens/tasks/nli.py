"""Sentence pairs for natural language inference: from SNLI-format files, or generated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from compolens.core.data.delimited import read_json_rows, read_rows
from compolens.core.names import brief
from compolens.core.runtime.seeds import numpy_generator

LABELS = ("entailment", "neutral", "contradiction")
_COLUMNS = ("sentence1", "sentence2", "gold_label")
_SUFFIXES = (".jsonl", ".tsv", ".txt", ".csv")  # SNLI ships each split twice; the first is used
_LEAF = re.compile(r"\((\S+) ([^()\s]+)\)")

Tagged = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Pair:
    """Two sentences and an index into `LABELS`. `tagged` has their (word, tag), if parsed."""

    premise: str
    hypothesis: str
    label: int
    tagged: tuple[Tagged, Tagged] | None = None

    @property
    def texts(self) -> tuple[str, str]:
        """The premise and the hypothesis."""
        return self.premise, self.hypothesis


def read(file: Path) -> list[Pair]:
    """The pairs of a table or a JSON Lines file. Those labelled `-` (no majority) are dropped."""
    pairs = []
    is_json = _unzipped(file).suffix.lower() == ".jsonl"
    rows = read_json_rows(file) if is_json else read_rows(file, _COLUMNS)
    for line, row in rows:
        premise, hypothesis, label = (" ".join(str(row.get(c) or "").split()) for c in _COLUMNS)
        if label == "-":
            continue
        if label.lower() not in LABELS or not premise or not hypothesis:
            raise ValueError(
                f"{file}, line {line}: a pair needs sentence1, sentence2, and a gold_label out of "
                f"{brief(LABELS)} or '-'. Its label is {label!r}."
            )
        first, second = (
            tuple((word, tag) for tag, word in _LEAF.findall(row.get(f"{c}_parse") or ""))
            for c in _COLUMNS[:2]
        )
        tagged = (first, second) if first and second else None
        pairs.append(Pair(premise, hypothesis, LABELS.index(label.lower()), tagged))
    if not pairs:
        raise ValueError(f"{file} holds no labelled pair.")
    return pairs


def read_splits(path: Path, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Pairs to train on and to probe with: a folder's train and dev and test files, or one file.

    A folder with only dev and test gives test to train on, since dev is the paper's probe set.
    """
    if not path.is_dir():
        return split(read(path), 0.3, seed)
    files: dict[Path, Path] = {}
    for suffix in _SUFFIXES:
        for file in sorted(path.rglob("*")):
            if _unzipped(file).suffix.lower() == suffix and not file.name.startswith("."):
                files.setdefault(_unzipped(file).with_suffix(""), file)
    train, dev, test = (
        [p for f in files.values() if name in re.split(r"[\W_]", f.stem.lower()) for p in read(f)]
        for name in ("train", "dev", "test")
    )
    if dev and test and not train:
        return test, dev
    if not train or not dev + test:
        raise FileNotFoundError(
            f"{path} needs a file named like train.tsv, and one like dev.tsv or test.tsv. "
            "Or pass one file, which is then split."
        )
    return train, dev + test


def _unzipped(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def families(pairs: Sequence[Pair]) -> Int[np.ndarray, " pair"]:
    """A number for each set of pairs that are linked by sharing a premise or a hypothesis.

    Where repeated hypotheses would link a fifth of all pairs, only premises count.
    """
    keys = [["".join(re.findall(r"\w", text.lower())) for text in pair.texts] for pair in pairs]
    premises, hypotheses = (
        np.unique(side, return_inverse=True)[1] for side in zip(*keys, strict=True)
    )
    edges = (np.ones(len(pairs), bool), (premises, len(pairs) + hypotheses))
    _, component = connected_components(sparse.csr_array(edges, (2 * len(pairs),) * 2), False)
    linked = component[premises]
    return linked if np.bincount(linked).max() <= max(len(pairs) / 5, 20) else premises


def split(pairs: Sequence[Pair], share: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """The pairs in two parts, the second with about this share of their families."""
    family = families(pairs)
    order = numpy_generator(seed, "families").permutation(np.unique(family))
    second = np.isin(family, order[: max(round(share * len(order)), 1)])
    return list(compress(pairs, ~second)), list(compress(pairs, second))


_PEOPLE = ("man", "woman", "boy", "girl", "chef", "farmer", "doctor", "student", "dancer", "pilot")
_LOOKS = ("young", "tall", "tired", "smiling", "blond", "small", "bearded", "cheerful")
_ACTIONS = ("running", "swimming", "cooking", "reading", "singing", "painting", "eating", "jumping")
_PLACES = {
    "outside": ("in the park", "on the beach", "near the river", "on the street", "in a field"),
    "indoors": ("in the kitchen", "in a gym", "at the library", "in an office", "in a hall"),
}
_GUESSES = ("for a contest", "with a friend", "after work", "for money", "on vacation")


def generate(count: int, seed: int) -> list[Pair]:
    """Simple pairs with shortcuts like SNLI's: "nobody" contradicts, and "for" is neutral.

    One label in ten is random, to mimic the label noise of real data.
    """
    rng = numpy_generator(seed, "pairs")

    def pick(options: Any, but: str = "") -> str:
        return str(rng.choice([option for option in options if option != but]))

    pairs = []
    for _ in range(count):
        who, look, action, where = map(pick, (_PEOPLE, _LOOKS, _ACTIONS, _PLACES))
        place, label = pick(_PLACES[where]), int(rng.integers(3))
        hypotheses = (
            (f"A person is {action}", f"A {who} is {where}", f"A {who} is {action} {place}"),
            (f"A {who} is {action} {pick(_GUESSES)}", f"A {pick(_LOOKS, look)} {who} is {action}"),
            (
                f"Nobody is {action}",
                f"A {who} is sleeping {pick(_PLACES)}",
                f"A {who} is {pick(_PLACES, where)}",
                f"A {who} is {pick(_ACTIONS, action)} {place}",
            ),
        )
        premise, hypothesis = f"A {look} {who} is {action} {place}.", f"{pick(hypotheses[label])}."
        if rng.random() < 0.1:
            label = int(rng.integers(3))
        pairs.append(Pair(premise, hypothesis, label))
    return pairs
