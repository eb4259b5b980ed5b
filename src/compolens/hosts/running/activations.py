"""Reading and editing activations, with plain torch hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn
from tqdm.auto import tqdm

from compolens.core import names
from compolens.core.data.batches import Batches, to_device
from compolens.hosts.adapters.base import ROUTER, Forward, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.hook import Hook
from compolens.hosts.running.frozen import frozen
from compolens.hosts.running.hooks import attached, with_first_tensor
from compolens.hosts.weights.naming import require_loaded

Activation = Shaped[Tensor, "batch ..."]
Edit = Callable[[Activation, str], Activation | None]


def sites(model: Any) -> list[str]:
    """The names of the places where activations can be read and edited.

    These are hook names in TransformerLens. Elsewhere they are module paths, and a site is that
    module's output (the first item, if it returns several).
    """
    return list(host_of(model).sites())


def read_activations(
    model: Any,
    data: Any,
    *,
    sites: names.Patterns,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Activation]:
    """Run the model on the data, and return each site's activations, joined along the batch axis.

    Args:
        model: A model of any host. It runs in evaluation mode, without gradients.
        data: Batches, or examples with `batch_size`.
        sites: Names or globs over `compolens.sites(model)`.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: Cuts a dataset, a tensor or a list of strings into batches.
        seed: Seeds whatever the loader or the model draws.
        progress: Whether to show a bar.
    """
    host, batches = host_of(model), Batches(data, batch_size)
    seen: dict[str, list[Tensor]] = {name: [] for name in select_sites(host, sites)}

    def keep(_: Any, activations: dict[str, Activation]) -> None:
        for site, activation in activations.items():
            seen[site].append(activation)

    stream(host, batches, sites, keep, forward=forward, seed=seed, progress=progress)
    for site, parts in seen.items():
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The activations at {site!r} differ in shape between batches. "
                "Pad all batches to one length, or read them one at a time."
            )
    return {site: torch.cat(parts) for site, parts in seen.items()}


def stream(
    host: Host,
    batches: Batches,
    sites: names.Patterns,
    visit: Callable[[Any, dict[str, Activation]], None],
    *,
    forward: Forward | None,
    seed: int,
    progress: bool,
    stop_early: bool = False,
    first_pass: AbstractContextManager[None] | None = None,
) -> None:
    """Call `visit(batch, activations)` for each batch.

    With `stop_early`, the default forward pass ends at the last site. The first batch still runs
    whole, to show that each site fires once. It runs inside the block `first_pass`.
    """
    require_loaded(host)
    chosen = select_sites(host, sites)
    seen: dict[str, Tensor] = {}
    stopping = False

    def record(activation: Tensor, site: str) -> None:
        seen[site] = activation.clone()  # in-place layers overwrite the original later
        if stopping and len(seen) == len(chosen):
            raise StopForward

    hooks = [_SiteHook(name, module, record) for name, module in chosen.items()]
    with frozen(host, seed), torch.no_grad(), _hooked(host, hooks):
        for batch in tqdm(batches, "Reading", batches.count, leave=False, disable=not progress):
            batch = to_device(batch, host.device)
            with suppress(StopForward), first_pass or nullcontext():
                host.call(batch, forward)
            first_pass = None
            require_once({hook.site: hook.calls for hook in hooks})
            for hook in hooks:
                hook.calls = 0
            visit(batch, dict(seen))
            seen.clear()
            stopping = stop_early and forward is None


class StopForward(BaseException):
    """Ends a forward pass. Not an `Exception`, which a model might catch."""


def editable_sites(host: Host, patterns: names.Patterns) -> dict[str, nn.Module]:
    """The chosen sites. A glob can match one hook under two names; it comes once."""
    require_loaded(host)
    chosen = select_sites(host, patterns)
    for name in chosen:
        host.require_editable(name)
    once = {module: name for name, module in reversed(chosen.items())}
    return {name: module for name, module in chosen.items() if once[module] == name}


@contextmanager
def editing(host: Host, sites: names.Patterns, edit: Edit, *, copies: bool) -> Iterator[None]:
    """Hook `edit` into each site. Without `copies`, later layers may overwrite what it returns."""
    chosen = editable_sites(host, sites).items()
    hooks = [_SiteHook(name, module, edit, copies=copies) for name, module in chosen]
    witnesses: list[Any] = []
    ran = False

    def witness(*_: Any) -> None:
        """Note that the model ran, and step aside: a hooked module's calls cannot be cached."""
        nonlocal ran
        ran = True
        for handle in witnesses:
            handle.remove()

    def register() -> Iterator[Any]:
        # Hosts call forward() directly, which skips the root's own hooks.
        for module in (host.module, *host.module.children()):
            witnesses.append(module.register_forward_hook(Hook(witness)))
            yield witnesses[-1]

    with _hooked(host, hooks), attached(register()):
        yield
    if ran or any(hook.calls for hook in hooks):
        _require_fired({hook.site: hook.calls for hook in hooks})


class _SiteHook:
    def __init__(self, site: str, module: nn.Module, edit: Edit, *, copies: bool = False) -> None:
        self.site, self.module, self.edit, self.copies = site, module, edit, copies
        self.calls = 0

    def __call__(self, _: Any, output: Any) -> Any:
        self.calls += 1
        return with_first_tensor(output, partial(self._apply, _is_routed(self.module, output)))

    def _apply(self, routed: bool, output: Any) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"{self.site!r} gives a {type(output).__name__}, not a tensor. Choose another site."
            )
        # A bridge shows its own hooks a reshaped view, such as one with an axis for heads.
        conversion = vars(self.module).get("hook_conversion")
        activation = conversion.convert(output) if conversion else output
        result = self.edit(activation, self.site)
        if routed and result is not None:
            raise ValueError(
                f"{self.site!r} is a router, which returns its logits together with the experts "
                "that it has already chosen, so an edit would not change the routing. Edit the "
                "module before it, or remove experts with Subnetwork.from_experts."
            )
        if result is None and not self.copies:
            return output
        result = activation if result is None else result
        if not isinstance(result, Tensor) or result.shape != activation.shape:
            raise ValueError(
                f"The edit at {self.site!r} must return a tensor of shape "
                f"{tuple(activation.shape)}, not {getattr(result, 'shape', type(result))}."
            )
        # A copy, or the next in-place layer would overwrite a tensor that the user keeps.
        result = result.to(activation, copy=self.copies)
        return conversion.revert(result) if conversion else result


def _is_routed(module: nn.Module, output: Any) -> bool:
    """Whether an output holds a router's logits beside the numbers of the experts it chose."""
    if not (isinstance(output, tuple) and ROUTER.search(type(module).__name__)):
        return False
    return any(isinstance(x, Tensor) and not x.is_floating_point() for x in output[1:])


def select_sites(host: Host, patterns: names.Patterns) -> dict[str, nn.Module]:
    """The sites that the patterns choose."""
    available = host.sites()
    return {name: available[name] for name in names.select(list(available), patterns, kind="site")}


def one_site(host: Host, site: str) -> str:
    """The name that `site=` stands for."""
    if len(found := list(select_sites(host, site))) > 1:
        raise ValueError(f"site={site!r} matches {names.brief(found)}. Choose one site.")
    return found[0]


@contextmanager
def _hooked(host: Host, hooks: list[_SiteHook]) -> Iterator[None]:
    handles = (hook.module.register_forward_hook(Hook(hook)) for hook in hooks)
    with host.changeable(), attached(handles):
        yield


def require_once(calls: Mapping[str, int]) -> None:
    """Refuse sites that did not fire exactly once for a batch."""
    _require_fired(calls)
    for site, count in calls.items():
        if count > 1:
            raise ValueError(
                f"{site!r} ran {count} times for one batch, so it has no single activation. "
                "Choose the module before or after it."
            )


def _require_fired(calls: Mapping[str, int]) -> None:
    """Refuse sites that a run did not pass through."""
    if silent := [site for site, count in calls.items() if not count]:
        raise ValueError(
            f"The model ran, but {names.brief(silent)} never fired. Choose sites that this run "
            "passes through. Some TransformerLens hooks fire only once switched on, as with "
            "model.set_use_hook_mlp_in(True) or model.set_use_attn_result(True)."
        )
