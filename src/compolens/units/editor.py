"""Making one replacement at one place, call after call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from compolens.batch.regions import Layout, at_partners
from compolens.units.calls import Call, real_or_all
from compolens.units.patch import Activation
from compolens.units.positions import Chosen, EndOf, Mask, OnePerRow, widened
from compolens.units.replacement import Replacement

Values = Float[Tensor, "... size"] | None


@dataclass(frozen=True)
class Place:
    """Where an intervention acts.

    Attributes:
        site: One of `compolens.sites(model)`.
        positions: By default all.
        units: Which heads, neurons or channels, broadcastable to one token's activation.
    """

    site: str
    positions: Chosen | EndOf | OnePerRow | None = None
    units: Bool[Tensor, "*shape"] | None = None


class Editor:
    """Edits a site's activations. Positions run on from a prompt through its generation.

    Args:
        place: Where to edit.
        replacement: What to put there.
        moves: Whether a source's values go, from left to right, to the place's positions.
            Otherwise each stays at its own position.
        source: The regions of that source. Where the prompts' are known too, they meet by region.
    """

    def __init__(
        self,
        place: Place,
        replacement: Replacement,
        *,
        moves: bool = False,
        source: Layout | None = None,
    ) -> None:
        self.place, self.replacement, self._moves = place, replacement, moves
        self._source = source
        self._layout: Layout | None = None
        self._placed: dict[tuple[torch.device, torch.dtype], tuple[Replacement, Tensor | None]] = {}
        self._prompt: Mask | None = None
        self._plan: tuple[Mask, Mask, Values] | None = None
        self._rows, self._hit = 0, False
        self._generation: object = None

    @property
    def by_position(self) -> bool:
        """Whether it must know where in the sequence a call lies."""
        return self.place.positions is not None or self.replacement.given is not None

    @property
    def missed(self) -> bool:
        """Whether the site has fired, but never at a chosen position."""
        return self._plan is not None and not self._hit

    @property
    def _names(self) -> Sequence[str]:
        return self.place.positions.names if self.place.positions else ()

    def __call__(self, x: Activation, call: Call) -> Activation:
        """The edited activation."""
        shape, tokens = self.replacement.shape, None if call.ids is None else call.ids.shape
        if self.by_position and x.ndim == 2 and tokens and len(x) == tokens.numel():
            return self(x.unflatten(0, tokens), call).flatten(0, 1)  # it has a row for each token
        if x.shape[-len(shape) :] != shape:
            raise ValueError(
                f"{self.place.site!r} has width {list(x.shape[-len(shape) :])}, but this was "
                f"fitted at width {list(shape)}. Fit it again on this model."
            )
        if (key := (x.device, x.dtype)) not in self._placed:
            # Tensors made in inference mode could not serve a later call that needs gradients.
            with torch.inference_mode(False):
                units = None if self.place.units is None else self.place.units.to(x.device)
                self._placed[key] = self.replacement.like(x), units
        replacement, where = self._placed[key]
        values = replacement.values
        if self.by_position:
            mask, values = self._window(x, call, values)
            mask = mask.view(*mask.shape, *[1] * len(shape))
            where = mask if where is None else mask & where
        return replacement.apply(x, values, where)

    def _window(self, x: Activation, call: Call, values: Values) -> tuple[Mask, Values]:
        """The chosen positions among those of this call, and their values."""
        if x.ndim != 2 + len(self.replacement.shape):
            raise ValueError(
                f"{self.place.site!r} has shape {list(x.shape)}, with no axis of positions."
            )
        call.require_own_rows(x)
        start, stop = call.past, call.past + x.shape[1]
        prompt = self._prompt
        continues = start or (call.generation and call.generation is self._generation)
        if prompt is None or not continues:
            real, self._generation = call.real, call.generation
            if real is not None and len(x) % len(real) == 0:  # beam search repeats each row
                real = real.repeat_interleave(len(x) // len(real), 0)
            prompt = real_or_all(real, (len(x), stop))
            prompt = prompt[:1] if prompt.all() else prompt
            by_region = self._names or (self._source and call.batch)
            if (layout := call.layout(x.shape[:2]) if by_region else None) != self._layout:
                self._layout, self._plan = layout, None
        same = self._prompt is not None and torch.equal(prompt, self._prompt)
        if not (same and self._plan and self._plan[1].device == x.device):
            self._plan = None
        if self._plan is None or self._plan[0].shape[1] < stop:
            # Planned well ahead, so that a generation does not copy a mask at every step.
            with torch.inference_mode(False):
                chosen, planned = self._planned(prompt, 2 * stop, values)
                self._prompt, self._plan = prompt, (chosen, chosen.to(x.device), planned)
        on_cpu, mask, values = self._plan
        self._hit |= bool(on_cpu[:, start:stop].any())
        mask = self._for_rows(mask[:, start:stop], x)
        if values is not None and values.ndim == 3:
            values = self._for_rows(values if values.shape[1] == 1 else values[:, start:stop], x)
        self._rows = len(x)
        return mask, values

    def _planned(self, prompt: Mask, width: int, values: Values) -> tuple[Mask, Values]:
        given, positions = self.replacement.given, self.place.positions
        width = max(width, 0 if given is None else given.shape[1])
        chosen = torch.ones(1, width, dtype=torch.bool, device="cpu")
        source, layout = self._source, self._layout
        if source and layout and isinstance(positions, Chosen):
            positions = replace(positions, source=None)  # padding does not decide what meets
        chosen = positions.mask(prompt, width, layout) if positions else chosen
        if given is None or values is None:
            return chosen, values
        if source and layout:
            partners = layout.partners(source, (width, given.shape[1]), self._names)
            given = at_partners(given, partners) & (partners >= 0)
            return chosen & given, at_partners(values, partners)
        values, given = F.pad(values, (0, 0, 0, width - given.shape[1])), widened(given, width)
        if len(chosen) % len(given) and len(chosen) > 1:
            raise ValueError(f"positions has {len(chosen)} rows, and the source has {len(given)}.")
        if (copies := len(chosen) // len(given)) > 1:
            values, given = values.repeat_interleave(copies, 0), given.repeat_interleave(copies, 0)
        chosen = chosen.expand_as(given)
        if not (positions and self._moves):
            return chosen & given, values
        if not torch.equal(chosen.sum(1), given.sum(1)):
            raise ValueError(
                "Each row needs as many positions as were taken from its source: "
                f"{given.sum(1).tolist()[:8]}, not {chosen.sum(1).tolist()[:8]}."
            )
        moved = torch.zeros_like(values)
        moved[chosen] = values[given]
        return chosen, moved

    def _for_rows(self, values: Tensor, x: Activation) -> Tensor:
        """One row serves all. Beam search repeats each row, and starts the copies alike."""
        if len(values) in (1, len(x)):
            return values
        fits = len(x) % len(values) == 0
        if fits and len(x) != self._rows:
            beams = x.detach().unflatten(0, (len(values), -1)).float()
            fits = bool((beams - beams[:, :1]).abs().mean() <= 1e-2 * beams.abs().mean())
        if not fits:
            raise ValueError(
                f"The positions, codes or source have {len(values)} rows, but the model runs on "
                f"{len(x)}. Give one row for all, or open one block for each batch."
            )
        return values.repeat_interleave(len(x) // len(values), 0)
