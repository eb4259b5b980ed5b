"""Reading one code for each example from a site of any model."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.stream import Batches
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.sites.editing import one_site
from compolens.run.reading import stream
from compolens.units.calls import Position, token_places


def read_codes(
    model: Any,
    data: Any,
    *,
    site: str,
    position: Position | None = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Float[Tensor, "example ..."]:
    """A site's activation for each example, in the data's order, on the CPU.

    Args:
        model: A model of any host, such as your own hypernetwork. It is not changed.
        data: Batches or single examples. A loader must not shuffle.
        site: One of `compolens.sites(model)`.
        position: For a site with tokens along its second axis, which one: 0 is the first and -1
            the last that is not padding. Or a region's name, for its last token, or a function
            of the batch that gives each row's index.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Seeds whatever the model draws.
        progress: Whether to show a bar.

    Examples:
        >>> learned_codes = cl.read_codes(model, batches, site="encoder")
    """
    host, parts = host_of(model), []
    name = one_site(host, site)

    def keep(batch: Batch, activations: dict[str, Tensor]) -> None:
        x = batch.by_example(name, torch.atleast_2d(activations[name]))
        if forward is None and batch.holds_tokens and len(x) != batch.count:
            raise ValueError(
                f"{name!r} has {len(x)} rows for {batch.count} examples, and they are "
                "not one for each token. Choose a site before or after it."
            )
        if position is not None:
            if x.ndim < 3:
                raise ValueError(f"{name!r} has shape {list(x.shape)}, with no axis of positions.")
            places = token_places(batch, name, position, x.shape[:2])
            x = x[torch.arange(len(x), device="cpu"), places]
        parts.append(x.cpu())

    options: dict[str, Any] = {"forward": forward, "seed": seed, "progress": progress}
    stream(host, in_order(data, batch_size), name, keep, stop_early=True, **options)
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"{name!r} differs in shape between batches. Pass position=, such as -1.")
    return torch.cat(parts)


def in_order(data: Any, batch_size: int | None) -> Batches:
    """Batches whose examples line up with the rows of the codes."""
    if not (batches := Batches(data, batch_size)).in_order:
        raise ValueError(
            "The loader shuffles, so its examples would not match their codes. Set shuffle=False."
        )
    return batches
