"""Which positions an intervention touches. This is the one rule for positions and padding.

An index counts a row's own tokens: 0 is its first token, -1 the last of its prompt, and padding is
skipped. Indices run on through a generation. A bool mask names the columns of the padded batch.
A name stands for the tokens of that region of each prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.regions import Layout
from compolens.core.checks import require_integer
from compolens.core.data.batches import as_tensor
from compolens.core.data.padding import first_real, last_real
from compolens.core.names import brief

Position = int | str | Callable[[Any], Any]
Positions = int | str | slice | Sequence[int | str] | Tensor
Mask = Bool[Tensor, "batch position"]


@dataclass(frozen=True)
class Chosen:
    """Positions that were checked, ready to be laid over any batch.

    Attributes:
        given: Indices and names of regions, a slice, or a mask on the CPU.
        source: Where the tokens are of a batch that gives its values column by column.
    """

    given: list[int | str] | slice | Mask
    source: Mask | None = None

    @classmethod
    def of(cls, positions: Any) -> "Chosen":
        """Check what the user gave."""
        if isinstance(positions, slice) and str in map(type, (positions.start, positions.stop)):
            raise TypeError("A slice of positions takes indices. Give regions as a list of names.")
        if isinstance(positions, slice) and (positions.step or 1) > 0:
            return cls(positions)
        listed = positions if isinstance(positions, list | tuple) else [positions]
        if any(isinstance(item, str) for item in listed):
            return cls([one_position(item) for item in listed])
        try:
            values = as_tensor([positions] if isinstance(positions, Integral) else positions).cpu()
        except (TypeError, ValueError, RuntimeError):
            values = as_tensor([])
        if values.dtype == torch.bool and values.ndim in (1, 2):
            return cls(torch.atleast_2d(values))
        if values.ndim > 1 or values.is_floating_point() or not values.numel():
            raise TypeError(
                "positions must be an index, a region's name, a list of them, a slice, or a bool "
                f"tensor [batch, position], not {repr(positions)[:80]}. For a mask of integers, "
                "add .bool()."
            )
        return cls(values.flatten().tolist())

    @property
    def names(self) -> list[str]:
        """The regions among them."""
        return [x for x in self.given if isinstance(x, str)] if isinstance(self.given, list) else []

    def __str__(self) -> str:
        given = self.given
        if isinstance(given, Tensor):
            return "the positions of the mask"
        return f"positions {given}" if isinstance(given, slice) else f"position {brief(given)}"

    def mask(
        self, real: Mask, width: int, layout: Layout | None = None
    ) -> Bool[Tensor, "batch width"]:
        """The chosen ones of `width` columns, for a prompt whose tokens are where `real` is.

        `names` need the `layout` of the regions. Without one there are none, as in a decoder.
        """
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
            marks = [columns == column(index) for index in given if isinstance(index, int)]
            marks += [layout.mask(self.names, width).to(real.device)] if layout else []
            chosen = reduce(torch.logical_or, marks, torch.zeros_like(columns, dtype=torch.bool))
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
    names = ()

    def __str__(self) -> str:
        return f"position {brief(self.columns.unique().tolist())}"

    def mask(self, real: Mask, width: int, _: Any = None) -> Bool[Tensor, "batch width"]:
        """As `Chosen.mask`."""
        rows, columns = len(self.columns), self.columns
        # A call that shows no padding at all may just have been given no attention mask.
        if not real.all() and len(real) % rows == 0:
            tokens = (columns - first_real(self.real)).repeat_interleave(len(real) // rows)
            columns = tokens + first_real(real)
        return torch.arange(width, device="cpu") == columns[:, None]


@dataclass(frozen=True)
class EndOf:
    """The last token of a region."""

    name: str

    @property
    def names(self) -> list[str]:
        """As `Chosen.names`."""
        return [self.name]

    def __str__(self) -> str:
        return f"the last token of {self.name!r}"

    def mask(
        self, real: Mask, width: int, layout: Layout | None = None
    ) -> Bool[Tensor, "batch width"]:
        """As `Chosen.mask`."""
        region = Chosen([self.name]).mask(real, width, layout)
        return region & ~F.pad(region[:, 1:], (0, 1))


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


def one_position(position: Any) -> int | str:
    """An index or a region's name, checked, as plain data."""
    if isinstance(position, str):
        return str(position)
    require_integer("position", position, minimum=-(2**31))
    return int(position)


def position_mask(batch: Batch, positions: Positions) -> Mask:
    """A batch's tokens at these positions, on the model's device. A row may have none of them."""
    chosen, real = Chosen.of(positions), batch.real
    layout = batch.layout if chosen.names else None
    if real is None:
        raise ValueError("positions= counts tokens, and this batch has none. Leave positions out.")
    mask = chosen.mask(real, real.shape[1], layout).to(real.device)
    if len(mask) not in (1, len(real)):
        raise ValueError(f"positions has {len(mask)} rows, and the batch has {len(real)}.")
    return mask & real


def token_columns(real: Mask, position: Position, batch: Batch, site: str) -> Int[Tensor, " batch"]:
    """Each row's column for one position, which every row must have.

    A region stands for its last token. A function `position(batch)` gives the columns themselves.
    """
    if isinstance(position, str):
        chosen = position_mask(batch, position).cpu()
        if chosen.shape != real.shape or batch.host.on_decoder(site):
            raise ValueError(f"The positions of {site!r} are not the prompt's. Use an index.")
        if not chosen.any(1).all():
            raise ValueError(f"The region {position!r} is empty in some prompt. Choose another.")
        return last_real(chosen)
    if callable(position):
        columns = as_tensor(position(batch.given)).cpu()
        if columns.shape != (len(real),) or columns.is_floating_point():
            raise ValueError(f"The position must be one integer for each of the {len(real)} rows.")
        chosen = torch.arange(real.shape[1], device="cpu") == columns[:, None]
    elif isinstance(position, Integral):
        chosen = Chosen([int(position)]).mask(real, real.shape[1])
    else:
        raise TypeError(
            f"A position is an integer or a function of the batch, or a name, not {position!r}."
        )
    if not (chosen & real).any(1).all():
        raise ValueError(
            f"Position {'' if callable(position) else position} lies outside a row of {site!r}, "
            f"whose shortest has {int(real.sum(1).min())} tokens. Choose one that all rows have."
        )
    return first_real(chosen)


def recorded_positions(positions: Any) -> Any:
    """The argument `positions` of a run over many batches, as plain data."""
    given = None if positions is None else Chosen.of(positions).given
    if isinstance(given, Tensor):
        raise TypeError(
            "A mask of positions fits only one batch. Give positions= as an index, a region's "
            "name, a list of them or a slice, which count in each prompt."
        )
    return {"slice": [given.start, given.stop, given.step]} if isinstance(given, slice) else given


def restored_positions(recorded: Any) -> Any:
    """The inverse of `recorded_positions`."""
    return slice(*recorded["slice"]) if isinstance(recorded, Mapping) else recorded
