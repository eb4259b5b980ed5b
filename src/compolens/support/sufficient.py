"""Is each part visible in some training context? After Wiedemer et al. (2023), 2307.05596."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import scipy.spatial
import scipy.stats
import torch
from jaxtyping import Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from compolens.core.checks import require_integer
from compolens.core.data.batches import as_tensor
from compolens.core.lazy_types import Axes
from compolens.core.names import percent
from compolens.core.results.result import TableResult
from compolens.core.runtime import seeds
from compolens.core.runtime.precision import full_precision
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.support import plots
from compolens.support.factors import as_latents
from compolens.support.jacobians import singular_values

Part = Callable[[Tensor], Tensor]
Latents = Float[np.ndarray, "sample component dimension"]

_MAX_SAMPLES = 2**18
_PAIRS = 64  # the closest, which show how far contexts vary at one value


def check_sufficient_support(
    latents: Any,
    *,
    parts: Part | Sequence[Part],
    compose: Callable[..., Tensor],
    probes: int = 100,
    neighbors: int = 32,
    tol: float = 1e-4,
    seed: int = 0,
    progress: bool = True,
) -> "SufficientSupport":
    """Test whether the composition's Jacobian for each component has full rank, over its contexts.

    Args:
        latents: The training set's `[sample, component, dimension]`.
        parts: The true function of each component, from `[sample, dimension]` to any tensor
            `[sample, ...]`; or one for all. They need not be differentiable.
        compose: `compose(first, second, ...)` joins their outputs, in torch, sample by sample.
        probes: How many values of each component to test.
        neighbors: How many nearby training samples give the other components' values, its contexts.
        tol: A singular value below this share of the component's largest counts as zero.
        seed: Fixes the probes.
        progress: Whether to show a bar.

    Examples:
        >>> report = cl.check_sufficient_support(train_latents, parts=render, compose=torch.add)
    """
    for name, value in {"probes": probes, "neighbors": neighbors}.items():
        require_integer(name, value, minimum=1, maximum=2**14)
    require_integer("seed", seed, minimum=0)
    if not isinstance(tol, Real) or not 1e-6 <= tol < 1:
        raise ValueError(f"tol must lie between 1e-6 (float32's precision) and 1, not {tol!r}.")
    given = as_latents(latents, "latents")
    count, rng = given.shape[1], seeds.numpy_generator(seed, "sufficient support")
    functions = list(parts) if isinstance(parts, Sequence | nn.ModuleList) else [parts] * count
    if len(functions) != count or not all(map(callable, [*functions, compose])):
        raise ValueError(f"compose and parts must be functions: one part, or {count} of them.")
    given = given[rng.permutation(len(given))[:_MAX_SAMPLES]]
    is_float_tensor = isinstance(latents, Tensor) and latents.is_floating_point()
    like = latents if is_float_tensor else as_tensor(1.0)
    like = like.new_ones((), dtype=torch.promote_types(like.dtype, torch.float32))
    rows, tensors, generator = [], {}, seeds.generator(seed, "directions")
    with seeds.fork_rng(seed), ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for module in (f for f in (*functions, compose) if isinstance(f, nn.Module)):
            stack.enter_context(frozen(host_of(module), seed))
        for k in range(count):
            values = rng.permutation(np.unique(given[: 2**14, k], axis=0))[:probes]
            contexts, spectra = _Contexts(given, k, neighbors).of(values), []
            for near in tqdm(contexts, f"Component {k}", leave=False, disable=not progress):
                points = torch.from_numpy(near).to(like).unbind(1)
                outputs = list(map(_output, functions, points))
                with full_precision(outputs[k]):
                    varied = partial(_composed, compose, outputs, k)
                    spectra.append(singular_values(varied, outputs[k], generator))
            row, own = _rank_summary(torch.stack(spectra), float(tol))
            rows.append({"component": k} | row)
            tensors |= {f"{k}/conditioning": own, f"{k}/probes": torch.from_numpy(values)}
    settings = {"probes": probes, "neighbors": neighbors, "tol": float(tol), "seed": seed}
    return SufficientSupport._build({"rows": rows, "settings": settings}, tensors)


class SufficientSupport(TableResult):
    """What `check_sufficient_support` found.

    `to_frame()` has a row for each `component`: its `probes`, the share of them `failing`, the
    `lowest_rank` beside the `full_rank`, and the `worst` and `median` conditioning. That is a
    probe's smallest singular value as a share of the largest of any probe: 1 is best.
    """

    @property
    def sufficient(self) -> bool:
        """Whether the rank is full at every probe. If not, there is no guarantee either way."""
        return not any(row["failing"] for row in self._record["rows"])

    @property
    def explanation(self) -> str:
        """Where the rank is not full, or else the worst conditioning."""
        rows = self._record["rows"]
        if self.sufficient:
            return (
                "Sufficient: the Jacobian has full rank at every probe. The worst conditioning is "
                f"{min(row['worst'] for row in rows):.2g}.\nA failure is detected if it affects "
                f"{percent(1 - 0.05 ** (1 / self.settings['probes']))} of a component's values. "
                "check_latent_support finds gaps."
            )
        lines = [
            f"Component {row['component']} fails at {row['failing']:.0%} of its probes: the "
            f"Jacobian's rank falls to {row['lowest_rank']:,}, and must be {row['full_rank']:,}."
            for row in rows
            if row["failing"]
        ]
        start = "Not sufficient, so nothing guarantees that a model generalizes. It still may."
        return "\n".join([start, *lines])

    def failures(self, component: int) -> Float[Tensor, "probe dimension"]:
        """The probed values of a component at which the rank is not full."""
        require_integer("component", component, minimum=0, maximum=len(self._record["rows"]) - 1)
        failed = self._tensors[f"{component}/conditioning"] <= self.settings["tol"]
        return self._tensors[f"{component}/probes"][failed]

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the conditioning of each probe, from the worst to the best."""
        series = [self._tensors[f"{k}/conditioning"] for k in range(len(self._record["rows"]))]
        return plots.conditioning([s.numpy() for s in series], self.settings["tol"], ax)

    def __repr__(self) -> str:
        failing = [round(row["failing"], 2) for row in self._record["rows"]]
        return f"SufficientSupport(sufficient={self.sufficient}, failing={failing})"


class _Contexts:
    """The values that the other components take in training, near a given value of one."""

    def __init__(self, latents: Latents, component: int, neighbors: int) -> None:
        self._latents, self._component = latents, component
        self._count = min(neighbors, len(latents))
        self._ends, self._integer = (latents.min(0), latents.max(0)), (latents % 1 == 0).all(0)
        span = np.ptp(latents[:, component], axis=0)
        self._scale = np.where(span > 0, span, 1)
        self._scaled = (latents[:, component] - self._ends[0][component]) / self._scale
        self._norms = np.square(self._scaled).sum(1)

    def of(self, values: Float[np.ndarray, "probe dimension"]) -> list[Latents]:
        """Contexts vary no more than in the closest pairs of samples: more is a curved trend."""
        found = [self._near(value) for value in values]
        seen, real = np.median([points.var(0) for points, _ in found], 0), self._spread_up_close()
        kept = np.sqrt(np.where(2 * real < seen, real / seen.clip(1e-300), 1))
        contexts = []
        for value, (points, distances) in zip(values, found, strict=True):
            own = points[distances.argmin()]
            drawn_in = np.where(distances[:, None, None] > 0, own + kept * (points - own), points)
            contexts.append(np.where(self._integer, drawn_in.round(), drawn_in).clip(*self._ends))
            contexts[-1][:, self._component] = value
        return contexts

    def _near(self, value: Float[np.ndarray, " dimension"]) -> tuple[Latents, np.ndarray]:
        own = (value - self._ends[0][self._component]) / self._scale
        nearest = (self._norms - self._scaled @ (2 * own)).argpartition(self._count - 1)
        points, offsets = (a[nearest[: self._count]] for a in (self._latents, self._scaled))
        points -= _trend(offsets - own, points.reshape(len(points), -1)).reshape(points.shape)
        return points, np.abs(offsets - own).sum(1)

    def _spread_up_close(self) -> Float[np.ndarray, "component dimension"]:
        """The contexts' variance at no distance, from the variogram of the closest pairs."""
        rows = np.sort(np.unique(self._latents[: 2**15], axis=0, return_index=True)[1])
        if len(rows) < 4 * _PAIRS:
            return np.full(self._latents.shape[1:], np.inf)
        points, latents = self._scaled[rows], self._latents[rows]
        distances, near = scipy.spatial.KDTree(points).query(points[: 2**11], k=2)
        first, second = near[distances[:, 1].argsort(kind="stable")[:_PAIRS]].T
        return np.square(latents[first] - latents[second]).mean(0) / 2


def _trend(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The part of each neighbour's context that its distance from the probe explains.

    Left in, it would make a sprite that always covers another seem to move off it. So a
    significant linear trend is subtracted, as in Beaumont et al. (2002).
    """
    x, y = offsets - offsets.mean(0), values - values.mean(0)
    slopes, _, rank, _ = np.linalg.lstsq(x, y, rcond=1e-9)
    if not 0 < rank < len(x) - 1:
        return np.zeros_like(values)
    by_chance = scipy.stats.beta.isf(1e-3, rank / 2, (len(x) - 1 - rank) / 2)
    return offsets @ slopes * (np.square(x @ slopes).sum(0) > by_chance * np.square(y).sum(0))


def _output(part: Part, latents: Tensor) -> Tensor:
    weight = next(part.parameters(), latents) if isinstance(part, nn.Module) else latents
    output = as_tensor(part(latents.to(weight)))
    if output.shape[:1] != latents.shape[:1] or not output.isfinite().all():
        raise ValueError(
            f"A part must give finite numbers for each sample, but for {len(latents)} samples one "
            f"gave shape {list(output.shape)}, or NaN."
        )
    return output.to(torch.promote_types(output.dtype, torch.float32)).contiguous()


def _composed(compose: Callable[..., Any], outputs: list[Tensor], k: int, own: Tensor) -> Tensor:
    # Copies, as a composition may paint one part over another in place.
    whole = compose(*(part.clone() for part in (*outputs[:k], own, *outputs[k + 1 :])))
    if not isinstance(whole, Tensor) or whole.shape[:1] != own.shape[:1]:
        raise ValueError("compose must return a torch tensor with a row for each sample.")
    return whole


def _rank_summary(
    spectra: Float[Tensor, "probe entry"], tol: float
) -> tuple[dict[str, Any], Tensor]:
    relative = spectra / spectra.max().clamp(min=1e-300)
    ranks, conditioning = (relative > tol).sum(1), relative.amin(1)
    row = {"probes": len(ranks), "failing": float((conditioning <= tol).double().mean())}
    row |= {"lowest_rank": int(ranks.min()), "full_rank": spectra.shape[1]}
    row |= {"worst": float(conditioning.min()), "median": float(conditioning.median())}
    return row, conditioning
