"""Do the training tasks determine the modules? After Schug et al. (2024), arXiv 2312.15001."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int

from compolens.core.data.codes import as_codes, module_names
from compolens.core.lazy_types import Axes
from compolens.core.names import brief
from compolens.core.results.result import TableResult
from compolens.support import graph, lookalikes, plots

MAX_MODULES = 1024
_TOL, _TOL_FACTOR = 1e-4, 100


def check_support(
    codes: Any,
    *,
    continuous: bool = False,
    names: Sequence[str] | None = None,
    tol: float | None = None,
    as_modules: bool = False,
) -> "SupportReport":
    """Check whether the training tasks have compositional and connected support.

    Args:
        codes: The true codes of the training tasks, `[task, module]`; not learned ones.
        continuous: Each row is the mask of a family of codes that vary freely over its modules.
        names: The names of the modules. By default a DataFrame's columns, or numbers.
        tol: Codes are scaled to unit length, and values below this count as zero. By default 1e-4,
            but it must be given if one 100 times larger or smaller would change the outcome.
        as_modules: Says that any task may mix the columns, where they look like factors in
            one-hot form. Factors are for `check_factors`.

    Examples:
        >>> report = cl.check_support([[1, 1, 0], [0, 1, 1], [1, 0, 1]], continuous=True)
    """
    tol_given, tol = tol is not None, _TOL if tol is None else tol
    if not isinstance(tol, Real) or not 0 < tol <= 0.01:
        raise ValueError(f"tol must be above 0 and at most 0.01, not {tol!r}.")
    try:
        rows = as_codes(codes, "codes")
    except ValueError as error:
        if not hasattr(codes, "columns"):
            raise
        raise ValueError(f"{error} For a table of factors, use check_factors.") from error
    if (modules := rows.shape[1]) > MAX_MODULES:
        raise ValueError(
            f"codes has {modules:,} modules, and the limit is {MAX_MODULES:,}. It must be "
            "[task, module]: is it transposed?"
        )
    named = module_names(codes, names, modules)
    if not (continuous or as_modules) and (one_hot := lookalikes.one_hot_groups(rows)):
        raise ValueError(
            f"These codes look like {len(one_hot)} factors in one-hot form, the first with the "
            f"levels {brief(named[m] for m in one_hot[0])}. Pass factors to check_factors. If they "
            "are modules that any task may mix, pass as_modules=True."
        )
    rows /= np.abs(rows).max(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    tolerances = [float(tol), tol / _TOL_FACTOR, min(tol * _TOL_FACTOR, 0.02)]
    found, *others = (graph.of_families if continuous else graph.of_codes)(rows, tolerances)
    rank = found.outcome[0]
    hangs_on_tol = any(other.outcome != found.outcome for other in others)
    if hangs_on_tol and not tol_given:
        raise ValueError(
            "The result depends on tol: the codes are nearly dependent, or have entries near 0. "
            f"Round off any noise, or set tol= above it. For exact codes, pass tol={tol:g}."
        )

    links, table = np.full((modules, modules), -1), []
    order = found.components.argsort(kind="stable")
    groups = np.split(order, np.bincount(found.components).cumsum()[:-1])
    for component, tasks in enumerate(groups):
        masks = (np.abs(rows[tasks]) > tol).astype(np.float32)
        links[(masks.T @ masks > 0) & (links < 0)] = component
        spanned = int((found.basis_components == component).sum())
        row = {"component": component, "modules": [named[m] for m in np.flatnonzero(masks.any(0))]}
        table.append(row | {"tasks": len(tasks), "rank": spanned})
    record = {"rows": table, "names": named, "rank": rank, "hangs_on_tol": hangs_on_tol}
    settings = {"continuous": bool(continuous), "names": named, "tol": float(tol)}
    record |= {"settings": settings | {"as_modules": bool(as_modules)}}
    arrays = {"tasks": found.components, "links": links}
    arrays |= {"repair": graph.repair(found, tol, families=continuous)}
    return SupportReport._build(record, {k: torch.from_numpy(v) for k, v in arrays.items()})


class SupportReport(TableResult):
    """What `check_support` found.

    `to_frame()` has a row for each `component`: its `modules`, its `tasks` and their `rank`.
    """

    @property
    def rank(self) -> int:
        """The rank of the matrix of codes."""
        return self._record["rank"]

    @property
    def compositional(self) -> bool:
        """Whether the codes span the space of modules."""
        return self.rank == len(self._record["names"])

    @property
    def connected(self) -> bool:
        """Whether they span it, and form one component."""
        return self.compositional and len(self._record["rows"]) == 1

    @property
    def components(self) -> list[list[int]]:
        """For each connected component of the tasks, the indices of its modules."""
        numbers = {name: index for index, name in enumerate(self._record["names"])}
        return [[numbers[name] for name in row["modules"]] for row in self._record["rows"]]

    @property
    def task_components(self) -> Int[np.ndarray, " task"]:
        """The component of each task."""
        return self._tensors["tasks"].numpy().copy()

    @property
    def missing(self) -> list[int]:
        """The modules that no task has."""
        return np.flatnonzero(self._tensors["links"].diagonal().numpy() < 0).tolist()

    @property
    def repair(self) -> Float[np.ndarray, "task module"]:
        """The fewest codes, or masks of families, whose addition makes the support connected."""
        return self._tensors["repair"].numpy().copy()

    @property
    def hangs_on_tol(self) -> bool:
        """Whether a `tol` 100 times larger or smaller gives another rank or other components."""
        return self._record["hangs_on_tol"]

    @property
    def explanation(self) -> str:
        """What was found, and what to add."""
        names, count = self._record["names"], len(self._record["rows"])
        lines = [f"Compositional: the codes span all {len(names)} modules."]
        if not self.compositional:
            needed = f"{len(names)} modules need rank {len(names)}"
            lines = [f"Not compositional: the codes have rank {self.rank}, and {needed}."]
        if self.missing:
            lines[0] += f" No task has {brief(names[module] for module in self.missing)}."
        if self.connected:
            lines.append("Connected: the tasks form one component.")
        else:
            cause = f"the tasks fall into {count} separate components"
            if count == 1:
                cause = f"the tasks form one component, but the rank is {self.rank}, and {needed}"
            added = brief((_in_words(code, names) for code in self.repair), 8)
            lines += [f"Not connected: {cause}.", f"To repair it, add {added}."]
        if self.hangs_on_tol:
            lines.append(
                f"This result depends on tol={self.settings['tol']:g}: the codes are nearly "
                "dependent, or have entries near 0. Round off any noise, or set tol= above it."
            )
        return "\n".join(filter(None, [self._record.get("caveat"), *lines]))

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot the modules, with a line between two that share a task, and the repair."""
        names, count = self._record["names"], len(self._record["rows"])
        title = f"Rank {self.rank} of {len(names)}; {count} component{'s' if count > 1 else ''}"
        return plots.graph(self._tensors["links"].numpy(), self.repair, names, title, ax)

    def __repr__(self) -> str:
        warning = ", hangs_on_tol=True" if self.hangs_on_tol else ""
        return (
            f"SupportReport(compositional={self.compositional}, connected={self.connected}, "
            f"rank={self.rank}, components={len(self._record['rows'])}{warning})"
        )


def _in_words(code: Float[np.ndarray, " module"], names: list[str]) -> str:
    terms = (
        names[m] if code[m] == 1 else f"{code[m]:.3g} * {names[m]}" for m in np.flatnonzero(code)
    )
    return " + ".join(terms)
