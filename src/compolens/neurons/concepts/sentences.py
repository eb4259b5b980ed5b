"""Concepts of the tokens of sentences, and of sentence pairs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from compolens.core.checks import require_integer
from compolens.neurons.concepts import arrays
from compolens.neurons.concepts.source import Source
from compolens.text.alignment import NO_WORD, SPECIAL, align, by_word
from compolens.text.parses import Sentence, Word, as_sentence, sentence_list

_TOO_COMMON = frozenset(("a", "an", "the", "of", ".", ","))
_OVERLAPS = (25, 50, 75)


def from_parses(parses: Iterable[Any], tokenizer: Any, words: int) -> Source:
    """See `Concepts.from_parses`."""
    sentences = [as_sentence(item) for item in sentence_list(parses, "parses")]
    vocabulary = _commonest(sentences, words)
    rows = list(map(by_word, sentences) if tokenizer is None else align(sentences, tokenizer))
    kinds: dict[frozenset[str], int] = {frozenset(): 0}  # each distinct set of concepts
    labels = np.zeros((len(rows), max(1, *(len(row.ids) for row in rows))), np.int32)
    real = np.zeros(labels.shape, bool)
    for index, (sentence, row) in enumerate(zip(sentences, rows, strict=True)):
        sets = [frozenset(_of_word(word, vocabulary)) for word in sentence.words]
        of_word = {NO_WORD: 0, SPECIAL: 0} | {
            place: kinds.setdefault(names, len(kinds)) for place, names in enumerate(sets)
        }
        labels[index, : len(row.words)] = [of_word[word] for word in row.words]
        real[index, : len(row.words)] = [word != SPECIAL for word in row.words]
    parses = list(zip(sentences, rows, strict=True))
    return replace(arrays.from_numbered_sets(labels, list(kinds), real), parses=parses)


def from_pairs(pairs: Iterable[tuple[Any, Any]], words: int) -> Source:
    """See `Concepts.from_pairs`."""
    parsed = []
    for pair in sentence_list(pairs, "pairs"):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"Each pair must be (premise, hypothesis), not {repr(pair)[:100]}.")
        parsed.append((as_sentence(pair[0]), as_sentence(pair[1])))
    vocabulary = _commonest([s for pair in parsed for s in pair], words, _TOO_COMMON)
    return arrays.from_sets(list(_of_pair(*pair, vocabulary)) for pair in parsed)


def _of_pair(premise: Sentence, hypothesis: Sentence, vocabulary: set[str]) -> Iterator[str]:
    """The concepts of one pair, as in the code of Mu and Andreas."""
    for side, sentence in (("pre", premise), ("hyp", hypothesis)):
        for word in sentence.words:
            if word.form.lower() in vocabulary:
                yield f"{side}:tok:{word.form.lower()}"
            if tag := word.xpos or word.upos:
                yield f"{side}:tag:{tag.lower()}"
    first, second = ({word.form.lower() for word in s.words} for s in (premise, hypothesis))
    overlap = len(first & second) / (len(first ^ second) + 1e-5)
    yield from (f"oth:overlap:overlap{level}" for level in _OVERLAPS if overlap > level / 100)


def _of_word(word: Word, vocabulary: set[str]) -> Iterator[str]:
    if word.form.lower() in vocabulary:
        yield f"tok:{word.form.lower()}"
    labels = {"pos": word.upos, "tag": word.xpos, "dep": word.relation}
    yield from (f"{kind}:{label}" for kind, label in labels.items() if label)
    yield from (f"feat:{name}={value}" for name, value in word.features)


def _commonest(sentences: list[Sentence], count: int, skipped: Iterable[str] = ()) -> set[str]:
    require_integer("words", count, minimum=0)
    seen = Counter(word.form.lower() for sentence in sentences for word in sentence.words)
    return set(sorted(seen.keys() - skipped, key=lambda word: (-seen[word], word))[:count])
