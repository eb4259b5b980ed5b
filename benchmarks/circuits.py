"""Prompts for two published circuits in GPT-2, and the heads that their papers name."""

import os
import random
from pathlib import Path

import pandas

# Wang et al. (2022), arXiv 2211.00593
NEGATIVE_MOVERS = {(10, 7), (11, 10)}
IOI_HEADS = NEGATIVE_MOVERS | {
    *[(2, 2), (4, 11), (0, 1), (0, 10), (3, 0), (5, 5), (5, 8), (5, 9), (6, 9), (7, 3), (7, 9)],
    *[(8, 6), (8, 10), (9, 6), (9, 9), (10, 0), (9, 0), (9, 7), (10, 1), (10, 2), (10, 6)],
    *[(10, 10), (11, 2), (11, 9)],
}
# Hanna, Liu and Variengien (2023), arXiv 2305.00586: the heads that read the first year
GREATER_THAN_HEADS = {(5, 1), (5, 5), (6, 1), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)}

NAMES = """John Mary Tom Anna James Sarah Paul Kate David Alice Mark Laura Peter Emma Michael Julia
Daniel Rose Robert Lisa Martin Amy George Jane"""
TEMPLATES = [
    "When {} and {} went to the {}, {} gave a {} to",
    "After {} and {} arrived at the {}, {} handed a {} to",
    "While {} and {} were at the {}, {} passed a {} to",
]
EVENTS = ["war", "siege", "reign", "voyage", "feud", "strike", "dynasty", "journey"]


def ioi(count, seed):
    """The counterfactual has three new names."""
    rng, rows = random.Random(seed), []
    for index in range(count):
        receiver, giver, a, b, c = rng.sample(NAMES.split(), 5)
        pair = (receiver, giver) if index % 2 else (giver, receiver)
        place = rng.choice(["store", "park", "school", "office"])
        thing, template = rng.choice(["book", "drink", "ring", "key"]), rng.choice(TEMPLATES)
        prompts = (
            template.format(*pair, place, giver, thing),
            template.format(a, b, place, c, thing),
        )
        rows.append((*prompts, f" {receiver}", f" {giver}"))
    return batches(rows)


def greater_than(count, seed, tokenizer, events=EVENTS, verbs=("lasted",)):
    """The counterfactual's first year ends in 01. Only years of two tokens are used."""
    years = [y for y in range(1100, 1800) if 1 < y % 100 < 99]
    two = {y for y in range(1100, 1800) if tokenizer.tokenize(f" {y}")[1:] == [f"{y % 100:02}"]}
    years = [year for year in years if {year, year - year % 100 + 1} <= two]
    rng, rows = random.Random(seed), []
    for year in rng.choices(years, k=count):
        start = rng.choice([f"The {event} {verb}" for verb in verbs for event in events])
        text = f"{start} from the year {{}} to the year {year // 100}"
        rows.append(
            (text.format(year), text.format(year - year % 100 + 1), *later_and_earlier(year))
        )
    return batches(rows)


def from_files(start, count):
    """Michael Hanna's prompts from EAP-IG, if COMPOLENS_TEST_DATA holds them."""
    folder = Path(os.environ.get("COMPOLENS_TEST_DATA", "")) / "circuits"
    if not folder.is_dir():
        return {}
    names, years = (
        pandas.read_csv(folder / f"{name}.csv.gz")[start : start + count]
        for name in ("ioi", "greater_than")
    )
    rows = []
    for row in names.itertuples():
        pairs = zip(row.clean.split(), row.corrupted_hard.split(), strict=True)
        giver, receiver = next(pair for pair in pairs if pair[0] != pair[1])
        rows.append((row.clean, row.corrupted, f" {receiver}", f" {giver}"))
    dated = [
        (row.clean, row.corrupted, *later_and_earlier(row.label)) for row in years.itertuples()
    ]
    return {"IOI": batches(rows), "greater-than": batches(dated)}


def later_and_earlier(year):
    endings = [f"{n:02}" for n in range(100)]
    return endings[year % 100 + 1 :], endings[: year % 100 + 1]


def batches(rows, size=32):
    keys = ("text", "counterfactual", "correct", "incorrect")
    parts = (rows[start : start + size] for start in range(0, len(rows), size))
    return [dict(zip(keys, map(list, zip(*part, strict=True)), strict=True)) for part in parts]
