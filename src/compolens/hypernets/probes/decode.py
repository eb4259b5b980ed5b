"""Can the true codes be read from the learned ones?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from compolens.core.data.codes import as_array, as_codes, module_names
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.hypernets import plots
from compolens.hypernets.probes.ridge import Decoder, summary


def decode_codes(
    learned_codes: Any,
    true_codes: Any,
    *,
    held_out: Any = None,
    names: Sequence[str] | None = None,
    seed: int = 0,
) -> "Decodability":
    """Fit a linear decoder on some combinations of modules, and score it on others.

    Args:
        learned_codes: `[task, ...]`, such as those of `read_codes`.
        true_codes: `[task, module]`.
        held_out: True for each task to score on. By default every combination is held out once,
            in up to 8 folds.
        names: The names of the modules. By default a DataFrame's columns, or numbers.
        seed: Fixes the folds and the shuffles.

    Examples:
        >>> result = cl.decode_codes(learned_codes, true_codes)
    """
    learned = np.atleast_1d(as_array(learned_codes, "learned_codes"))
    true = as_codes(true_codes, "true_codes", rows=len(learned))
    named = module_names(true_codes, names, true.shape[1])
    device = learned_codes.device if torch.is_tensor(learned_codes) else torch.device("cpu")
    decoder = Decoder(true, held_out, seed, device)
    r2 = decoder.r2(learned.reshape(len(true), -1))
    rows = [
        {"module": name} | summary(r2[:, [module]])
        for module, name in enumerate(named)
        if decoder.varies[module]
    ]
    constant = [name for name, varies in zip(named, decoder.varies, strict=True) if not varies]
    record = {"rows": rows, "overall": summary(r2), "constant": constant, "seen": int(decoder.seen)}
    settings = {"held_out": held_out is not None, "names": named, "seed": seed}
    return Decodability._build(record | {"settings": settings})


def caveats(record: dict[str, Any]) -> str:
    """Lines to add to an explanation, on what limits a decoder's score."""
    text = ""
    if constant := record["constant"]:
        text += f"\nThe modules {constant} are not scored: they do not vary in the held-out tasks."
    if seen := record["seen"]:
        text += f"\n{seen:,} held-out tasks have a combination that the decoder was fitted on."
    return text


class Decodability(TableResult):
    """What `decode_codes` found.

    `to_frame()` has a row for each `module`: the held-out `r2`, the median `shuffled_r2` and its
    95th percentile `shuffled_high` when combinations swap their codes, and the `p_value`.
    """

    @property
    def r2(self) -> float:
        """The mean over modules."""
        return self._record["overall"]["r2"]

    @property
    def shuffled_r2(self) -> float:
        """The same for shuffled codes."""
        return self._record["overall"]["shuffled_r2"]

    @property
    def p_value(self) -> float:
        """The permutation p-value of `r2`, from 99 shuffles."""
        return self._record["overall"]["p_value"]

    @property
    def explanation(self) -> str:
        """The score beside its control."""
        return (
            f"On held-out tasks, a linear decoder reaches R² = {self.r2:.2f}, and "
            f"{self.shuffled_r2:.2f} with shuffled codes (p = {self.p_value:.2f}). Decodable codes "
            "do not show that the learner generalizes." + caveats(self._record)
        )

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each module's R², beside the shuffles."""
        return plots.decodability(self.to_frame(), "module", None, ax)

    def __repr__(self) -> str:
        return f"Decodability(r2={self.r2:.3f}, shuffled_r2={self.shuffled_r2:.3f})"
