"""A set of weights, and what can be done with it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, Self

import torch
from torch import Tensor

from compolens.core import names
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.hosts.weights.naming import maskable_weights
from compolens.run.head_means import ablation_of, requiring_means
from compolens.run.patches import mean_batches, means_over
from compolens.subnetworks import plots
from compolens.subnetworks.edges import drawing
from compolens.subnetworks.edges.blocks import patched_edges
from compolens.subnetworks.edges.tables import EDGE, kept_edges
from compolens.subnetworks.readers import ExplanationsLike, passing_through, readers_of
from compolens.subnetworks.selection.features import of_features
from compolens.subnetworks.selection.heads import kept_units
from compolens.subnetworks.selection.patching import patched_units, taps_of
from compolens.subnetworks.selection.unit_labels import kept_table
from compolens.subnetworks.selection.units import (
    Granularity,
    Layout,
    Selection,
    at_sites,
    groups_of,
    masks_of,
    select,
)
from compolens.subnetworks.sets import controls, restoration
from compolens.subnetworks.sets.comparison import against, overlap_of
from compolens.subnetworks.sets.mask_set import MaskSet, require_same_weights
from compolens.subnetworks.sets.masking import Mask, masked
from compolens.subnetworks.sets.own_ablation import OwnAblation
from compolens.units.dictionaries.known_features import owner_of
from compolens.units.positions import recorded_positions


class Subnetwork(MaskSet):
    """Which entries of some of a model's weights are kept.

    Combine subnetworks over the same weights with `&`, `|`, `-` and `~`. Sets of heads and of
    neurons can also be combined over different weights, as in `heads | neurons`.

    Args:
        masks: For each name in `compolens.weights(model)` that it covers, a bool tensor of that
            weight's shape. Weights with no mask are never touched.
    """

    @classmethod
    def from_heads(
        cls,
        model: Any,
        heads: Iterable[tuple[int | str, int]],
        *,
        weights: names.Patterns | None = None,
    ) -> Self:
        """The subnetwork of given attention heads, such as a published circuit.

        Args:
            model: A model of any host.
            heads: Pairs `(layer, head)`. A layer is its number, or its name in `units()`.
            weights: As in `find_subnetwork`. By default all attention weights.
        """
        return cls._of_listed(host_of(model), heads, weights, "head")

    @classmethod
    def from_experts(cls, model: Any, experts: Iterable[tuple[int | str, int]]) -> Self:
        """The subnetwork of given experts of a mixture, as pairs `(layer, expert)`.

        A removed expert gives only its bias, if it has one. The router still sends tokens to it.
        """
        return cls._of_listed(host_of(model), experts, None, "expert")

    @classmethod
    def from_explanations(
        cls,
        model: Any,
        explanations: ExplanationsLike,
        *,
        concept: names.Patterns,
        dictionaries: Mapping[str, Any] | None = None,
        example: Any = None,
        forward: Forward | None = None,
    ) -> Self:
        """The subnetwork of the units whose formula names a concept.

        Args:
            model: The model that was explained.
            explanations: The result of `explain_neurons` at one site.
            concept: As in `Explanations.units`.
            dictionaries: `{site: sae}`, if the units were explained with `encode=sae.encode`.
            example: One batch of inputs. The subnetwork is then made of the weights that read
                the units, and it is checked on this batch that removing those silences them.
            forward: `forward(model, batch)` runs the model, where the default would not.
        """
        site, units, shape, known = explanations._silencing(concept, dictionaries)
        if example is None and forward is not None:
            raise ValueError("forward= runs the model on example=. Add that, or leave both out.")
        if known and example is not None:
            raise ValueError("No weight reads a feature alone. Leave out example=.")
        host, selection = host_of(model), of_features([known]) if known else at_sites({site: shape})
        if example is not None:
            selection = readers_of(host, site, shape, example, forward)
        kept = dict.fromkeys(groups_of(selection.units), units)
        masks = masks_of(selection.units, selection.shapes(), kept)
        return cls._of(masks, selection.granularity, selection.units, fingerprint=fingerprint(host))

    @classmethod
    def _of_listed(cls, host: Host, pairs: Any, weights: Any, granularity: Granularity) -> Self:
        selection = select(host, weights, granularity)
        masks = selection.masks(kept_units(selection.units, pairs))
        record: Any = {"fingerprint": fingerprint(host), "listed": True}
        return cls._of(masks, granularity, selection.units, **record)

    @property
    def masks(self) -> dict[str, Mask]:
        """`{weight name: bool tensor}`, true where an entry belongs to the subnetwork."""
        # Masks of units take no room until now, when their entries may be written to.
        self._masks |= {n: m.contiguous() for n, m in self._masks.items() if 0 in m.stride()}
        return self._masks

    @masks.setter
    def masks(self, masks: dict[str, Mask]) -> None:
        self._masks = masks

    @property
    def heads(self) -> list[tuple[int | str, int]]:
        """The kept heads as `(layer, head)`. Where layers share a number, a layer is its name."""
        if self.granularity not in ("head", "mixed"):
            raise AttributeError("Only a subnetwork with granularity='head' has heads.")
        return [
            (layer, head)
            for layer, kept in self._kept_heads().items()
            for head in kept.nonzero()[:, 0].tolist()
        ]

    @property
    def explanation(self) -> str:
        """How much it keeps and, if it was learned, how it does with the rest restored."""
        restored = self._record.get("restoration")
        return self._size_in_words() + (f"\n{restoration.in_words(restored)}" if restored else "")

    def _size_in_words(self) -> str:
        if self.granularity == EDGE:
            table = self.to_frame()
            return f"Keeps {table['kept'].sum():,} of {table['total'].sum():,} edges."
        count = len(self._masks) - len(self._sites)
        kept = (
            f"{100 * self.density:.3g}% of the entries of {count} weight{'s' if count > 1 else ''}"
        )
        if self._units:
            counts: dict[str, Tensor] = {}
            for unit, marks in zip(
                groups_of(self._units).values(), self._kept_units().values(), strict=True
            ):
                kind = f"{unit.kind}s" if unit.kind in ("head", "expert", "feature") else "neurons"
                counts[kind] = unit.heads * torch.tensor(
                    [int(marks.sum()), unit.count], device="cpu"
                ) + counts.get(kind, 0)
            listed = " and ".join(f"{int(n):,} of {int(of):,} {k}" for k, (n, of) in counts.items())
            at = f" at {names.brief(self._sites, 3)}"
            kept = listed + (at if self._sites else f", which is {kept}")
        return f"Keeps {kept}.{self._ablation.in_words()}"

    @property
    def density(self) -> float:
        """The share of the selected weights' entries that are kept."""
        kept = sum(int(mask.count_nonzero()) for mask in self._masks.values())
        return kept / sum(mask.numel() for mask in self._masks.values())

    @property
    def granularity(self) -> Layout:
        """`"weight"`, `"neuron"`, `"head"`, `"expert"`, `"feature"`, `"edge"` or `"mixed"`."""
        return self._granularity

    @property
    def history(self) -> DataFrame:
        """A row per training step: `step`, `loss`, `density` and `validation_loss`."""
        columns = ["step", "loss", "density", "validation_loss"]
        return frame(self._record["history"], columns).astype(dict.fromkeys(columns[1:], float))

    @property
    def search(self) -> DataFrame:
        """A row per setting that `search=` tried, with its result on the validation data."""
        return frame(self._record["search"])

    @property
    def restoration(self) -> DataFrame:
        """The `loss` of the found and of a random `mask`, with a share of the rest `restored`."""
        return restoration.table(self._record.get("restoration"))

    def only(
        self,
        model: Any,
        *,
        source: Any = None,
        mean: Any = None,
        positions: Any = None,
        forward: Forward | None = None,
    ) -> AbstractContextManager[None]:
        """A block in which the selected weights outside the mask are ablated. See `ablated`.

        Examples:
            >>> with subnet.only(model):
            ...     logits = model(tokens)
        """
        return self._patched(model, True, source, mean, positions, forward)

    def ablated(
        self,
        model: Any,
        *,
        source: Any = None,
        mean: Any = None,
        positions: Any = None,
        forward: Forward | None = None,
    ) -> AbstractContextManager[None]:
        """A block in which the weights inside the mask read as zero, or its units are patched.

        By default they are ablated as they were when the subnetwork was found: to zero or to
        their means, and at the same positions. One found with counterfactuals needs `source`.

        Args:
            model: A model of any host.
            source: One batch of inputs. The heads and neurons take the values that they have on
                it, token by token. It has a row for each prompt, or one row for all.
            mean: Batches of inputs. The heads and neurons take their mean values on them.
            positions: Patch only these tokens, counted in each prompt without its padding. A
                region's name needs a `compolens.regions` block around your own passes.
            forward: `forward(model, batch)` runs the model on `source` or `mean` your own way.

        Examples:
            >>> with subnet.ablated(model):
            ...     logits = model(tokens)
        """
        return self._patched(model, False, source, mean, positions, forward)

    def with_ablation(
        self,
        ablation: Literal["zero", "mean"],
        *,
        model: Any = None,
        data: Any = None,
        positions: Any = None,
        forward: Forward | None = None,
    ) -> "Subnetwork":
        """The same subnetwork, which `only` and `ablated` ablate in another way.

        Args:
            ablation: `"zero"`, or `"mean"` for heads and neurons.
            model: For `"mean"`, the model whose means are taken.
            data: For `"mean"`, the batches that they are taken over.
            positions: By default it keeps its own. `slice(None)` stands for all.
            forward: `forward(model, batch)` runs the model on those your own way.
        """
        if self.granularity == EDGE:
            raise ValueError("Edges have no other ablation. Pass source= to only or ablated.")
        changed = copy.copy(self)
        changed._masks = dict(self._masks)
        where = self._ablation.positions if positions is None else recorded_positions(positions)
        if ablation == "zero" and model is data is forward is None:
            changed._ablation = OwnAblation("zero", where)
        elif ablation == "mean" and model is not None and data is not None:
            (changed := copy.copy(self._on(host := host_of(model))))._weights_in(host)
            means = means_over(host, taps_of(host, changed._units), mean_batches(data), forward)
            changed._ablation = OwnAblation.of({"ablation": "mean", "positions": where}, means)
        else:
            raise ValueError(
                "Call with_ablation('zero') without a model or data, or with_ablation('mean', "
                "model=..., data=...). For counterfactuals, pass source= to only or ablated."
            )
        changed._record = changed._record | {"restoration": None}  # it held for the old ablation
        return changed

    def pruned_copy(self, model: Any) -> Any:
        """A standalone copy of the model, in which the weights outside the mask really are zero.

        For a copy without the subnetwork, use `(~subnet).pruned_copy(model)`.
        """
        self._ablation.require_zero()
        self._require_weights("pruned_copy")
        maskable_weights(host_of(model), "pruned_copy")
        if (here := self._on(host_of(model))) is not self:
            return here.pruned_copy(model)
        for name, weight in self._weights_in(host := host_of(model)).items():
            if weight.computed and not weight.computed.pruned:
                raise ValueError(
                    f"The layer computes its weight from {name!r}, so zeros there would not be "
                    "zeros in the weight. Remove the parametrization first, or use only(model)."
                )
        # Some hosts keep the last run's activations, and torch cannot copy their graph.
        held = [value for module in host.modules() for value in vars(module).values()]
        memo = {id(t): t.detach() for t in held if isinstance(t, Tensor) and not t.is_leaf}
        pruned = copy.deepcopy(model, memo)
        weights = maskable_weights(host_of(pruned))
        for name, mask in self._masks.items():
            parameter = weights[name].parameter.detach()
            parameter.masked_fill_(~mask.to(parameter.device), 0)
            if computed := weights[name].computed:
                setattr(*weights[name].owners[0], computed.value())
        return pruned

    def control(
        self, *, seed: int = 0, within: "Subnetwork | None" = None, magnitudes_from: Any = None
    ) -> "Subnetwork":
        """A random subnetwork with the same count in each weight, drawn in whole units.

        Args:
            seed: Fixes the draw.
            within: Draw inside this subnetwork, as is fair for one found in a pruned model.
            magnitudes_from: A model. The control then also matches the magnitudes of the weights
                that this subnetwork has there, so it is no weaker for being made of small ones.
        """
        self._require_same_features(within)
        kept = self._kept_units()
        pools = {} if within is None else self._kept_units(within._covering(self._masks))
        if within is None and self.granularity == "feature":  # silent ones would be no control
            pools = {group: scores != 0 for group, scores in self._scores.items()}
            if kept.keys() - pools.keys():
                raise ValueError(
                    "Most features are silent, and this subnetwork does not know which. Pass "
                    "within=, such as the top features of a ranking that have any effect."
                )
        magnitudes = {}
        if magnitudes_from is not None:
            self._require_weights("magnitudes_from=")
            weights = self._weights_in(host_of(magnitudes_from))
            magnitudes = Selection(weights, self.granularity, self._units).magnitudes()

        def draw(group: str) -> Mask:
            rng = seeds.numpy_generator(seed, "control", group)
            return controls.draw(kept[group], pools.get(group), magnitudes.get(group), rng)

        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            drawn = dict(zip(kept, threads.map(draw, kept), strict=True))
        return self._derived(self._masks_of(drawn))

    def units(self) -> DataFrame:
        """The kept heads (`layer`, `head`, `group`) or neurons (`weight`, `neuron`, `kind`).

        For experts, the columns are `layer` and `expert`; for features, `site` and `feature`; for
        edges, `source`, `target` and, if one ranking led to them, its `effect`.

        Heads of one layer with the same `group` share keys and values, and are kept together. A
        neuron's `kind` tells an MLP's hidden units from other outputs, such as the dimensions of
        the residual stream. With both heads and neurons, the columns are `kind`, `layer` and
        `unit`. If the units were learned or ranked, `score` says how firmly each was chosen.
        """
        if not self._units:
            raise ValueError(
                "This subnetwork is made of single weights, so it has no units. Find one with "
                "granularity='neuron' or 'head', or see to_frame() for the count in each weight."
            )
        if self.granularity == EDGE:
            return kept_edges(self._masks, self._scores, self._effects)
        return kept_table(self._units, self.granularity, self._kept_units(), self._scores)

    def to_frame(self) -> DataFrame:
        """A row per weight: `weight`, `kept`, `total` and `density`."""
        counts = [(name, int(m.count_nonzero()), m.numel()) for name, m in self._masks.items()]
        rows = [(name, kept, total, kept / total) for name, kept, total in counts]
        return frame(rows, ["weight", "kept", "total", "density"])

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each weight's density; for heads a grid of the layers, and for edges the circuit."""
        if self.granularity == EDGE and drawing.can_show(edges := self.units()):
            return drawing.circuit(edges, ax)
        if self.granularity == "head":
            return plots.head_grid({"kept": self._kept_heads()}, ax)
        return plots.density(self.to_frame(), ax)

    def plot_overlap(
        self,
        other: "Subnetwork",
        *,
        names: tuple[str, str] = ("this subnetwork", "the other"),
        ax: Axes | None = None,
    ) -> Axes:
        """Plot each weight's overlap with another subnetwork, beside its chance level.

        Two sets of heads are drawn on one grid, under these `names`.
        """
        if not self.granularity == other.granularity == "head":
            return plots.overlap({"overlap": overlap(self, other)}, ax)
        require_same_weights(self._masks, other._masks)
        if len(set(names)) != 2:
            raise ValueError(f"names must be two different names, not {names!r}.")
        sets = {names[0]: self._kept_heads(), names[1]: other._kept_heads()}
        alike = self._same_units(other)
        return plots.head_grid(sets, ax, overlap(self, other, pooled=True) if alike else None)

    def plot_history(self, *, ax: Axes | None = None) -> Axes:
        """Plot the loss and the density over training."""
        if not self._record["history"]:
            raise ValueError("This subnetwork was not trained, so it has no history to plot.")
        return plots.history(self.history, ax)

    def plot_restoration(self, *, ax: Axes | None = None) -> Axes:
        """Plot the loss as the dropped weights or units are restored at random."""
        if not self._record.get("restoration"):
            raise ValueError(
                "Nothing was restored for this subnetwork. Learn it with find_subnetwork, and "
                "leave restoration=True."
            )
        return plots.restoration(self.restoration, ax)

    def __repr__(self) -> str:
        return (
            f"Subnetwork(density={self.density:.4g}, granularity={self.granularity!r}, "
            f"weights={len(self._masks)})"
        )

    def _summary(self) -> DataFrame:
        if self.granularity != "head":
            return self.to_frame()
        rows = [
            (layer, ", ".join(map(str, kept.nonzero()[:, 0].tolist())))
            for layer, kept in self._kept_heads().items()
        ]
        return frame(rows, ["layer", "heads"])

    def _plots(self) -> Iterator[Axes]:
        yield self.plot()
        if self._record["history"]:
            yield self.plot_history()
        if self._record.get("restoration"):
            yield self.plot_restoration()

    def _applied(self, model: Any, **how: bool) -> AbstractContextManager[None]:
        """With zeros, at its own positions."""
        if self._sites or not self._ablation.everywhere:
            return self._at_units(host_of(model), how["keep"], positions=self._ablation.place())
        return masked(host_of(model), self._masks, self._record["fingerprint"], self._units, **how)

    @contextmanager
    def _beside_means(self, model: Any, keep: bool) -> Iterator[None]:
        with requiring_means(host_of(model), self._masks), self._applied(model, keep=keep):
            yield

    def _patched(
        self, model: Any, keep: bool, source: Any, mean: Any, positions: Any, forward: Any
    ) -> AbstractContextManager[None]:
        host, own, means = host_of(model), self._ablation, None
        if self.granularity == EDGE:
            if source is None or not (mean is None and positions is None):
                raise ValueError(
                    "Edges take a source's values at all positions. Pass source=, as in "
                    "only(model, source=batch['counterfactual']), and no mean= or positions=."
                )
            self._weights_in(host)
            marks = {group: mask ^ keep for group, mask in self._masks.items()}
            called = f"the edges {'outside' if keep else 'of'} a subnetwork"
            return patched_edges(host, marks, called, source, forward)
        if (here := self._on(host)) is not self:
            return here._patched(model, keep, source, mean, positions, forward)
        positions = own.place() if positions is None else positions
        if source is None and mean is None:
            if forward is not None:
                raise ValueError("forward= runs the model on source= or mean=. Add one of those.")
            if positions is None and own.kind == "heads_at_mean":
                return self._beside_means(model, keep)
            # An open `heads_at_mean` is a choice of ablation too.
            if positions is None and not own.is_zero and ablation_of(host, self._masks) == "mean":
                return self._applied(model, keep=keep)
            means = own.means_for(groups_of(self._units))
            if means is None and positions is None:
                return self._applied(model, keep=keep)
            if means is None and not self._sites and ablation_of(host, self._masks) != "zero":
                raise ValueError(
                    "heads_at_mean acts on masks that hold for all tokens, and this one has "
                    "positions. Pass mean= to only or ablated."
                )
        how = {"source": source, "mean": mean, "means": means, "positions": positions}
        return self._at_units(host, keep, forward=forward, **how)

    def _at_units(self, host: Host, keep: bool, **how: Any) -> AbstractContextManager[None]:
        self._weights_in(host)
        chosen = {group: kept ^ keep for group, kept in self._kept_units().items()}
        called = (
            f"the units {'outside' if keep else 'of'} a subnetwork of {names.brief(self._masks, 2)}"
        )
        return patched_units(host, self._units, chosen, called, **how)

    def _numbers_at(
        self, host: Host | None, site: str, run: Callable[[], Any], encode: Any = None
    ) -> list[int]:
        """Its units among those of a site, for `explain_neurons(units=)`."""
        here = self if host is None else self._on(host)
        kept = here._kept_units()
        if not self._units or (host is None and len(kept) > 1):
            raise ValueError(
                "units= needs a subnetwork of neurons, and without a model those of one layer. "
                "Pass their numbers, from subnetwork.units()."
            )
        if host is not None and any(unit.features for unit in here._units.values()):
            known = here._units[site].features if site in here._sites else None
            if not known or owner_of(encode) is None:
                raise ValueError(
                    f"units= holds features at {names.brief(here._sites)}. Explain one such site, "
                    "with encode=sae.encode."
                )
            known.given(owner_of(encode))
        if host is None or site in here._sites:
            return kept[next(iter(kept)) if host is None else site].nonzero()[:, 0].tolist()
        taps = taps_of(host, here._units)
        group, width = passing_through(host, taps, site, run)
        return kept[group].repeat_interleave(width // len(kept[group])).nonzero()[:, 0].tolist()


def overlap(
    a: Subnetwork,
    b: Subnetwork,
    *,
    within: Subnetwork | None = None,
    pooled: bool = False,
    unrelated: Sequence[Subnetwork] = (),
) -> DataFrame:
    """How much two subnetworks share: a row per weight, with `weight`, `iou` and `chance`.

    `chance` is what random masks of the same densities p and q give, pq / (p + q - pq).
    Both are NaN where neither subnetwork keeps anything.

    Args:
        a: A subnetwork.
        b: Another. Only the weights or layers that both cover are compared.
        within: Count only entries inside this subnetwork, as is fair in a pruned model.
        pooled: Give one row for all weights. It counts the `shared` units, or entries if the
            two differ in their units, beside the number `expected` of `a.control()`. Its
            `p_value` is how often such a control shares as many, in 9,999 draws. It is NaN if
            both were found in a model: searches favour the same units whatever their task.
        unrelated: Subnetworks found as `a` was, for tasks that are unrelated to `b`'s. They take
            the place of the random masks. It takes 19 for a `p_value` of 0.05.

    Examples:
        >>> table = cl.overlap(tense_subnet, number_subnet)
    """
    table, *others = (overlap_of(own, b, within, pooled) for own in (a, *unrelated))
    return against(table, others) if others else table
