"""Both worlds are replayed from their observations alone, by plain value iteration."""

import functools
import itertools

import pytest
import torch

from compolens.tasks import teachers
from compolens.tasks.grids import Goals, Preferences

MOVES = [(-1, 0), (0, 1), (1, 0), (0, -1)]


def places(channel):
    return [tuple(place) for place in channel.nonzero().tolist()]


def moved(walls, at, move):
    to = (at[0] + move[0], at[1] + move[1])
    return to if 0 <= min(to) <= max(to) < len(walls) and not walls[to[0]][to[1]] else at


@pytest.mark.parametrize(("size", "free", "count"), [(7, 19, 4), (5, 9, 2)])
def test_preferences_are_labelled_with_optimal_q_values(size, free, count):
    world, generator = Preferences(0, small=size == 5), torch.Generator().manual_seed(0)
    codes = teachers.continuous_codes(teachers.all_masks(8, 3)[::8], generator)
    x, y, real = world.examples(codes, 1, generator)
    assert (~world.walls).sum() == free
    assert 1 < real.sum(1).float().mean() < 8
    x = x.view(-1, 8, size, size, 10)
    for code, views, targets, kept in zip(codes, x, y, real, strict=True):
        walls, pay = views[0, ..., 9].tolist(), (code @ world.payoffs).tolist()

        @functools.cache
        def q(at, objects, steps, walls=walls, pay=pay):
            values = []
            for to in [at, *(moved(walls, at, move) for move in MOVES)]:
                reward = sum(pay[colour] for *cell, colour in objects if tuple(cell) == to)
                left = frozenset(item for item in objects if item[:2] != to)
                values.append(reward + 0.9 * (max(q(to, left, steps - 1)) if steps > 1 else 0))
            return values

        (at,), objects = places(views[0, ..., 8]), frozenset(places(views[0, ..., :8]))
        assert len({at} | {item[:2] for item in objects}) == count + 1
        for step, (view, target) in enumerate(zip(views[kept], targets[kept], strict=True)):
            assert (places(view[..., 8]), set(places(view[..., :8]))) == ([at], objects)
            assert target.tolist() == pytest.approx(q(at, objects, 8), abs=1e-5)
            action = int(target.argmax())
            assert (step == kept.sum() - 1) == (action == 0 or step == 7)
            at = moved(walls, at, MOVES[action - 1])
            objects = frozenset(item for item in objects if item[:2] != at)


@pytest.mark.parametrize(("seed", "size", "least"), [(0, 11, 11), (1, 11, 11), (0, 5, 3)])
def test_goals_are_labelled_with_optimal_actions(seed, size, least):
    codes = Goals.all_codes()[::13]
    x, y, real = Goals(seed, small=size == 5).examples(codes, 1, torch.Generator().manual_seed(0))
    x = x.unflatten(2, (size, size, 7))
    for code, views, actions, kept in zip(codes, x, y, real, strict=True):
        quadrant, interaction, _, kind = (int(p.int().argmax()) for p in code.split([4, 2, 5, 5]))
        walls, (target,) = views[0, ..., 5].tolist(), places(views[0, ..., kind])
        assert 2 * (target[0] > size // 2) + (target[1] > size // 2) == quadrant
        assert len(set(places(views[0, ..., :5].sum(2) * (1 - views[0, ..., 5])))) == 5
        values = dict.fromkeys(places(1 - views[0, ..., 5]), 0.0)
        for _ in range(len(values)):
            values = {
                at: 1 if at == target else 0.9 * max(values[moved(walls, at, m)] for m in MOVES)
                for at in values
            }
        path = [places(view[..., 6])[0] for view in views[kept]]
        assert len(path) > least
        assert (path[-1], actions[kept][-1]) == (target, 4 + interaction)
        for (at, to), action in zip(itertools.pairwise(path), actions, strict=False):
            assert to == moved(walls, at, MOVES[action])
            assert values[at] == pytest.approx(0.9 * values[to])
