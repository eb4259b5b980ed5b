"""A test's findings in plain sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from compolens.composition.verdict import ADDITIVE, COMBINED, JOINT, NOT_COMBINED, NOT_EXTRACTED
from compolens.core.data.groups import in_words
from compolens.core.results.result import Record
from compolens.stats.verdicts import INCONCLUSIVE

_WHERE = {
    "answer": "where the answer is read",
    "first": "at the first token",
    "last": "at the last token",
    "all": "",
    "chosen": "at the chosen positions",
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
    ADDITIVE: "Not shown: that it does so for other levels, or other kinds of input.",
    COMBINED: (
        "Not shown: whether it merges them by a rule or by a table. Only combinations that it was "
        "never trained on can tell."
    ),
    JOINT: "Not shown: that no other position, and no non-linear code, holds them apart.",
}
_NAMED = 3


def sentences(record: Record) -> Iterator[str]:
    """Where each part arrives, where they can be recombined, and what that does not show."""
    verdict, settings = record["verdict"], record["settings"]
    labels = dict(zip(settings["sites"], record["labels"], strict=True))
    if settings["readout"]:
        yield (
            f"The answers come from a linear readout of {record['labels'][-1]}, which was fitted on "
            "other groups than it is tested on. It is not part of the model."
        )
    if record["sound"]:
        yield from _findings(record, labels)
    yield f"{record['reason']}." if verdict == INCONCLUSIVE else _conclusion(record, labels)
    yield from _failures(record, labels)
    if verdict != INCONCLUSIVE:
        yield _NOT_SHOWN[verdict]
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
    arrivals = zip(record["settings"]["factors"], record["arrivals"], strict=True)
    parts = [f"{name} from {labels[site]}" for name, site in arrivals if site]
    where = _WHERE[record["where"]]
    if parts:
        yield f"Swapped alone{' ' * bool(where)}{where}, a part changes the answer as it should: {listed(parts)}."
    if working := record["working"]:
        row = next(row for row in record["rows"] if row["site"] == working[0])
        yield (
            f"Taken from different examples, the parts give the answer of a combination that the "
            f"fit never saw, first at {labels[working[0]]}: in {row['recombined']:.0%} of the cases "
            f"(control: {row['control']:.0%})."
        )


def _conclusion(record: Record, labels: dict[str, str]) -> str:
    sites, working = list(labels), record["working"]
    score = record["rows"][-1]["recombined"]
    if record["verdict"] == JOINT:
        return (
            "The whole activation carries the answer, but at no site can the parts be put "
            "together: each combination has a code of its own."
        )
    if record["verdict"] == COMBINED:
        return (
            f"The model holds them apart up to {labels[working[-1]]}, and then merges them: at "
            f"{labels[sites[-1]]}, recombining works in {score:.0%} of the cases."
        )
    if len(working) == 1:
        return (
            "The parts add up at the last site. No earlier one shows it clearly, so this may be "
            "no more than the geometry of the output layer."
        )
    return f"They stay apart up to the output ({score:.0%} at {labels[sites[-1]]}): they add up."


def _failures(record: Record, labels: dict[str, str]) -> Iterator[str]:
    if record["intact"]["low"] <= record["chance"]:
        return
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in record["combinations"]:
        if row["failure"]:
            name = " ".join(
                str(own[n]) for own, n in zip(record["levels"], row["levels"], strict=True)
            )
            found[row["failure"], labels.get(row["site"], "")].append(repr(name))
    for (failure, site), own in found.items():
        more = [f"{len(own) - _NAMED} more"] * (len(own) > _NAMED)
        yield f"The model fails on {listed(own[:_NAMED] + more)}. {_FAILURES[failure].format(site=site)}"
