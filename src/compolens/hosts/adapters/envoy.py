"""nnsight, whose models (`Envoy`s) each wrap a module of another host."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from torch import nn

from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks
from compolens.hosts.adapters.base import Host
from compolens.hosts.hook import Hook
from compolens.hosts.overrides import Override, overriding


def host_for_envoy(envoy: Any, inner: type[Host]) -> Host:
    """The host of the wrapped module, with nnsight's differences on top."""
    return type(f"Envoy{inner.__name__}", (_Envoy, inner), {})(envoy, envoy._module)


class _Envoy(Host):
    def sites(self) -> dict[str, nn.Module]:
        # nnsight adds modules of its own to the model, to expose generated tokens.
        sites = super().sites().items()
        return {name: m for name, m in sites if not type(m).__module__.startswith("nnsight.")}

    def _foreign_call(self, module: nn.Module) -> bool:
        # nnsight replaces every module's `forward`, but that only matters during a trace.
        return bool(self.model.interleaver.interleaving or forward_pre_hooks(module))

    def _require_no_edits(self) -> None:
        if getattr(self.model, "_edits", None):
            raise ValueError(
                "This model has edits from model.edit(), which nnsight applies only inside a "
                "trace. Call model.clear_edits(), and make them with compolens.edited instead."
            )

    def run(self, inputs: Any) -> Any:
        self._require_no_edits()
        return super().run(inputs)

    def final_states(self, inputs: Any) -> Any:
        self._require_no_edits()
        return super().final_states(inputs)

    def generate(self, **arguments: Any) -> Any:
        self._require_no_edits()
        return super().generate(**arguments)

    def require_whole_run(self) -> None:
        running = self.model.interleaver
        rows = {tuple(part.batch_group) for part in running.mediators if part.batch_group}
        if running.interleaving and len(rows) > 1:
            raise ValueError(
                "A trace's invokes run as one batch, so a block opened in one would change them "
                "all. Use a trace for each, or in this invoke set a module's output to "
                "scrubber.edit(output, site)."
            )

    def require_idle(self) -> None:
        if self.model.interleaver.interleaving:
            raise ValueError(
                "A patch must run the model on its source, and cannot do so inside a trace. "
                "Open all blocks before the trace."
            )

    def seen_by_host(self) -> AbstractContextManager[None]:
        outputs = {f"{envoy.path}.output": envoy._module for envoy in self.model.modules()}
        serving = partial(partial, _hooks_first, outputs)
        changes = [Override(self.model.interleaver, "handle", serving)]
        if hasattr(type(self.model), "_remote_backend"):
            changes.append(Override(self.model, "_remote_backend", _refuse_remote))
        return overriding(changes)


def _hooks_first(
    outputs: Mapping[str, nn.Module], serve: Callable[[str, Any], Any], place: str, value: Any
) -> Any:
    """A trace gets a module's output before torch's hooks run, so ours are run here instead."""
    module = outputs.get(place)
    hooks = () if module is None else list(forward_hooks(module).values())
    waiting = [hook for hook in hooks if isinstance(hook, Hook) and not hook.ran_early]
    for hook in waiting:
        value = value if (changed := hook(module, (), value)) is None else changed
    try:
        for hook in waiting:
            hook.ran_early = True
        return serve(place, value)
    except BaseException:  # such as tracer.stop(), after which torch calls no hook
        for hook in waiting:
            hook.ran_early = False
        raise


def _refuse_remote(_: Any) -> NoReturn:
    raise RuntimeError(
        "A remote run uses the server's copy of the model, which has none of this block's masks "
        "or edits. Leave out remote=, and load the model locally with dispatch=True."
    )
