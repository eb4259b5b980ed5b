"""Ready-made syntactic features. Each function returns a `feature(sentence)` for `label_tokens`.

A feature gives one label for each of `sentence.words`: a class, a set of marks, a float, or
`None` to leave the word out of the fit. *Marks* are labels of which a word can have several.

`relation=` and `phrase=` restrict a feature. Each takes a name or a list. `"nsubj"` also
matches `nsubj:pass`, and `"NP"` matches `NP-SBJ`. `"iobj>nmod"` is an `nmod` whose head is an
`iobj`, and `"NP>PP"` is a PP directly inside an NP.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from compolens.core.checks import require_integer
from compolens.core.names import Patterns, as_list
from compolens.text.parses import Phrase, Sentence, Word

__all__ = [
    "boundaries",
    "constituents",
    "dependency",
    "depth",
    "head",
    "morphology",
    "pos",
    "relation",
]

Feature = Callable[[Sentence], Sequence[Any]]


def pos(*, relation: Patterns | None = None, phrase: Patterns | None = None) -> Feature:
    """Part of speech: the universal tag, or else the treebank's own.

    With `relation` or `phrase`, only the words that have it, or are inside it, are labelled.

    Examples:
        >>> cl.features.pos()(sentence)  # "The dogs bark"
        ['DET', 'NOUN', 'VERB']
    """
    return _classes(lambda word, _: word.upos or word.xpos, relation, phrase)


def morphology(
    name: str, *, relation: Patterns | None = None, phrase: Patterns | None = None
) -> Feature:
    """A morphological feature, such as `"Number"`. Words without it are left out of the fit.

    Examples:
        >>> cl.features.morphology("Number")(sentence)  # "The dogs bark"
        [None, 'Plur', 'Plur']
    """

    def value(word: Word, _: int) -> str | None:
        return next((v for key, v in word.features if key.lower() == name.lower()), None)

    return _classes(value, relation, phrase)


def head(
    *, relation: Patterns | None = None, phrase: Patterns | None = None, limit: int = 5
) -> Feature:
    """Where a word's head is: `"root"`, or a distance in words such as `"-2"`, up to `limit`.

    Examples:
        >>> cl.features.head()(sentence)  # "The dogs bark"
        ['+1', '+1', 'root']
    """
    require_integer("limit", limit, minimum=1)

    def offset(word: Word, index: int) -> str | None:
        if not word.head:
            return None if word.head is None else "root"
        return f"{max(-limit, min(limit, word.head - 1 - index)):+d}"

    return _classes(offset, relation, phrase)


def relation(*, relation: Patterns | None = None) -> Feature:
    """Each word's dependency relation. With `relation`, all others get the class `"other"`.

    Examples:
        >>> cl.features.relation(relation="nsubj")(sentence)  # "The dogs bark"
        ['other', 'nsubj', 'other']
    """

    def feature(sentence: Sentence) -> list[str | None]:
        chosen = set(_dependents(sentence, relation))
        return [
            word.relation and (word.relation if index in chosen else "other")
            for index, word in enumerate(sentence.words)
        ]

    return feature


def dependency(*, relation: Patterns | None = None) -> Feature:
    """Both ends of each dependency, as marks such as `"nsubj head"` and `"nsubj dependent"`.

    These are the labels of Kumon and Yanaka. With `relation`, only those dependencies are marked.

    Examples:
        >>> cl.features.dependency(relation="nsubj")(sentence)  # "The dogs bark"
        [set(), {'nsubj dependent'}, {'nsubj head'}]
    """

    def feature(sentence: Sentence) -> list[set[str]]:
        marks: list[set[str]] = [set() for _ in sentence.words]
        for index in _dependents(sentence, relation):
            if (word := sentence.words[index]).head:
                marks[index].add(f"{word.relation} dependent")
                marks[word.head - 1].add(f"{word.relation} head")
        return marks

    return feature


def constituents(*, phrase: Patterns | None = None) -> Feature:
    """The kinds of phrase that each word is inside, as marks such as `"NP"`.

    Examples:
        >>> cl.features.constituents(phrase="NP")(sentence)  # "The dogs bark"
        [{'NP'}, {'NP'}, set()]
    """

    def feature(sentence: Sentence) -> list[set[str]]:
        marks: list[set[str]] = [set() for _ in sentence.words]
        for found in _phrases(sentence, phrase):
            for index in range(found.start, found.end):
                marks[index].add(_kind(found))
        return marks

    return feature


def boundaries(*, phrase: Patterns | None = None, nested: bool = False) -> Feature:
    """Where phrases begin and end, as marks such as `"NP begins"`.

    With `nested`, a phrase inside one of its own kind has its own marks, such as `"NP/2 ends"`,
    as in Kumon and Yanaka.

    Examples:
        >>> cl.features.boundaries(phrase="NP")(sentence)  # "The dogs bark"
        [{'NP begins'}, {'NP ends'}, set()]
    """

    def feature(sentence: Sentence) -> list[set[str]]:
        marks: list[set[str]] = [set() for _ in sentence.words]
        for found in _phrases(sentence, phrase):
            level = sum(_kind(outer) == _kind(found) for outer in _enclosing(sentence, found))
            name = f"{_kind(found)}/{level}" if nested and level > 1 else _kind(found)
            marks[found.start].add(f"{name} begins")
            marks[found.end - 1].add(f"{name} ends")
        return marks

    return feature


def depth(*, relation: Patterns | None = None, phrase: Patterns | None = None) -> Feature:
    """How many dependencies lead from the root to a word, or how many phrases contain it.

    With `relation` or `phrase`, only those of that kind count. For a sentence that has both
    parses, dependencies are counted unless `phrase` is given.

    Examples:
        >>> cl.features.depth()(sentence)  # "The dogs bark"
        [2.0, 1.0, 0.0]
    """
    if relation is not None and phrase is not None:
        raise ValueError("depth counts either dependencies or phrases. Give one of the two.")

    def feature(sentence: Sentence) -> list[float]:
        words = sentence.words
        if phrase is not None or (relation is None and all(w.head is None for w in words)):
            found = _phrases(sentence, phrase)
            return [float(sum(p.start <= i < p.end for p in found)) for i in range(len(words))]
        counted = {index for index in _dependents(sentence, relation) if words[index].head}
        return [float(len(counted.intersection(_to_root(sentence, i)))) for i in range(len(words))]

    return feature


def _classes(
    label: Callable[[Word, int], Hashable], relation: Patterns | None, phrase: Patterns | None
) -> Feature:
    def feature(sentence: Sentence) -> list[Hashable]:
        chosen = set(range(len(sentence.words)))
        if relation is not None:
            chosen &= set(_dependents(sentence, relation))
        if phrase is not None:
            chosen &= {i for p in _phrases(sentence, phrase) for i in range(p.start, p.end)}
        return [label(word, i) if i in chosen else None for i, word in enumerate(sentence.words)]

    return feature


def _dependents(sentence: Sentence, patterns: Patterns | None) -> list[int]:
    words = sentence.words
    if words and not any(word.relation for word in words):
        raise ValueError(
            f"{sentence.text[:200]!r} has no dependency parse. This feature needs sentences from "
            "read_conllu, or from a spaCy pipeline with a parser."
        )
    return [
        index
        for index, word in enumerate(words)
        if word.relation
        and _matches([words[i].relation or "" for i in _to_root(sentence, index)], patterns)
    ]


def _phrases(sentence: Sentence, patterns: Patterns | None) -> list[Phrase]:
    if len(sentence.words) > 1 and not sentence.phrases:
        raise ValueError(
            f"{sentence.text[:200]!r} has no phrases. This feature needs sentences from "
            "read_trees, or NLTK trees."
        )
    return [
        phrase
        for phrase in sentence.phrases
        if _matches([outer.label for outer in _enclosing(sentence, phrase)], patterns)
    ]


def _to_root(sentence: Sentence, index: int) -> Iterator[int]:
    """A word, its head, and so on to the root."""
    while index >= 0:
        yield index
        index = (sentence.words[index].head or 0) - 1


def _enclosing(sentence: Sentence, phrase: Phrase) -> Iterator[Phrase]:
    """A phrase, its parent, and so on to the top."""
    yield phrase
    while phrase.parent is not None:
        yield (phrase := sentence.phrases[phrase.parent])


def _matches(upward: list[str], patterns: Patterns | None) -> bool:
    paths = [pattern.split(">")[::-1] for pattern in as_list(patterns)]
    return patterns is None or any(
        len(path) <= len(upward) and all(map(_is_kind_of, upward, path)) for path in paths
    )


def _is_kind_of(label: str, pattern: str) -> bool:
    (kind, *tags), (wanted, *wanted_tags) = (_parts(name.lower()) for name in (label, pattern))
    return kind == wanted and set(wanted_tags) <= set(tags)


def _kind(phrase: Phrase) -> str:
    return _parts(phrase.label)[0]


def _parts(label: str) -> list[str]:
    return re.split(r"(?<=.)[-=:]", label.strip())
