"""The mean value of each unit."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.core.runtime.processes import SINGLE_PROCESS, ProcessGroup
from compolens.units.calls import Call
from compolens.units.hooks import Taps, require_called
from compolens.units.taps import Values

Mean = Float[Tensor, "*position width"]

ONE_LENGTH = (
    "With by_position=True, all inputs need one length and no padding, and nothing can be "
    "generated. Open a block for each length, or leave by_position out."
)


class Means:
    """Each unit's mean over all tokens but padding, or at each position."""

    def __init__(self, taps: Taps, *, by_position: bool = False) -> None:
        self._taps, self._by_position = taps, by_position
        self._totals: dict[str, tuple[Tensor, Any]] = {}

    def add(self, name: str, values: Values, call: Call) -> None:
        """A `UnitEdit` that only reads."""
        x, real = values.detach().float(), call.real_in(values)
        if self._by_position and not real.all():
            raise ValueError(f"A batch is padded. {ONE_LENGTH}")
        x = x.where(real[..., None], 0)
        part, size = (x.sum(0), len(x)) if self._by_position else (x.sum((0, 1)), real.sum())
        total, count = self._totals.get(name, (torch.zeros_like(part), 0))
        if total.shape != part.shape:
            raise ValueError(f"The batches differ in length. {ONE_LENGTH}")
        self._totals[name] = total + part, count + size

    def result(self, processes: ProcessGroup = SINGLE_PROCESS) -> dict[str, Mean]:
        """The means over all that the processes have added."""
        with processes.fail_together():
            require_called(self._taps, self._totals)
        with torch.inference_mode(False):
            totals = ((name, *self._totals[name]) for name in self._taps)
            return {
                name: processes.sum(total.clone()) / processes.sum(total.new_zeros(()) + count)
                for name, total, count in totals
            }
