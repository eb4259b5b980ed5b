"""Which word each token belongs to, by character offsets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compolens.hosts.vocabulary import encoding
from compolens.text.parses import Sentence

SPECIAL, NO_WORD = -2, -1


@dataclass(frozen=True)
class Aligned:
    """A sentence's tokens.

    Attributes:
        words: The index of each one's word, or `NO_WORD` or `SPECIAL`.
        spans: Where each starts and ends in the text. That of a special token is empty.
    """

    ids: list[int]
    words: list[int]
    spans: list[tuple[int, int]]


def align(sentences: Sequence[Sentence], model_or_tokenizer: Any) -> Iterator[Aligned]:
    """Tokenize as the host would. A token across several words goes to the one it covers most."""
    tokenizer, encode = encoding(model_or_tokenizer)
    if not getattr(tokenizer, "is_fast", False):
        raise TypeError("Aligning words needs a fast tokenizer, which gives character offsets.")
    for sentence in sentences:
        ids = list(encode(sentence.text))
        bare = tokenizer(sentence.text, add_special_tokens=False, return_offsets_mapping=True)
        count = len(bare["input_ids"])
        starts = range(len(ids) - count + 1)
        offset = next((s for s in starts if ids[s : s + count] == bare["input_ids"]), None)
        if offset is None:
            raise ValueError(
                f"Cannot align {sentence.text[:200]!r} with its tokens. It may be longer than "
                "the model's context; shorten it or leave it out."
            )
        _require_covered(sentence, bare["offset_mapping"])
        owner = [NO_WORD] * len(sentence.text)
        for index, word in reversed(list(enumerate(sentence.words))):
            owner[word.start : word.end] = [index] * (word.end - word.start)
        covered = [[w for w in owner[a:b] if w != NO_WORD] for a, b in bare["offset_mapping"]]
        words = [max(candidates, key=candidates.count, default=NO_WORD) for candidates in covered]
        after = len(ids) - offset - count
        spans = [(0, 0)] * offset + list(bare["offset_mapping"]) + [(0, 0)] * after
        yield Aligned(ids, [SPECIAL] * offset + words + [SPECIAL] * after, spans)


def by_word(sentence: Sentence) -> Aligned:
    """With each word as one token, whose id is unknown."""
    unknown: Any = [None] * len(sentence.words)
    return Aligned(unknown, [*range(len(unknown))], [(w.start, w.end) for w in sentence.words])


def _require_covered(sentence: Sentence, offsets: Sequence[tuple[int, int]]) -> None:
    covered = {index for start, end in offsets for index in range(start, end)}
    for word in sentence.words:
        if covered.isdisjoint(range(word.start, word.end)):
            raise ValueError(
                f"Cannot align the word {word.form!r} in {sentence.text[:300]!r}: the tokenizer "
                "gives it no token. Correct the sentence, or leave it out."
            )
