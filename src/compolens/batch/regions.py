"""Which tokens each region of a prompt has, and which token of a twin each of them meets."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from compolens.batch.spelling import TAIL
from compolens.batch.tokens import Ids, Real
from compolens.core.data.prompts import Prompt, require_same_regions
from compolens.core.names import brief


class Row(NamedTuple):
    """Where one prompt's regions lie. It is plain data, which a result can save.

    Attributes:
        edges: The column at which each region starts, and then that at which the text ends.
        shared: The numbers of the edges that run through a token. That token lies after them.
        first: The first column that is not padding.
        after: The number of tokens after the text; negative if an answer took in its last ones.
    """

    text: str
    names: list[str]
    edges: list[int]
    shared: list[int]
    first: int = 0
    after: int = 0

    def require(self, chosen: Collection[str]) -> None:
        """Refuse regions that it lacks, or whose tokens are not theirs alone."""
        if missing := [name for name in chosen if name not in self.names]:
            raise ValueError(
                f"The prompt {self.text!r} has no region {missing[0]!r}, only "
                f"{brief(self.names, 20)}. Give every prompt that region; it may be ''."
            )
        for left, right in (self.names[edge - 1 : edge + 1] for edge in self.shared):
            if (left in chosen) != (right in chosen):
                raise ValueError(
                    f"In {self.text!r}, one token lies across the regions {left!r} and {right!r}, "
                    "so they cannot be told apart. Move their border to the start of a word, or "
                    "make them one region."
                )


@dataclass(frozen=True)
class Layout:
    """Where the regions lie in the rows of one forward pass. Its tensors are on the CPU."""

    rows: list[Row]

    def mask(self, names: Collection[str], width: int) -> Bool[Tensor, "batch width"]:
        """The tokens of these regions."""
        mask = torch.zeros(len(self.rows), width, dtype=torch.bool, device="cpu")
        for marks, row in zip(mask, self.rows, strict=True):
            row.require(names)
            for index in map(row.names.index, names):
                marks[row.edges[index] : row.edges[index + 1]] = True
        return mask

    def partners(
        self, other: "Layout", widths: tuple[int, int], names: Collection[str] = ()
    ) -> Int[Tensor, "batch width"]:
        """For each column, the one that it meets in the other's row; -1 if there is none.

        Args:
            other: It may have one row for several of ours.
            widths: Ours and the other's.
            names: The regions that will be patched.
        """
        if len(self.rows) % len(other.rows):
            raise ValueError(
                f"The source has {len(other.rows)} rows, but the model runs on {len(self.rows)}. "
                "Give one row for all, or open one block for each batch."
            )
        copies = len(self.rows) // len(other.rows)
        for row in other.rows:
            row.require(names)
        rows = [_partners(row, other.rows[n // copies], *widths) for n, row in enumerate(self.rows)]
        return torch.tensor(rows, device="cpu")


class Regions:
    """Those of a batch's prompts, which can be found again in the tokens of any pass."""

    def __init__(self, prompts: Sequence[Prompt], tokenizer: Any) -> None:
        self.prompts, self._tokenizer = prompts, tokenizer
        self._last: tuple[Any, Any, Layout] | None = None

    @property
    def placeable(self) -> bool:
        """Whether the tokenizer tells which characters each token has."""
        return bool(getattr(self._tokenizer, "is_fast", False))

    def lines_up_with(self, other: "Regions") -> bool:
        """Whether each region has as many tokens there, so that tokens meet by their index."""
        pairs = zip(self._alone, other._alone, strict=True)
        return all((a.edges, a.shared) == (b.edges, b.shared) for (_, a), (_, b) in pairs)

    def located(self, ids: Ids, real: Real | None) -> Layout:
        """Where they lie in these tokens, whatever was put around each prompt."""
        if self._last and self._last[0] is ids and self._last[1] is real:  # the same pass
            return self._last[2]
        known = real is not None and real.shape == ids.shape
        marks = (real if real is not None and known else torch.ones_like(ids)).bool().tolist()
        copies, rest = divmod(len(ids), len(self.prompts))
        if rest:
            raise ValueError(
                f"The regions are those of {len(self.prompts)} prompts, but the model runs on "
                f"{len(ids)} rows. Run it on all of these prompts at once, in their order."
            )
        special = set(self._tokenizer.all_special_ids) if self.placeable else set()
        rows = [
            _placed(*self._alone[n // copies], tokens, own, special)
            for n, (tokens, own) in enumerate(zip(ids.tolist(), marks, strict=True))
        ]
        self._last = ids, real, Layout(rows)
        return self._last[2]

    @cached_property
    def _alone(self) -> list[tuple[list[int], Row]]:
        """Each prompt's tokens and regions, with nothing around it."""
        if not self.placeable:
            raise TypeError(
                "To find a region's tokens, the model needs a tokenizer that gives their offsets. "
                "Set model.tokenizer to a fast Hugging Face tokenizer, or use indices."
            )
        options = {"add_special_tokens": False, "return_offsets_mapping": True}
        found = (self._tokenizer(str(prompt), **options) for prompt in self.prompts)
        return [
            (list(own["input_ids"]), _row(prompt, own["offset_mapping"]))
            for prompt, own in zip(self.prompts, found, strict=True)
        ]


def at_partners(
    values: Shaped[Tensor, "source position ..."], partners: Int[Tensor, "batch width"]
) -> Shaped[Tensor, "batch width ..."]:
    """A source's values where `Layout.partners` puts them. Without a partner, they mean nothing."""
    rows = torch.arange(len(partners), device=values.device) * len(values) // len(partners)
    return values[rows[:, None], partners.to(values.device)]


def _row(prompt: Prompt, offsets: Sequence[tuple[int, int]]) -> Row:
    """A token belongs where its letters are: a space at either end of it does not count."""
    ends = list(accumulate(map(len, prompt.regions.values())))
    owners: list[int] = []
    shared: set[int] = set()
    for start, stop in offsets:
        letters = [n for n in range(start, stop) if not prompt[n].isspace()] or [max(stop - 1, 0)]
        first, last = (bisect_right(ends, letters[end]) for end in (0, -1))
        owners.append(max([last, *owners[-1:]]))
        shared.update(range(first + 1, last + 1))
    edges = [bisect_left(owners, region) for region in range(len(ends) + 1)]
    return Row(str(prompt), list(prompt.regions), edges, sorted(shared))


def _placed(own: list[int], row: Row, ids: list[int], real: list[bool], special: set[int]) -> Row:
    """The prompt must follow any special tokens. An answer may have taken in its last tokens."""
    first = real.index(True) if True in real else 0
    end = first + sum(real)
    for start in range(first, end if all(real[first:end]) else first):
        size = min(len(own), end - start)
        if ids[start : start + size] == own[:size] and len(own) - size <= TAIL:
            edges = [start + min(edge, size) for edge in row.edges]
            return row._replace(edges=edges, first=first, after=end - start - len(own))
        if ids[start] not in special:
            break
    raise ValueError(
        f"The model runs on other tokens than those of the prompt {row.text!r}, so its regions "
        "cannot be found. Run it on the prompts as they are and in their order, or use indices."
    )


def _partners(own: Row, other: Row, width: int, other_width: int) -> list[int]:
    """Regions meet from their ends backwards, and so do the special tokens before them."""
    require_same_regions(own.names, other.names, "counterfactual")
    if own.after != other.after:
        raise ValueError(
            f"What follows {own.text!r} and {other.text!r} does not line up: the answer joins the "
            "last token of only one, or padding counts as tokens. End both at the end of a word, "
            "start the answer with its space, and pass the attention_mask."
        )
    # Regions that share a token, in either text, count as one.
    kept = [n for n in range(len(own.edges)) if n not in own.shared + other.shared]
    borders = [(own.first, other.first), *((own.edges[n], other.edges[n]) for n in kept)]
    partners = [-1] * width
    for (start, other_start), (stop, other_stop) in pairwise(borders):
        size = min(stop - start, other_stop - other_start)
        partners[stop - size : stop] = range(other_stop - size, other_stop)
    end, other_end = borders[-1]
    size = min(width - end, other_width - other_end)  # an end token, or the start of an answer
    partners[end : end + size] = range(other_end, other_end + size)
    return partners
