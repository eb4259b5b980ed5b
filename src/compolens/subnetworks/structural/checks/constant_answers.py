"""Telling answers from subroutines.

"Singular" and "plural" are two answers of one task. A mask that only biases the output breaks one
and spares the other, which would pass for modularity. Such a test set is recognized by a control
that needs no knowledge of the loss or the labels: the model is made to give the same output for
every input, namely its mean output on that set. If the score does not read that output, the
answers in the batches are compared instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.answers import has_answers
from compolens.batch.batch import Batch
from compolens.core.data.batches import is_text
from compolens.core.data.padding import last_real
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.hooks import watching_calls, with_first_tensor
from compolens.run.ready import about
from compolens.run.scorer import Scorer
from compolens.run.shortcuts.logits import whole_vocabulary, without_logits
from compolens.stats.verdicts import Baseline
from compolens.units.calls import arguments_as_batch, real_or_all

Output = Float[Tensor, "batch ..."]
Constant = Float[Tensor, "*answer"]

_CONSTANT = (
    "The test for {} can be passed with a constant answer: {}. A mask would only need to bias the "
    "output. Each subroutine's data must hold several answers."
)


class AnswerCheck(NamedTuple):
    """What constant outputs show.

    Attributes:
        obstacle: Why there can be no verdict, if a constant passes a test.
        caveat: What the reader should know beside the verdict.
    """

    obstacle: str | None = None
    caveat: str | None = None


def check_answers(host: Host, scorer: Scorer, baselines: Mapping[str, Baseline]) -> AnswerCheck:
    """Score every test set with the model's output held at its mean on each."""
    at_answers = all(has_answers(batch) for own in scorer.batches.values() for batch in own)

    def scores_with(constant: Constant) -> dict[str, np.ndarray]:
        # One vector replaces the logits at every position, and our scores read nothing else.
        replaced = constant.ndim == 1 and about(scorer.score) and at_answers
        with without_logits(host)() if replaced else nullcontext():
            return scorer(_changing_output(host, partial(_held_at, constant)))

    def passes(test: str, scores: dict[str, np.ndarray]) -> bool:
        baseline = baselines[test]
        return baseline.intact.value - scores[test].mean() <= baseline.threshold.value

    tried = [
        (test, constant, scores_with(constant))
        for test in baselines
        for constant in _mean_outputs(host, scorer, test)
    ]
    reads_output = bool(tried)
    for test, constant, scores in tried:
        if not passes(test, scores):
            continue
        fails = any(not passes(test, other) for _, _, other in tried)
        if fails or not all(passes(test, scores_with(c)) for c in (-constant, 1 - constant)):
            score = scores[test].mean()
            return AnswerCheck(
                _CONSTANT.format(test, f"the same output for every input scores {score:.2f}")
            )
        reads_output = False  # since no constant fails
    if not reads_output:
        return _compare_answers(scorer)
    return AnswerCheck()


def _compare_answers(scorer: Scorer) -> AnswerCheck:
    """Look for a test set with one answer. Answers are a batch's words and tensors of one axis."""
    for test, batches in scorer.batches.items():
        columns = defaultdict(set)
        for batch in batches:
            parts = batch.values() if isinstance(batch, Mapping) else batch
            for index, part in enumerate(
                parts if isinstance(batch, Mapping | list | tuple) else ()
            ):
                if isinstance(part, Tensor) and part.ndim == 1:
                    columns[index].update(part.tolist())
                elif is_text(part) and all(len(text.split()) == 1 for text in part):
                    columns[index].update(part)
        shares = scorer.processes.gather(dict(columns))
        if all(shares) and all(len(set().union(*(s[i] for s in shares))) == 1 for i in shares[0]):
            return AnswerCheck(_CONSTANT.format(test, "all its examples have the same one"))
    return AnswerCheck(
        caveat="The score does not read the model's output, so it is not checked whether a "
        "constant answer passes a test. Make sure that each subroutine's data has several answers."
    )


def _mean_outputs(host: Host, scorer: Scorer, test: str) -> list[Constant]:
    """The mean output on one test set.

    For sequences there are two: over all tokens, and at each position. Where the lengths differ,
    the second is the mean at the last token.
    """
    totals: dict[tuple[str, torch.Size], Any] = {}

    def add(output: Output, real: Tensor | None) -> Output:
        parts = {"rows": output}
        if output.ndim == 3:
            real = real_or_all(real, output.shape[:2]).to(output.device)
            rows = torch.arange(len(output), device=output.device)
            parts = {"tokens": output[real], "last": output[rows, last_real(real)]}
            parts |= {"rows": output} if real.all() else {}
        for name, part in parts.items():
            total, count = totals.get(key := (name, part.shape[1:]), (0, 0))
            totals[key] = total + part.sum(0, dtype=torch.float32), count + len(part)
        return output

    with whole_vocabulary():
        scorer(_changing_output(host, add), only=test)
    shares = scorer.processes.gather(totals)
    means, counts = {}, {}
    for key in sorted({key for share in shares for key in share}):
        sums, sizes = zip(*(share[key] for share in shares if key in share), strict=True)
        means[key[0]], counts[key[0]] = torch.stack(sums).sum(0) / sum(sizes), sum(sizes)
    if "last" in means:
        means.pop("last" if counts.get("rows") == counts["last"] else "rows", None)
    # A model that gave logits for one position only has the same mean twice.
    return [m for key, m in means.items() if key != "rows" or "tokens" not in means or len(m) > 1]


def _held_at(constant: Constant, output: Output, _: Any) -> Output:
    if output.shape[max(output.ndim - constant.ndim, 1) :] != constant.shape:
        return output
    return constant.to(output).expand_as(output).clone()


@contextmanager
def _changing_output(host: Host, change: Callable[[Output, Any], Output]) -> Iterator[None]:
    """Replace the model's output by `change(output, which of its positions are not padding)`."""
    batch: dict[str, Any] = {}

    def before(args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal batch
        batch = arguments_as_batch(host.module, args, kwargs)

    def changed(output: Any) -> Any:
        if not (isinstance(output, Tensor) and output.ndim and output.is_floating_point()):
            return output
        return change(output, Batch(host, batch).output_real)

    def after(output: Any) -> Any:
        return with_first_tensor(output, changed, preferring="logits")

    with host.changeable(), watching_calls(host.module, before, after):
        yield
