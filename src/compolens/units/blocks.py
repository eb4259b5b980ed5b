"""The `with` blocks in which activations are changed.

Blocks nest by one rule: at a site, the outer block acts first and the inner one on its result. So
where both replace the same values, the inner one decides.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.data.prompts import as_prompts
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import Block, opened
from compolens.hosts.sites.editing import Edit, editable_sites, editing
from compolens.units.calls import Call, tracking
from compolens.units.editor import Editor


@contextmanager
def edited(model: Any, *, sites: names.Patterns, edit: Edit) -> Iterator[None]:
    """Replace the activation at each site with `edit(activation, site)` until the block ends.

    Args:
        model: A model of any host.
        sites: Names or globs over `compolens.sites(model)`.
        edit: Returns a tensor of the activation's shape, or `None` to keep it.

    Raises:
        ValueError: When the block ends, if the model ran and a site never fired.

    Examples:
        >>> with cl.edited(model, sites="blocks.0.hook_mlp_out", edit=lambda x, site: 2 * x):
        ...     logits = model(tokens)
    """
    chosen = editable_sites(host := host_of(model), sites)
    block = Block(f"your own edit at {names.brief(chosen, 3)}", chosen.values(), list(chosen))
    with editing(host, list(chosen), edit, copies=True), opened(block):
        yield


@contextmanager
def regions(model: Any, prompts: Any) -> Iterator[list[str]]:
    """A block for passes of your own on prompts in regions. It yields their joined texts.

    Inside it, other blocks can take a region's name as a position, and a source of other lengths.
    They find the regions in the tokens of each pass, and refuse a pass on other prompts.

    Args:
        model: A model of any host, with a tokenizer.
        prompts: A mapping from names to pieces of text, or a list of them: a batch's `"text"`.

    Examples:
        >>> with cl.regions(model, [{"subject": "The keys", "place": " on the table"}]) as texts:
        ...     with subnet.ablated(model, positions="subject"):
        ...         logits = model(texts)
    """
    batch = Batch(host_of(model), {"text": as_prompts(prompts)})
    if not batch.regions:
        raise TypeError(
            "prompts must each be a mapping from the names of regions to pieces of text, such as "
            f"[{{'subject': 'The keys', 'place': ' here'}}], not {repr(prompts)[:80]}."
        )
    with batch.being_run():
        yield list(map(str, batch.regions.prompts))


@contextmanager
def intervened(host: Host, editors: Sequence[Editor], description: str) -> Iterator[None]:
    """Apply each editor at its site until the block ends.

    Args:
        host: The model's.
        editors: One for each site.
        description: What they do, for the results that are made inside the block.
    """
    by_site = {editor.place.site: editor for editor in editors}
    modules = editable_sites(host, list(by_site))
    tracked = {site: module for site, module in modules.items() if by_site[site].by_position}
    # A slice has no tensors to hash, so the positions come as text too.
    content = [(e.place, str(e.place.positions), e.replacement) for e in editors]
    with (
        tracking(host, tracked) as calls,
        editing(
            host, list(modules), lambda x, s: by_site[s](x, calls.get(s, Call())), copies=False
        ),
        opened(Block(description, modules.values(), content)),
    ):
        yield
    require_reached(editors)


def require_reached(editors: Sequence[Editor]) -> None:
    """Refuse a run in which none of the chosen positions came."""
    if all(editor.missed for editor in editors):
        raise ValueError(
            f"The model ran, but never reached {editors[0].place.positions or 'the source'}, so "
            "nothing was changed. Choose positions within its input."
        )
