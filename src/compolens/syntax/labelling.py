"""From a feature of words to batches of labelled tokens."""

from collections.abc import Iterable, Sequence, Set
from numbers import Integral, Real
from typing import Any, Literal

import torch
from jaxtyping import Shaped
from torch import Tensor

from compolens.core.checks import require_integer
from compolens.core.data.batches import as_tensor
from compolens.core.data.padding import LEFT_OUT, padded, padded_tokens
from compolens.core.names import brief
from compolens.hosts.vocabulary import encoding
from compolens.syntax.features import Feature
from compolens.text.alignment import Aligned, align
from compolens.text.parses import Sentence, as_sentence, sentence_list


def label_tokens(
    sentences: Iterable[Any],
    feature: Feature,
    *,
    tokenizer: Any,
    batch_size: int = 32,
    subwords: Literal["all", "first", "last"] = "all",
    padding_side: Literal["left", "right"] = "right",
    names: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Tokenize parsed sentences, and give each token its word's label.

    Args:
        sentences: From `read_conllu` or `read_trees`, spaCy documents, or NLTK trees.
        feature: From `compolens.features`, or your own `feature(sentence)`. For each of
            `sentence.words` it gives a class (a string or an integer), a set of marks (labels
            that can occur together), a float, or `None` to leave the word out.
        tokenizer: A fast tokenizer, or a TransformerLens or nnsight model, whose own special
            tokens are then added. Special tokens are left out of the fit.
        batch_size: Sentences in a batch. They stay in order.
        subwords: Which of a word's tokens get its label. The others are left out.
        padding_side: Where the padding goes.
        names: The classes or marks, in order. By default those that occur, sorted.

    Returns:
        Batches for `fit_scrubber`, with `input_ids`, `attention_mask`, `tags` and `tag_names`.
        Classes give integer tags, with -100 to leave out; marks and floats give floats, with NaN.

    Examples:
        >>> batches = cl.label_tokens(sentences, cl.features.pos(), tokenizer=tokenizer)
    """
    require_integer("batch_size", batch_size, minimum=1)
    if subwords not in ("all", "first", "last") or padding_side not in ("left", "right"):
        raise ValueError("subwords takes 'all', 'first' or 'last'; padding_side 'left' or 'right'.")
    parsed = [as_sentence(item) for item in sentence_list(sentences, "sentences")]
    rows = list(align(parsed, tokenizer))
    labels = [
        _by_token(_word_labels(feature, sentence), row, subwords)
        for sentence, row in zip(parsed, rows, strict=True)
    ]
    pad = encoding(tokenizer)[0].pad_token_id or 0
    return batches([row.ids for row in rows], labels, batch_size, pad, padding_side, names)


def batches(
    ids: Sequence[Sequence[int]],
    labels: Sequence[Sequence[Any]],
    size: int,
    pad: int,
    side: str = "right",
    names: Sequence[str] | None = None,
) -> list[dict[str, Any]]:
    """Padded batches, from each sentence's token ids and each token's label."""
    table, found, rows = _encoded(labels, names)
    return [
        padded_tokens(ids[start : start + size], pad, side)
        | {"tags": table[padded(rows[start : start + size], 0, side)], "tag_names": found}
        for start in range(0, len(ids), size)
    ]


def _word_labels(feature: Feature, sentence: Sentence) -> list[Any]:
    is_ours = getattr(feature, "__module__", "") == "compolens.syntax.features"
    if is_ours and "<locals>" not in feature.__qualname__:
        raise TypeError(f"Call the function to get a feature: features.{feature.__name__}(...).")
    labels: Any = feature(sentence)
    labels = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if len(labels) != len(sentence.words):
        raise ValueError(
            f"The feature gave {len(labels)} labels for the {len(sentence.words)} words of "
            f"{sentence.text[:200]!r}. It must give one for each of sentence.words."
        )
    return labels


def _by_token(labels: list[Any], row: Aligned, subwords: str) -> list[Any]:
    places = list(enumerate(row.words))
    chosen = {word: place for place, word in (reversed(places) if subwords == "first" else places)}
    return [
        labels[word] if word >= 0 and (subwords == "all" or chosen[word] == place) else None
        for place, word in places
    ]


def _encoded(
    labels: Sequence[Sequence[Any]], names: Sequence[str] | None
) -> tuple[Shaped[Tensor, "distinct ..."], tuple[str, ...], list[list[int]]]:
    """Each distinct label's tags, the names, and each token's index among the distinct labels."""
    distinct: dict[Any, int] = {None: 0}
    rows = [[distinct.setdefault(_key(label), len(distinct)) for label in row] for row in labels]
    values = list(distinct)[1:]
    if not values:
        raise ValueError(
            "The feature labels no word of these sentences. Check its name, and that the parses "
            "have this annotation."
        )
    numeric = any(isinstance(v, Real) and not isinstance(v, Integral) for r in labels for v in r)
    marks = any(isinstance(value, frozenset) for value in values)
    kind: Any = Real if numeric else frozenset if marks else object
    if odd := [repr(value) for value in values if not isinstance(value, kind)]:
        raise TypeError(f"A feature gives classes, sets or floats, not a mix: {brief(odd)}.")
    if numeric:
        if names is not None:
            raise ValueError("This feature gives numbers, which have no names. Leave out names=.")
        return as_tensor([torch.nan, *values]).float()[:, None], ("value",), rows
    seen = {str(name) for value in values for name in (value if marks else [value])}
    found = tuple(sorted(seen) if names is None else map(str, names))
    if unknown := sorted(seen - set(found)):
        raise ValueError(f"names= lacks {brief(unknown)}, which the feature gives.")
    if not found:
        raise ValueError("The feature marks no word. Check its relation= or phrase= argument.")
    column = {name: index for index, name in enumerate(found)}
    if not marks:
        return as_tensor([LEFT_OUT, *(column[str(value)] for value in values)]), found, rows
    table = torch.zeros(len(distinct), len(found), device="cpu")
    table[0] = torch.nan
    for index, value in enumerate(values, 1):
        table[index, [column[str(name)] for name in value]] = 1
    return table, found, rows


def _key(label: Any) -> Any:
    return frozenset(label) if isinstance(label, Set | list) else label
