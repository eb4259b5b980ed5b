"""The student of `recover_modules`: its joint fit, and the inference of a task's code."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.optim.adam import adam

from compolens.hypernets.task_set import Examples

Codes = Float[Tensor, "task module"]

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-9, "weight_decay": 0}
_ADAM |= {"amsgrad": False, "maximize": False, "fused": True}
_FLUSH_EVERY, _PIECE, _PARALLEL = 50, 0.01, 0.9999
_STARTS, _CANDIDATES, _PREVIEW_EXAMPLES = 3, 64, 32
_MAX_ITERATIONS, _CHECK_EVERY = 60, 4


class Student(NamedTuple):
    """`y = relu(x @ W) @ readout`, where a task's code mixes the modules into `W`."""

    codes: Codes
    modules: Float[Tensor, "module input hidden"]
    readout: Float[Tensor, "hidden output"]

    def weights(self, codes: Codes) -> Float[Tensor, "task input hidden"]:
        """`W` for each code."""
        return (codes @ self.modules.flatten(1)).unflatten(-1, self.modules.shape[1:])

    def predict(self, codes: Codes, x: Tensor) -> Float[Tensor, "task example output"]:
        """Each task's outputs."""
        hidden = x @ self.weights(codes)
        return hidden.mul_(self.slopes(hidden, -1)) @ self.readout

    @staticmethod
    def slopes(hidden: Tensor, axis: int) -> Tensor:
        """The derivative of the activation function, whose value is that times its input."""
        return hidden.sign().relu_()


def descend(
    student: Student,
    batches: Iterator[tuple[Tensor, Tensor]],
    *,
    steps: int,
    rate: float,
    penalty: float,
    fixed_codes: bool = False,
) -> Student:
    """Adam on all codes and modules at once, with a cosine schedule.

    The L2 penalty on both factors acts as a nuclear norm on their product. The tensors are so small
    that autograd, or an optimizer object with a scheduler, would each add 60% or more to the time.
    """
    codes, modules, readout = parts = [part.contiguous().clone() for part in student]
    first, second = ([torch.zeros_like(part) for part in parts] for _ in range(2))
    counts = [codes.new_zeros((), dtype=torch.float32) for _ in parts]
    bank, decay = modules.flatten(1), 2 * penalty
    for step in range(steps):
        x, y = next(batches)  # examples run along the last axis, which is the long one
        hidden = torch.bmm((codes @ bank).view(-1, *modules.shape[1:]).mT, x)
        hidden *= (slopes := student.slopes(hidden, 1))
        error = torch.baddbmm(y, readout.T.expand(len(x), -1, -1), hidden, beta=-1)
        error *= 2 / y.numel()
        d_readout = torch.bmm(hidden, error.mT).sum(0).add_(readout, alpha=decay)
        d_hidden = torch.bmm(readout.expand(len(x), -1, -1), error).mul_(slopes)
        d_weights = torch.bmm(x, d_hidden.mT).flatten(1)
        d_codes = torch.addmm(codes, d_weights, bank.T, beta=decay / len(codes))
        if fixed_codes:
            d_codes.zero_()
        d_modules = torch.addmm(bank, codes.T, d_weights, beta=decay).view_as(modules)
        lr = rate * (1 + math.cos(math.pi * step / steps)) / 2
        adam(parts, [d_codes, d_modules, d_readout], first, second, [], counts, lr=lr, **_ADAM)
        if (step + 1) % _FLUSH_EVERY == 0:
            # Penalized weights would go on shrinking into denormal floats, which are very slow.
            for tensors, floor in ((parts, 1e-8), (first, 1e-15), (second, 1e-30)):
                for values in tensors:
                    values.masked_fill_(values.abs() < floor, 0)
    return type(student)(*parts)


def pruned(student: Student, cut: float) -> tuple[Student, Float[Tensor, " module"]]:
    """Prune code dimensions below `cut` of the strongest, and hidden units below a fifth of that.

    Also returns the singular values of the codes before pruning, as shares of the largest.
    """
    codes, modules, readout = student
    left, strengths, right = torch.linalg.svd(codes, full_matrices=False)
    if not cut:
        return student, strengths / strengths[0]
    weights = student.weights(codes)
    effect = weights.square().sum((0, 1)).sqrt() * readout.norm(dim=1)
    units = effect >= cut / 5 * effect.max()
    kept = strengths >= cut * strengths[0]
    modules = torch.einsum("km,mih->kih", right[kept], modules[:, :, units])
    return Student((left * strengths)[:, kept], modules, readout[units]), strengths / strengths[0]


def truncated(student: Student, kept: int) -> Student:
    """With only the code dimensions that contribute most to the tasks' weights."""
    left, strengths, right = torch.linalg.svd(student.weights(student.codes).flatten(1), False)
    scale = student.codes.square().mean().sqrt()
    codes = left[:, :kept] * strengths[:kept]
    scale /= codes.square().mean().sqrt()
    modules = right[:kept].unflatten(1, student.modules.shape[1:])
    return student._replace(codes=codes * scale, modules=modules / scale)


def pieces(student: Student) -> Bool[Tensor, " hidden"]:
    """The units that look like pieces of a true unit.

    Some mixture of the modules leaves such a unit out, or in some task it is another's copy.
    """
    weights = student.weights(student.codes[:: math.ceil(len(student.codes) / _CANDIDATES)])
    weights = weights / weights.norm(dim=1, keepdim=True).clamp(min=1e-20)
    found = ((weights.mT @ weights).abs() > _PARALLEL).sum(2).amax(0) > 1
    if len(modules := student.modules) > modules.shape[1] or not modules.numel():
        return found
    modules = (modules / modules.norm(dim=(0, 1)).clamp(min=1e-20)).cpu()
    whitened = torch.linalg.svd(modules.flatten(1), False).Vh.view(modules.shape)
    values = torch.linalg.svdvals(whitened.permute(2, 0, 1))
    return found | (values[:, -1] < _PIECE * values[:, 0]).to(found.device)


def infer(student: Student, support: Examples) -> Codes:
    """Each task's code, by Levenberg-Marquardt from the training codes that fit it best."""
    x, y, real = support
    real = torch.ones_like(x[..., 0], dtype=torch.bool) if real is None else real
    known = student.codes[:: math.ceil(len(student.codes) / _CANDIDATES)]
    known = torch.cat([known, -known, student.codes.mean(0, keepdim=True)])
    hidden = torch.einsum("tei,cih->tceh", x[:, :_PREVIEW_EXAMPLES], student.weights(known))
    guesses, seen = hidden.relu_() @ student.readout, y[:, None, :_PREVIEW_EXAMPLES]
    scale = (guesses * seen).sum((2, 3)) / guesses.square().sum((2, 3)).clamp(min=1e-30)
    scale = scale.clamp(min=0)
    errors = (scale[..., None, None] * guesses - seen).square().sum((2, 3))
    best = errors.topk(_STARTS, largest=False).indices
    codes = (known[best] * scale.gather(1, best)[..., None]).flatten(0, 1)
    x, y, real = (part.repeat_interleave(_STARTS, 0) for part in (x, y, real))
    codes, loss = _levenberg_marquardt(student, codes, x, y, real)
    winner = loss.view(-1, _STARTS).argmin(1)
    return codes.view(len(winner), _STARTS, -1).take_along_dim(winner[:, None, None], 1)[:, 0]


def _levenberg_marquardt(
    student: Student, codes: Codes, x: Tensor, y: Tensor, real: Bool[Tensor, "task example"]
) -> tuple[Codes, Float[Tensor, " task"]]:
    x, y = x * real[..., None], y * real[..., None]
    parts = torch.einsum("tei,mih->tmeh", x, student.modules).contiguous()
    loss = (student.predict(codes, x) - y).square().sum((1, 2))
    damping, earlier = torch.full_like(loss, 1e-3), loss
    floor = y.square().sum((1, 2)) * (10 * torch.finfo(y.dtype).eps) ** 2
    identity = torch.eye(codes.shape[1], dtype=x.dtype, device=x.device)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        hidden = (x @ student.weights(codes)).relu_()
        error = (hidden @ student.readout - y).flatten(1)
        jacobian = ((parts * hidden.sign_()[:, None]) @ student.readout).flatten(2)
        normal = jacobian @ jacobian.mT
        ridge = damping * normal.diagonal(dim1=1, dim2=2).mean(1) + 1e-30
        damped = normal + ridge[:, None, None] * identity
        tried = codes - torch.linalg.solve_ex(damped, jacobian @ error[..., None]).result[..., 0]
        found = (student.predict(tried, x) - y).square().sum((1, 2))
        better = found < loss
        codes, loss = tried.where(better[:, None], codes), found.where(better, loss)
        damping = (damping * torch.where(better, 0.2, 10)).clamp(1e-7, 1e7)
        if not iteration % _CHECK_EVERY:
            # A task is done when its best start is.
            now, before = (value.view(-1, _STARTS).amin(1) for value in (loss, earlier))
            if ((now > 0.99 * before) | (now <= floor[::_STARTS])).all():
                break
            earlier = loss
    return codes, loss
