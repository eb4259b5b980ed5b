"""A dictionary's features as units. What the dictionary cannot reconstruct is left in place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.precision import full_precision
from compolens.units.dictionaries.dictionary import Dictionary
from compolens.units.patch import Activation, UnitValues


@dataclass(frozen=True, eq=False)
class Features:
    """The `Units` of one dictionary at one site. They take the place of the site's own axes.

    Attributes:
        shape: How the site's own units lie in its last axes, as in a `Tap`.
        by_row: Whether the dictionary gets a flat row for each token or pixel, and not the
            activation as the site gives it.
    """

    site: str
    shape: tuple[int, ...]
    dictionary: Dictionary
    by_row: bool

    @property
    def channels_first(self) -> bool:
        """Whether pixels follow the units."""
        return len(self.shape) > 1 and set(self.shape[1:]) == {1}

    def edited(
        self, edit: Callable[[UnitValues], UnitValues | None], x: Activation, _: object = None
    ) -> Activation | None:
        """The activation whose features are `edit(features)`, or `None` if that is."""
        with self.dictionary.frozen(), full_precision(x):
            new = edit(old := self.read(x))
            return None if new is None else self.write(x, old, new)

    def read(self, x: Activation) -> UnitValues:
        """The features' values."""
        sizes = self.shape[:1] if self.channels_first else self.shape
        if x.shape[-len(self.shape) :][: len(sizes)] != sizes:
            raise ValueError(
                f"{self.site!r} has shape {list(x.shape)} here, but its dictionary reads width "
                f"{list(sizes)}. Use the model that the features were found in."
            )
        return self._laid_out(self.dictionary.encode(self._given(x, x)), x)

    def write(self, x: Activation, old: UnitValues, new: UnitValues) -> Activation:
        """The activation plus the change in its reconstruction. It must follow `read(x)`."""
        moved = self.decoded(new, x)
        self.read(x)  # a decode may use up the scale that the last encode noted
        result = (x + (moved - self.decoded(old, x))).to(x.dtype)
        cut = "decode" if new.requires_grad and not moved.requires_grad else None
        if cut and not x.requires_grad:  # the gradient is for the features themselves
            self._refuse_gradient(cut)
        cut = "encode" if x.requires_grad and not old.requires_grad else cut
        if cut and result.requires_grad:  # a pass that takes no gradient is right
            result.register_hook(lambda _: self._refuse_gradient(cut))
        return result

    def _refuse_gradient(self, method: str) -> NoReturn:
        raise ValueError(
            f"The dictionary for {self.site!r} lets no gradient through {method}, so effects that "
            "pass it would be wrong. Leave no_grad() out of it, or rank with method='exact'."
        )

    def decoded(self, values: UnitValues, x: Activation) -> Activation:
        """What these features give in place of `x`, which was read last, in float32 or better."""
        found = self._laid_out(self.dictionary.decode(self._given(values, x)), x)
        found = found if self.channels_first else found.reshape(x.shape)
        return found.to(torch.promote_types(found.dtype, torch.float32))

    def _given(self, values: Float[Tensor, "..."], x: Activation) -> Float[Tensor, "..."]:
        if not self.by_row:
            return values
        return self._last(values).reshape(self._places(x).numel(), -1)

    def _laid_out(self, rows: Float[Tensor, "..."], x: Activation) -> Float[Tensor, "..."]:
        if not self.by_row:
            return rows
        values = rows.unflatten(0, self._places(x) or (1,))
        return values.movedim(-1, -len(self.shape)) if self.channels_first else values

    def _last(self, values: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        return values.movedim(-len(self.shape), -1) if self.channels_first else values

    def _places(self, x: Activation) -> torch.Size:
        return self._last(x).shape[: -1 if self.channels_first else -len(self.shape)]
