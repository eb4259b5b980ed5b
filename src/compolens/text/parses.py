"""Sentences with their words' annotations."""

import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from compolens.core.saved import PathLike

_WORD = re.compile(r"\w+(?=n't)|n't|'(?:s|re|ve|ll|d|m)\b|\w+|\S", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Word:
    """One word. What is not annotated is `None`.

    Attributes:
        start: Where it starts in the sentence's text. The parts of a contraction that is not
            spelled as their sum, such as French "du", share its span.
        head: The number of its head, counting from 1; 0 for the root.
    """

    form: str
    start: int = 0
    end: int = 0
    lemma: str | None = None
    upos: str | None = None
    xpos: str | None = None
    features: tuple[tuple[str, str], ...] = ()
    head: int | None = None
    relation: str | None = None


@dataclass(frozen=True)
class Sentence:
    """A text and its words."""

    text: str
    words: tuple[Word, ...]


def as_sentence(item: Any) -> Sentence:
    """A sentence, from plain text or from a list of words or of `(word, tag)`."""
    if isinstance(item, Sentence):
        return item
    if isinstance(item, str):
        spans = [(m.start(), m.end()) for m in _WORD.finditer(item)]
        return Sentence(item, tuple(Word(form=item[a:b], start=a, end=b) for a, b in spans))
    words, start = [], 0
    for entry in item if isinstance(item, Sequence) else [None]:
        match entry:
            case str(form):
                tag = None
            case (str(form), str(tag)):
                pass
            case _:
                raise TypeError(
                    "A sentence must be text, a list of (word, tag), or come from read_conllu, "
                    f"but one is {repr(item)[:100]}."
                )
        words.append(Word(form=form, start=start, end=start + len(form), xpos=tag))
        start += len(form) + 1
    return Sentence(" ".join(word.form for word in words), tuple(words))


def read_conllu(path: PathLike) -> list[Sentence]:
    """Read a CoNLL-U file, gzipped if its name ends in `.gz`. Empty nodes are left out.

    Each sentence has a `text` and `words`. A word has `form`, `lemma`, `upos`, `xpos`,
    `features`, `head`, `relation`, and its `start` and `end` in the text.
    """
    file = Path(path).expanduser()
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    sentences = []
    with opener(file, "rt", encoding="utf-8-sig") as stream:
        try:
            for block in _blocks(stream):
                if any(not line.startswith("#") for _, line in block):
                    sentences.append(_sentence(block))
        except UnicodeDecodeError as error:
            raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
        except ValueError as error:
            raise ValueError(f"{file}, {error}") from None
    if not sentences:
        raise ValueError(f"{file} holds no sentence.")
    return sentences


def _blocks(lines: Any) -> Iterator[list[tuple[int, str]]]:
    block: list[tuple[int, str]] = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            block.append((number, line.strip()))
        elif block:
            yield block
            block = []
    yield block


def _sentence(block: list[tuple[int, str]]) -> Sentence:
    words: list[Word] = []
    surface: list[tuple[str, int, int]] = []  # what is written, and which words it stands for
    text, spelled = None, ""
    for number, line in block:
        if line.startswith("#"):
            text = found[1] if (found := re.match(r"#\s*text\s*=\s*(.+)", line)) else text
            continue
        token = _token(number, line)
        first, mark, last = token["id"] if isinstance(token["id"], tuple) else (token["id"], "", 0)
        if mark == ".":
            continue
        if first != len(words) + 1:
            raise ValueError(
                f"line {number}: expected word {len(words) + 1}, but found {first}. "
                "Sentences need an empty line between them."
            )
        if not surface or first > surface[-1][2]:
            surface.append((token["form"], first - 1, last or first))
            spelled += token["form"] + " " * ((token["misc"] or {}).get("SpaceAfter") != "No")
        if not mark:
            words.append(_word(token))
    if any(not 0 <= (word.head or 0) <= len(words) for word in words):
        raise ValueError(f"line {block[0][0]}: a head in this sentence is not one of its words.")
    text = text or spelled.rstrip()
    return Sentence(text, tuple(_placed(words, surface, text, block[0][0])))


def _token(number: int, line: str) -> Any:
    import conllu.exceptions
    import conllu.parser

    cells = line.split("\t")
    if len(cells) != len(fields := conllu.parser.DEFAULT_FIELDS):
        raise ValueError(f"line {number}: expected 10 columns between tabs, not {len(cells)}.")
    parsers = conllu.parser.DEFAULT_FIELD_PARSERS
    try:
        return {
            field: parsers[field](cells, index) if field in parsers else cells[index]
            for index, field in enumerate(fields)
        }
    except conllu.exceptions.ParseException as error:
        raise ValueError(f"line {number}: {error}") from error


def _word(token: Any) -> Word:
    columns = {"lemma": "lemma", "upos": "upos", "xpos": "xpos", "relation": "deprel"}
    given: Any = {ours: token[theirs] for ours, theirs in columns.items() if token[theirs] != "_"}
    features = tuple(sorted((token["feats"] or {}).items()))
    return Word(form=token["form"], features=features, head=token["head"], **given)


def _placed(
    words: list[Word], surface: list[tuple[str, int, int]], text: str, line: int
) -> Iterator[Word]:
    end = 0
    for written, first, last in surface:
        start = text.find(written, end)
        if start < 0 or text[end:start].strip():
            raise ValueError(f"line {line}: the text {text!r} does not go on with {written!r}.")
        end, parts = start + len(written), words[first:last]
        divides = "".join(word.form for word in parts) == written
        for word in parts:
            stop = start + len(word.form) if divides else end
            yield replace(word, start=start, end=stop)
            start = stop if divides else start
