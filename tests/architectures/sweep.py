"""Check every architecture, and write the table in docs/architectures.md.

Run `make architectures`. With names, as in `python -m architectures.sweep gpt2 t5`, it checks only
those and writes nothing.
"""

import multiprocessing
import sys
import warnings
from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import transformers
from tqdm import tqdm

from architectures import cells, tiny

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
MARK = "<!-- make architectures writes the rest of this page. -->"
FAULTS = ("wrong", "crashed")
TITLES = {
    ("causal", False): "Causal models in transformers",
    ("seq2seq", False): "Encoder-decoders in transformers",
    ("causal", True): "Causal models on the bridge",
    ("seq2seq", True): "Encoder-decoders on the bridge",
    ("masked", False): "Masked language models",
    ("classifier", False): "Text classifiers",
    ("images", False): "Vision-language models",
    ("timm", False): "timm",
}


def subjects():
    for family, kinds in (("causal", tiny.CAUSAL), ("seq2seq", tiny.SEQ2SEQ)):
        for kind in sorted(kinds):
            yield kind, family, False
            if tiny.has_bridge(kind, seq2seq=family == "seq2seq"):
                yield kind, family, True
    further = {"masked": tiny.MASKED, "classifier": tiny.CLASSIFIERS, "images": tiny.WITH_IMAGES}
    yield from ((kind, family, False) for family in further for kind in sorted(further[family]))
    yield from ((kind, "timm", False) for kind in tiny.TIMM)


def row(key):
    """Each cell's outcome and message, or None if the model does not run without compolens."""
    subject = cells.Subject(*key)
    try:
        with warnings.catch_warnings(action="ignore"):
            subject.require_runs()
    except Exception as error:
        print(f"{key} does not run: {error!r:.150}", file=sys.stderr)
        return key, None
    return key, {cell: cells.outcome(cell, subject) for cell in cells.cells_of(key[1])}


def page(rows):
    counts = Counter(outcome for r in rows.values() if r for outcome, _ in r.values())
    libraries = ", ".join(f"{n} {version(n)}" for n in ("transformers", "transformer-lens", "timm"))
    yield (
        f"With {libraries}, {sum(map(bool, rows.values()))} pairs of a model and a host were "
        f"checked: {counts['right']:,} checks were right, {counts['refused']} refused and "
        f"{sum(counts[fault] for fault in FAULTS)} wrong, and {counts['no oracle']} did not apply."
    )
    for group, title in TITLES.items():
        alike = defaultdict(list)
        for (kind, *place), found in rows.items():
            if tuple(place) == group:
                alike[found and tuple(outcome for outcome, _ in found.values())].append(kind)
        unbuilt = alike.pop(None, [])
        columns = ("Models", *cells.cells_of(group[0]))
        table = [columns, ("---",) * len(columns)]
        for outcomes in sorted(alike, key=lambda o: (o.count("refused"), -o.count("right"), o)):
            table.append(
                (", ".join(alike[outcomes]), *(o.replace("no oracle", "n/a") for o in outcomes))
            )
        yield f"### {title}"
        yield "\n".join(f"| {' | '.join(line)} |" for line in table)
        if unbuilt:
            yield f"Not checked, as the tiny model fails by itself: {', '.join(unbuilt)}."


def main(kinds):
    transformers.logging.set_verbosity_error()
    keys = [key for key in subjects() if not kinds or key[0] in kinds]
    with multiprocessing.Pool(min(4, multiprocessing.cpu_count())) as pool:
        rows = dict(tqdm(pool.imap(row, keys), total=len(keys), disable=None))
    faults = 0
    for key, found in rows.items():
        for cell, (outcome, message) in (found or {}).items():
            faults += outcome in FAULTS
            if message:
                print(outcome, *key, cell, message[:300], sep="\t")
    if not kinds:
        start = PAGE.read_text().partition(MARK)[0]
        PAGE.write_text(start + "\n\n".join([MARK, *page(rows)]) + "\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
