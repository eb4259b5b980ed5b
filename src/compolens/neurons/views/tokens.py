"""Where each token lies in its sentence, so that the right characters are marked.

Places count the characters that are not spaces. So they hold for the text, its words or its
tokens alike. A result keeps those places and a hash of each sentence, but not the text.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from compolens.neurons.views.stored import Numbers
from compolens.text.alignment import NO_WORD, SPECIAL, Aligned
from compolens.text.parses import Sentence, as_sentence

Piece = tuple[str, list[int]]  # some text, and the positions of the tokens that cover it
_SPACES = str.maketrans({"Ġ": " ", "▁": " ", "Ċ": "\n"})


def packed(parses: Mapping[int, tuple[Sentence, Aligned]]) -> dict[str, np.ndarray]:
    """The tensors from which `Tokens` finds the tokens of these samples."""
    spans, hashes = [np.zeros((0, 3), np.int32)], []
    for sentence, row in parses.values():
        before = np.cumsum([0, *(not character.isspace() for character in sentence.text)])
        places = before[np.array(row.spans, np.int64).reshape(-1, 2)]
        spans.append(np.column_stack([places, row.words]).astype(np.int32))
        hashes.append([_hash(sentence.text), _hash(*(w.form for w in sentence.words))])
    return {
        "text_samples": np.array(list(parses), np.int64),
        "text_hashes": np.array(hashes, np.int64).reshape(-1, 2),
        "text_starts": np.cumsum(list(map(len, spans))),
        "text_spans": np.concatenate(spans),
    }


def decoded(tokenizer: Any, ids: Mapping[int, list[int]]) -> dict[int, tuple[Sentence, Aligned]]:
    """The samples whose ids, with -1 on padding, give a text that gives those ids again."""
    special, found = {-1, *tokenizer.all_special_ids}, {}
    for sample, row in ids.items():
        plain = [token for token in row if token not in special]
        text = tokenizer.decode(plain)
        again = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        if again["input_ids"] == plain:
            offsets = iter(again["offset_mapping"])
            spans = [(0, 0) if token in special else next(offsets) for token in row]
            words = [SPECIAL if token in special else NO_WORD for token in row]
            found[sample] = Sentence(text, ()), Aligned(row, words, spans)
    return found


def is_text(item: Any) -> bool:
    """Whether a sample is text, a parse, or a list of words, tokens or sentences."""
    if isinstance(item, tuple | list) and not hasattr(item, "subtrees"):
        return all(map(is_text, item))
    return isinstance(item, str | Sentence) or hasattr(item, "ents") or hasattr(item, "subtrees")


def text_of(item: Any) -> str:
    """Any such sample as one string."""
    if isinstance(item, str):
        return item
    if isinstance(item, tuple) and len(item) == 2 and not all(map(_is_word, item)):
        return " → ".join(map(text_of, item))
    return "".join(_spaced(item)) if _is_listed(item) else as_sentence(item).text


class Tokens:
    """Cuts samples into the pieces that a result's positions stand for."""

    def __init__(self, numbers: Numbers, width: int, samples: Sequence[Any]) -> None:
        self._numbers, self._width, self._samples = numbers, width, samples
        known = numbers["text_samples"].tolist() if "text_samples" in numbers else []
        self._rows = {sample: row for row, sample in enumerate(known)}

    def pieces(self, sample: int) -> list[Piece] | None:
        """A sample's text in pieces; `None` if it cannot be matched with the tokens for sure."""
        item, numbers = self._samples[sample], self._numbers
        if (row := self._rows.get(sample)) is None:
            return self._by_count(sample, item) if _is_listed(item) else None
        spans = numbers["text_spans"][slice(*numbers["text_starts"][row : row + 2])]
        of_text, of_words = numbers["text_hashes"][row].tolist()
        if _is_listed(item) and _hash(*item) == of_words:
            owners = (np.flatnonzero(spans[:, 2] == word).tolist() for word in range(len(item)))
            return list(zip(_spaced(item), owners, strict=True))
        if _hash(text := text_of(item)) == of_text:
            return _cut(text, spans)
        if not _is_listed(item):
            return None
        plain = np.flatnonzero(spans[:, 2] != SPECIAL).tolist()
        return _one_each(item, plain) if len(item) == len(plain) else self._by_count(sample, item)

    def _by_count(self, sample: int, tokens: Sequence[str]) -> list[Piece] | None:
        """Tokens whose number shows that they are the sample's, with or without its padding."""
        first, stop = 0, self._width
        if "token_ranges" in self._numbers:
            first, stop = self._numbers["token_ranges"][sample].tolist()
        if len(tokens) == stop - first:
            return _one_each(tokens, range(first, stop))
        if stop <= len(tokens) <= self._width or self._padded_to_the_longest:
            return _one_each(tokens, range(len(tokens)))
        return None

    @cached_property
    def _padded_to_the_longest(self) -> bool:
        """Whether no padding is known of, and the longest sample fills the positions."""
        return "token_ranges" not in self._numbers and self._width == max(map(len, self._samples))


def _cut(text: str, spans: np.ndarray) -> list[Piece]:
    visible = [index for index, character in enumerate(text) if not character.isspace()]
    pieces: list[Piece] = []
    done = 0
    for position, (start, stop, word) in enumerate(spans.tolist()):
        if start == stop:
            pieces += [] if word == SPECIAL else [("␣", [position])]
        elif visible[start] < done:  # several tokens are the bytes of one character
            end = max(done, visible[stop - 1] + 1)
            pieces[-1], done = (pieces[-1][0] + text[done:end], [*pieces[-1][1], position]), end
        else:
            pieces.append((text[done : (done := visible[stop - 1] + 1)], [position]))
    return pieces + [(text[done:], [])] * bool(text[done:].strip())


def _one_each(tokens: Sequence[str], positions: Sequence[int]) -> list[Piece]:
    return [(text, [place]) for text, place in zip(_spaced(tokens), positions, strict=True)]


def _spaced(parts: Sequence[str]) -> list[str]:
    """Words or tokens, each with the space that stands before it."""
    if any(re.match("[ Ġ▁]", part) for part in parts):
        return [part.translate(_SPACES) for part in parts]
    return [
        part[2:] if re.match("##.", part) else " " * bool(index) + part
        for index, part in enumerate(parts)
    ]


def _is_listed(item: Any) -> bool:
    return isinstance(item, tuple | list) and all(isinstance(part, str) for part in item)


def _is_word(part: Any) -> bool:
    """A word, or a word with its tag."""
    if isinstance(part, tuple) and len(part) == 2:
        return all(map(_is_word, part))
    return isinstance(part, str) and " " not in part.strip()


def _hash(*parts: str) -> int:
    bare = " ".join("".join(part.lower().split()) for part in parts)
    return xxhash.xxh3_64_intdigest(bare.encode(errors="replace")) >> 1
