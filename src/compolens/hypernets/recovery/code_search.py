"""Inferring a task's code for a user's own model, which stays frozen."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core.data.codes import as_array
from compolens.core.names import brief
from compolens.core.runtime import seeds
from compolens.hosts.adapters.base import Forward, Host, main_output
from compolens.hosts.sites.editing import editing, one_site
from compolens.hypernets.learners.losses import Loss
from compolens.hypernets.task_set import TaskSet

_CANDIDATES, _STARTS, _ITERATIONS = 32, 3, 100
_SOLVED = 1e-7  # a share of the loss at the start


class CodeSlot:
    """Runs a model on one task's examples, with a given code at a site or as an argument.

    Attributes:
        known: The codes that the user gave, or else some that the site gave.
    """

    def __init__(
        self,
        host: Host,
        site: str | None,
        argument: str | None,
        forward: Forward | None,
        start: Any,
        tasks: TaskSet,
    ) -> None:
        if argument is not None and (site is not None or forward is not None):
            raise ValueError("Pass either argument=, or site= with any forward=.")
        self._host, self._argument, self._forward = host, argument, forward
        self._site = None if site is None else one_site(host, site)
        self._dtype = next(
            (p.dtype for p in host.module.parameters() if p.is_floating_point()), torch.float32
        )
        if start is None and argument is not None:
            raise ValueError(
                "argument= needs start=, for the code's shape: the model's codes of the training "
                "tasks, or one code, such as torch.zeros(8)."
            )
        x = self.inputs(tasks.x)
        with torch.no_grad():
            if self._site:
                self.known = self._ask_site(x, tasks.starts[:_CANDIDATES].tolist())
            if start is not None:
                self.known = self._checked(torch.from_numpy(as_array(start, "start")))
            self.known = self.known.to(host.device, torch.promote_types(self._dtype, torch.float32))
            if argument is not None:
                self._ask_argument(x[:1].expand(len(self.known[0]) + 2, *x.shape[1:]))

    def inputs(self, x: Tensor) -> Tensor:
        """On the model's device, and in its type if they are floats."""
        return x.to(self._host.device, self._dtype if x.is_floating_point() else None)

    def __call__(self, x: Tensor, code: Tensor) -> Float[Tensor, "example ..."]:
        """The model's outputs."""
        if not self._site:
            return self._call(x, code.to(self._dtype))
        with editing(self._host, self._site, lambda old, _: code.expand_as(old), copies=True):
            return main_output(Batch(self._host, x).run(self._forward))

    def _ask_site(self, x: Tensor, rows: list[int]) -> Float[Tensor, "task ..."]:
        """Its outputs. They have an axis of examples if that grows with the batch."""
        seen: list[Tensor] = []
        assert self._site
        with editing(self._host, self._site, lambda old, _: seen.append(old.clone()), copies=False):
            for chosen in (rows, rows + rows[:1]):
                Batch(self._host, x[chosen]).run(self._forward)
        if not seen[0].is_floating_point():
            raise ValueError(f"{self._site!r} gives integers. Choose a site that gives the code.")
        return seen[0][None] if seen[0].shape == seen[-1].shape else seen[0]

    def _checked(self, start: Tensor) -> Float[Tensor, "task ..."]:
        if not self._site:
            return torch.atleast_2d(start)
        shape = self.known.shape[1:]
        if start.numel() % shape.numel() or start.shape[-1:] != shape[-1:]:
            raise ValueError(
                f"start has shape {list(start.shape)}, but a code at {self._site!r} has shape "
                f"{list(shape)}. Pass the model's own codes, not the true ones."
            )
        return start.reshape(-1, *shape)

    def _ask_argument(self, x: Tensor) -> None:
        """Find out whether the model takes one code, a code for each example, or stacked tasks."""
        model, name = self._host.model, str(self._argument)
        takes = inspect.signature(self._host.module.forward).parameters
        if name not in takes and all(p.kind != p.VAR_KEYWORD for p in takes.values()):
            raise ValueError(f"The model has no argument {name!r}. It takes {brief(takes, 8)}.")

        def run(x: Tensor, code: Tensor) -> Tensor:
            return main_output(model(x, **{name: code}))

        forms: list[Callable[[Tensor, Tensor], Tensor]] = [
            run,
            lambda x, code: run(x, code.expand(len(x), *code.shape).contiguous()),
            lambda x, code: run(x[None].contiguous(), code[None])[0],
        ]
        errors, code = [], self.known[0].to(self._dtype)
        for self._call in forms:
            try:
                many, two = (self._call(x[:n].contiguous(), code).shape for n in (len(x), 2))
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                errors.append(error)
                continue
            if many[:1] == (len(x),) and two == (2, *many[1:]):
                return
        raise ValueError(
            f"model(x, {name}=code) gives no output for each example, with a code of shape "
            f"{list(code.shape)}, alone or repeated. Check that start= has the model's own codes."
        ) from (errors[0] if errors else None)


class CodeSearch:
    """A learner that adapts by L-BFGS on the code, from the few candidates that fit best."""

    def __init__(self, slot: CodeSlot, loss: Loss, seed: int) -> None:
        self._slot, self._loss = slot, loss
        known, generator = slot.known, seeds.generator(seed, "code search")
        noise = torch.randn(_CANDIDATES // 2, *known.shape[1:], generator=generator, device="cpu")
        self._noise = noise.to(known)
        self._known = torch.cat([known[:: -(-len(known) // _CANDIDATES)], known.mean(0)[None]])

    def adapt(self, x: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
        """Infer the code of one task, and return `predict(x)`."""
        x = self._slot.inputs(x)
        y = y.to(x.device)

        def loss(code: Tensor) -> Tensor:
            return self._loss(self._slot(x, code).to(code)[None], y[None]).mean()

        with torch.no_grad():
            size = _telling_size(loss, self._noise[0])
            candidates = torch.cat([self._known, size * self._noise, size * self._noise.abs()])
            first = torch.stack([loss(code) for code in candidates]).nan_to_num(torch.inf)
        scale, fits = abs(float(first.median())) or 1.0, []
        for index in first.argsort(stable=True)[:_STARTS].tolist():
            fits.append(_minimized(lambda code: loss(code) / scale, candidates[index], size))
            if abs(fits[-1][0]) < _SOLVED:
                break
        code = min(fits, key=lambda fit: fit[0])[1]
        return torch.no_grad()(lambda x: self._slot(self._slot.inputs(x), code).to(code))


def _telling_size(loss: Callable[[Tensor], Tensor], direction: Tensor) -> float:
    """How large a code must be to move the loss. The known codes may all be near 0."""
    sizes = [0.0, *(10 ** (power / 2) for power in range(-8, 9))]
    zero, *others = torch.stack([loss(size * direction) for size in sizes]).tolist()
    moved = (s for s, v in zip(sizes[1:], others, strict=True) if abs(v - zero) > 0.2 * abs(zero))
    return next(moved, 1.0)


@torch.enable_grad()
def _minimized(
    loss: Callable[[Tensor], Tensor], start: Tensor, least: float
) -> tuple[float, Tensor]:
    # In units of the start's size, so that the tolerances suit codes of any scale.
    size = max(float(start.square().mean().sqrt()), least)
    code = (start / size).clone(memory_format=torch.contiguous_format).requires_grad_()
    options: Any = {"max_iter": _ITERATIONS, "history_size": 10, "tolerance_change": 1e-11}
    optimizer = torch.optim.LBFGS([code], line_search_fn="strong_wolfe", **options)

    def closure() -> Tensor:
        if not (value := loss(code * size)).requires_grad:
            raise ValueError(
                "The model's output has no gradient by the code, so the code cannot be inferred. "
                "Choose a site after any argmax or detach, or pass your own adapt(x, y)."
            )
        (code.grad,) = torch.autograd.grad(value, code)
        return value.detach()

    optimizer.step(closure)
    found = code.detach() * size
    return float(loss(found).nan_to_num(torch.inf)), found
