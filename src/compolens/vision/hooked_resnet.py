"""A ResNet with TransformerLens hook points."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from compolens.core.results.saved import PathLike
from compolens.core.runtime.torch_internals import forward_hooks, forward_pre_hooks, hook_tables
from compolens.hosts.adapters.base import main_output
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.adapters.hook_points import HookedRootModule, HookPoint
from compolens.hosts.frozen import frozen
from compolens.hosts.weights.naming import require_loaded
from compolens.vision import loading
from compolens.vision.resnet_parts import Block, Layers, require_resnet, take_apart

Maps = Float[Tensor, "batch channel height width"]


class HookedResNet(HookedRootModule):
    """A copy of a torchvision, timm or Hugging Face ResNet, with a hook point at every step.

    The original is left as it is. The copy starts in the original's mode.

    Args:
        resnet: The model to copy.
        preprocess: Turns a PIL image into the model's input. By default the model's own.
        class_names: A name for each logit. By default the model's own, if it has any.

    Attributes:
        preprocess: As above; it takes grey, RGBA and palette images too.
        class_names: As above, or `None`.
    """

    def __init__(
        self,
        resnet: nn.Module,
        *,
        preprocess: Callable[[Any], Tensor] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        require_resnet(resnet)
        require_loaded(host := host_of(resnet))
        if host.storage.offloaded or host.storage.sharded:
            raise ValueError(
                "HookedResNet needs the whole network. Use its own module paths as sites."
            )
        copied = _plain_copy(resnet)
        parts = take_apart(copied)
        self.stem = _Chain(parts.stem)
        self.stem.hook_out = HookPoint()
        self.blocks = nn.ModuleList(map(_Block, itertools.chain(*parts.stages)))
        ends = itertools.accumulate(map(len, parts.stages))
        self._stage_after = {end - 1: f"layer{n}" for n, end in enumerate(ends, 1)}
        for stage in self._stage_after.values():
            self.add_module(stage, HookPoint())
        self.pool, self.hook_pooled = parts.pool, HookPoint()
        self.dropout, self.fc, self.hook_logits = parts.dropout, parts.head, HookPoint()
        for module in set(self.modules()) - set(copied.modules()):
            module.training = resnet.training
        self.setup()
        width = self._require_same_output(copied)
        self.preprocess = loading.preprocessing(resnet, preprocess)
        self.class_names = loading.class_names(resnet, class_names, width)

    @classmethod
    def from_pretrained(cls, name: PathLike, *, device: torch.device | str = "cpu") -> Self:
        """Load a timm or Hugging Face ResNet, in evaluation mode.

        Args:
            name: A Hub id, such as `"timm/resnet18.a1_in1k"` or `"microsoft/resnet-50"`, or a
                local folder with its `config.json` and `model.safetensors`.
            device: Where to put it.
        """
        return cls(loading.pretrained(name).to(device))

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any] | PathLike,
        *,
        preprocess: Callable[[Any], Tensor] | None = None,
        class_names: Sequence[str] | None = None,
    ) -> Self:
        """Build the torchvision ResNet that fits these weights, in evaluation mode.

        Args:
            state: A state dict, a training checkpoint that has one under `"state_dict"`, as
                those of Places365 do, or a `.safetensors` file.
            preprocess: By default ImageNet's: resize to 256, crop to 224, normalize.
            class_names: A name for each logit.
        """
        return cls(loading.from_state(state), preprocess=preprocess, class_names=class_names)

    def forward(self, images: Maps) -> Float[Tensor, "batch logit"]:
        """The logits of preprocessed images; pooled features, if the ResNet has no head."""
        x = _run_hooks(self.stem.hook_out, self.stem(images))
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index in self._stage_after:
                x = _run_hooks(getattr(self, self._stage_after[index]), x)
        x = _run_hooks(self.hook_pooled, self.pool(x))
        return _run_hooks(self.hook_logits, self.fc(self.dropout(x)))

    def _require_same_output(self, original: nn.Module) -> int:
        """Refuse a variant whose forward pass differs from ours. Returns the output's width."""
        kernel = next(self.parameters())
        with frozen(host_of(self), 0), frozen(host_of(original), 0), torch.no_grad():
            images = torch.randn(1, kernel.shape[1], 64, 64, device="cpu").to(kernel)
            ours, theirs = self(images), original(images)
        headless = getattr(theirs, "pooler_output", None)
        theirs = main_output(theirs) if headless is None else headless.flatten(1)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-3, 1e-5, True):
            raise ValueError(
                f"This {type(original).__name__} does not compute what a standard ResNet with its "
                "layers would. Pass it to compolens as a plain module; its sites are module paths."
            )
        return ours.shape[1]


class _Chain(nn.Module):
    """Layers in a row. `conv1` is followed by `hook_conv1`, and so on."""

    def __init__(self, layers: Layers, *, first_hook: str | None = None) -> None:
        super().__init__()
        if first_hook:  # registered before the layers, so that `hook_dict` is in firing order
            self.add_module(first_hook, HookPoint())
        self._order = list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)
            self.add_module(f"hook_{name}", HookPoint())

    def forward(self, x: Maps) -> Maps:
        for name in self._order:
            x = _run_hooks(getattr(self, f"hook_{name}"), getattr(self, name)(x))
        return x


class _Block(_Chain):
    def __init__(self, block: Block) -> None:
        super().__init__(block.branch, first_hook="hook_resid_pre")
        self.hook_branch = HookPoint()
        self.downsample, self.hook_shortcut = block.shortcut, HookPoint()
        self.hook_resid_sum = HookPoint()
        self.act_out, self.hook_resid_post = block.activation, HookPoint()

    def forward(self, x: Maps) -> Maps:
        x = _run_hooks(self.hook_resid_pre, x)
        branch = _run_hooks(self.hook_branch, super().forward(x))
        shortcut = _run_hooks(self.hook_shortcut, self.downsample(x))
        total = _run_hooks(self.hook_resid_sum, branch + shortcut)
        return _run_hooks(self.hook_resid_post, self.act_out(total))


def _run_hooks(point: Any, x: Tensor) -> Tensor:
    # One tensor passes several hook points. Copy it, or an in-place edit would alter earlier ones.
    return point(x.clone() if forward_hooks(point) else x)


def _plain_copy(resnet: nn.Module) -> nn.Module:
    """A copy with no in-place layers. The user's hooks stay with the original."""
    hooks = [table for module in resnet.modules() for table in hook_tables(module)]
    if any(forward_pre_hooks(module) for module in resnet.modules()):
        raise ValueError(
            "This ResNet has forward pre-hooks, which may change what it computes, as pruning "
            "does. Remove them first, for example with torch.nn.utils.prune.remove."
        )
    copied = copy.deepcopy(resnet, {id(table): type(table)() for table in hooks})
    for module in copied.modules():
        if hasattr(module, "inplace"):
            vars(module)["inplace"] = False
    return copied
