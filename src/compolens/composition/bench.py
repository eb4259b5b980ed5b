"""Running the model: reading one vector for each example at each site, and moving it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.composition.choices import Choice, Scores
from compolens.composition.parts import Vectors
from compolens.composition.places import Places
from compolens.core import names
from compolens.core.data.examples import batch_rows
from compolens.core.data.stream import BATCH_SIZE, Batches
from compolens.hosts.sites.editing import StopForward
from compolens.run.patches import chosen_positions
from compolens.run.reading import unit_shapes
from compolens.run.runner import Runner
from compolens.run.shortcuts.budget import Budget
from compolens.run.shortcuts.last_token import KeptKeys
from compolens.units.calls import Call, real_or_all
from compolens.units.patch import patch
from compolens.units.positions import Chosen
from compolens.units.taps import Values, tap_at

_SHORT, _FEW = 24, 8  # positions

Mask = Bool[Tensor, "batch position"]
Moved = Callable[[str, Vectors], Scores]  # the outcome, if so much is added at this site


class Bench:
    """One model and its examples.

    An example's vector is its mean over the chosen positions, and a change is added to each.
    Under a readout, a pass ends at the last site and gives the vectors there.

    Attributes:
        taps: The sites, in the order in which they fire.
        where: The positions that the model reads: `"answer"`, `"first"`, `"last"` or `"all"`.
        at_output: The sites that are tested there in any case, as nothing else can matter.
        optional: A site that we added, and that is shown only if the verdict needs it.
    """

    def __init__(
        self,
        choice: Choice,
        examples: Sequence[Any],
        sites: names.Patterns | None,
        positions: Any,
        batch_size: int | None,
        budget: Budget,
    ) -> None:
        self.choice, self._examples = choice, examples
        host = choice.host
        first = choice.batch([examples[row] for row in batch_rows(examples[:8], 8)[0]])
        prompts = choice.prompts(first)

        def run(*_: Any) -> Any:
            return prompts.predict(choice.forward)

        places = Places(host, sites, run)
        shapes = unit_shapes(host, places.sites, run, Batches([first.source]))
        if positions is None and not (
            places.has_blocks or choice.by_token or _are_ragged(examples, first)
        ):
            # A few slots, such as one embedding for each factor, would be lost in their mean.
            slots = {site: list(places.outputs[site].shape[1:]) for site in shapes}
            shapes |= {
                s: own for s, own in slots.items() if own[1:] == shapes[s] and own[0] <= _FEW
            }
        self.taps = {site: tap_at(host, site, shapes[site]) for site in places.sites}
        self.optional = None
        if (head := places.head) and choice.by != "readout":
            self.taps[head.name] = head
            self.optional = head.name if places.has_blocks or sites is not None else None
        self._positions, self.at_output = chosen_positions(self.taps, positions), list[str]()
        self.runner = Runner(host, self.taps, {}, "zero", None, budget)
        self.where = "answer" if choice.columns(first) is not None else "all"
        if self.where == "all":
            with self.runner.open():
                self.where = self._read_by_the_head(first)
        ends = [head.name] if head and head.name in self.taps else []
        self.at_output = ends + places.sites[1:][-1:] * (self.where != "all")
        plain = choice.by == "tokens" and not (self._positions or choice.forward)
        self._kept_keys = KeptKeys(host, wanted=plain)
        is_short = first.ids is not None and first.ids.shape[1] <= _SHORT
        self._size = batch_size or BATCH_SIZE * (4 if is_short else 1)

    def batches(self, rows: Int[np.ndarray, " row"]) -> Iterator[tuple[list[int], Batch]]:
        """Places among these rows, and their examples."""
        examples = [self._examples[row] for row in rows]
        for places in batch_rows(examples, self._size):
            yield places, self.choice.batch([examples[place] for place in places])

    def read(self, batch: Batch) -> tuple[dict[str, Vectors], Scores]:
        """Each site's vectors on the CPU, and the outcome."""
        found: dict[str, Vectors] = {}
        with self.runner.resuming(lambda: None):
            outcome = self._outcome(batch, {}, found)
        return {site: found[site].cpu() for site in self.taps}, outcome

    @contextmanager
    def moving(self, batch: Batch, intact: Scores) -> Iterator[Moved]:
        """A block for many passes over one batch, whose outcome is known to be `intact`."""
        masks: dict[str, Mask] = {}
        with self.runner.resuming(
            lambda: self._kept_keys.shortened([batch], self.choice.scores, lambda: intact)
        ) as short:
            batch = short[0] if short else batch
        if short:
            only = torch.ones(len(intact), 1, dtype=torch.bool, device=batch.host.device)
            masks = dict.fromkeys(self.taps, only)

        def moved(site: str, change: Vectors) -> Scores:
            def move(x: Values, mask: Mask) -> Values:
                return patch(x, x + change.to(x.device)[:, None], mask[..., None])

            return self._outcome(batch, masks, None, site, move)

        with self.runner.resuming(lambda: self._outcome(batch, masks, {})):
            yield moved

    def _outcome(
        self,
        batch: Batch,
        masks: dict[str, Mask],
        found: dict[str, Vectors] | None,
        edited: str | None = None,
        edit: Callable[[Values, Mask], Values] | None = None,
    ) -> Scores:
        """One pass. It fills in the `masks` that are lacking, and the vectors in `found`."""
        stop = next(reversed(self.taps)) if self.choice.by == "readout" else None
        last: list[Vectors] = []

        def at_site(site: str, x: Values, _: Call) -> Values | None:
            if site not in masks:
                masks[site] = self._mask(batch, site, x.shape[:2]).to(x.device)
            # An answer of several tokens comes after the prompt.
            mask = F.pad(masks[site], (0, x.shape[1] - masks[site].shape[1]))
            x = edit(x, mask) if edit and site == edited else x
            if found is not None:
                found[site] = _mean(x, mask)
            if site == stop:
                last.append(_mean(x, mask))
                raise StopForward
            return x if site == edited else None

        with suppress(StopForward):
            return self.runner.edited(lambda: self.choice.scores(batch), at_site)
        return last[0]

    def _mask(self, batch: Batch, site: str, shape: Sequence[int], where: str = "") -> Mask:
        """On the CPU. `shape` is that of the site's rows and positions."""
        positions = None if where or site in self.at_output else self._positions
        prompts, where = self.choice.prompts(batch), where or self.where
        if shape[0] != batch.count:
            raise ValueError(
                f"{site!r} has {shape[0]} rows for {batch.count} examples. Choose another site."
            )
        if positions and shape[1] == 1 and batch.ids is None:
            raise ValueError(f"{site!r} has no axis of positions. Leave out positions=.")
        if shape[1] == 1 or self.taps[site].channels_first:
            return torch.ones(tuple(shape), dtype=torch.bool, device="cpu")
        known = prompts.real_at(site)
        if known is None or known.shape[1] > shape[1]:
            known = None
        real = real_or_all(None, shape) if known is None else known.cpu()
        width = real.shape[1]
        if positions:
            of_prompt = known is not None and not self.choice.host.on_decoder(site)
            layout = prompts.layout if positions.names and of_prompt else None
            if not (mask := positions.mask(real, width, layout) & real).any(1).all():
                raise ValueError(f"Some examples have no {positions}. Choose other positions.")
        elif where == "answer":
            columns = torch.as_tensor(self.choice.columns(batch), device="cpu").expand(len(real))
            mask = torch.arange(-width, 0, device="cpu") == columns[:, None]
        else:
            mask = real if where == "all" else Chosen([-(where == "last")]).mask(real, width)
        # What the site has beyond the prompt is an answer after it, or image patches before it.
        leading = 0 if self.choice.has_long_answers(batch) else shape[1] - width
        return F.pad(mask, (leading, 0))

    def _read_by_the_head(self, batch: Batch) -> str:
        """A classifier reads one token if, at the last site with tokens, all others may change."""
        shapes: dict[str, torch.Size] = {}

        def note(site: str, x: Values, _: Call) -> None:
            if x.shape[1] > 1 and not self.taps[site].channels_first:
                shapes[site] = x.shape[:2]

        def outcome(edit: Any) -> Scores:
            return self.runner.edited(lambda: self.choice.scores(batch), edit).float()

        intact = outcome(note)
        if not shapes:
            return "all"
        if self.choice.by_token:  # an encoder without a head, whose first token stands for all
            return "first"
        site = next(reversed(shapes))
        for where in ("first", "last"):
            others = ~self._mask(batch, site, shapes[site], where)[..., None]
            changed = outcome(
                lambda name, x, _, gate=others: patch(x, x.flip(2), gate) if name == site else None
            )
            if (changed - intact).abs().max() <= 1e-5 * intact.abs().max():
                return where
        return "all"


def _are_ragged(examples: Sequence[Any], first: Batch) -> bool:
    padded = "attention_mask" in examples[0] or ("text" in examples[0] and first.holds_tokens)
    return padded or len(batch_rows(examples, len(examples))) > 1


def _mean(x: Values, mask: Mask) -> Vectors:
    return x.float().where(mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
