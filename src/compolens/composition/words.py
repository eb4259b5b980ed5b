"""A test's findings in plain sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from compolens.composition.verdict import ADDITIVE, COMBINED, JOINT, NOT_COMBINED, NOT_EXTRACTED
from compolens.core.data.groups import in_words
from compolens.core.results.result import Record
from compolens.stats.verdicts import INCONCLUSIVE

_WHERE = {
    "answer": "the answer's position",
    "first": "the first token",
    "last": "the last token",
    "all": "",
}
_FAILURES = {
    NOT_EXTRACTED: (
        "It does not extract the parts from those inputs: given them at {site}, it answers "
        "correctly."
    ),
    NOT_COMBINED: (
        "It cannot put these parts together: at {site}, each alone has its effect, but together "
        "they give a wrong answer."
    ),
    INCONCLUSIVE: "The cases are too few or too mixed to tell why.",
}
_NOT_SHOWN = {
    ADDITIVE: "Not shown: that this holds for other levels or inputs.",
    COMBINED: (
        "Not shown: whether it merges them by a rule or by a table. Only combinations that it was "
        "never trained on can tell."
    ),
    JOINT: (
        "Not shown: that no other position, and no non-linear code, holds them apart, or that the "
        "model fails on new combinations."
    ),
}
_NAMED = 3


def sentences(record: Record) -> Iterator[str]:
    """Where each part arrives, where they can be recombined, and what that does not show."""
    verdict, settings = record["verdict"], record["settings"]
    labels = dict(zip(settings["sites"], record["labels"], strict=True))
    if settings["readout"]:
        yield (
            f"The answers come from a linear readout of {record['labels'][-1]}, which was fitted "
            "on other groups than it is tested on. It is not part of the model."
        )
    ends = [label for site, label in labels.items() if site in record["at_output"]]
    if ends and settings["positions"] is not None:
        yield (
            f"The test is at the chosen positions, except at {listed(ends)}, where it is at the "
            "position that the model reads."
        )
    yield from _findings(record, labels)
    yield f"{record['reason']}." if verdict == INCONCLUSIVE else _conclusion(record, labels)
    yield from _failures(record, labels)
    if verdict != INCONCLUSIVE:
        yield _NOT_SHOWN[verdict]
        if untested := sum(not row["cases"] for row in record["combinations"]):
            yield (
                f"Nor anything on {untested:,} of the {len(record['combinations']):,} "
                "combinations, which had no case."
            )
    yield (
        f"The model scores {record['intact']['score']:.2f} on "
        f"{in_words(record['examples'], record['groups'])}."
        + f" They gave {record['cases']:,} cases, in {record['bins']:,} independent sets."
        * record["sound"]
    )


def listed(items: Sequence[str]) -> str:
    """Joined as in a sentence."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]


def _findings(record: Record, labels: dict[str, str]) -> Iterator[str]:
    """One part alone leads to a combination that the fit has seen, so a joint code passes too."""
    settings = record["settings"]
    arrivals = zip(settings["factors"], record["arrivals"], strict=True)
    parts = [f"{name} by {labels[site]}" for name, site in arrivals if site]
    if not (parts and (working := record["working"])):
        return
    where = _WHERE[record["where"]] if settings["positions"] is None else ""
    yield f"The parts have arrived{f' at {where}' * bool(where)}: {listed(parts)}."
    row = next(row for row in record["rows"] if row["site"] == working[0])
    yield (
        f"At {labels[working[0]]}, parts from different examples give the answer of a combination "
        f"that the fit never saw, in {row['recombined']:.0%} of the cases (control: "
        f"{row['control']:.0%})."
    )


def _conclusion(record: Record, labels: dict[str, str]) -> str:
    last, working = record["labels"][-1], record["working"]
    scores = [row["recombined"] for row in record["rows"]]
    if record["verdict"] == JOINT:
        return (
            "Swapping the whole activation carries the answer. But at no site do parts from "
            f"different examples give the answer of a new combination ({max(scores):.0%} at best)."
        )
    if record["verdict"] == COMBINED and working[-1] == list(labels)[-1]:
        return (
            f"The model holds them apart up to {last}, the last site. It merges them after that, "
            "since no sum of parts can give these answers."
        )
    if record["verdict"] == COMBINED:
        after = record["labels"][list(labels).index(working[-1]) + 1 :]
        return (
            f"The model holds them apart up to {labels[working[-1]]}, and merges them "
            f"{'between there and' if after[1:] else 'on the way to'} {last}, where recombining "
            f"works in {scores[-1]:.0%} of the cases."
        )
    if len(working) == 1:
        return (
            "That is the last site, so the parts add up at the output. As no earlier site shows it "
            "clearly, this may be no more than the geometry of the output layer."
        )
    return f"They stay apart up to the output ({scores[-1]:.0%} at {last}), so they add up."


def _failures(record: Record, labels: dict[str, str]) -> Iterator[str]:
    if record["intact"]["low"] <= record["chance"]:
        return
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in record["combinations"]:
        if row["failure"]:
            levels = zip(
                record["settings"]["factors"], record["levels"], row["levels"], strict=True
            )
            name = ", ".join(f"{factor}={own[n]}" for factor, own, n in levels)
            found[row["failure"], labels.get(row["site"], "")].append(f"({name})")
    for (failure, site), own in found.items():
        more = [f"{len(own) - _NAMED} more"] * (len(own) > _NAMED)
        why = _FAILURES[failure].format(site=site)
        yield f"The model fails on {listed(own[:_NAMED] + more)}. {why}"
