"""Reading and editing activations, with plain torch hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from jaxtyping import Shaped
from torch import Tensor, nn

from compolens.core import names
from compolens.hosts.adapters.base import ROUTER, Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.hook import Hook
from compolens.hosts.sites.hooks import attached, with_first_tensor
from compolens.hosts.weights.naming import require_loaded

Activation = Shaped[Tensor, "batch ..."]
Edit = Callable[[Activation, str], Activation | None]


def sites(model: Any) -> list[str]:
    """The names of the places where activations can be read and edited.

    These are hook names in TransformerLens. Elsewhere they are module paths, and a site is that
    module's output (the first item, if it returns several).

    Examples:
        >>> cl.sites(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU()))
        ['0', '1']
    """
    return list(host_of(model).sites())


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
    hooks = [SiteHook(name, module, edit, copies=copies) for name, module in chosen]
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
        # A hook that sees the logits has them all computed.
        seeing = [host.module, *head] if (head := host.unembedding()) else []
        for module in {host.module, *host.module.children()}.difference(seeing):
            witnesses.append(module.register_forward_hook(Hook(witness)))
            yield witnesses[-1]

    with on_sites(host, hooks), attached(register()):
        yield
    if ran or any(hook.calls for hook in hooks):
        _require_fired({hook.site: hook.calls for hook in hooks})


class SiteHook:
    """Gives a site's activation to an edit, whatever else the module returns with it."""

    def __init__(self, site: str, module: nn.Module, edit: Edit, *, copies: bool = False) -> None:
        self.site, self.module, self.edit, self.copies = site, module, edit, copies
        self.calls = 0

    def __call__(self, _: Any, output: Any) -> Any:
        """The module's output, edited."""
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
def on_sites(host: Host, hooks: list[SiteHook]) -> Iterator[None]:
    """A block in which these are in place."""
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
