"""Resuming a killed run: every training loop keeps its state in a `Checkpoint`."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from compolens.core import names
from compolens.core.checks import warn
from compolens.core.results import saved


class Checkpoint:
    """A folder that belongs to one run.

    Args:
        folder: Where it is.
        kind: Which loop it is for.
        run: The settings, and the model's `run_identity`.
        losses: The loss in a few fixed states of the model. A loss function cannot be compared
            by its code, so it is compared by these values.
    """

    def __init__(
        self, folder: saved.PathLike, kind: str, run: Mapping[str, Any], losses: Sequence[float]
    ) -> None:
        self._folder, self._kind = Path(folder).expanduser(), kind
        self._run, self._losses = json.loads(saved.to_json([run, losses]))

    def load(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        """What this run has saved, if anything. Refuses a folder that it could not save in."""
        saved.require_replaceable(self._folder, self._kind)
        saved.require_writable(self._folder)
        if not saved.exists(self._folder):
            return None
        record, tensors = saved.load(self._folder, self._kind)
        run = record["run"]
        if changed := [key for key, value in self._run.items() if run.get(key, value) != value]:
            # `start` is one hash of the first weights, the data and the settings.
            named = [key for key in changed if key != "start"]
            raise self.mismatch(names.brief(named, 10) if named else "the data or the model")
        if not _close(record["losses"], self._losses):
            raise self.mismatch("the loss, the data or the model")
        if record.get("incomplete"):
            warn(
                f"The checkpoint in {self._folder} is from an early version, which did not record "
                "open interventions or all of the model. It is resumed, so make sure that those "
                "are as they were."
            )
        return record, tensors

    def save(self, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Replace the checkpoint in one step."""
        content = {**record, "run": self._run, "losses": self._losses}
        saved.save(self._folder, self._kind, content, tensors)

    def mismatch(self, what: str) -> ValueError:
        """The error for a checkpoint that another run wrote."""
        return ValueError(
            f"The checkpoint in {self._folder} is from another run: it differs in {what}. "
            "Repeat the original call to resume it. For other settings, choose another folder."
        )


def optimizer_tensors(
    optimizer: torch.optim.Optimizer, learned: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The learned tensors and their optimizer's state, to be saved."""
    return {
        f"{index}/{part}": values
        for index, tensor in enumerate(learned)
        for part, values in {"now": tensor, **optimizer.state.get(tensor, {})}.items()
    }


def restore(
    tensors: dict[str, Tensor], optimizer: torch.optim.Optimizer, learned: Sequence[Tensor]
) -> None:
    """The inverse of `optimizer_tensors`."""
    for key, values in tensors.items():
        index, part = key.split("/")
        tensor = learned[int(index)]
        if part == "now":
            tensor.detach().copy_(values)
        else:
            optimizer.state[tensor][part] = values.to(tensor.device, copy=True)


def _close(first: list[float | None], second: list[float | None]) -> bool:
    """Equal up to rounding. `None` stands for a loss that is not finite."""
    noise = 1e-4 * max((abs(loss) for loss in second if loss is not None), default=0)
    return all(
        a is b if a is None or b is None else math.isclose(a, b, rel_tol=1e-3, abs_tol=noise)
        for a, b in zip(first, second, strict=False)
    )
