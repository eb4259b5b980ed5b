"""The tokens of an answer, which are those that it has in its place in the prompt."""

import operator
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

Answer = tuple[int, ...]

TAIL = 4  # tokens of a prompt that can decide how its answer is spelled


class Ending(NamedTuple):
    """How one prompt ends.

    Attributes:
        tail: Its last tokens, but never its first.
        space: Whether its text ends in white space, which some tokenizers drop.
    """

    tail: list[int]
    space: bool


class Spelled(NamedTuple):
    """One row's answers. They all start where the last `taken` tokens of its prompt do."""

    answers: dict[str | int, Answer]
    taken: int = 0


class Speller:
    """Spells the answers of one batch."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._known = tokenizer, dict[str, Answer]()

    def alone(self, text: str) -> Answer:
        """At the start of a text."""
        if text not in self._known:
            self._known[text] = tuple(self._tokenizer(text, add_special_tokens=False)["input_ids"])
        return self._known[text]

    def after(self, ending: Ending, answers: Sequence[str | int], *, listed: bool) -> Spelled:
        """As the tokenizer spells the prompt and each answer together.

        An answer may take in the prompt's last tokens, as `"are"` does the space that ends it.
        But if only some `listed` answers would, as among all years, the prompt stays whole.
        """
        context = self._tokenizer.decode(ending.tail, clean_up_tokenization_spaces=False)
        context += " " * (ending.space and not context[-1:].isspace())
        joined = {answer: self._joined(ending.tail, context, answer) for answer in answers}
        taken = max(count for count, _ in joined.values())
        if (
            listed
            and taken
            and not context[-1].isspace()
            and not all(n for n, _ in joined.values())
        ):
            return Spelled({a: self._apart(a) if n else own for a, (n, own) in joined.items()})
        shared = ending.tail[len(ending.tail) - taken :]
        return Spelled({a: (*shared[: taken - n], *own) for a, (n, own) in joined.items()}, taken)

    def _joined(self, tail: list[int], context: str, answer: str | int) -> tuple[int, Answer]:
        """How many of the prompt's tokens it takes in, and its own."""
        if not isinstance(answer, str):
            return 0, (answer,)
        if not context or (answer[:1] == " " and not context[-1].isspace()):
            return 0, self._apart(answer)
        before, both = self.alone(context), self.alone(context + answer)
        kept = sum(takewhile(bool, map(operator.eq, before, both)))
        taken, own = len(before) - kept, both[kept:]
        fits = list(before[kept:]) == tail[max(len(tail) - taken, 0) :]
        # A tokenizer of whole words knows the answer, but not the two run together.
        if not (fits and own) or self._tokenizer.unk_token_id in own:
            return 0, self._apart(answer)
        return taken, own

    def _apart(self, answer: Any) -> Answer:
        """After other text, but in tokens of its own. At a text's start it might gain a space."""
        anchor = "a" if answer[:1] == " " else "\n"
        before, both = self.alone(anchor), self.alone(anchor + answer)
        own = both[len(before) :] if both[: len(before)] == before else self.alone(answer)
        if not own:
            raise ValueError(f"The answer {answer!r} has no tokens.")
        return own
