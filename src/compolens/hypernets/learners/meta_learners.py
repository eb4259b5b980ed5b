"""Meta-learners: weights that all tasks share, and a code that adapts them to one task.

MAML (Finn et al., 2017) and ANIL (Raghu et al., 2020) are the baselines of Schug et al. (2024).
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.backends import mha
from torch.func import functional_call, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.adam import adam

from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.batches import as_tensor
from compolens.core.runtime.cleanup import cleanup_stack
from compolens.hosts.adapters.hook_points import HookedRootModule, HookPoint
from compolens.hypernets.learners import losses
from compolens.hypernets.task_set import Examples, TaskSet

Codes = Float[Tensor, "task code"]
Weights = Float[Tensor, "task weight"]

_STEPS_AFTER_JOINT_FIT = 100
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 0, "weight_decay": 0}
_ADAM |= {"amsgrad": False, "maximize": False, "foreach": False}
# Added to the second moment before each step, this puts an epsilon of 1e-8 inside Adam's square
# root. torch puts it outside, where a zero gradient would make the outer gradient NaN.
_ROOT_EPSILON = 1e-8 * (1 - 0.999) / 0.999


class Learner(HookedRootModule):
    """A network with a code for each task. Its sites are `hook_code`, `hook_weights`, `hook_out`.

    Attributes:
        inner_steps: How many steps of Adam infer a code.
        inner_rate: The learning rate of those steps.
    """

    fitted_jointly: Tensor

    def __init__(
        self,
        target: nn.Module,
        generate: names.Patterns,
        loss: losses.Loss | str | None,
        inner_steps: int,
        inner_rate: float,
    ) -> None:
        super().__init__()
        if not isinstance(target, nn.Module) or not (own := dict(target.named_parameters())):
            raise TypeError("target must be a torch.nn.Module with parameters.")
        if any(isinstance(part, nn.RNNBase | nn.RNNCellBase) for part in target.modules()):
            raise TypeError(
                "torch.func cannot batch torch's recurrent layers over tasks. Write the "
                "recurrence with Linear layers."
            )
        require_integer("inner_steps", inner_steps, minimum=1)
        matches = [names.matching(list(own), pattern) for pattern in names.as_list(generate)]
        if not (matches and all(matches)):
            idle = names.as_list(generate)[matches.index([])] if matches else generate
            raise ValueError(f"generate={idle!r} matches none of {names.brief(own, 10)}.")
        chosen = set().union(*matches)
        self._shapes = {name: value.shape for name, value in own.items() if name in chosen}
        self.target = _trainable(target)
        self.loss, self.inner_steps, self.inner_rate = losses.resolve(loss), inner_steps, inner_rate
        self.hook_code, self.hook_weights, self.hook_out = HookPoint(), HookPoint(), HookPoint()
        device = next(iter(own.values())).device
        self.register_buffer("fitted_jointly", torch.tensor(False, device=device))

    def forward(
        self, x: Tensor, codes: Codes | None = None
    ) -> Float[Tensor, "task example *output"]:
        """Run each task's inputs `[task, example, ...]` with its code, by default `start()`."""
        codes = self.start().expand(len(x), -1) if codes is None else codes
        if codes.shape != (len(x), width := len(self.start())):
            raise ValueError(
                f"x has {len(x)} tasks along its first axis, so codes must have shape "
                f"[{len(x)}, {width}], not {list(codes.shape)}."
            )
        codes = self.hook_code(codes)
        weights = self.hook_weights(self._weights(codes))
        return self.hook_out(self._run(self._features(self._cast(x)), weights, codes))

    def start(self) -> Float[Tensor, " code"]:
        """The code from which every task's inference starts."""
        return self._own_weights()

    def generate(self, codes: Codes) -> dict[str, Float[Tensor, "task ..."]]:
        """The target's parameters for each code, by name."""
        return self._named(self._weights(codes))

    def infer(
        self,
        x: Any,
        y: Any,
        *,
        real: Any = None,
        steps: int | None = None,
        rate: float | None = None,
    ) -> Codes:
        """Infer each task's code, with the shared weights frozen.

        Args:
            x: The support inputs, `[task, example, ...]`.
            y: Their targets.
            real: `[task, example]`, False for padding.
            steps: By default `inner_steps`. After a joint fit, at least 100, with linear decay.
            rate: The learning rate. By default `inner_rate`.
        """
        if len(x) != len(y):
            raise ValueError(f"x has {len(x)} tasks and y has {len(y)}. Both are [task, example].")
        with torch.inference_mode(False):
            tasks = TaskSet.of(zip(x, y, strict=True))
            every = torch.arange(len(tasks), device=tasks.x.device)
            support = tasks.take(every, int(tasks.counts.max()))
            if real is not None:
                real = as_tensor(real).to(tasks.x.device, torch.bool, copy=True)
                support, tasks = support._replace(real=real), replace(tasks, counts=real.sum(1))
            self._require_examples(tasks)
            joint = bool(self.fitted_jointly)
            if steps is None:
                steps = max(self.inner_steps, _STEPS_AFTER_JOINT_FIT) if joint else self.inner_steps
            rate = self.inner_rate if rate is None else rate
            return self._inner(self._moved(support), steps, rate, falling=joint).detach()

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, rate: float | None = None
    ) -> Callable[[Any], Tensor]:
        """Infer the code of one new task from `[example, ...]`, and return `predict(x)`."""
        code = self.infer([x], [y], steps=steps, rate=rate)
        return torch.no_grad()(lambda inputs: self(as_tensor(inputs)[None], code)[0])

    def train(self, mode: bool = True) -> Self:
        """The target stays in evaluation mode: tasks cannot share dropout or batch statistics."""
        super().train(mode)
        for part in self.children():
            part.eval()
        return self

    def _inner(
        self,
        support: Examples,
        steps: int,
        rate: float,
        *,
        differentiable: bool = False,
        falling: bool = False,
    ) -> Codes:
        """Adam on all tasks at once. They are independent, so their losses can be summed."""
        with torch.set_grad_enabled(differentiable):
            features, codes = self._features(support.x), self.start().expand(len(support.x), -1)
        first = second = torch.zeros_like(codes)
        count = torch.zeros((), device="cpu")
        with torch.enable_grad():
            for step in range(steps):
                codes = codes if differentiable else codes.detach().requires_grad_()
                outputs = self._run(features, self._weights(codes), codes)
                total = support.mean(self.loss(outputs, support.y)).sum()
                (gradient,) = torch.autograd.grad(total, codes, create_graph=differentiable)
                # Adam works in place, so it gets copies: autograd needs the earlier values.
                codes, first, second = codes.clone(), first.clone(), second + _ROOT_EPSILON
                lr = rate * (1 - step / steps) if falling else rate
                adam([codes], [gradient], [first], [second], [], [count], lr=lr, **_ADAM)
        return codes

    def _features(self, x: Tensor) -> Tensor:
        return x

    def _weights(self, codes: Codes) -> Weights:
        return codes

    def _run(self, features: Tensor, weights: Weights, codes: Codes) -> Tensor:
        # The fused kernels of attention have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), cleanup_stack() as undo:
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            return vmap(lambda own, x: functional_call(self.target, own, (x,)))(
                self._named(weights), features
            )

    def _named(self, weights: Weights) -> dict[str, Tensor]:
        parts = weights.split([shape.numel() for shape in self._shapes.values()], 1)
        return {
            name: part.reshape(len(part), *shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def _own_weights(self) -> Float[Tensor, " weight"]:
        return torch.cat([self.target.get_parameter(name).flatten() for name in self._shapes])

    def _require_examples(self, tasks: TaskSet) -> None:
        """Refuse tasks that are too small to determine a code."""

    def _cast(self, values: Tensor) -> Tensor:
        like = next(self.target.parameters())
        return values.to(like) if values.is_floating_point() else values.to(like.device)

    def _moved(self, examples: Any) -> Examples:
        x, y, real = Examples(*examples)
        return Examples(self._cast(x), self._cast(y), real if real is None else self._cast(real))


class MAML(Learner):
    """Adapts all of the target's weights, from a shared start. They are its code.

    Args:
        target: The network for one task. It is copied.
        loss: `"mse"`, `"cross_entropy"`, `"kl"`, or `loss(outputs, y)` for each `[task, example]`.
            By default squared error for floats, and cross-entropy for integers.
        inner_steps: How many steps of Adam infer a code.
        inner_rate: The learning rate of those steps.
    """

    def __init__(
        self,
        target: nn.Module,
        *,
        loss: losses.Loss | str | None = None,
        inner_steps: int = 10,
        inner_rate: float = 0.01,
    ) -> None:
        super().__init__(target, "*", loss, inner_steps, inner_rate)
        self.setup()


class ANIL(Learner):
    """Adapts the last layer of an `nn.Sequential`, on a shared body. Takes MAML's options."""

    def __init__(
        self,
        target: nn.Sequential,
        *,
        loss: losses.Loss | str | None = None,
        inner_steps: int = 100,
        inner_rate: float = 0.03,
    ) -> None:
        if not isinstance(target, nn.Sequential):
            raise TypeError(
                "ANIL must tell the body from the head. Pass nn.Sequential(body, head)."
            )
        last = max((i for i, part in enumerate(target) if list(part.parameters())), default=0)
        super().__init__(target[last:], "*", loss, inner_steps, inner_rate)
        self.body = _trainable(target[:last])
        self.setup()

    def _features(self, x: Tensor) -> Tensor:
        return self.body(x.flatten(0, 1)).unflatten(0, x.shape[:2])


def _trainable(module: nn.Module) -> nn.Module:
    """A copy in float32 or better: in half precision, Adam's small steps would be lost."""
    half = any(p.is_floating_point() and p.element_size() < 4 for p in module.parameters())
    own = copy.deepcopy(module).eval().requires_grad_()
    return own.float() if half else own
