"""Erasers for a feature at several sites, and the interventions that follow from them."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.batch.regions import Layout
from compolens.core.data.batches import as_tensor
from compolens.core.data.stream import Batches
from compolens.core.data.tables import frame
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.names import brief
from compolens.core.results.result import Record, Tensors
from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import described, live_state
from compolens.hosts.weights import first_fingerprints
from compolens.hosts.weights.fingerprint import difference, warn_if_different
from compolens.run.reading import stream
from compolens.syntax import plots
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.intervention import OTHER_MODEL, Intervention
from compolens.syntax.erasers.leace import Fit, generalized_inverse
from compolens.units.calls import real_or_all
from compolens.units.positions import Chosen, Mask, Positions
from compolens.units.replacement import Replacement

_LABEL_STATISTICS = ("label_mean", "label_covariance")
NOT_VERIFIED = (
    "The erasure is not verified at {}: a probe on held-out examples still finds the feature, did "
    "not find it before, or has too few different examples to tell. Fit on more data. to_frame() "
    "has the figures."
)


class Scrubber(Intervention):
    """What `fit_scrubber` found. Applied, it leaves no linear trace of the feature at its sites."""

    _fits: dict[str, Fit]
    # Its tensors are the `label_mean` and `label_covariance` of the fit.
    # These are not saved: the data and arguments of the fit, and the model as it then was.
    _arguments: Any = None
    _labelled: Sequence[Mask] = ()  # which tokens of each batch have a label
    _device = torch.device("cpu")  # where it was fitted, if in this process
    _fitted_state: Any = None

    @classmethod
    def _from_fits(cls, record: Record, fits: dict[str, Fit], labels: Tensors) -> Self:
        subspaces = {site: fit.subspace for site, fit in fits.items()}
        erasures = {site: Replacement.projection(subspace) for site, subspace in subspaces.items()}
        built = cls._of(record, subspaces, erasures)
        built._fits, built._tensors = fits, labels
        return built

    @property
    def names(self) -> list[str]:
        """The classes or marks that it erases."""
        return list(self._record["names"])

    @property
    def verified(self) -> bool:
        """Whether the checks show, at every site, that the feature was there and is gone."""
        return all(row.get("verified", False) for row in self._record["checks"])

    @property
    def explanation(self) -> str:
        """What it erases, and whether that is verified."""
        if self._record["operation"] != "erasure":
            return f"{super().explanation} It is the control for erasing {brief(self.names)}."
        lines = [f"Erases {brief(self.names)} at {brief(self.sites, 3)}."]
        if failed := [row["site"] for row in self._checks if not row["verified"]]:
            lines.append(NOT_VERIFIED.format(brief(failed, 3)))
        if not any(row["decodable"] for row in self._checks):
            lines.append("No linear probe found the feature there in the first place.")
        elif not failed:
            before, after = (
                max(row[f"auc_{at}"] for row in self._checks) for at in ("before", "after")
            )
            lines.append(
                "Verified: a fresh linear probe finds the feature before, and not after. Its best "
                f"AUC goes from {before:.2f} to {after:.2f}, where chance is 0.5."
            )
            if all(row["probe_before"] < row["majority"] + 0.05 for row in self._checks):
                lines.append("The AUC decides here: for rare labels, accuracy tells little.")
        if spared := max(row.get("spared", 0) for row in self._checks):
            lines.append(
                f"Up to {spared:,} labelled tokens at a site have massive activations. They are "
                "spared, so they keep the feature, and the checks leave them out."
            )
        return "\n".join(lines)

    def control(self, *, seed: int = 0) -> "Scrubber":
        """A scrubber that erases as many random directions at each site, in whitened space.

        Its counterfactuals and interchanges are the controls for this one's.
        """
        return self._control(seed, self._device)

    def _control(self, seed: int, device: torch.device) -> "Scrubber":
        fits = {
            site: fit.control(seeds.generator(seed, "control", site), device)
            for site, fit in self._fits.items()
        }
        checks = [{key: row[key] for key in ("site", "rank", "tokens")} for row in self._checks]
        record = self._derived("random erasure", control_seed=seed) | {"checks": checks}
        return self._from_fits(record, fits, self._tensors)

    def mean_ablation(self) -> Intervention:
        """Replaces the whole activation at each site with its mean over the tokens of the fit."""
        means = {site: Replacement(s.shape, s.mean) for site, s in self._subspaces.items()}
        return Intervention._of(self._derived("mean ablation"), self._subspaces, means)

    def counterfactual(
        self, value: str | float | Sequence[float], *, strength: float = 1.0
    ) -> Intervention:
        """Pushes the feature to a value, and keeps the rest of each activation.

        Args:
            value: One of `names`, or a class's number. For float labels, a label itself.
            strength: At 1, a token gets the coordinates that such tokens have on average. At 0
                the feature is erased, and above 1 it is exaggerated.
        """
        changes = {
            site: Replacement.projection(
                fit.subspace, strength * self._regression(value, fit) @ fit.loadings
            )
            for site, fit in self._fits.items()
        }
        record = self._derived("counterfactual", value=value, strength=strength)
        return Intervention._of(record, self._subspaces, changes)

    def interchange(
        self,
        model: Any,
        source: Any,
        *,
        positions: Positions | None = None,
        forward: Forward | None = None,
    ) -> Intervention:
        """Takes the feature's subspace from other sentences, which the model runs on now.

        Args:
            model: As it is in this call: open a subnetwork's block around it if you want one.
            source: One batch. Each row serves that row of a later batch; a single row serves all.
            positions: Where to take it from. If `applied` is given positions too, these move
                there, from left to right. By default every position serves the same index.
                Prompts in regions meet by region, unless values move to another place.
            forward: `forward(model, batch)` runs the model, where the default would not.
        """
        host, chosen = host_of(model), None if positions is None else Chosen.of(positions)
        self._require_sites(host)
        warn_if_different(self._record["fingerprint"], host, OTHER_MODEL)
        changes, read = {}, Batch.of_prompts(host, source, forward)
        taken = chosen.given if chosen and chosen.names else None
        layout = read.layout if taken or (read.regions and read.regions.placeable) else None

        def take(batch: Batch, activations: dict[str, Tensor]) -> None:
            for site, fit in self._fits.items():
                x = batch.by_example(site, activations[site])
                target = fit.subspace.like(x).read(x).cpu()
                if target.ndim != 3:
                    raise ValueError(f"{site!r} has no axis of positions to interchange along.")
                real = real_or_all(batch.real_at(site), target.shape[:2])
                if layout and (
                    host.on_decoder(site) or real.shape != read.tokens["input_ids"].shape
                ):
                    raise ValueError(f"{site!r} has no regions. Give the source as plain text.")
                given = real if chosen is None else _source_mask(chosen, real, layout)
                changes[site] = Replacement.projection(fit.subspace, target, given)

        batches = Batches([[source] if isinstance(source, str) else read.source], name="source")
        stream(host, batches, self.sites, take, forward=forward, seed=0, progress=False)
        record = self._derived("interchange", chosen_positions=chosen is not None)
        record["regions"] = layout and {"rows": list(map(list, layout.rows)), "taken": taken}
        record["settings"].pop("interventions", None)  # those of the fit
        record["settings"] |= described(host)
        return Intervention._of(record, self._subspaces, changes)

    def to_frame(self) -> DataFrame:
        """A row for each `site`: the `rank` erased, the `tokens` fitted on, and the checks.

        `covariance_left` is the largest share of a label's covariance with the site that remains.
        `probe_before` and `probe_after` are held-out accuracies, to set beside `majority`;
        `auc_before` and `auc_after` are areas under the ROC curve, to set beside 0.5. With
        `spare_outliers`, `spared` counts the labelled tokens that were left out as massive.
        """
        table = frame(self._checks)
        return table.astype({name: float for name in probe.MEASURES if name in table})

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the probe at each site, before and after the erasure."""
        table = self.to_frame()
        return plots.probes(table, ax) if "majority" in table else plots.ranks(table, ax)

    def __repr__(self) -> str:
        if self._record["operation"] != "erasure":
            return super().__repr__()
        return f"{super().__repr__()[:-1]}, verified={self.verified})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arguments": None, "_labelled": (), "_fitted_state": None}

    def _was_fitted_on(self, host: Host) -> bool:
        """Whether the model, with all that is open on it, is as it was in the fit."""
        self._require_sites(host)
        expected = self._record["fingerprint"]
        if self._fitted_state and self._fitted_state != live_state(host):
            return False
        if "masks" in expected:
            same_blocks = expected["masks"] == first_fingerprints.open_masks(host)
        else:
            same_blocks = self.settings.get("interventions") == described(host).get("interventions")
        return same_blocks and not difference(expected, host)

    def _summary(self) -> DataFrame:
        probe_columns = ["probe_before", "probe_after", "majority", "auc_before", "auc_after"]
        shown = ["site", "rank", "tokens", *probe_columns, "covariance_left", "verified"]
        return self.to_frame().filter(shown)

    @property
    def _checks(self) -> list[dict[str, Any]]:
        return self._record["checks"]

    def _derived(self, operation: str, **settings: Any) -> dict[str, Any]:
        return self._record | {"operation": operation, "settings": self.settings | settings}

    def _explained(self, fit: Fit) -> Float[Tensor, "rank rank"]:
        """The covariance that the labels give to a site's coordinates."""
        return fit.loadings.T @ generalized_inverse(self._label_statistics(fit)[1]) @ fit.loadings

    def _label_statistics(self, fit: Fit) -> Sequence[Tensor]:
        return fit.labels or [self._tensors[name] for name in _LABEL_STATISTICS]

    def _regression(self, value: Any, fit: Fit) -> Float[Tensor, " label"]:
        """What to weigh the loadings by, for the expected coordinates of tokens with this label."""
        mean, covariance = self._label_statistics(fit)
        names = self.names
        binary = torch.isclose(covariance.diagonal(), mean * (1 - mean))
        name = str(int(value) if isinstance(value, bool) else value)
        named = name in names and (len(names) > 1 or isinstance(value, str))
        if named and binary[index := names.index(name)]:
            if mean[index] < 1e-12:
                raise ValueError(f"All tokens of {name!r} were spared as massive. Choose another.")
            return torch.eye(len(names), dtype=mean.dtype, device="cpu")[index] / mean[index]
        label = None if isinstance(value, str) else as_tensor(value).cpu().double().flatten()
        if label is None or label.shape != mean.shape:
            raise ValueError(
                f"{value!r} is not a value of this feature. Give one of {brief(names, 20)}, or a "
                "number for each of them."
            )
        return generalized_inverse(covariance) @ (label - mean)

    def _packed(self) -> tuple[Record, Tensors]:
        record, tensors = super()._packed()
        for index, fit in enumerate(self._fits.values()):
            tensors |= {f"{index}/covariance": fit.covariance, f"{index}/loadings": fit.loadings}
            if fit.own_directions is not None:
                tensors[f"{index}/own_directions"] = fit.own_directions
            for name, values in zip(_LABEL_STATISTICS, fit.labels or (), strict=False):
                tensors[f"{index}/{name}"] = values
        return record, tensors | self._tensors

    @classmethod
    def _unpacked(cls, record: Record, tensors: Tensors) -> Self:
        subspaces, fits = super()._unpacked(record, tensors)._subspaces, {}
        for index, row in enumerate(record["checks"]):
            statistics = tensors[f"{index}/covariance"], tensors[f"{index}/loadings"]
            mean, covariance = (tensors.get(f"{index}/{name}") for name in _LABEL_STATISTICS)
            own = None if mean is None or covariance is None else (mean, covariance)
            site, directions = row["site"], tensors.get(f"{index}/own_directions")
            fits[site] = Fit(subspaces[site], *statistics, row["tokens"], own, directions)
        labels = {name: tensors[name] for name in _LABEL_STATISTICS}
        return cls._from_fits(record, fits, labels)


def _source_mask(chosen: Chosen, real: Mask, layout: Layout | None) -> Mask:
    mask = chosen.mask(real, real.shape[1], layout)
    if len(mask) not in (1, len(real)) or not mask.any() or (mask & ~real).any():
        raise ValueError(
            f"The positions must be tokens of the source, which has shape {list(real.shape)}, and "
            "not its padding. For rows of different lengths, give a bool tensor of that shape."
        )
    return mask & real
