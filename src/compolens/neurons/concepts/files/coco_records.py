"""The entries that a COCO file must have, checked so that a fault is named with its place."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

Record = dict[str, Any]
Rule = tuple[str, Callable[[Any], bool]]


def _are_numbers(values: Any) -> bool:
    """Some tools write them as text."""
    try:
        return bool(np.isfinite(np.asarray(values, float)).all())
    except (TypeError, ValueError):
        return False


_ID: Rule = ("a number or text", lambda x: isinstance(x, int | str) or _NUMBER[1](x))
_TEXT: Rule = ("text", lambda x: isinstance(x, str) and bool(x.strip()))
_NUMBER: Rule = ("a number", lambda x: not isinstance(x, list) and _are_numbers(x))
_PIXELS: Rule = ("a number of pixels", lambda x: _NUMBER[1](x) and float(x) >= 1)
_NUMBERS: Rule = ("a list of numbers", lambda x: isinstance(x, list) and all(map(_NUMBER[1], x)))
_SIZE: Rule = ("a height and a width", lambda x: _NUMBERS[1](x) and len(x) == 2)
_RUNS: Rule = (
    "text, or a list of numbers",
    lambda x: isinstance(x, str) or (isinstance(x, list) and set(map(type, x)) <= {int, float}),
)


def checked(content: Any, file: Path) -> Record:
    """The content of the file, in which each annotation gets its `place`."""
    if not isinstance(content, dict) or not content.get("images"):
        raise ValueError(f"{file} is not a COCO annotation file: it lists no 'images'.")
    for place, image in _records(content, "images", str(file)):
        _require(image, place, id=_ID, file_name=_TEXT, height=_PIXELS, width=_PIXELS)
    for place, category in _records(content, "categories", str(file)):
        _require(category, place, id=_ID, name=_TEXT)
        category["name"] = category["name"].strip()
    for place, annotation in _records(content, "annotations", str(file)):
        _require(annotation, place, image_id=_ID)
        annotation["place"] = place = f"{place} of image {annotation['image_id']!r}"
        if "segments_info" in annotation:
            _require(annotation, place, file_name=_TEXT)
            for inner, segment in _records(annotation, "segments_info", place):
                _require(segment, inner, id=_NUMBER, category_id=_ID)
        else:
            _require(annotation, place, category_id=_ID)
            _require_shape(annotation, place)
    return content


def stated_area(record: Record) -> float | None:
    """The smaller of its `area` and that of its box, as far as it gives them."""
    areas = [float(record["area"])] if _NUMBER[1](record.get("area")) else []
    if _NUMBERS[1](box := record.get("bbox", [])) and len(box) == 4:
        areas.append(float(box[2]) * float(box[3]))
    return min(areas, default=None)


def _records(owner: Record, key: str, place: str) -> Iterator[tuple[str, Record]]:
    if not isinstance(records := owner.get(key), list):
        raise ValueError(f"{place} is not in COCO's format: it has no list {key!r}.")
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            raise ValueError(
                f"{place}, {key}[{index}] is {record!r:.40}, and no record. Remove it."
            )
        number = f" (id {record['id']!r})" if "id" in record else ""
        yield f"{place}, {key}[{index}]{number}", record


def _require(record: Record, place: str, **rules: Rule) -> None:
    for key, (wanted, holds) in rules.items():
        if not holds(value := record.get(key)):
            found = "missing" if key not in record else "null" if value is None else repr(value)
            raise ValueError(f"{place}: {key!r} is {found:.60}, but must be {wanted}. Correct it.")


def _require_shape(annotation: Record, place: str) -> None:
    if isinstance(shape := annotation.get("segmentation"), dict) and shape:
        _require(shape, f"{place}, segmentation", size=_SIZE, counts=_RUNS)
    elif shape:
        nested = isinstance(shape, list) and isinstance(shape[0], list)
        for outline in shape if nested else [shape]:
            if not (isinstance(outline, list) and _are_numbers(outline)):
                points = outline if isinstance(outline, list) else []
                odd = next((point for point in points if not _are_numbers(point)), outline)
                raise ValueError(
                    f"{place}: the segmentation has {odd!r:.60} where a polygon's coordinates "
                    "belong. Correct it, or remove the annotation."
                )
