"""Which positions an intervention touches. This is the one rule for positions and padding.

An index counts a row's own tokens: 0 is its first token, -1 the last of its prompt, and padding is
skipped. Indices run on through a generation. A bool mask names the columns of the padded batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.core.data.batches import as_tensor
from compolens.core.data.padding import first_real, last_real
from compolens.core.names import brief

Position = int | Callable[[Any], Any]
Positions = int | slice | list[int] | tuple[int, ...] | range | Tensor
Mask = Bool[Tensor, "batch position"]


@dataclass(frozen=True)
class Chosen:
    """Positions that were checked, ready to be laid over any batch.

    Attributes:
        given: Indices, a slice, or a mask on the CPU.
        source: Where the tokens are of a batch that gives its values column by column.
    """

    given: list[int] | slice | Mask
    source: Mask | None = None

    @classmethod
    def of(cls, positions: Any) -> "Chosen":
        """Check what the user gave."""
        if isinstance(positions, slice) and (positions.step or 1) > 0:
            return cls(positions)
        try:
            values = as_tensor([positions] if isinstance(positions, Integral) else positions).cpu()
        except (TypeError, ValueError, RuntimeError):
            values = as_tensor([])
        if values.dtype == torch.bool and values.ndim in (1, 2):
            return cls(torch.atleast_2d(values))
        if values.ndim > 1 or values.is_floating_point() or not values.numel():
            raise TypeError(
                "positions must be an index, a list of them, a slice, or a bool tensor [batch, "
                f"position], not {repr(positions)[:80]}. For a mask of integers, add .bool()."
            )
        return cls(values.flatten().tolist())

    def __str__(self) -> str:
        given = self.given
        if isinstance(given, Tensor):
            return "the positions of the mask"
        return f"positions {given}" if isinstance(given, slice) else f"position {brief(given)}"

    def mask(self, real: Mask, width: int) -> Bool[Tensor, "batch width"]:
        """The chosen ones of `width` columns, for a prompt whose tokens are where `real` is."""
        given = self.given
        if self.source is not None:
            _require_lined_up(real, self.source)
        if isinstance(given, Tensor):
            return widened(given, width)
        first, end = first_real(real)[:, None], last_real(real)[:, None] + 1
        columns = torch.arange(width, device=real.device)

        def column(index: int) -> Int[Tensor, "batch 1"]:
            return index + (first if index >= 0 else end)

        if isinstance(given, slice):
            start = torch.maximum(column(given.start or 0), first)
            chosen = (columns >= start) & ((columns - start) % (given.step or 1) == 0)
            chosen &= columns < (width if given.stop is None else column(given.stop))
        else:
            chosen = torch.stack([columns == column(index) for index in given]).any(0)
        return chosen & (columns >= first)


@dataclass(frozen=True)
class OnePerRow:
    """One token in each row of a known batch, which stays the same if that is padded anew.

    Attributes:
        columns: Where the tokens are in that batch.
        real: Which of its positions are not padding.
    """

    columns: Int[Tensor, " batch"]
    real: Mask

    def __str__(self) -> str:
        return f"position {brief(self.columns.unique().tolist())}"

    def mask(self, real: Mask, width: int) -> Bool[Tensor, "batch width"]:
        """As `Chosen.mask`."""
        rows, columns = len(self.columns), self.columns
        # A call that shows no padding at all may just have been given no attention mask.
        if not real.all() and len(real) % rows == 0:
            tokens = (columns - first_real(self.real)).repeat_interleave(len(real) // rows)
            columns = tokens + first_real(real)
        return torch.arange(width, device="cpu") == columns[:, None]


def _require_lined_up(real: Mask, source: Mask) -> None:
    """Refuse rows in which the padding alone would decide which token meets which."""
    rows = max(len(real), len(source))
    if rows % len(real) or rows % len(source):
        return  # the editor names that fault
    real, source = (mask.repeat_interleave(rows // len(mask), 0) for mask in (real, source))
    if ((first_real(real) != first_real(source)) & (last_real(real) != last_real(source))).any():
        raise ValueError(
            "A row and its source are padded differently on the left, so their tokens do not line "
            "up. Pad both on the right, or give positions= to both interchange and applied."
        )


def widened(mask: Mask, width: int) -> Bool[Tensor, "batch width"]:
    """A mask cut to this width, or filled up with false."""
    return F.pad(mask, (0, width - mask.shape[1]))


def token_columns(real: Mask, position: Position, batch: Any, site: str) -> Int[Tensor, " batch"]:
    """Each row's column for one position, which every row must have.

    A function `position(batch)` gives the columns themselves.
    """
    if callable(position):
        columns = as_tensor(position(batch)).cpu()
        if columns.shape != (len(real),) or columns.is_floating_point():
            raise ValueError(f"The position must be one integer for each of the {len(real)} rows.")
        chosen = torch.arange(real.shape[1], device="cpu") == columns[:, None]
    elif isinstance(position, Integral):
        chosen = Chosen([int(position)]).mask(real, real.shape[1])
    else:
        raise TypeError(f"A position is an integer or a function of the batch, not {position!r}.")
    if not (chosen & real).any(1).all():
        raise ValueError(
            f"Position {'' if callable(position) else position} lies outside a row of {site!r}, "
            f"whose shortest has {int(real.sum(1).min())} tokens. Choose one that all rows have."
        )
    return first_real(chosen)
