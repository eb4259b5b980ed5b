"""The task families, which are the hyperteacher and two grid worlds: tasks, splits and scores."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from compolens.core.runtime import seeds
from compolens.hypernets.learners import losses
from compolens.hypernets.task_set import Examples
from compolens.studies.meta_learning.training import Masks, Split, TaskFamily, check_modules
from compolens.support.codes import check_support
from compolens.tasks import teachers
from compolens.tasks.grids import Goals, Preferences

UNSEEN, LARGER = "unseen", "K = M"


def hyperteacher(seed: int, modules: int, hidden: int) -> TaskFamily:
    """Scored by agreement with the teacher's likeliest class."""

    def metrics(outputs: Tensor, query: Examples) -> dict[str, Tensor]:
        return {"accuracy": query.mean((outputs.argmax(-1) == query.y.argmax(-1)).float())}

    teacher = teachers.Hyperteacher(seed, modules, hidden)
    return TaskFamily(teacher.examples, teacher.classes, losses.kl, metrics, "accuracy")


def hyperteacher_split(kind: str, modules: int, most: int, share: float, seed: int) -> Split:
    """A task is two masks of 1 to `most` modules. `share` is what a random split holds out."""
    masks = teachers.all_masks(modules, most)
    first, second = masks[torch.cartesian_prod(*[torch.arange(len(masks))] * 2).T]
    tasks, name = torch.cat([first, second], 1), f"M = {modules}, K = {most}, {kind}"
    if kind == "compositional":
        split = _at_random(f"{name}, {share:.0%} held out", tasks, round(share * len(tasks)), seed)
        larger = {LARGER: torch.cat([_larger(modules, most, seed, side) for side in "ab"], 1)}
        facts = {"size": [modules, most], "held_out": share}
        return replace(split, tests=split.tests | larger, facts=facts)
    if kind == "non-compositional":
        return Split(name, tasks[~second[:, -1]], {UNSEEN: tasks[second[:, -1]]})
    alike = (teachers.half_of(first) == teachers.half_of(second)) & (first.sum(1) == second.sum(1))
    ring = teachers.ring_masks(first) & teachers.ring_masks(second)
    return _by_connection(name, kind, tasks, ring, alike & (teachers.half_of(first) >= 0))


def preferences(seed: int, *, small: bool = False) -> TaskFamily:
    """Scored by the squared error of the Q values, and by how often the best action is chosen."""

    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs - y).square().sum(-1) / 2

    def metrics(outputs: Tensor, query: Examples) -> dict[str, Tensor]:
        chosen = query.y.gather(2, outputs.argmax(2, keepdim=True))[..., 0]
        optimal = query.mean((chosen == query.y.amax(2)).float())
        zero = query.mean(loss(torch.zeros_like(outputs), query.y))
        return {"loss_of_zeros": zero, "optimal": optimal}

    grid = Preferences(seed, small=small)
    return TaskFamily(grid.examples, grid.actions, loss, metrics, "loss", teachers.continuous_codes)


def preferences_split(kind: str, seed: int) -> Split:
    """Masks of up to 3 modules; up to 2 for the connected and the disconnected split."""
    masks = teachers.all_masks(Preferences.modules, 2 if "connected" in kind else 3)
    if kind == "compositional":
        split = _at_random(kind, masks, len(masks) // 4, seed)
    elif kind == "non-compositional":
        split = Split(kind, masks[~masks[:, -1]], {UNSEEN: masks[masks[:, -1]]})
    else:
        ring, halves = teachers.ring_masks(masks), teachers.half_of(masks) >= 0
        split = _by_connection(kind, kind, masks, ring, halves)
    return replace(split, check=partial(check_support, continuous=True))


def goals(seed: int, *, small: bool = False) -> TaskFamily:
    """Scored by the share of right actions, and of wholly right episodes."""

    def metrics(outputs: Tensor, query: Examples) -> dict[str, Tensor]:
        accuracy = query.mean((outputs.argmax(-1) == query.y).float())
        return {"accuracy": accuracy, "episodes": (accuracy == 1).float()}

    grid = Goals(seed, small=small)
    return TaskFamily(grid.examples, grid.actions, losses.cross_entropy, metrics, "accuracy")


def goals_split(kind: str, seed: int) -> Split:
    """50 goals at random, or a whole quadrant."""
    codes = Goals.all_codes()
    split = Split(kind, codes[~codes[:, 3]], {UNSEEN: codes[codes[:, 3]]})
    split = _at_random(kind, codes, 50, seed) if kind == "compositional" else split
    # Each factor is one-hot, so drop a redundant column of every factor but the first.
    free = [column for column in range(16) if column not in (4, 6, 11)]
    return replace(split, check=lambda masks: check_modules(masks[:, free]))


def _at_random(name: str, masks: Masks, held: int, seed: int) -> Split:
    """Hold out this many masks, drawing again until every module occurs in training."""
    generator = seeds.generator(seed, "split")
    while not (order := masks[torch.randperm(len(masks), generator=generator)])[held:].any(0).all():
        continue
    return Split(name, order[held:], {UNSEEN: order[:held]})


def _by_connection(name: str, kind: str, masks: Masks, ring: Tensor, halves: Tensor) -> Split:
    train = masks[ring if kind == "connected" else halves]
    return Split(name, train, {UNSEEN: masks[~ring & ~halves]})


def _larger(modules: int, most: int, seed: int, side: str) -> Masks:
    """Random masks of any size. On side "a", they have more modules than any training mask."""
    masks = teachers.all_masks(modules, modules)
    masks = masks[masks.sum(1) > min(most, modules - 1)] if side == "a" else masks
    generator = seeds.generator(seed, "larger", side)
    return masks[torch.randint(len(masks), (1024,), generator=generator)]
