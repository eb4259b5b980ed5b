"""Reading text files and delimited tables, as editors and spreadsheets save them."""

import csv
import gzip
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compolens.core.names import brief

_TITLE_LINES = 20


def read_text(file: Path) -> str:
    """A UTF-8 file, with or without a byte order mark; gzipped if its name ends in `.gz`."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as stream:
            return stream.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{file} is cut short, or is not gzipped. Copy it again.") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error


def read_rows(file: Path, *choices: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by column. A row is one line.

    The header is the first line that has all columns of one of the `choices`, whatever its
    separator. Column names are put in lower case with underscores, cells are stripped, and empty
    rows are skipped.
    """
    lines = read_text(file).split("\n")
    start, separator, header, required = _header(file, lines, choices)
    for number, line in enumerate(lines[start:], start + 1):
        cells = split_cells(line, separator)
        if not any(cells) or [column_name(cell) for cell in cells] == header:
            continue
        # Spreadsheets drop empty cells from the end of a row, or add some.
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]) or len(cells) <= max(map(header.index, required)):
            raise ValueError(
                f"{file}, line {number}: {len(cells)} cells, but the header has {len(header)}. "
                f"Keep each row on one line, and quote any cell that holds {separator!r}."
            )
        row.pop("", None)
        yield number, row


def read_json_rows(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number. Keys are put in lower case."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            try:
                yield number, {key.lower(): value for key, value in json.loads(line).items()}
            except (ValueError, AttributeError) as error:
                raise ValueError(f"{file}, line {number}: not one JSON object.") from error


def _header(
    file: Path, lines: list[str], choices: Sequence[Sequence[str]]
) -> tuple[int, str, list[str], Sequence[str]]:
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for separator in "\t,;|":
            header = [column_name(cell) for cell in split_cells(line, separator)]
            if required := next((each for each in choices if set(each) <= set(header)), None):
                if twice := {name for name in header if name and header.count(name) > 1}:
                    raise ValueError(f"{file} has the column {brief(twice)} twice. Remove one.")
                return number, separator, header, required
    wanted = brief(choices[0], 10) + ", or the like" * (len(choices) > 1)
    raise ValueError(
        f"{file} has no header with the columns {wanted}. It starts with {lines[0][:80]!r}."
    )


def split_cells(line: str, separator: str) -> list[str]:
    """One line's cells, without quotes or outer spaces."""
    try:
        reader = csv.reader([line], delimiter=separator, strict=True, skipinitialspace=True)
        cells = next(reader, [])
    except csv.Error:  # the quotes are part of the text, as in SNLI's own files
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def column_name(cell: str) -> str:
    """In lower case, with underscores."""
    return "_".join(cell.lower().split())
