"""Which label file belongs to which image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compolens.core.checks import warn
from compolens.core.names import brief
from compolens.vision.pictures import SUFFIXES

Stems = tuple[str, str]  # of an image and of its label, with * for what they have in common

_PIECE = re.compile(r"\d+|[^\W\d_]+|.")
_NUMBER = re.compile(r"(?<![^\W_])\d+(?![^\W_])")
_COUNTED = re.compile(r"([^\W\d_]+)(\d+)")  # as in cam2
_LABEL_WORD = re.compile(
    r"mask|msk|label|lbl|segm|semseg|semant|annot|class|truth|target|manual|train_?id"
    r"|(?<![a-z])(gt|(lab|seg|anno?|sem)(s|ids?)?(?![a-z]))"  # and not labrador
)
_RIVALS = (re.compile(r"train(?!_?id)|val|test"), re.compile(r"left|right"))
_PROBES = 3  # images whose labels are looked for, as the first may have none


def paired(images: Path, labels: Path, suffix: str, stems: Any) -> dict[Path, Path]:
    """Each image's label file. See `Concepts.from_folders`."""
    patterns = ("*", f"*{suffix}") if stems is None else _checked(stems, suffix)
    ours, theirs = _listed(images, labels), _listed(labels, images)
    ours, theirs = _matching(ours, patterns[0]), _matching(theirs, patterns[1])
    if images.resolve() == labels.resolve():
        if patterns[1] == "*":
            marked = set(ours) if patterns[0] != "*" else set()
            theirs = [f for f in theirs if f.suffix.lower() == ".png" and f not in marked]
        ours = sorted(set(ours) - set(theirs), key=Path.as_posix)
    for folder, files, pattern in ((images, ours, patterns[0]), (labels, theirs, patterns[1])):
        if not files:
            like = f" whose stem is like {pattern!r}" * (pattern != "*")
            raise FileNotFoundError(f"{folder} holds no image{like}. Check the path.")
    # Subfolders count only where they are needed to tell the images apart.
    roots = (images, labels) if len(set(map(_stem, ours))) < len(ours) else (None, None)

    def keyed(patterns: Stems) -> Iterator[dict[Any, list[Path]]]:
        return map(_by_key, (ours, theirs), patterns, roots)

    wanted, given = keyed(patterns)
    fix = "Add the labels, or move those images away."
    if stems is None and not wanted.keys() & given.keys():
        readings = {each: _links(*keyed(each)) for each in _guesses(ours, theirs)}
        fitting = {each: links for each, links in readings.items() if len(links) >= len(ours) / 2}
        if safe := {each: links for each, links in fitting.items() if _is_safe(each, suffix)}:
            wanted, given = keyed(_only(safe))
        else:
            example = next(iter(fitting), ("img_*", "mask_*"))
            fix = f"If the names differ around a common part, say how, as in stems={example}."
    for group in (group for side in (wanted, given) for group in side.values() if len(group) > 1):
        raise ValueError(
            f"{group[0]} and {group[1]} have the same stem, so they cannot be paired. Rename or "
            "remove one."
        )
    if missing := [files[0].name for key, files in wanted.items() if key not in given]:
        raise FileNotFoundError(
            f"{len(missing):,} of {len(wanted):,} images have no label in {labels}: "
            f"{brief(missing)}. {fix}"
        )
    if spare := [files[0].name for key, files in given.items() if key not in wanted]:
        warn(f"Skipped labels that have no image: {brief(spare, 3)}.")
    links = _links(wanted, given)
    for image, label in links.items():
        if _are_rivals(
            str(image.relative_to(images).parent), str(label.relative_to(labels).parent)
        ):
            raise ValueError(
                f"{image} has the stem of {label}, but their folders belong to different splits or "
                "cameras. Pass the two folders that belong together."
            )
    return links


def _are_rivals(*names: str) -> bool:
    """`trainval` is a rival of `val` too, as it may number its files anew."""
    found = ([set(words.findall(_plain(name))) for name in names] for words in _RIVALS)
    return any(first and second and first != second for first, second in found)


def _checked(stems: Any, suffix: str) -> Stems:
    two = isinstance(stems, list | tuple) and [type(stem) for stem in stems] == [str, str]
    if suffix or not two or not 0 < stems[0].count("*") == stems[1].count("*"):
        raise ValueError(
            "stems must be an image's and its label's, with * for what they have in common, as in "
            "('img_*', '*_mask'). It stands for label_suffix= too."
        )
    return stems[0], stems[1]


def _listed(folder: Path, other: Path) -> list[Path]:
    """The images under a folder, without hidden ones and those under `other`."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    found, seen = [], {folder.resolve(), other.resolve()}
    for root, folders, files in os.walk(folder, followlinks=True):
        fresh = {Path(root, name).resolve(): name for name in folders if name[0] != "."}
        folders[:] = [name for path, name in fresh.items() if path not in seen]
        seen |= fresh.keys()
        found += [Path(root, f) for f in files if f[0] != "." and f.lower().endswith(SUFFIXES)]
    return sorted(found, key=Path.as_posix)


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower()


def _stem(file: Path) -> str:
    return _plain(file.stem)


def _expression(pattern: str) -> re.Pattern[str]:
    return re.compile("(.+)".join(map(re.escape, _plain(pattern).split("*"))))


def _matching(files: list[Path], pattern: str) -> list[Path]:
    expression = _expression(pattern)
    return [file for file in files if expression.fullmatch(_stem(file))]


def _by_key(files: list[Path], pattern: str, root: Path | None) -> dict[Any, list[Path]]:
    alike, expression = defaultdict(list), _expression(pattern)
    for file in files:
        if found := expression.fullmatch(_stem(file)):
            folder = root and _plain(file.relative_to(root).parent.as_posix())
            alike[folder, found.groups()].append(file)
    return alike


def _links(wanted: dict[Any, list[Path]], given: dict[Any, list[Path]]) -> dict[Path, Path]:
    return {files[0]: given[key][0] for key, files in wanted.items() if key in given}


def _guesses(images: Sequence[Path], labels: Sequence[Path]) -> list[Stems]:
    """Patterns that all images have, with those of the labels that hold the same common part."""
    ours, theirs, found = list(map(_stem, images)), list(map(_stem, labels)), set()
    for stem in ours[:_PROBES]:
        cuts = _cuts(stem)
        starts = [n for n in cuts if all(other.startswith(stem[:n]) for other in ours)]
        ends = [n for n in cuts if all(other.endswith(stem[n:]) for other in ours)]
        for start, end in ((start, end) for start in starts for end in ends):
            if not any(map(str.isalnum, common := stem[start:end])):
                continue
            for label in (label for label in theirs if common in label):
                edges = _cuts(label)
                found |= {
                    (f"{stem[:start]}*{stem[end:]}", f"{label[:n]}*{label[n + len(common) :]}")
                    for n in edges
                    if label.startswith(common, n) and n + len(common) in edges
                }
    # Patterns that start or end alike only repeat a shorter pair.
    return sorted((a, b) for a, b in found if not _shares_an_end(a, b))


def _cuts(stem: str) -> list[int]:
    """Never inside a word or a number."""
    return [0, *(piece.end() for piece in _PIECE.finditer(stem))]


def _shares_an_end(image: str, label: str) -> bool:
    """Whether the common part could be longer."""
    ours, theirs = (["", *_PIECE.findall(pattern), ""] for pattern in (image, label))
    a, b = ours.index("*"), theirs.index("*")
    return any(ours[a + step] == theirs[b + step] != "" for step in (-1, 1))


def _is_safe(stems: Stems, suffix: str) -> bool:
    """`cat_1` is not `dog_1`: where both have words of their own, the label's must say "label"."""
    if _are_rivals(*stems):
        return False
    image, label = (dict(_COUNTED.findall(pattern)) for pattern in stems)
    if any(label.get(word, number) != number for word, number in image.items()):
        return False
    ends = zip(*(pattern.split("*", 1) for pattern in stems), ("", suffix), strict=True)
    for ours, theirs, declared in ends:
        if any(map(str.isalnum, ours)) and any(map(str.isalnum, theirs)):
            if _NUMBER.findall(ours) != _NUMBER.findall(theirs):
                return False
            if not (declared or _LABEL_WORD.search(theirs)):
                return False
    return True


def _only(readings: dict[Stems, dict[Path, Path]]) -> Stems:
    best = max(readings, key=lambda stems: len(readings[stems]))
    if any(not links.items() <= readings[best].items() for links in readings.values()):
        raise ValueError(
            f"The images have several kinds of label. Choose one with stems=: {brief(readings)}."
        )
    return best
