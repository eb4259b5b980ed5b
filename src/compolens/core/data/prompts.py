"""Prompts that are given in named regions. Once joined, they are text like any other."""

import copy
from collections.abc import Mapping, MutableMapping
from itertools import pairwise
from typing import Any

from compolens.core.data.batches import digest, is_text, leaves
from compolens.core.names import brief

COUNTERFACTUAL = "counterfactual"
MIXED = "Only some prompts have regions. Give them to all, or to none."
_AS_JSON = "build the dataset with the feature datasets.Json() for that column"


class Prompt(str):
    """The joined text of some regions. `prompt["subject"]` is one of them."""

    regions: dict[str, str]

    @classmethod
    def of(cls, pieces: Mapping[str, Any]) -> "Prompt":
        """A dataset gives `None` for a region that only other rows have, which is then empty."""
        if pieces[last := list(pieces)[-1]] is None:
            raise ValueError(
                f"The last region, {last!r}, is None in some prompt. A dataset puts a region last "
                "if its first row lacks it, wherever it belongs. Give every row all regions, with "
                f"'' for an empty one, or {_AS_JSON}."
            )
        regions = {name: "" if piece is None else piece for name, piece in pieces.items()}
        for name, piece in regions.items():
            if not (isinstance(name, str) and isinstance(piece, str)):
                raise TypeError(
                    f"A region has a string for a name and a string for its text, not {name!r}: "
                    f"{repr(piece)[:60]}. For an empty one, write ''."
                )
        prompt = cls("".join(regions.values()))
        prompt.regions = regions
        return prompt

    def __getitem__(self, key: Any) -> str:
        return self.regions[key] if isinstance(key, str) else super().__getitem__(key)


def is_prompt(value: Any) -> bool:
    """Whether this is one example's text, whole or in regions."""
    return isinstance(value, str) or _is_in_regions(value)


def as_prompts(text: Any) -> Any:
    """One mapping of regions, a list of them, or a column for each region, joined.

    Anything else comes back as the same object.
    """
    if _is_in_regions(text):
        return Prompt.of(text)
    if isinstance(text, Mapping) and text and all(map(is_text, text.values())):
        if len(set(lengths := list(map(len, text.values())))) > 1:
            raise ValueError(
                "Each region needs a piece of text for each example, but their numbers are "
                f"{dict(zip(text, lengths, strict=True))}."
            )
        rows = zip(*text.values(), strict=True)
        return [Prompt.of(dict(zip(text, row, strict=True))) for row in rows]
    if isinstance(text, list | tuple) and any(map(_is_in_regions, text)):
        return list(map(as_prompts, text))
    return text


def joined(given: Any) -> Any:
    """An example or a batch with its regions joined. Without any, it is the same object."""
    if not isinstance(given, Mapping) or "text" not in given:
        return given
    changes = {"text": as_prompts(given["text"])}
    if COUNTERFACTUAL in given and (prompts := prompts_in(changes["text"])):
        changes[COUNTERFACTUAL] = _joined_twins(given[COUNTERFACTUAL], prompts[0])
    if all(value is given[key] for key, value in changes.items()):
        return given
    new = copy.copy(given) if isinstance(given, MutableMapping) else dict(given)
    new.update(changes)
    return new


def prompts_in(text: Any) -> list[Prompt]:
    """The prompts of a batch's text, if they have regions; otherwise none."""
    rows = text if isinstance(text, list | tuple) else [text]
    if 0 < len(prompts := [row for row in rows if isinstance(row, Prompt)]) < len(rows):
        raise ValueError(MIXED)
    return prompts


def digest_with_regions(batch: Any, previous: str = "") -> str:
    """A `digest` that also tells where the regions of equal texts part."""
    pieces = [[*leaf.regions.items()] for leaf in leaves(batch) if isinstance(leaf, Prompt)]
    return digest([batch, pieces], previous)


def require_one_order(examples: Any) -> None:
    """Refuse examples that torch's collation would reword: it keeps the first row's regions."""
    for key in ("text", COUNTERFACTUAL):
        texts = (row.get(key, ()) for row in examples if isinstance(row, Mapping))
        if len(orders := {tuple(text) for text in texts if _is_in_regions(text)}) > 1:
            first, second, *_ = (brief(order, 20) for order in sorted(orders))
            raise ValueError(
                f"Some prompts have the regions {first}, and others {second}. A DataLoader would "
                "put all of a batch in one order, so pass the list of examples itself."
            )


def require_kept_order(data: Any) -> None:
    """Refuse a `datasets.Dataset` that shows signs of having reordered its regions."""
    features = getattr(data, "features", None) if hasattr(data, "num_rows") else None
    for key in ("text", COUNTERFACTUAL):
        if not (isinstance(features, Mapping) and isinstance(features.get(key), Mapping)):
            continue
        for prompt in map(Prompt.of, filter(_is_in_regions, data.with_format(None)[key])):
            if _is_glued(prompt) or _may_be_sorted(list(prompt.regions)):
                raise ValueError(
                    "A dataset keeps the regions of all rows in one order, the first row's or the "
                    f"alphabet's. Here {brief(prompt.regions)} gives the prompt {str(prompt)!r}. "
                    "If you mean that, pass dataset.to_list(). Otherwise pass the rows as a list, "
                    f"or {_AS_JSON}."
                )


def require_same_regions(own: Any, other: Any, called: str) -> None:
    """Refuse a prompt and its twin that differ in the names of their regions."""
    if list(own) != list(other):
        raise ValueError(
            f"A prompt has the regions {brief(own, 20)}, but its {called} has {brief(other, 20)}. "
            "Give both the same names in the same order, with '' for a region that one lacks."
        )


def _is_in_regions(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(x, str) for x in value.values())


def _is_glued(prompt: Prompt) -> bool:
    """Whether a space or a capital is missing at a border and shows up elsewhere."""
    seams = [(a[-1], b[0]) for a, b in pairwise(filter(None, prompt.regions.values()))]
    return any(
        prompt.strip(" ") != prompt or (a.islower() and b.isupper())
        for a, b in seams
        if not a.isspace() and b.isalnum()
    )


def _may_be_sorted(names: list[str]) -> bool:
    """Older versions of Arrow sort a mapping's keys. For r1, r2 and r3, that changes nothing."""
    numbered = len({name[:-1] for name in names}) == 1
    return len(names) > 2 and names == sorted(names) and not numbered


def _joined_twins(other: Any, prompt: Prompt) -> Any:
    """A counterfactual may also be a mapping of the batch's entries that differ."""
    if isinstance(other, list | tuple) and any(isinstance(row, Mapping) for row in other):
        return [_joined_twins(row, prompt) for row in other]
    if isinstance(other, Mapping) and "text" in other and "text" not in prompt.regions:
        return joined(other)
    return as_prompts(other)
