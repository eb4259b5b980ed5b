"""One vector for each module, from the activations of prompts whose modules are known.

Patching a task's activation into another prompt is from Hendel et al. (2023), arXiv 2310.15916.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.data.codes import (
    Codes,
    as_array,
    as_codes,
    combinations,
    module_names,
    shuffled_order,
)
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import described
from compolens.hosts.sites.editing import editable_sites, one_site
from compolens.hosts.weights.fingerprint import fingerprint, require_same_shapes, warn_if_different
from compolens.hypernets import plots
from compolens.hypernets.probes.reading import read_codes
from compolens.units.blocks import intervened
from compolens.units.editor import Editor, Place
from compolens.units.positions import Chosen, EndOf, OnePerRow, one_position
from compolens.units.replacement import Replacement
from compolens.units.subspace import Subspace

Replace = Literal["subspace", "all"]


def fit_task_vectors(
    model: Any,
    data: Any,
    *,
    true_codes: Any,
    site: str,
    position: int | str = -1,
    names: Sequence[str] | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "TaskVectors":
    """Fit `activation = offset + code @ vectors` by least squares.

    Args:
        model: A model of any host. It is not changed.
        data: Prompts that show their task, as batches or with `batch_size`.
        true_codes: The modules of each prompt's task, `[example, module]`. A row of zeros is the
            task that has none of them.
        site: One with the axes `[batch, position, ...]`, such as `"blocks.6.hook_resid_post"`.
        position: 0 is the first token and -1 the last that is not padding. A region's name
            stands for its last token.
        names: Of the modules. By default a DataFrame's columns, or numbers.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Seeds whatever the model draws.
        progress: Whether to show a bar.

    Examples:
        >>> site = "blocks.1.hook_resid_post"
        >>> vectors = cl.fit_task_vectors(model, batches, true_codes=codes, site=site)
    """
    host, true = host_of(model), as_codes(true_codes, "true_codes", empty=True)
    named, site = module_names(true_codes, names, true.shape[1]), one_site(host, site)
    position = one_position(position)
    editable_sites(host, site)
    if (constant := true.std(0) == 0).any():
        raise ValueError(
            f"Module {named[constant.argmax()]!r} is the same in all prompts, so it has no vector. "
            "Add prompts with it and without it."
        )
    options: dict[str, Any] = {"forward": forward, "batch_size": batch_size, "seed": seed}
    read = read_codes(model, data, site=site, position=position, progress=progress, **options)
    activations = as_array(read.flatten(1), site)
    as_codes(true, "true_codes", rows=len(activations), empty=True)
    codes, groups, counts = np.unique(true, axis=0, return_inverse=True, return_counts=True)
    sums = np.zeros((len(codes), activations.shape[1]))
    np.add.at(sums, groups.ravel(), activations)
    record = {"names": named, "shape": list(read.shape[1:]), "kind": "fitted"}
    record |= {"fingerprint": fingerprint(host)}
    settings = {"site": site, "position": position, "seed": seed}
    record |= {"settings": settings | described(host)}
    return TaskVectors._fit(record, codes, sums / counts[:, None], counts)


class TaskVectors(TableResult):
    """What `fit_task_vectors` found. `to_frame()` has the `norm` of each `module`'s vector."""

    @classmethod
    def _fit(
        cls, record: dict[str, Any], codes: Codes, means: Any, counts: Any, vectors: Any = None
    ) -> "TaskVectors":
        shares = counts / counts.sum()
        centre, mean, weights = shares @ codes, shares @ means, np.sqrt(shares)[:, None]
        inverse = np.linalg.pinv(design := weights * (codes - centre), 1e-6)
        spread = weights * (means - mean)
        vectors = inverse @ spread if vectors is None else vectors
        total = max(np.square(spread).sum(), 1e-300)
        explained = 1 - np.square(spread - design @ vectors).sum() / total
        norms = np.linalg.norm(vectors, axis=1).tolist()
        rows = [{"module": m, "norm": n} for m, n in zip(record["names"], norms, strict=True)]
        arrays = {"codes": codes, "means": means, "counts": counts, "vectors": vectors}
        arrays |= {"offset": mean - centre @ vectors, "span": inverse @ design}
        tensors = {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}
        return cls._build(record | {"rows": rows, "explained": float(explained)}, tensors)

    @property
    def vectors(self) -> Float[Tensor, "module ..."]:
        """One for each module, in the shape of a token's activation."""
        return self._tensors["vectors"].view(-1, *self._record["shape"])

    @property
    def explanation(self) -> str:
        """How additive the activations are."""
        return (
            f"At {self.settings['site']}, sums of {len(self.vectors)} {self._record['kind']} "
            f"vectors explain {self._record['explained']:.0%} of the differences between the "
            f"{len(self._tensors['codes'])} tasks of the fit. task_vector_test tries new ones."
        )

    def compose(self, code: Any) -> Float[Tensor, "..."]:
        """The activation to expect for a code `[module]`, or for each of `[task, module]`."""
        given = as_array(code, "code")
        composed = self._composed(np.atleast_2d(given))
        return composed.view(*given.shape[:-1], *self._record["shape"])

    def control(
        self, *, kind: Literal["shuffled", "random"] = "shuffled", seed: int = 0
    ) -> "TaskVectors":
        """Vectors fitted with the combinations' codes shuffled, or random ones of these norms."""
        if kind not in ("shuffled", "random"):
            raise ValueError(f"kind is 'shuffled' or 'random', not {kind!r}.")
        codes, means, counts, own = self._arrays("codes", "means", "counts", "vectors")
        rng, record = numpy_generator(seed, "task vectors", kind), self._record | {"kind": kind}
        record["settings"] = self.settings | {"control": kind, "control_seed": seed}
        if kind == "shuffled":
            groups = combinations(codes)
            while (order := shuffled_order(groups, rng)).tolist() == list(range(len(codes))):
                continue
            return self._fit(record, codes[order], means, counts)
        drawn = rng.standard_normal(own.shape)
        drawn *= (np.linalg.norm(own, axis=1) / np.linalg.norm(drawn, axis=1))[:, None]
        return self._fit(record, codes, means, counts, drawn)

    @contextmanager
    def applied(
        self,
        model: Any,
        code: Any,
        *,
        position: int | str | None = None,
        replace: Replace = "subspace",
    ) -> Iterator[None]:
        """A block in which one token's activation is that of this combination of modules.

        Args:
            model: The model that it was fitted on.
            code: `[module]` for all rows of a batch, or `[batch, module]`.
            position: By default that of the fit. 0 is a row's first token, and -1 the last token
                of its prompt that is not padding. A region's name needs `compolens.regions`.
            replace: `"subspace"` sets the activation along the vectors only, and keeps the rest,
                such as the token itself. `"all"` replaces it whole.
        """
        host, targets = host_of(model), self._composed(np.atleast_2d(as_array(code, "code")))
        self._require_fitting(host)
        position = one_position(self.settings["position"] if position is None else position)
        place = EndOf(position) if isinstance(position, str) else Chosen.of(position)
        with self._patched(host, targets, place, replace):
            yield

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the length of each module's vector."""
        return plots.norms(self.to_frame(), ax)

    def __repr__(self) -> str:
        kind, site = self._record["kind"], self.settings["site"]
        return f"TaskVectors({kind}, site={site!r}, modules={len(self.vectors)})"

    def _arrays(self, *names: str) -> list[np.ndarray]:
        return [self._tensors[name].numpy() for name in names]

    def _composed(self, codes: Codes) -> Float[Tensor, "task width"]:
        known, span, offset, vectors = self._arrays("codes", "span", "offset", "vectors")
        if codes.shape[1:] != known.shape[1:]:
            raise ValueError(f"A code has {known.shape[1]} modules, not {list(codes.shape[1:])}.")
        change = codes - known[0]
        if (outside := np.abs(change - change @ span).max(1) > 1e-4 * np.abs(known).max()).any():
            raise ValueError(
                f"The prompts of the fit do not determine {codes[outside.argmax()].tolist()}: "
                "their modules always came together, or always in one number. Fit on more "
                "combinations."
            )
        return torch.from_numpy(offset + codes @ vectors)

    def _require_fitting(self, host: Host) -> None:
        require_same_shapes(self._record["fingerprint"], host)
        warn_if_different(self._record["fingerprint"], host, "its vectors may mean nothing here")

    def _patched(
        self,
        host: Host,
        targets: Float[Tensor, "row width"],
        positions: Chosen | EndOf | OnePerRow,
        replace: Replace,
    ) -> AbstractContextManager[None]:
        if replace not in ("subspace", "all"):
            raise ValueError(f"replace is 'subspace' or 'all', not {replace!r}.")
        site, shape = self._record["settings"]["site"], tuple(self._record["shape"])
        replacement = Replacement(shape, targets[:, None])
        if replace == "subspace":
            _, strengths, axes = torch.linalg.svd(self._tensors["vectors"], full_matrices=False)
            axes = axes[strengths > 1e-6 * strengths[0]]
            subspace = Subspace(shape, torch.zeros_like(targets[0]), axes, axes)
            replacement = Replacement.projection(subspace, (targets @ axes.T)[:, None])
        editor = Editor(Place(site, positions), replacement)
        return intervened(host, [editor], f"a task vector patched in at {site!r}")
