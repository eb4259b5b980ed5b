"""The block in which the ready losses leave out work that cannot change their value."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.batches import is_plain, leaves
from compolens.hosts.adapters.base import Host
from compolens.hosts.weights.naming import Weight
from compolens.run.shortcuts.fused_gelu import fused_gelu
from compolens.run.shortcuts.needed_rows import NeededRows


@dataclass
class Shortcuts:
    """What is known of one model's shortcuts.

    Attributes:
        logit_cap: The model's soft cap on its logits: `inf` for none, `nan` if it changes them in
            some other way, and `None` until it has been tried.
    """

    host: Host
    rows: NeededRows
    logit_cap: float | None = None


_open: ContextVar[Shortcuts | None] = ContextVar("shortcuts", default=None)


@contextmanager
def taking_shortcuts(host: Host, masked: Iterable[Weight], *, own_loss: bool) -> Iterator[None]:
    """A block for training a mask on these weights."""
    token = _open.set(Shortcuts(host, NeededRows(host, masked, own_loss=own_loss)))
    try:
        with fused_gelu(host):
            yield
    finally:
        _open.reset(token)


def shortcuts_of(batch: Batch) -> Shortcuts | None:
    """Those of the open block, if it is for this batch's model."""
    if not (found := _open.get()) or found.host.module is not batch.host.module:
        return None
    # Trying a shortcut takes more passes, each of which would add to a cache in the batch.
    fixed = all(isinstance(leaf, Tensor) or is_plain(leaf) for leaf in leaves(batch.inputs))
    return found if fixed else None


def on_needed_rows(
    batch: Batch, read: Callable[[], Tensor], columns: Int[Tensor, "batch read"] | None = None
) -> Tensor:
    """`read()`, which runs the model on a batch and uses these columns, or all real ones."""
    if batch.ids is None or not (found := shortcuts_of(batch)):
        return read()
    return found.rows.run(read, batch.ids.shape, batch.real, columns)
