"""Communication between the processes of one distributed job."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, distributed, nn

from compolens.core.nested import map_leaves
from compolens.core.runtime.shards import wait_for_all

_ERRORS = (ValueError, TypeError, FloatingPointError, OSError, RuntimeError)


def launched_processes() -> int:
    """How many processes `torchrun` or `accelerate launch` has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


class ProcessGroup:
    """The processes of an accelerator. All must make the same calls in the same order.

    Attributes:
        size: The number of processes.
        rank: This process's number.
    """

    def __init__(self, accelerator: Any = None, model: Any = None) -> None:
        if accelerator is not None and not hasattr(accelerator, "num_processes"):
            raise TypeError(f"accelerator must be an accelerate.Accelerator, not {accelerator!r}.")
        self.size: int = 1 if accelerator is None else accelerator.num_processes
        self.rank: int = 0 if accelerator is None else accelerator.process_index
        if accelerator is not None and self.size < (started := launched_processes()):
            raise ValueError(
                f"{started} processes were started, but the accelerator has joined {self.size}, so "
                "each would see only its own batches. Without GPUs, use Accelerator(cpu=True)."
            )
        if self.size == 1:
            return
        if not (accelerator.distributed_type.startswith("MULTI_") or accelerator.is_fsdp2):
            raise ValueError(
                f"{accelerator.distributed_type.value} is not supported. Configure accelerate "
                "for plain data parallelism, or for FSDP with fsdp_version=2."
            )
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError(
                "compolens reduces across processes itself. Do not prepare the model, or pass "
                "accelerator.unwrap_model(model)."
            )
        self._device = accelerator.device

    @property
    def is_main(self) -> bool:
        """Whether this process writes the files and draws the bars."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over processes, bitwise equal on each. The argument may be overwritten."""
        if self.size == 1:
            return tensor
        total = tensor.to(self._device).contiguous()
        wait_for_all()
        distributed.all_reduce(total)
        return total.to(tensor.device)

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, in the order of their ranks. Tensors arrive on the CPU."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        wait_for_all()
        distributed.all_gather_object(values, map_leaves(_on_cpu, value))
        return values

    def interleave(self, items: Sequence[Any]) -> list[Any]:
        """The first item of each process, then the second of each, and so on."""
        absent = object()
        rounds = itertools.zip_longest(*self.gather(list(items)), fillvalue=absent)
        return [item for row in rounds for item in row if item is not absent]

    def share(self, items: Any) -> Any:
        """This process's part of the work. `interleave` puts the results back in order."""
        return items[self.rank :: self.size]

    def require_same(self, **values: Any) -> None:
        """Raise an error that names each of these values that differs between processes."""
        first, *others = self.gather({name: repr(value) for name, value in values.items()})
        if different := [name for name in values if any(o[name] != first[name] for o in others)]:
            raise ValueError(
                f"The processes differ in their {' and '.join(different)}. Only the batches may "
                "differ: give each the same model, arguments and seed."
            )

    @contextmanager
    def fail_together(self, *kinds: type[Exception]) -> Iterator[None]:
        """A block of local work. If it fails on one process it fails on all, so that none hangs."""
        try:
            yield
        except Exception as error:
            known = (kind for kind in (*kinds, *_ERRORS) if isinstance(error, kind))
            self._raise_first_failure(next(known, RuntimeError), str(error))
            raise
        self._raise_first_failure(None, "")

    def _raise_first_failure(self, own_kind: type[Exception] | None, own_message: str) -> None:
        """Raise the error of the first process that failed, unless ours is of the same type."""
        for rank, (kind, message) in enumerate(self.gather((own_kind, own_message))):
            if kind is None:
                continue
            if kind is own_kind:
                return
            raise kind(f"In process {rank}: {message}")


SINGLE_PROCESS = ProcessGroup()


def _on_cpu(leaf: Any) -> Any:
    # A copy, because a view would be sent with all the memory that it is a view of.
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf
