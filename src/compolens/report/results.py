"""Any set of results on one page."""

from collections.abc import Mapping
from typing import Any

from pandas import DataFrame

from compolens.core.results import saved
from compolens.core.results.result import Result
from compolens.neurons.concepts.vocabulary import Concepts
from compolens.neurons.results.explanations import Explanations
from compolens.neurons.results.sites import SiteExplanations
from compolens.report import causal, neurons, structural
from compolens.report.circuit import Circuit
from compolens.report.page import Figure, Section, Table, render, write
from compolens.report.settings import settings_note
from compolens.subnetworks.edges.drawing import can_show
from compolens.subnetworks.structural.result import StructuralTest
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.syntax.causal.result import CausalTest

_EXPLAINED = (Explanations, SiteExplanations)
_GUIDES: dict[Any, Section] = {
    StructuralTest: structural.GUIDE,
    CausalTest: causal.GUIDE,
    _EXPLAINED: neurons.GUIDE,
}


def write_report(
    results: Any,
    path: saved.PathLike,
    *,
    title: str = "Does this network compose parts?",
    samples: Any = None,
) -> None:
    """Write one HTML page with the words, plots, table and settings of each result.

    The page fetches nothing, and its long tables can be sorted and searched.

    Args:
        results: One result, a list of them, or `{heading: result}`. A DataFrame, such as that of
            `overlap`, or a set of `Concepts` may stand among them.
        path: The file to write.
        title: The page's heading.
        samples: To show the top ones of each unit of an `Explanations`, as in `neuron_report`.
            For several, a mapping from their headings to their samples.

    Examples:
        >>> cl.write_report({"Top heads": ranking, "Circuit": circuit}, "report.html")
    """
    named = _named(results)
    explained = [name for name, result in named if isinstance(result, _EXPLAINED)]
    given = samples if isinstance(samples, Mapping) else dict.fromkeys(explained, samples)
    if set(given) - set(explained) or (samples is not None and not explained):
        raise ValueError(f"samples is for the Explanations among the results, here {explained}.")
    sections = [_section(name, result, given.get(name)) for name, result in named]
    for name, result in named:
        if isinstance(result, SiteExplanations):
            sections += neurons.by_site(result, given.get(name))
    sections += [g for kind, g in _GUIDES.items() if any(isinstance(r, kind) for _, r in named)]
    versions = f"Written by compolens {saved.library_versions()['compolens']}."
    write(path, render(title, versions, sections))


def _named(results: Any) -> list[tuple[str, Any]]:
    if isinstance(results, Mapping) and not isinstance(results, Result):
        named = [(str(name), result) for name, result in results.items()]
    else:
        listed = results if isinstance(results, list | tuple) else [results]
        named = [(f"{n}. {type(result).__name__}", result) for n, result in enumerate(listed, 1)]
    if not named:
        raise ValueError("results is empty. Pass at least one, such as a Subnetwork.")
    for name, result in named:
        if not isinstance(result, Result | Concepts | DataFrame):
            raise TypeError(
                f"{name!r} is a {type(result).__name__}, not a result. Pass what an instrument "
                "returned; a saved one is opened by its class, as in Subnetwork.load(path)."
            )
    return named


def _section(name: str, result: Any, samples: Any) -> Section:
    if isinstance(result, Concepts):
        return Section(name, [result._description(), Table.of(result.to_frame(), "")])
    if isinstance(result, DataFrame):
        numbered = result.index.names == [None] and result.index.dtype.kind == "i"
        return Section(name, [Table.of(result.reset_index(drop=numbered), "")])
    parts: list[object] = [*result._words().splitlines()]
    if isinstance(result, Explanations):
        parts += [*neurons.overview(result), neurons.table(result, samples)]
    elif isinstance(result, SiteExplanations):
        parts += neurons.across(result)
    elif _is_circuit(result):
        parts.append(Circuit.of(result.units()))
        parts += [Figure.of(result.plot_history(), "")] if len(result.history) else []
        parts.append(Table.of(result.units(), "The edges that it keeps."))
    else:
        parts += [Figure.of(ax, "") for ax in result._plots()]
        parts += [] if (summary := result._summary()).empty else [Table.of(summary, "")]
    if isinstance(result, Subnetwork) and result.granularity == "neuron":
        parts.append(Table.of(result.units(), "The neurons that it keeps."))
    if isinstance(result, StructuralTest):
        for subroutine, found in result.subnetworks.items():
            if found and _is_circuit(found[0]):
                parts += [
                    f"The edges of {subroutine}, from the first seed:",
                    Circuit.of(found[0].units()),
                ]
    parts += settings_note(result)
    return Section(name, parts, getattr(result, "verdict", None))


def _is_circuit(result: Any) -> bool:
    edges = isinstance(result, Subnetwork) and result.granularity == "edge"
    return edges and can_show(result.units())
