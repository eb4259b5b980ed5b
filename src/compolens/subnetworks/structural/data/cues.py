"""Where a test on ranked units looks by default: where the cues of a prompt have met.

The neurons at a cue word only stand for that word. Patching them changes the answer as changing
the word would, so any two sets of cue words would pass for two modules.
"""

import itertools
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from compolens.batch.answers import answered, has_answers
from compolens.batch.batch import Batch
from compolens.batch.twins import has_counterfactual, twin_of
from compolens.hosts.adapters.base import Host
from compolens.run.shortcuts.logits import picked
from compolens.subnetworks.selection.patching import select_units


def default_place(
    host: Host, sets: Iterable[Iterable[Any]], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The settings that follow from the model and the data, unless `positions` is given.

    A causal language model answers at a prompt's last token. Heads bring the cues there.
    """
    if (
        given.get("positions") is not None
        or not (host.causal and host.predicts_tokens)
        or host.encoder_decoder
    ):
        return {}
    batches = list(itertools.chain(*sets))
    if not all(has_answers(batch) and Batch(host, batch).holds_tokens for batch in batches):
        return {}
    place: dict[str, Any] = {"positions": -1}
    with suppress(ValueError):  # of a model or a selection without heads
        select_units(host, given.get("weights"), "head")
        place["granularity"] = ["head", "neuron"]
    return place


def cue_comes_last(
    host: Host, train: Mapping[str, Iterable[Any]], test: Mapping[str, Iterable[Any]]
) -> str | None:
    """Why the last token cannot tell a module from a word, if it cannot.

    It can if the cues there are new words, as the units must then stand for what those share.
    """
    for name, batches in test.items():
        with suppress(TypeError):  # of text that only the user's loss can tokenize
            if not any(cues := _last_cues(host, batches)):
                continue
            seen = set(_last_cues(host, train[name])) - {None}
            if 2 * sum(cue in seen for cue in cues) > len(cues):
                return (
                    f"Most prompts of {name} end in the word that their counterfactual changes, so "
                    "units there may only stand for that word. Add words after the cue, or test "
                    "on other cue words than those of the training set."
                )
    return None


def _last_cues(host: Host, batches: Iterable[Any]) -> list[tuple[int, int] | None]:
    """The last tokens of each prompt and its twin, where they differ."""
    cues: list[tuple[int, int] | None] = []
    for batch in filter(has_counterfactual, batches):
        read, lasts = Batch(host, batch), []
        for prompts, answers in (own.read(answered) for own in (read, read.read(twin_of))):
            assert answers.columns is not None
            lasts.append(
                picked(prompts.tokens["input_ids"], answers.columns[:, None])[:, 0].tolist()
            )
        cues += [None if a == b else (min(a, b), max(a, b)) for a, b in zip(*lasts, strict=True)]
    return cues
