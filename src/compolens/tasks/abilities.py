"""Small abilities of pretrained language models, as prompts with counterfactuals.

Each counterfactual has as many tokens as its prompt, and calls for the incorrect answer. IOI is
from Wang et al. (2022), greater-than from Hanna et al. (2023), and induction from Olsson et al.
(2022).
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

from compolens.core.runtime.seeds import derive
from compolens.tasks import copulas

Encode = Callable[[str], Sequence[int]]
# The two prompts, the two answers, and what a test must not share with the search.
Draw = tuple[str, str, str, str, str]

# fmt: off
_MEN = (
    "John", "Tom", "James", "Paul", "Mark", "David", "Peter", "Michael", "George", "Robert",
    "Daniel", "Steve", "Jack", "Henry", "Kevin",
)
_WOMEN = (
    "Mary", "Anna", "Sarah", "Emma", "Kate", "Lisa", "Laura", "Alice", "Jane", "Susan", "Emily",
    "Julia", "Amy", "Helen", "Rachel",
)
_THINGS = (
    "book", "ring", "key", "ball", "drink", "letter", "gift", "map", "coat", "lamp", "stone",
    "apple", "chair", "horse", "window", "bread", "cloud", "table", "river", "knife", "paper",
    "glass", "train", "shoe", "clock", "garden", "wheel", "candle", "bottle", "basket",
)
_PLACES = ("store", "park", "school", "office", "beach", "station", "market", "house")
_EVENTS = (
    "war", "reign", "siege", "voyage", "dispute", "decline", "project", "dynasty", "conflict",
    "alliance",
)
_DID = ("said", "thought", "knew", "felt", "hoped", "claimed", "feared", "noticed")
_REFLEXIVE = (
    "hurt", "blamed", "introduced", "defended", "injured", "embarrassed", "taught", "disguised",
)
_CAPITALS = {
    "France": "Paris", "Germany": "Berlin", "Italy": "Rome", "Spain": "Madrid", "Russia": "Moscow",
    "Japan": "Tokyo", "China": "Beijing", "Egypt": "Cairo", "Greece": "Athens", "Poland": "Warsaw",
    "Austria": "Vienna", "Ireland": "Dublin", "England": "London", "Sweden": "Stockholm",
    "Norway": "Oslo", "Denmark": "Copenhagen", "Finland": "Helsinki", "Hungary": "Budapest",
    "Portugal": "Lisbon", "Belgium": "Brussels", "Iran": "Tehran", "Iraq": "Baghdad",
    "Syria": "Damascus", "Cuba": "Havana", "Thailand": "Bangkok", "Lebanon": "Beirut",
    "Afghanistan": "Kabul", "Ukraine": "Kiev", "Indonesia": "Jakarta", "Scotland": "Edinburgh",
}
# fmt: on


def examples(ability: str, count: int, seed: int, encode: Encode) -> list[dict[str, Any]]:
    """Up to `count` distinct prompts. Each has the `group` by which to split them."""
    if ability in copulas.SUBROUTINES:
        rows = copulas.examples(ability, count // 40 + 1, seed, lambda text: len(encode(text)))
        kept = ("text", "counterfactual", "correct", "incorrect")
        return [{key: row[key] for key in kept} | {"group": row["noun"]} for row in rows]
    rng, found = random.Random(derive(seed, "abilities", ability)), {}
    for _ in range(50 * count):
        text, other, correct, incorrect, group = _DRAWS[ability](rng)
        ids = list(encode(text))
        # "17" and "32" must be the tokens of "1732", and a name must be as long as its twin.
        if len(ids) == len(encode(other)) and all(
            list(encode(text + answer)) == [*ids, *encode(answer)]
            for answer in (correct, incorrect)
        ):
            row = {"text": text, "counterfactual": other, "group": group}
            found[text] = row | {"correct": correct, "incorrect": incorrect}
        if len(found) == count:
            break
    return list(found.values())


def _reflexive(rng: random.Random) -> Draw:
    noun, verb, place = rng.choice(copulas.NOUNS), rng.choice(_REFLEXIVE), rng.choice(_PLACES)
    forms = [(noun, " herself" if noun in ("girl", "nurse") else " himself")]
    forms.append((copulas.plural_of(noun), " themselves"))
    (own, correct), (other, incorrect) = rng.sample(forms, 2)
    prompts = (f"At the {place}, the {subject} {verb}" for subject in (own, other))
    return next(prompts), next(prompts), correct, incorrect, noun


def _gender(rng: random.Random) -> Draw:
    index, verb, place = rng.randrange(len(_MEN)), rng.choice(_DID), rng.choice(_PLACES)
    (own, correct), (other, incorrect) = rng.sample(
        [(_MEN[index], " he"), (_WOMEN[index], " she")], 2
    )
    prompts = (f"At the {place}, {name} {verb} that" for name in (own, other))
    return next(prompts), next(prompts), correct, incorrect, _MEN[index]


def _ioi(rng: random.Random) -> Draw:
    names, thing = rng.sample(_MEN + _WOMEN, 2), rng.choice(_THINGS[:10])
    start = f"When {names[0]} and {names[1]} went to the {rng.choice(_PLACES)},"
    receiver, giver = rng.sample(names, 2)
    prompts = (f"{start} {name} gave a {thing} to" for name in (giver, receiver))
    return next(prompts), next(prompts), f" {receiver}", f" {giver}", " ".join(sorted(names))


def _greater_than(rng: random.Random) -> Draw:
    """The answer is a few years after the start. Either start is used, so no fixed year wins."""
    century, late = rng.randrange(11, 18), rng.randrange(50, 90)
    starts, event = rng.sample([late, late - 40], 2), rng.choice(_EVENTS)
    prompts = (f"The {event} lasted from {century}{year} to {century}" for year in starts)
    after = rng.randrange(2, 9)
    return next(prompts), next(prompts), str(starts[0] + after), str(starts[1] + after), str(late)


def _induction(rng: random.Random) -> Draw:
    first, cue, answer, other, *rest = rng.sample(_THINGS, 6)
    prompts = (" ".join(["Words:", first, cue, w, *rest, first, cue]) for w in (answer, other))
    return next(prompts), next(prompts), f" {answer}", f" {other}", answer


def _capital(rng: random.Random) -> Draw:
    # Countries come in fixed pairs: a prompt's twin must stay on its side of a split.
    pair = rng.randrange(len(_CAPITALS) // 2)
    own, other = rng.sample(list(_CAPITALS)[2 * pair : 2 * pair + 2], 2)
    start = rng.choice(["The", "Today the", "We know that the", "As you know, the", "I think the"])
    end = rng.choice(["is", "is the city of"])
    prompts = (f"{start} capital of {country} {end}" for country in (own, other))
    return next(prompts), next(prompts), f" {_CAPITALS[own]}", f" {_CAPITALS[other]}", own


_DRAWS = {
    "reflexive": _reflexive,
    "gender": _gender,
    "IOI": _ioi,
    "greater-than": _greater_than,
    "induction": _induction,
    "capital": _capital,
}
ABILITIES = ("tense", "number", *_DRAWS)
