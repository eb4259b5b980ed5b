"""A student for tasks with one output, written so that the signs of its units do not matter.

`relu(u)` is `(|u| + u) / 2`. So the teacher is a sum of absolute values and one linear term, and
the optimizer cannot get stuck with a unit's sign flipped.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from compolens.hypernets.recovery.student import Student
from compolens.hypernets.task_set import Examples

EXACT = 1e-11  # an error that is only float32's rounding
_SAME_UNIT, _MOST_WEIGHTS, _MOST_UNKNOWNS = 0.995, 640, 4096


class EvenStudent(Student):
    """Hidden unit 0 is linear, and the others give their absolute value."""

    @staticmethod
    def slopes(hidden: Tensor, axis: int) -> Tensor:
        """See `Student.slopes`."""
        slopes = hidden.sign()
        slopes.select(axis, 0).fill_(1)
        return slopes


def effects(student: Student) -> Float[Tensor, "task input hidden"]:
    """Each task's weights, scaled by what reads them."""
    return student.weights(student.codes) * student.readout[:, 0]


def tidied(student: Student, cut: float) -> Student:
    """Merge the units that are copies, and drop those with under `cut` of the largest effect."""
    flat = student.weights(student.codes).flatten(0, 1)
    lengths = flat.norm(dim=0).clamp(min=1e-20)
    cosines = ((flat / lengths).T @ (flat / lengths)).abs()
    cosines[0] = cosines[:, 0] = 0
    sizes = lengths * student.readout[:, 0]
    copies = (cosines > _SAME_UNIT) | torch.eye(len(sizes), dtype=torch.bool, device=sizes.device)
    merged = torch.zeros_like(sizes).index_add_(0, (copies * sizes.abs()).argmax(1), sizes)
    kept = merged.abs() > cut * merged[1:].abs().max()
    kept[0] = True
    return student._replace(
        modules=student.modules[:, :, kept], readout=(merged / lengths)[kept, None]
    )


def joined(student: Student, modules: Tensor, readout: Tensor) -> Student:
    """With these further units."""
    return student._replace(
        modules=torch.cat([student.modules, modules], 2),
        readout=torch.cat([student.readout, readout]),
    )


def can_polish(student: Student) -> bool:
    """Whether the student is small enough for `polished`."""
    return student.modules[0].numel() <= _MOST_WEIGHTS and student.modules.numel() <= _MOST_UNKNOWNS


def polished(student: Student, examples: Examples, iterations: int) -> Student:
    """Levenberg-Marquardt on all modules and codes.

    A weak unit moves the output too little for Adam to place it. Each task's code is eliminated
    from the normal equations, which leaves one system the size of the modules.
    """
    x, y, _ = examples
    size, readout = student.codes.square().mean().sqrt(), student.readout
    modules = student.modules * size * readout[:, 0].abs()
    student = EvenStudent(student.codes / size, modules, readout.sign())
    error, damping = float((student.predict(student.codes, x) - y).square().mean()), 1e-3
    for _ in range(iterations):
        solve, before = _step_finder(student, x, y), error
        while error >= before and damping < 10:
            tried = solve(damping)
            if (found := float((tried.predict(tried.codes, x) - y).square().mean())) < error:
                student, error = tried, found
            damping = max(damping / 10, 1e-6) if error < before else damping * 10
        if error < EXACT / 10 or error > 0.95 * before:
            break
    # Back to two factors of one size, which is what the penalty would make of them.
    lengths = student.modules.norm(dim=(0, 1)).sqrt().clamp(min=1e-20)
    return student._replace(
        modules=student.modules / lengths, readout=student.readout * lengths[:, None]
    )


def _step_finder(student: Student, x: Tensor, y: Tensor) -> Callable[[float], Student]:
    """A function from the damping to the student after one step."""
    codes, bank = student.codes, student.modules.flatten(1)
    (count, width), residual = bank.shape, student.predict(codes, x) - y
    slopes = student.slopes(x @ student.weights(codes), -1) * student.readout[:, 0]
    by_weight = (x[..., None] * slopes[:, :, None]).flatten(2)  # [task, example, input * hidden]
    gram, gradient = by_weight.mT @ by_weight, by_weight.mT @ residual
    mixed = gram @ bank.T
    own = bank @ mixed
    own.diagonal(dim1=1, dim2=2).mul_(1 + 1e-5).add_(1e-12)
    of_bank, of_code = (torch.linalg.solve(own, part) for part in (mixed.mT, bank @ gradient))
    pairs = (codes[:, :, None] * codes[:, None]).flatten(1)
    normal = (pairs.T @ (gram - mixed @ of_bank).flatten(1)).view(count, count, width, width)
    normal = normal.transpose(1, 2).reshape(count * width, -1)
    right = (codes.T @ (gradient - mixed @ of_code)[..., 0]).reshape(-1, 1)
    scale = normal.diagonal().mean()

    def solve(damping: float) -> Student:
        damped = normal.clone()
        damped.diagonal().add_(damping * scale)
        step = torch.cholesky_solve(right, torch.linalg.cholesky_ex(damped).L).view(count, width)
        moved = (of_code - of_bank @ (codes @ step)[..., None])[..., 0]
        return student._replace(codes=codes - moved, modules=(bank - step).view_as(student.modules))

    return solve


def with_relu(student: Student) -> Student:
    """The same function from ReLU units. The linear term decides each unit's sign."""
    weights = effects(student).flatten(0, 1).double()
    linear, units = weights[:, :1], weights[:, 1:]
    gram = units.T @ units
    signs = torch.linalg.solve(gram + 1e-12 * gram.diagonal().diag(), units.T @ linear).sign()
    modules = student.modules[:, :, 1:] * signs[:, 0].to(student.modules)
    readout = student.readout[1:]
    plain = Student(student.codes, modules, 2 * readout)
    if (linear - units @ signs).norm() < 1e-4 * linear.norm():
        return plain
    rest = student.modules[:, :, :1] * student.readout[0] - modules @ readout
    return joined(plain, torch.cat([rest, -rest], 2), readout.new_tensor([[1], [-1]]))
