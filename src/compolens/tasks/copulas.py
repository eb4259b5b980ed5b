"""Choosing among is, are, was and were, which takes both the tense and the subject's number."""

import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any

from compolens.core.runtime.seeds import derive

SUBROUTINES = ("tense", "number")
VERBS = {
    (False, False): " is",
    (False, True): " are",
    (True, False): " was",
    (True, True): " were",
}  # by whether the sentence is past, and whether its subject is plural
TEMPLATES = {
    "preposition": "{time}, the {noun} {preposition} the {place}",
    "adjective": "{time}, the {adjective} {noun}",
}

# fmt: off
# No plural nouns, as in "these days": those would mix number into tense.
_PRESENT = ("Right now", "For now", "At present")
_PAST = ("Back then", "Long ago", "Last year")
NOUNS = (
    "actor", "agent", "artist", "author", "boy", "captain", "coach", "customer", "dancer",
    "designer", "director", "doctor", "driver", "editor", "engineer", "farmer", "girl", "guard",
    "guest", "judge", "king", "lawyer", "leader", "manager", "minister", "musician", "neighbor",
    "nurse", "officer", "owner", "parent", "pilot", "player", "poet", "priest", "reporter",
    "sailor", "scientist", "senator", "singer", "soldier", "student", "surgeon", "teacher",
    "tourist", "visitor", "waiter", "worker", "writer", "banker",
)
MORE_NOUNS = (
    "analyst", "architect", "athlete", "attorney", "baker", "boxer", "brother", "builder", "buyer",
    "candidate", "chef", "citizen", "clerk", "client", "colleague", "commander", "cook", "cousin",
    "critic", "daughter", "dealer", "detective", "employee", "expert", "father", "fighter",
    "founder", "friend", "governor", "hunter", "inspector", "investor", "journalist", "knight",
    "miner", "monk", "mother", "painter", "partner", "passenger", "patient", "photographer",
    "president", "prisoner", "producer", "professor", "runner", "servant", "sister", "trainer",
)
_FILLERS = {
    "preposition": ("near", "behind", "at", "by"),
    "place": ("lake", "station", "bridge", "market", "river", "church", "school", "gate"),
    "adjective": ("young", "tall", "quiet", "famous", "local", "busy", "happy", "clever"),
}
# fmt: on


def examples(
    subroutine: str,
    per_noun: int,
    seed: int,
    count_tokens: Callable[[str], int],
    *,
    for_last_token: bool = False,
) -> list[dict[str, Any]]:
    """Prompts whose counterfactual and incorrect verb have the other tense, or the other number.

    Each also has its `noun` and `template`, and whether it is `past` and `plural`. Only prompts
    whose four forms have equally many tokens are drawn, so that any tokenizer can be patched.
    `for_last_token` suits a test there: no prompt ends in its noun, and there are twice the nouns.
    """
    rng = random.Random(derive(seed, "copulas", subroutine))
    kinds = list(itertools.product(TEMPLATES, VERBS))
    rows = []
    for noun in _usable_nouns(NOUNS + MORE_NOUNS if for_last_token else NOUNS, count_tokens):
        rng.shuffle(kinds)
        for template, (past, plural) in itertools.islice(itertools.cycle(kinds), per_noun):
            wording = TEMPLATES[template]
            wording += " over there" * (for_last_token and wording.endswith("{noun}"))
            forms = _forms(wording, noun, rng, count_tokens)
            other = (not past, plural) if subroutine == "tense" else (past, not plural)
            rows.append(
                {"text": forms[past, plural], "counterfactual": forms[other]}
                | {"correct": VERBS[past, plural], "incorrect": VERBS[other]}
                | {"noun": noun, "template": template, "past": past, "plural": plural}
            )
    return rows


def table(nouns: int, seed: int) -> list[dict[str, Any]]:
    """Each noun in both tenses and numbers, with other words around it each time."""
    rng, rows = random.Random(derive(seed, "copulas", "table")), []
    for noun, (past, plural) in itertools.product(rng.sample(NOUNS + MORE_NOUNS, nouns), VERBS):
        words = {slot: rng.choice(own) for slot, own in _FILLERS.items()}
        words |= {"time": rng.choice(_PAST if past else _PRESENT)}
        text = TEMPLATES["preposition"].format(noun=plural_of(noun) if plural else noun, **words)
        levels = {"tense": ("present", "past")[past], "number": ("singular", "plural")[plural]}
        rows.append({"text": text, "answer": VERBS[past, plural], "noun": noun} | levels)
    return rows


def plural_of(noun: str) -> str:
    """Of one of the task's nouns."""
    return noun + ("es" if noun.endswith("ch") else "s")


def _usable_nouns(known: Sequence[str], count_tokens: Callable[[str], int]) -> Sequence[str]:
    nouns = [n for n in known if count_tokens(f"the {n}") == count_tokens(f"the {plural_of(n)}")]
    if len(nouns) < len(known) // 5:
        raise ValueError(
            f"This model's tokenizer gives only {len(nouns)} of the task's nouns as many tokens as "
            "their plurals, which patching needs. Use a model with a larger English vocabulary."
        )
    return nouns


def _forms(
    template: str, noun: str, rng: random.Random, count_tokens: Callable[[str], int]
) -> dict[tuple[bool, bool], str]:
    """One sentence in both tenses and both numbers."""
    fillers = {slot: rng.choice(words) for slot, words in _FILLERS.items()}
    for times in rng.sample(pairs := list(itertools.product(_PRESENT, _PAST)), len(pairs)):
        forms = {
            (past, plural): template.format(
                time=times[past], noun=plural_of(noun) if plural else noun, **fillers
            )
            for past, plural in VERBS
        }
        if len(set(map(count_tokens, forms.values()))) == 1:
            return forms
    raise ValueError(
        f"This model's tokenizer gives none of {_PRESENT} as many tokens as one of {_PAST}, which "
        "patching needs. Use a model with a larger English vocabulary."
    )
