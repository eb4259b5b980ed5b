"""A change to activations, as a value that can be applied, saved and loaded."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from compolens.batch.regions import Layout, Row
from compolens.core import names
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import Record, Result, Tensors
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.sites.editing import editing
from compolens.hosts.weights.fingerprint import require_same_shapes, warn_if_different
from compolens.syntax import plots
from compolens.units.blocks import intervened, require_reached
from compolens.units.calls import Call
from compolens.units.editor import Editor, Place
from compolens.units.patch import Activation
from compolens.units.positions import Chosen, Positions
from compolens.units.replacement import Replacement
from compolens.units.subspace import Subspace

Subspaces = dict[str, Subspace]  # by site
Replacements = dict[str, Replacement]

OTHER_MODEL = "its directions may not be the feature's here"


def erasing(host: Host, subspaces: Subspaces) -> AbstractContextManager[None]:
    """A block in which these are erased at all positions, for an instrument's own passes."""
    return editing(host, list(subspaces), lambda x, at: subspaces[at].like(x).set(x), copies=False)


class Intervention(Result):
    """A mean ablation, a counterfactual or an interchange. A `Scrubber` makes them."""

    _subspaces: Subspaces
    _replacements: Replacements

    @classmethod
    def _of(cls, record: Record, subspaces: Subspaces, replacements: Replacements) -> Self:
        built = cls._build(record)
        built._subspaces, built._replacements = subspaces, replacements
        return built

    @property
    def sites(self) -> list[str]:
        """Where it acts, in the order of the forward pass."""
        return list(self._replacements)

    @property
    def explanation(self) -> str:
        """What it does, and where."""
        operation, settings = self._record["operation"], self._record["settings"]
        detail = f" to {settings['value']!r}" if operation == "counterfactual" else ""
        if "control_seed" in settings and operation != "random erasure":
            detail += ", along the random directions of a control"
        return f"{operation.capitalize()}{detail}, at {names.brief(self.sites, 3)}."

    @contextmanager
    def applied(self, model: Any, *, positions: Positions | None = None) -> Iterator[None]:
        """A block in which the model's activations are changed.

        Args:
            model: The model that it was fitted on.
            positions: An index, a list, a slice or a bool tensor `[batch, position]`; by default
                all. Indices count each row's tokens, special ones too, and run on through a
                generation. -1 is the last token of the prompt that is not padding. A
                region's name needs a `compolens.regions` block around your own passes.

        Examples:
            >>> with scrubber.applied(model):
            ...     logits = model(tokens)
        """
        chosen = None if positions is None else Chosen.of(positions)
        host, editors = host_of(model), [self._editor(site, chosen) for site in self.sites]
        self._require_sites(host)
        warn_if_different(self._record["fingerprint"], host, OTHER_MODEL)
        words = f"{self._record['operation']} of {names.brief(self._record['names'], 3)}"
        with intervened(host, editors, f"{words} at {names.brief(self.sites, 3)}"):
            yield

    def edit(
        self, activation: Activation, site: str, *, positions: Positions | None = None
    ) -> Activation:
        """The changed activation, for a hook of your own or one invoke of an nnsight trace.

        Unlike `applied`, it cannot check the model or see padding, so positions are the columns
        of this tensor. Edit all of `sites`: each was fitted with the earlier ones changed.

        Args:
            activation: What the site gives, `[batch, position, ...]`.
            site: One of `sites`.
            positions: As for `applied`, but no regions.
        """
        if site not in self._replacements:
            raise ValueError(f"{site!r} is not among its sites, {names.brief(self.sites)}.")
        if not isinstance(activation, Tensor):
            raise TypeError(
                f"activation must be a tensor, not a {type(activation).__name__}. If the module "
                "returns several, pass the first."
            )
        chosen = None if positions is None else Chosen.of(positions)
        if chosen.names if chosen else self._regions.get("taken"):
            raise ValueError("edit sees no tokens, so it cannot find a region. Use applied.")
        editor = Editor(Place(site, chosen), self._replacements[site], moves=self._moves)
        changed = editor(activation, Call())
        require_reached([editor])
        return changed

    def to_frame(self) -> DataFrame:
        """A row for each `site`, with the `rank` of what is changed there."""
        return frame(
            [(site, new.rank) for site, new in self._replacements.items()], ["site", "rank"]
        )

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the rank at each site."""
        return plots.ranks(self.to_frame(), ax)

    def _packed(self) -> tuple[Record, Tensors]:
        sites, reach, tensors = [], {}, Tensors()
        for index, (site, new) in enumerate(self._replacements.items()):
            sites.append([site, new.shape, not new.subspace])
            reach[site] = self._subspaces[site].reach
            own = self._subspaces[site]
            parts: Any = {"mean": own.mean, "read": own.readout, "write": own.directions}
            parts |= {"given": new.given}
            parts |= {"target": new.values} if new.subspace else {}
            # Copies, as safetensors refuses tensors that share memory.
            tensors |= {
                f"{index}/{n}": x.clone() for n, x in parts.items() if isinstance(x, Tensor)
            }
        return self._record | {"sites": sites, "reach": reach}, tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        subspaces, replacements = {}, {}
        for index, (site, shape, whole) in enumerate(record["sites"]):
            mean, read, write = (tensors[f"{index}/{name}"] for name in ("mean", "read", "write"))
            subspace = Subspace(tuple(shape), mean, read, write, record["reach"].get(site))
            target, given = (tensors.get(f"{index}/{name}") for name in ("target", "given"))
            subspaces[site] = subspace
            replacements[site] = Replacement.projection(subspace, target, given)
            if whole:
                replacements[site] = Replacement(subspace.shape, mean)
        return cls._of(record, subspaces, replacements)

    def __repr__(self) -> str:
        rank = max(subspace.rank for subspace in self._subspaces.values())
        span = "" if self._record["operation"] == "mean ablation" else f", rank={rank}"
        return f"{type(self).__name__}({self._record['operation']}, sites={len(self.sites)}{span})"

    @property
    def _moves(self) -> bool:
        return self._record["settings"].get("chosen_positions", False)

    @property
    def _regions(self) -> Record:
        """For an interchange, the `rows` of its source's layout and the regions `taken`."""
        return self._record.get("regions") or {}

    def _editor(self, site: str, chosen: Chosen | None) -> Editor:
        new, source = self._replacements[site], None
        if regions := self._regions:
            # Values that are taken at a region stay with it, unless they are given another place.
            taken = regions["taken"]
            chosen = chosen or (Chosen(taken) if taken else None)
            if not (self._moves and chosen) or chosen.given == taken:
                source = Layout([Row(*row) for row in regions["rows"]])
        if new.given is not None and not self._moves:
            chosen = replace(chosen or Chosen(slice(None)), source=new.given)
        return Editor(Place(site, chosen), new, moves=self._moves, source=source)

    def _require_sites(self, host: Host) -> None:
        """Refuse a model with other sites or shapes."""
        if missing := sorted(set(self.sites) - set(available := list(host.sites()))):
            raise ValueError(
                f"This was fitted on another model or host: there is no site {missing[0]!r} here. "
                f"Nearest names: {names.nearest(available, missing[0])}."
            )
        require_same_shapes(self._record["fingerprint"], host)
