"""The argument `dictionaries`: the units that it stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from compolens.core import names
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Host
from compolens.run.reading import unit_shapes
from compolens.run.ready import Function
from compolens.subnetworks.selection.units import Selection, UnitMap, at_sites
from compolens.units.dictionaries.known_features import KnownFeatures, given_back


def wants_features(granularity: Any, dictionaries: Any, **others: Any) -> bool:
    """Whether the units are features. `others` are arguments that would choose other units."""
    if dictionaries is None and granularity != "feature":
        return False
    if not (isinstance(dictionaries, Mapping) and dictionaries):
        raise ValueError(
            "granularity='feature' needs dictionaries={site: sae}, with a site of "
            "compolens.sites(model) and any object that has encode and decode."
        )
    others["granularity"] = None if granularity == "feature" else granularity
    if given := [f"{name}=" for name, value in others.items() if value is not None]:
        raise ValueError(
            f"dictionaries= says which units to rank. Leave out {' and '.join(given)}."
        )
    return True


def select_features(
    host: Host, dictionaries: Any, function: Function, batches: Batches
) -> Selection:
    """All features of each site's dictionary, in the order of the model's sites."""
    shapes = unit_shapes(host, list(dictionaries), function, batches)
    if odd := [site for site in dictionaries if site not in shapes]:
        raise ValueError(
            f"A dictionary belongs to one site, but {names.brief(odd)} is a pattern, or a second "
            "name of a site that has one. Give each site once, by its exact name."
        )
    sites = (site for site in host.sites() if site in shapes)
    return of_features(KnownFeatures.of(site, shapes[site], dictionaries[site]) for site in sites)


def of_features(known: Iterable[KnownFeatures]) -> Selection:
    """Each feature of these is a unit."""
    by_site = {own.site: own for own in known}
    units = at_sites({site: own.units for site, own in by_site.items()}).units
    units = {site: replace(u, kind="feature", features=by_site[site]) for site, u in units.items()}
    return Selection({}, "feature", units)


def hashes_of(units: Mapping[str, UnitMap]) -> dict[str, Any]:
    """What tells a run on these units' dictionaries from one on others. Empty without any."""
    hashes = {site: unit.features.hash for site, unit in units.items() if unit.features}
    return {"dictionaries": hashes} if hashes else {}


def give_back(result: Any, dictionaries: Any) -> None:
    """Hand their dictionaries to the units of a result that was just loaded."""
    inner = [own for found in getattr(result, "subnetworks", {}).values() for own in found]
    tables: list[dict[str, UnitMap]] = [
        units for own in (result, *inner) if isinstance(units := getattr(own, "_units", 0), dict)
    ]
    if "dictionary" in getattr(result, "settings", ()):
        raise ValueError("Explanations take dictionaries= in concept_test and from_explanations.")
    known = given_back([u.features for t in tables for u in t.values() if u.features], dictionaries)
    for units in tables:
        units |= {site: replace(units[site], features=own) for site, own in known.items()}
