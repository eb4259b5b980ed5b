"""The finished passes of a test on ranked units, from which a killed one resumes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from compolens.core.data.batches import digest
from compolens.core.results.checkpoints import Checkpoint

_SECONDS = 30.0  # between two saves, at least
_SHARE = 0.05  # of the time that saving may take


class Progress:
    """Remembers what each batch gave. Without a checkpoint it remembers nothing."""

    def __init__(self, checkpoint: Checkpoint | None = None) -> None:
        self._checkpoint, self._calls = checkpoint, itertools.count()
        self._done = found[1] if checkpoint and (found := checkpoint.load()) else {}
        self._unsaved, self._due = False, time.monotonic() + _SECONDS

    def once(self, inputs: Any, compute: Callable[[], Tensor]) -> Tensor:
        """`compute()` on the CPU, unless an earlier run had these inputs at this very point."""
        if not self._checkpoint:
            return compute().cpu()
        if (key := f"{next(self._calls)}/{digest(inputs)}") not in self._done:
            self._keep({key: compute().cpu()})
        return self._done[key]

    def folded(
        self, inputs: Any, total: Tensor, steps: Sequence[Callable[[Tensor], Tensor]], bar: Any
    ) -> Tensor:
        """The total after all steps. Only the latest is kept, so that it takes no more room."""
        key = f"total/{digest(inputs)}"
        start = int(self._done.get(f"{key}/steps", 0))
        total = self._done.get(key, total)
        for done, step in enumerate(bar(steps[start:]), start + 1):
            total = step(total)
            if self._checkpoint:
                self._keep({key: total, f"{key}/steps": torch.tensor(done, device="cpu")})
        return total

    @contextmanager
    def kept(self) -> Iterator[None]:
        """A block whose work is saved at its end, also after an exception or Ctrl-C."""
        try:
            yield
        finally:
            self._save()

    def _keep(self, found: dict[str, Tensor]) -> None:
        self._done |= found
        self._unsaved = True
        if time.monotonic() > self._due:
            self._save()

    def _save(self) -> None:
        if self._checkpoint and self._unsaved:
            start = time.monotonic()
            self._checkpoint.save({}, self._done)
            self._unsaved, end = False, time.monotonic()
            self._due = end + max(_SECONDS, (end - start) / _SHARE)
