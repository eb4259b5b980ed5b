"""The data of one syntax experiment: generated, or read from a folder."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from compolens.core.runtime.seeds import numpy_generator
from compolens.syntax import features
from compolens.tasks import grammar, parallel
from compolens.tasks.parallel import Pair, Words
from compolens.text.parses import Sentence
from compolens.text.treebanks import read_conllu

Labelled = list[tuple[Words, Sequence[Any]]]

_MIN_PAIRS = 20
_CONTRASTS = 3  # training sentences for each labelled one
_SENTENCES_PER_HINT = 13  # about 4% modify the held-out role, as in the paper
_COGS_TYPES = {"subj": "obj_pp_to_subj_pp", "iobj": "pp_modif_iobj"}
NO_GLOSS = "N/A"
# All syntax; a PP on the held-out role; on a direct object; on any noun.
SCOPES = ("broad", "narrow", "dobjmod", "mod")


@dataclass(frozen=True)
class Sizes:
    """Numbers of sentences. Data from files is cut to these sizes, except the training set."""

    train: int
    validation: int
    test: int
    mask: int
    labelled: int


@dataclass(frozen=True)
class Corpus:
    """No sentence that is scored is trained on, by the model, a mask or an eraser.

    Attributes:
        splits: `train`, `validation` and `test`. With held-out structures, also `mask`,
            `mask validation` and `generalization`.
        features: The sentences on which to fit each eraser, with a label for each word.
        glosses: Sentences with each word's translation, for the word-level control.
        scored: Each feature's labels for the scored sentences, where their parses are known.
    """

    splits: dict[str, list[Pair]]
    features: dict[str, Labelled]
    glosses: Labelled
    scored: dict[str, Labelled] = field(default_factory=dict)


def generated(
    task: str,
    pattern: Any,
    sizes: Sizes,
    seed: int,
    *,
    scopes: Sequence[str] = SCOPES,
    hints: bool = False,
) -> Corpus:
    """A corpus from our own grammar."""
    half = sizes.labelled // 2
    counts = (
        sizes.train + sizes.validation + sizes.test,
        sizes.mask + sizes.validation + sizes.test,
    )
    usual, novel = (
        _shuffled(grammar.generate(count + half, pattern, held_out=held_out, seed=seed), seed)
        for count, held_out in zip(counts, (False, True), strict=True)
    )
    labelled = usual[:half] + novel[:half]
    hinted = grammar.hints(hints * sizes.train // _SENTENCES_PER_HINT, pattern, seed=seed)
    pairs = [
        [Pair(_words(e.sentence), getattr(e, task)) for e in part]
        for part in (usual[half:], novel[half:], hinted)
    ]
    test, validation, train = _cut(pairs[0], sizes.test, sizes.validation)
    splits = {"train": train + pairs[2], "validation": validation, "test": test}
    splits |= _split_novel(pairs[1], sizes)
    glosses: Labelled = [(_words(e.sentence), [g or NO_GLOSS for g in e.glosses]) for e in labelled]
    marked = _from_parses([e.sentence for e in labelled], pattern, scopes)
    tested = {pair.source for pair in test + splits["generalization"]}
    parses = [e.sentence for e in usual + novel if _words(e.sentence) in tested]
    scored = _from_parses(parses, pattern, scopes)
    return Corpus(splits, _with_contrasts(marked, splits, sizes), glosses, scored)


def from_folder(
    folder: Path,
    task: str,
    pattern: str,
    sizes: Sizes,
    seed: int,
    *,
    scopes: Sequence[str] = SCOPES,
    hints: bool = False,
) -> Corpus:
    """A corpus from COGS files or parallel text."""
    read = {k: _shuffled(_distinct(v), seed) for k, v in parallel.read_splits(folder, task).items()}
    hinted = read.pop("train_hint", [])
    if hints and not hinted:
        raise FileNotFoundError(
            f"--hints needs a training set with hints, and {folder} has none with targets. Add "
            "files like train_en_hint.txt and train_ja_hint.txt, or leave out --data."
        )
    read = {name: pairs for name, pairs in read.items() if not name.endswith("_hint")}
    read |= {"train": hinted} if hints else {}
    novel = read.pop("generalization", [])
    novel = [pair for pair in novel if pair.kind == _COGS_TYPES[pattern]] or novel
    if not {"train", "validation", "test"} <= read.keys():
        pool = _shuffled(_distinct(pair for pairs in read.values() for pair in pairs), seed)
        parts = _cut(pool, min(sizes.test, len(pool) // 10), min(sizes.validation, len(pool) // 10))
        read = dict(zip(("test", "validation", "train"), parts, strict=True))
    trained = {pair.source for pair in read["train"]}
    splits = {"train": read["train"]}
    for name in ("validation", "test"):
        splits[name] = [p for p in read[name] if p.source not in trained][: getattr(sizes, name)]
    if novel:
        splits |= _split_novel([pair for pair in novel if pair.source not in trained], sizes)
    if small := [name for name, pairs in splits.items() if len(pairs) < _MIN_PAIRS]:
        raise ValueError(f"{folder} leaves fewer than {_MIN_PAIRS} pairs for {small[0]}. Add more.")

    scored = {pair.source for name in ("test", "generalization") for pair in splits.get(name, [])}
    labelled = {
        name: _shuffled([row for row in rows if row[0] not in scored], seed)[: sizes.labelled]
        for name, rows in _labels_in(folder, splits, pattern, sizes, scopes).items()
    }
    glosses = labelled.pop("glosses", [])
    marked = {name: rows for name, rows in labelled.items() if _has_labels(rows)}
    return Corpus(splits, _with_contrasts(marked, splits, sizes), glosses)


def pattern_in(folder: Path) -> str:
    """The held-out role, as the folder's labels show it."""
    return "iobj" if (folder / "labels" / "dependency_iobjmod").is_dir() else "subj"


def _labels_in(
    folder: Path, splits: dict[str, list[Pair]], pattern: str, sizes: Sizes, scopes: Sequence[str]
) -> dict[str, Labelled]:
    found: dict[str, Labelled] = {}
    if (folder / "labels").is_dir():
        for scope in scopes:
            ending = {"broad": "", "narrow": f"_{pattern}mod"}.get(scope, f"_{scope}")
            for kind in ("dependency", "constituency"):
                part = folder / "labels" / f"{kind}{ending}"
                files = parallel.files_in(part) if part.is_dir() else {}
                pairs = [
                    (file, files[s, "label"]) for (s, name), file in files.items() if name == "en"
                ]
                found[f"{scope} {kind}"] = [
                    row for pair in pairs for row in parallel.read_marks(*pair)
                ]
    elif parses := sorted(folder.glob("*.conllu*")):
        found = _from_parses([s for file in parses for s in read_conllu(file)], pattern, scopes)
    elif any(pair.kind for pair in splits["train"]):
        pairs_ = splits["train"][: sizes.labelled] + splits.get("mask", [])[: sizes.labelled]
        found = _from_parses([parallel.cogs_parse(pair) for pair in pairs_], pattern, scopes)
    if not any(map(_has_labels, found.values())):
        raise FileNotFoundError(
            f"{folder} has no syntax to erase. Add a .conllu file with parses of some inputs, "
            "in their own tokens, including some with the held-out structure."
        )
    if (folder / "glosses").is_dir():
        glossed = parallel.read_splits(folder / "glosses", "translation").values()
        found["glosses"] = [p[:2] for pairs in glossed for p in pairs if len(p[0]) == len(p[1])]
    return found


def _from_parses(
    sentences: list[Sentence], pattern: str, scopes: Sequence[str]
) -> dict[str, Labelled]:
    roles = {"narrow": grammar.RELATIONS[pattern], "dobjmod": "obj"}
    relations = {scope: [f"{role}>nmod"] for scope, role in roles.items()}
    relations |= {"broad": ["nsubj", "obj", "iobj", "nmod"], "mod": ["nmod"]}
    phrases = {scope: [f"NP-{role}-MOD", f"NP-{role}-MOD>PP"] for scope, role in roles.items()}
    phrases |= {"broad": ["NP", "VP", "PP"], "mod": ["NP-MOD", "PP"]}
    chosen = {
        f"{scope} dependency": features.dependency(relation=relations[scope]) for scope in scopes
    }
    if all(sentence.phrases for sentence in sentences):
        chosen |= {
            f"{scope} constituency": features.boundaries(
                phrase=phrases[scope], nested=scope in ("broad", "mod")
            )
            for scope in scopes
        }
    return {name: [(_words(s), feature(s)) for s in sentences] for name, feature in chosen.items()}


def _with_contrasts(
    marked: dict[str, Labelled], splits: dict[str, list[Pair]], sizes: Sizes
) -> dict[str, Labelled]:
    """Add training sentences to the narrow features: none has the held-out structure.

    An eraser changes least the kinds of sentence that it was fitted on. Without these, it also
    harms sentences that have no PP at all.
    """
    if "generalization" not in splits:
        return marked
    found = dict(marked)
    for name in (name for name in marked if name.startswith("narrow")):
        known = {words for words, _ in marked[name]}
        unmarked = [pair.source for pair in splits["train"] if pair.source not in known]
        added = unmarked[: _CONTRASTS * sizes.labelled]
        found[name] = marked[name] + [(words, [set() for _ in words]) for words in added]
    return found


def _split_novel(pairs: list[Pair], sizes: Sizes) -> dict[str, list[Pair]]:
    if len(pairs) < sizes.test + sizes.validation + sizes.mask // 4:
        sizes = replace(sizes, test=2 * len(pairs) // 5, validation=len(pairs) // 10)
    scored, validation, mask = _cut(pairs, sizes.test, sizes.validation)
    return {"mask": mask[: sizes.mask], "mask validation": validation, "generalization": scored}


def _cut(items: list[Any], first: int, second: int) -> tuple[list[Any], ...]:
    return items[:first], items[first : first + second], items[first + second :]


def _has_labels(rows: Labelled) -> bool:
    return any(any(labels) for _, labels in rows)


def _distinct(pairs: Iterable[Pair]) -> list[Pair]:
    return list({pair.source: pair for pair in pairs}.values())


def _shuffled(items: list[Any], seed: int) -> list[Any]:
    return [items[index] for index in numpy_generator(seed, "corpus").permutation(len(items))]


def _words(sentence: Sentence) -> Words:
    return tuple(word.form for word in sentence.words)
