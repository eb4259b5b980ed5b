"""Reading CoNLL-U files and bracketed trees."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from compolens.core.data.delimited import read_text
from compolens.core.results.saved import PathLike
from compolens.text.parses import Sentence, Word, from_tree

_MAX_DEPTH = 200
_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def read_conllu(path: PathLike) -> list[Sentence]:
    """Read a CoNLL-U file, gzipped if its name ends in `.gz`. Empty nodes are left out.

    Each sentence has a `text` and `words`. A word has `form`, `lemma`, `upos`, `xpos`,
    `features`, `head`, `relation`, and its `start` and `end` in the text. In CoNLL-U Plus,
    the line `# global.columns` says which column is which.

    Examples:
        >>> sentences = cl.read_conllu("en_ewt-ud-dev.conllu")
    """
    return _read(path, _conllu_sentences)


def read_trees(path: PathLike, *, detokenize: bool = True) -> list[Sentence]:
    """Read bracketed trees, as in the Penn Treebank. The file may be gzipped.

    A tree may span lines. Sentences are as from `read_conllu`, with each tag in `xpos`, and
    with `phrases`. Traces are left out.

    Args:
        path: The file. Lines between trees that start with `#` or `*` are comments.
        detokenize: Spell the text as people write it: `don't.` for `do n't .`, and `(` for
            `-LRB-`. Otherwise the leaves are joined by spaces.

    Examples:
        >>> sentences = cl.read_trees("wsj_0001.mrg")
    """
    return _read(path, partial(_trees, detokenize=detokenize))


def _read(path: PathLike, parse: Callable[[list[str]], Iterator[Sentence]]) -> list[Sentence]:
    file = Path(path).expanduser()
    lines = read_text(file).split("\n")
    try:
        sentences = list(parse(lines))
    except ValueError as error:
        raise ValueError(f"{file}, {error}") from None
    if not sentences:
        raise ValueError(f"{file} holds no sentence.")
    return sentences


def _trees(lines: list[str], *, detokenize: bool) -> Iterator[Sentence]:
    from nltk import Tree

    pieces: list[str] = []
    depth = first = 0
    for number, line in enumerate(lines, 1):
        if not depth and line.lstrip().startswith(("#", "*")):
            continue
        for piece in re.findall(r"[()]|[^()\s]+", line):
            if not depth and piece != "(":
                raise ValueError(f"line {number}: {piece!r} is outside any tree. Check brackets.")
            first = first if depth else number
            depth += (piece == "(") - (piece == ")")
            if depth > _MAX_DEPTH:
                raise ValueError(f"line {first}: this tree is over {_MAX_DEPTH} brackets deep.")
            pieces.append(piece)
            if not depth:
                sentence = from_tree(Tree.fromstring(" ".join(pieces)), detokenize=detokenize)
                if not sentence.words:
                    raise ValueError(f"line {first}: this tree has no words.")
                yield sentence
                pieces = []
    if depth:
        raise ValueError(f"line {first}: this tree never ends. Add {depth} closing bracket(s).")


def _conllu_sentences(lines: list[str]) -> Iterator[Sentence]:
    numbered, columns = enumerate(map(str.strip, lines), 1), list(_COLUMNS)
    for is_blank, group in groupby(numbered, lambda item: not item[1]):
        block = list(group)
        for number, line in block:
            if declared := re.match(r"(?i)#\s*global\.columns\s*=(.*)", line):
                columns = _declared_columns(number, declared[1])
        if not is_blank and any(not line.startswith("#") for _, line in block):
            yield _sentence(block, columns)


def _declared_columns(number: int, text: str) -> list[str]:
    columns = text.lower().split()
    if len(set(columns)) < len(columns) or not {"id", "form"} <= set(columns):
        raise ValueError(f"line {number}: global.columns needs ID and FORM, and no name twice.")
    return columns


def _sentence(block: list[tuple[int, str]], columns: list[str]) -> Sentence:
    words: list[Word] = []
    surface: list[tuple[str, int, int]] = []  # each written token, and its range of words
    text, spelled = None, ""
    for number, line in block:
        if line.startswith("#"):
            text = found[1] if (found := re.match(r"#\s*text\s*=\s*(.+)", line)) else text
            continue
        token = _token(number, line, columns)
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
            space = "" if (token["misc"] or {}).get("SpaceAfter") == "No" else " "
            spelled += token["form"] + space
        if not mark:
            words.append(_word(token))
    if any(not 0 <= (word.head or 0) <= len(words) for word in words):
        raise ValueError(f"line {block[0][0]}: a head in this sentence is not one of its words.")
    if not words or surface[-1][2] > len(words) or _has_cycle(words):
        raise ValueError(
            f"line {block[0][0]}: this sentence lacks words, or its heads form a loop."
        )
    text = text or spelled.rstrip()
    return Sentence(text, tuple(_placed(words, surface, text, block[0][0])))


def _has_cycle(words: list[Word]) -> bool:
    heads = [0, *(word.head or 0 for word in words)]
    for _ in range(len(words).bit_length()):
        heads = [heads[head] for head in heads]  # each round jumps twice as far up the tree
    return any(heads)


def _token(number: int, line: str, columns: list[str]) -> Any:
    import conllu.exceptions
    import conllu.parser

    cells = line.split("\t")
    if len(cells) != len(columns):
        raise ValueError(
            f"line {number}: expected {len(columns)} columns between tabs, not {len(cells)}."
        )
    given = dict(zip(columns, cells, strict=True))
    cells = [given.get(field, "_") for field in _COLUMNS]
    parsers = conllu.parser.DEFAULT_FIELD_PARSERS
    try:
        return {
            field: parsers[field](cells, index) if field in parsers else cells[index]
            for index, field in enumerate(_COLUMNS)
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
            raise ValueError(f"line {line}: the text {text!r} does not continue with {written!r}.")
        end, parts = start + len(written), words[first:last]
        divides = "".join(word.form for word in parts) == written
        for word in parts:
            stop = start + len(word.form) if divides else end
            yield replace(word, start=start, end=stop)
            start = stop if divides else start
