"""From the records of older format versions to today's."""

from typing import Any

Record = dict[str, Any]

# What a result of version 1 may lack.
_ABSENT: dict[str, Record] = {
    "ConceptTest": {"tested_on": None},
    "Faithfulness": {"tested_on": None, "left_out": 0},
    "Intervention": {"reach": {}},
    "Scrubber": {"reach": {}},
    "StructuralTest": {"tested_on": None, "left_out": (), "caveats": ()},
    "TaskVectorTest": {"tested_on": None},
}


def migrate(kind: str, version: int, record: Record) -> Record:
    """The record as this version would have written it."""
    if version > 1:
        return record
    if "result" in record:  # a table
        return record | {"result": _ABSENT.get(kind, {}) | record["result"]}
    record = _ABSENT.get(kind, {}) | record
    if kind == "StructuralTest":
        found = record["subnetworks"].items()
        record["subnetworks"] = {name: list(map(_subnetwork, seeds)) for name, seeds in found}
    elif kind == "Ranking":
        record = {"groups": record["examples"]} | _with_unit_kinds(record)
    return _subnetwork(record) if kind == "Subnetwork" else record


def _subnetwork(record: Record) -> Record:
    """Its masks had a bit for each entry, also those of whole units."""
    return {"stored_shapes": record["shapes"]} | _with_unit_kinds(record)


def _with_unit_kinds(record: Record) -> Record:
    unknown = ["head", "input"] if record["granularity"] == "head" else ["", "output"]
    return {"unit_kinds": dict.fromkeys(record["units"], unknown)} | record
