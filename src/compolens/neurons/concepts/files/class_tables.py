"""Tables that name the numbers or colours of labels, in the forms that datasets ship them in."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from compolens.core.data.delimited import column_name, read_rows, read_text
from compolens.core.data.groups import is_missing
from compolens.core.names import brief

Label = int | tuple[int, ...]  # a number, or red, green and blue
Pairs = list[tuple[Label, str | None]]

_NAMES = ("name", "class_name", "class_names", "label_name", "class", "label")
_NUMBERS = ("id", "number", "index", "idx", "value", "class_id", "label_id", "trainid", "train_id")
_COLORS = (("r", "g", "b"), ("red", "green", "blue"), ("color",), ("colour",), ("rgb",), ("hex",))
_INSIDE = ("id2label", "label2id", "categories", "classes", "labels")  # of a larger JSON file
_LABEL_FIRST = re.compile(r"\s*(\d+\s+\d+\s+\d+|\d+(?!\s+\d))\s+(\S.*?)\s*")  # as in CamVid's file
_MORE = re.compile(r'^[-,;:="]|^\d+\s|\t|\s#|\d+[,\s]+\d+[,\s]+\d+\W*$')  # than a name
_THREE = re.compile(r"(?:rgb)?[(\[]?\s*(\d+)[,\s]+(\d+)[,\s]+(\d+)\s*[)\]]?", re.IGNORECASE)
_HEX = re.compile(r"#([\da-f]{6}|[\da-f]{3})", re.IGNORECASE)


def read_classes(table: Any, *, colors: bool = False, where: str = "") -> Pairs:
    """Each number or colour with its name. `colors` chooses, where the table has both."""
    where = where or ("color_table" if colors else "names")
    if not isinstance(table, str | PathLike):
        return _of_object(table, where, colors)
    if not (file := Path(table).expanduser()).is_file():
        raise FileNotFoundError(f"{where}={str(table)!r} is no file. Pass a list, or a path.")
    if file.suffix.lower() != ".json":
        return _of_text(file, colors)
    pairs = _of_object(read_json(file, object_pairs_hook=_distinct), str(file), colors)
    return [(label, name and name.strip()) for label, name in pairs]


def _of_object(table: Any, where: str, colors: bool) -> Pairs:
    if isinstance(table, Mapping):
        inner = (table[key] for key in _INSIDE if isinstance(table.get(key), Mapping | list))
        table = next((part for part in inner if as_label(part) is None), table)
    if hasattr(table, "iloc"):
        table = table.to_dict("records") if table.ndim == 2 else table.to_dict()
    if isinstance(table, Mapping):
        return _of_mapping(table, where, colors)
    if not isinstance(table, Iterable):
        raise TypeError("Name the classes: names=[...] for numbers, or color_table= for colours.")
    if isinstance(table, set | frozenset):
        raise TypeError(f"{where} is a set, which has no order. Pass a list, by value.")
    entries = [(f"{where}, entry {index}", entry) for index, entry in enumerate(table)]
    if all(isinstance(entry, Mapping) for _, entry in entries):
        return [_of_record(entry, place, colors) for place, entry in entries]
    return [(index, _name(entry, place)) for index, (place, entry) in enumerate(entries)]


def read_json(file: Path, **options: Any) -> Any:
    """A file's content."""
    try:
        return json.loads(file.read_bytes(), **options)
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}.") from error


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key in (key for key, value in pairs if value != found[key]):
        raise ValueError(f"the key {key!r} stands twice, with different values. Remove one")
    return found


def as_label(value: Any, *, colors: bool = False) -> Label | None:
    """A number or a colour, also from text, or `None`. With `colors`, hex needs no `#`."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        text = value.strip()
        if found := _HEX.fullmatch(f"#{text}" if colors and len(text) == 6 else text):
            return tuple(bytes.fromhex(found[1] if len(found[1]) == 6 else _doubled(found[1])))
        if not (found := _THREE.fullmatch(text)):
            return int(text.partition(".")[0]) if re.fullmatch(r"-?\d+(\.0*)?", text) else None
        value = found.groups()
    if isinstance(value, list | tuple):
        parts: Any = tuple(map(as_label, value))
        return parts if len(parts) == 3 and all(part in range(256) for part in parts) else None
    return int(float(value)) if isinstance(value, Real) and value % 1 == 0 else None


def required_label(value: Any, place: str, *, colors: bool = False) -> Label:
    """The same, where it must be one."""
    if (label := as_label(value, colors=colors)) is None:
        raise ValueError(
            f"{place}: {value!r} is neither a whole number nor a colour. A colour is three whole "
            "numbers from 0 to 255, or hex such as '#804080'."
        )
    return label


def _doubled(digits: str) -> str:
    return "".join(2 * digit for digit in digits)


def _name(value: Any, place: str) -> str | None:
    if isinstance(value, str) and value.strip():
        return str(value)
    if np.ndim(value) or not is_missing(value):
        raise TypeError(f"{place}: a concept's name must be text, and not empty: {value!r}.")
    return None


def _of_mapping(table: Mapping[Any, Any], where: str, colors: bool) -> Pairs:
    def evidence(value: Any) -> int:
        """A name may look like a label, as "7" and "facade" do, so the plainer side counts."""
        if as_label(value, colors=colors) is None:
            return 0
        if not isinstance(value, str):
            return 4
        return 3 if isinstance(as_label(value), tuple) else 2

    reverse = sum(map(evidence, table.values())) > sum(map(evidence, table))
    pairs = []
    for key, value in table.items():
        (label, name), place = (value, key) if reverse else (key, value), f"{where}[{key!r}]"
        pairs.append((required_label(label, place, colors=colors), _name(name, place)))
    return pairs


def _of_text(file: Path, colors: bool) -> Pairs:
    lines = dict(enumerate(read_text(file).split("\n"), 1))
    found = {n: _LABEL_FIRST.fullmatch(line) for n, line in lines.items() if line.strip()}
    if found and all(found.values()) and not all(m and _MORE.search(m[2]) for m in found.values()):
        return [(required_label(m[1], f"{file}, line {n}"), m[2]) for n, m in found.items() if m]
    labels = [*_COLORS, *((number,) for number in _NUMBERS)]
    rows = read_rows(file, *((name, *label) for name in _NAMES for label in labels))
    return [_of_record(row, f"{file}, line {line}", colors) for line, row in rows]


def _of_record(record: Mapping[Any, Any], place: str, colors: bool) -> tuple[Label, str | None]:
    row = {column_name(str(key)): value for key, value in record.items()}
    name = next((key for key in _NAMES if key in row), None)
    color = next((keys for keys in _COLORS if row.keys() >= set(keys)), None)
    numbers = [key for key in _NUMBERS if key in row]
    if name is None or not (color or numbers):
        raise ValueError(f"{place} needs a 'name', and an 'id' or a 'color': {brief(record, 8)}.")
    if color and (colors or not numbers):
        value = [row[key] for key in color] if len(color) > 1 else row[color[0]]
        if isinstance(label := required_label(value, place, colors=True), int):
            raise ValueError(f"{place}: {value!r} is no colour. Write it as in '#804080'.")
        return label, _name(row[name], place)
    if len({as_label(row[key]) for key in numbers}) > 1:
        raise ValueError(f"{place} has the numbers {brief(numbers)}. Keep that of the labels.")
    return required_label(row[numbers[0]], place), _name(row[name], place)
