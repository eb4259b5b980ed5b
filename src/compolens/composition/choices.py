"""How a model chooses among the answers: by its tokens, by its classes, or by a fitted readout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxtyping import Float, Int
from torch import Tensor

from compolens.batch.answers import answered
from compolens.batch.batch import Batch
from compolens.core.data.examples import collated
from compolens.core.data.padding import last_real
from compolens.core.names import brief
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.run.scores import likelihoods

NO_ANSWER = -1
_FAR_LIKELIER = 3  # in log-odds
Scores = Float[Tensor, "example answer"]


@dataclass(frozen=True)
class Choice:
    """One model and its answers.

    Attributes:
        by: What gives the answers' scores. A `"readout"` is fitted on the last site.
        answers: Tokens or text, or the numbers of classes.
        by_token: Whether the model's output has a row for each token.
        predicts: Whether those are logits.
    """

    host: Host
    forward: Forward | None
    by: Literal["tokens", "classes", "readout"]
    answers: Sequence[Any]
    by_token: bool
    predicts: bool

    @classmethod
    def of(
        cls, host: Host, answers: list[Any], row: Any, forward: Forward | None, readout: bool | None
    ) -> "Choice":
        """Look at the model's output for one example. With `readout=None`, the answers decide."""
        output = Batch(host, collated([with_tensors(host, row)])).predict(forward)
        x = main_output(output)
        has_logits = "logits" in output if hasattr(output, "keys") else x.ndim < 4
        by_token = x.ndim == 3
        predicts = by_token and has_logits and (host.predicts_tokens or host.config is None)
        made = lambda by, own: cls(host, forward, by, own, by_token, predicts)  # noqa: E731
        if readout:
            return made("readout", answers)
        named = isinstance(answers[0], str)
        if has_logits and by_token and not predicts:
            raise ValueError(
                "This model gives a class for each token, so it is unknown where the answer is. "
                "Pass a forward= that gives [batch, class], and positions=."
            )
        own = answers if predicts or not named else _classes(host, answers, x.shape[-1], readout)
        if has_logits and own is not None:
            _require_outputs(own, x)
            if predicts and host.causal and not (forward or host.encoder_decoder):
                _require_spaces(host, row, own)
            return made("tokens" if predicts else "classes", own)
        if readout is None:
            return made("readout", answers)
        raise ValueError(
            f"This model has no output for the answers {brief(answers)}. Give the numbers of its "
            "classes, or leave out readout=False."
        )

    def batch(self, rows: Sequence[Any]) -> Batch:
        """Of these examples, with all the answers to choose from."""
        given = collated([with_tensors(self.host, row) for row in rows])
        if self.predicts:
            answers = list(self.answers) if self.by == "tokens" else [0]
            given |= {"correct": [answers] * len(rows), "incorrect": [answers[:1]] * len(rows)}
        batch = Batch(self.host, given)
        if self.by == "tokens":
            likelihoods.require_distinct(batch)
        return batch

    def prompts(self, batch: Batch) -> Batch:
        """What the model runs on, as far as it comes before the answer."""
        return batch.read(answered)[0] if self.predicts and not self.forward else batch

    def columns(self, batch: Batch) -> Int[Tensor, " batch"] | int | None:
        """Where a model with an output for each token is read, from the end; else `None`."""
        real = batch.output_real
        if self.predicts and (read := batch.read(answered)[1]).unplaced and self.by == "tokens":
            raise ValueError(read.unplaced)
        if self.predicts and not read.unplaced:
            return -1 if read.columns is None or real is None else read.columns - real.shape[1]
        if self.by_token and self.host.causal:
            return -1 if real is None else last_real(real) - real.shape[1]
        return None

    def has_long_answers(self, batch: Batch) -> bool:
        """Whether a pass appends tokens to the prompts."""
        return self.by == "tokens" and batch.read(answered)[1].tables is None

    def scores(self, batch: Batch) -> Scores:
        """Run the model. Under a readout, this is its own output."""
        if self.by == "tokens":
            return likelihoods.of_each(batch, self.forward)
        output = main_output(self.prompts(batch).predict(self.forward))
        return output if self.by == "readout" else output[:, list(self.answers)]


def chosen(scores: Scores) -> Int[Tensor, " example"]:
    """The best answer of each example, on the CPU. A tie is `NO_ANSWER`."""
    if (scores := scores.cpu()).isnan().any():
        raise FloatingPointError(
            "The model's output is NaN. Look for NaN in the data, or for overflow in float16."
        )
    best = scores.topk(2)
    return best.indices[:, 0].where(best.values[:, 0] > best.values[:, 1], NO_ANSWER)


def with_tensors(host: Host, row: dict[str, Any]) -> dict[str, Any]:
    """An example whose picture, if it has one, is the model's input for it."""
    key = next((key for key in ("images", "image") if key in row), None)
    if key is None or "pixel_values" in row:
        return row
    image: Any = row[key]
    if hasattr(image, "convert"):
        preprocess: Callable[[Any], Any] | None = getattr(host.model, "preprocess", None)
        if preprocess is None:
            raise TypeError(
                f"The column {key!r} holds pictures, but this model has no preprocess. Give "
                "tensors, as its image processor or transform makes them."
            )
        image = preprocess(image)
    return {name: x for name, x in row.items() if name != key} | {"images": image}


def _classes(host: Host, answers: list[str], count: int, readout: bool | None) -> list[int] | None:
    """The numbers of the classes that have these names, if the model has any of them."""
    labels = getattr(host.config, "id2label", None) or {}
    labels = dict(enumerate(getattr(host.module, "class_names", None) or ())) or labels
    numbers = {str(label).strip().casefold(): int(number) for number, label in labels.items()}
    numbers = {str(number): number for number in range(count)} | numbers
    found = [numbers.get(answer.strip().casefold()) for answer in answers]
    if None not in found:
        return found  # type: ignore[return-value]
    if count == len(answers) or (readout is None and any(n is not None for n in found)):
        known = brief(labels.values()) if labels else f"numbered from 0 to {count - 1}"
        raise ValueError(
            f"The answer {answers[found.index(None)]!r} is none of the model's classes, which are "
            f"{known}. Use those, or pass readout=True to fit a readout for these answers."
        )
    return None


def _require_spaces(host: Host, row: Any, answers: Sequence[Any]) -> None:
    """Refuse words without the space before them, which would be scored as parts of other words."""
    if not all(isinstance(answer, str) and answer[:1].isalnum() for answer in answers):
        return
    sides = {"correct": [f" {answer}" for answer in answers], "incorrect": list(answers)}
    if (
        likelihoods.log_odds(Batch(host, collated([with_tensors(host, row) | sides])), None)
        > _FAR_LIKELIER
    ):
        raise ValueError(
            f"The model finds the answers far likelier with a space before them. Write "
            f"{sides['correct'][0]!r} for {answers[0]!r}, or give token ids if you mean these."
        )


def _require_outputs(answers: Sequence[Any], output: Tensor) -> None:
    count = output.shape[-1] if output.ndim > 1 else 1
    if count == 1:
        raise ValueError(
            "The model gives one number for each example, but the test needs one for each answer. "
            "For a single logit z, pass a forward= that returns torch.stack([-z, z], -1)."
        )
    numbers = [answer for answer in answers if isinstance(answer, int)]
    if odd := [number for number in numbers if not 0 <= number < count]:
        raise ValueError(
            f"The answer {odd[0]} is none of the model's {count:,} outputs, which count from 0. "
            "Give a language model's answers as text, or pass readout=True."
        )
    if len(set(answers)) < len(answers):
        raise ValueError("Two answers differ only in letter case or spaces. Merge them.")
