"""From the records and tensors of older format versions to today's."""

from typing import Any

import torch
from torch import Tensor

from compolens.core.names import brief

Record = dict[str, Any]
Tensors = dict[str, Tensor]

# What a result of version 1 may lack: in its record, and in its settings.
_ABSENT: dict[str, Record] = {
    "Alignment": {"base": ""},
    "ConceptTest": {"tested_on": None},
    "Explanations": {"kinds": {}},
    "Faithfulness": {"tested_on": None, "left_out": 0},
    "Intervention": {"reach": {}},
    "PasteTest": {"classes": {}, "shown": []},
    "RecoveredModules": {"doubtful": False},
    "Scrubber": {"reach": {}},
    "StructuralTest": {"tested_on": None, "left_out": (), "caveats": ()},
    "TaskVectorTest": {"tested_on": None},
}
_ABSENT_SETTINGS: dict[str, Record] = {
    "ConceptTest": {"regions": False},
    "PasteTest": {"unit": None},
    "StructuralTest": {"retrained": {}, "ablation": "zero"},
}


def migrate(kind: str, version: int, record: Record, tensors: Tensors) -> tuple[Record, Tensors]:
    """Both as this version would have written them. What cannot be worked out stays absent."""
    # Some results of version 2 lack these keys too.
    if kind == "Ranking" and "cells" in record:
        record = record | {"cells": [{"skew": 0.0} | cell for cell in record["cells"]]}
    elif kind == "Ranking":
        tensors = {"skew": torch.zeros_like(tensors["effect"])} | tensors
    elif kind == "StructuralTest":
        record = {"seen": {}} | record
    if version > 1:
        return record, tensors
    if "result" in record:  # a table
        return record | {"result": _result(kind, record["result"])}, tensors
    if "run" in record:
        return _checkpoint(kind, record), tensors
    if kind == "Explanations":
        tensors = _explanations(record, tensors, "")
    for index, site in enumerate(record["sites"] if kind == "SiteExplanations" else ()):
        tensors = _explanations(site, tensors, f"{index}/")
    return _result(kind, record), tensors


def _result(kind: str, record: Record) -> Record:
    record = _ABSENT.get(kind, {}) | record
    if kind in _ABSENT_SETTINGS:
        record["settings"] = _ABSENT_SETTINGS[kind] | record["settings"]
    match kind:
        case "Subnetwork":  # its masks had a bit for each entry, also those of whole units
            return {"stored_shapes": record["shapes"]} | _with_unit_kinds(record)
        case "Ranking":
            return {"groups": record["examples"]} | _with_unit_kinds(record)
        case "StructuralTest":
            for seeds in record["subnetworks"].values():
                seeds[:] = [_result("Subnetwork", own) for own in seeds]
        case "CausalTest":
            for row in record["scores"]:
                row.setdefault("groups", row["examples"])
        case "ExpertProbe":
            for row in record["rows"]:
                row.setdefault("too_few_tasks", False)
        case "SupportReport" if factors := record.pop("one_hot", None):  # which are now refused
            record["caveat"] = (
                f"These codes look like {len(factors)} factors in one-hot form, the first with the "
                f"levels {brief(factors[0])}. Pass factors to check_factors. What follows holds "
                "only if they are modules that any task may mix."
            )
    return record


def _with_unit_kinds(record: Record) -> Record:
    unknown = ["head", "input"] if record["granularity"] == "head" else ["", "output"]
    return {"unit_kinds": dict.fromkeys(record["units"], unknown)} | record


def _explanations(record: Record, tensors: Tensors, prefix: str) -> Tensors:
    """The longest formula was the one tested. Its concepts were not, unless it has only one."""
    count, length = len(record["formulas"]), record["settings"]["length"]
    q_values, zeros = tensors[f"{prefix}q_value"], torch.zeros(count, device="cpu")
    longer = [bool(texts) and texts[0] != texts[-1] for texts in record["formulas"]]
    untested = torch.tensor(longer, device="cpu") & ~q_values.isnan()
    absent = {
        "length": zeros.long() + length,
        "concept_q": q_values.masked_fill(untested, 1)[:, None].repeat(1, length),
        "least_p": zeros,
        "matched_groups": zeros.long(),
        "regions": zeros[:0].short(),
        "region_starts": torch.zeros(count + 1, dtype=torch.long, device="cpu"),
    }
    tensors = {prefix + name: tensor for name, tensor in absent.items()} | tensors
    tensors.pop(f"{prefix}active_groups", None)
    if (short := tensors.pop(f"{prefix}short_length", None)) is not None:
        # Regions were those of a shorter formula, and would be drawn under the wrong name.
        pairs = zip(record["formulas"], short.tolist(), strict=True)
        same = torch.tensor([not t or t[n - 1] == t[-1] for t, n in pairs], device="cpu")
        regions, starts = f"{prefix}regions", f"{prefix}region_starts"
        sizes = tensors[starts].diff()
        tensors[regions] = tensors[regions][same.repeat_interleave(sizes)]
        tensors[starts] = torch.cat([tensors[starts][:1], (sizes * same).cumsum(0)])
    return tensors


def _checkpoint(kind: str, record: Record) -> Record:
    """The first checkpoints had at most one loss, and less of the model: they are `incomplete`."""
    if "losses" not in record:
        losses = [record["first_loss"]] if "first_loss" in record else []
        record = record | {"losses": losses, "incomplete": True}
    if kind != "Checkpoint":  # that of a mask search
        return record
    absent: Record = {"final_scores": [], "means": [], "scale": 1024.0}
    absent["fingerprint"] = record["run"].get("model")
    return absent | record | {"run": {"ablation": "zero"} | record["run"]}
