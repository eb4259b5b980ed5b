"""Two grid worlds with exact optimal targets, after Schug et al. (2024), arXiv 2312.15001.

A task's episodes are padded to one length, and their steps are concatenated.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import shortest_path
from torch import Tensor

from compolens.core.runtime import seeds

Walls = Bool[Tensor, "row column"]
Steps = tuple[Float[Tensor, "task step input"], Tensor, Bool[Tensor, "task step"]]

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # up, right, down, left
_ROOMS = ("#######", "#..#..#", "#..#..#", "##...##", "#..#..#", "#..#..#", "#######")
_ROOM = ("#####", "#...#", "#...#", "#...#", "#####")


def neighbours(walls: Walls) -> Int[Tensor, "cell move"]:
    """The cell that each move leads to. A blocked move stays."""
    size = len(walls)
    rows, columns = torch.cartesian_prod(*[torch.arange(size)] * 2).T
    moved = torch.stack(
        [(rows + r).clamp(0, size - 1) * size + (columns + c).clamp(0, size - 1) for r, c in MOVES]
    )
    cells, blocked = torch.arange(size**2), walls.flatten()
    return moved.where(~blocked[moved] & ~blocked, cells).T


class Preferences:
    """Collect objects whose colours pay by the task's code. The targets are optimal Q values."""

    modules, colours, horizon, discount = 8, 8, 8, 0.9
    actions = 5

    def __init__(self, seed: int, *, small: bool = False) -> None:
        self.objects, rows = (2, _ROOM) if small else (4, _ROOMS)
        self.walls = torch.tensor([[cell == "#" for cell in row] for row in rows])
        generator = seeds.generator(seed, "preferences")
        self.payoffs = torch.randn(self.modules, self.colours, generator=generator)
        self._free = (~self.walls).flatten().nonzero()[:, 0]
        moved = torch.cat([self._free[:, None], neighbours(self.walls)[self._free]], 1)
        self._next = torch.searchsorted(self._free, moved)  # stop comes first

    def examples(
        self, codes: Float[Tensor, "task module"], count: int, generator: torch.Generator
    ) -> Steps:
        """`count` optimal episodes for each code: observations, Q values, and which are real."""
        total = len(codes) * count
        episodes = torch.arange(total)
        placed = torch.rand(total, len(self._free), generator=generator).argsort(1)
        agent, cells = placed[:, 0], placed[:, 1 : 1 + self.objects]
        colours = torch.randint(self.colours, cells.shape, generator=generator)
        rewards = (codes @ self.payoffs).repeat_interleave(count, 0).gather(1, colours)
        flags = 2 ** torch.arange(self.objects).expand_as(cells)
        flag_at = torch.zeros_like(placed).scatter_(1, cells, flags)
        arrival = self._arrival_values(
            flag_at, torch.zeros(placed.shape).scatter_(1, cells, rewards)
        )

        x = torch.zeros(total, self.horizon, self.walls.numel(), self.colours + 2)
        x[..., -1] = self.walls.flatten()
        y = torch.empty(total, self.horizon, self.actions)
        real = torch.empty(total, self.horizon, dtype=torch.bool)
        left, going = flags.sum(1), torch.ones(total, dtype=torch.bool)
        for step in range(self.horizon):
            present = (flags & left[:, None]) > 0
            x[episodes[:, None], step, self._free[cells], colours] = present.float()
            x[episodes, step, self._free[agent], -2] = 1
            y[:, step] = arrival[episodes[:, None], self._next[agent], left[:, None]]
            real[:, step], action = going, y[:, step].argmax(1)
            agent, going = self._next[agent, action], going & (action > 0)
            left = left & ~flag_at[episodes, agent]
        return _concatenated(x, y, real, len(codes))

    def _arrival_values(
        self, flag_at: Int[Tensor, "episode cell"], reward_at: Float[Tensor, "episode cell"]
    ) -> Float[Tensor, "episode cell objects_left"]:
        """The Q value of any action that leads to a cell, by value iteration."""
        left = torch.arange(2**self.objects)
        gain = reward_at[..., None] * ((left & flag_at[..., None]) > 0)
        after, arrival = left & ~flag_at[..., None], gain
        for _ in range(self.horizon - 1):
            arrival = gain + self.discount * arrival[:, self._next].amax(2).gather(2, after)
        return arrival


class Goals:
    """Walk through a maze to one kind of object in one quadrant, and choose the right interaction.

    A goal's code marks one each of 4 quadrants, 2 interactions, 5 mazes and 5 kinds of object.
    """

    factors, actions = (4, 2, 5, 5), 6

    def __init__(self, seed: int, *, small: bool = False) -> None:
        self.size, self.least_distance = (5, 3) if small else (11, 11)
        rng, mazes = seeds.numpy_generator(seed, "mazes"), list[Walls]()
        rows, columns = torch.cartesian_prod(*[torch.arange(self.size)] * 2).T
        middle = self.size // 2
        self._quadrants = F.one_hot(2 * (rows > middle) + (columns > middle)).T.bool()
        while len(mazes) < self.factors[2]:
            walls = _maze(rng, self.size)
            if (self._quadrants & self._starts(_distances(walls)).any(1)).any(1).all():
                mazes.append(walls)
        self.walls = torch.stack(mazes)
        self._next = torch.stack([neighbours(walls) for walls in mazes])
        self._distances = torch.stack([_distances(walls) for walls in mazes])

    @classmethod
    def all_codes(cls) -> Bool[Tensor, "goal module"]:
        """All 200 goals."""
        values = torch.tensor(list(itertools.product(*map(range, cls.factors)))).T
        return torch.cat([F.one_hot(factor) for factor in values], 1).bool()

    def examples(self, codes: Tensor, count: int, generator: torch.Generator) -> Steps:
        """`count` optimal episodes for each goal: observations, actions, and which are real."""
        parts = codes.repeat_interleave(count, 0).float().split(self.factors, 1)
        quadrant, interaction, maze, kind = (part.argmax(1) for part in parts)

        def draw(allowed: Tensor, many: int = 1) -> Tensor:
            return torch.multinomial(allowed.float(), many, generator=generator)

        starts, kinds = self._starts(self._distances), self.factors[3]
        target = draw(self._quadrants[quadrant] & starts.any(2)[maze])[:, 0]
        agent, distances = draw(starts[maze, target])[:, 0], self._distances[maze, target]
        episodes, walls = torch.arange(len(maze)), self.walls.flatten(1)[maze]
        others = draw(~walls & ~F.one_hot(target, self.size**2).bool(), kinds - 1)
        scene = torch.zeros(len(maze), self.size**2, kinds + 2)
        shown = (kind[:, None] + torch.arange(kinds)) % kinds
        scene[episodes[:, None], torch.cat([target[:, None], others], 1), shown] = 1
        scene[..., -2] = walls

        lengths = distances[episodes, agent].long() + 1
        steps = torch.arange(int(lengths.max()))
        x = scene[:, None].repeat(1, len(steps), 1, 1)
        y = torch.empty(x.shape[:2], dtype=torch.long)
        for step in steps:
            x[episodes, step, agent, -1] = 1
            there, options = agent == target, self._next[maze, agent]
            move = distances.gather(1, options).argmin(1)
            y[:, step] = torch.where(there, len(MOVES) + interaction, move)
            agent = agent.where(there, options[episodes, move])
        return _concatenated(x, y, steps < lengths[:, None], len(codes))

    def _starts(self, distances: Tensor) -> Tensor:
        return distances.isfinite() & (distances >= self.least_distance)


def _concatenated(x: Tensor, y: Tensor, real: Tensor, tasks: int) -> Steps:
    steps = real.numel() // tasks
    return x.view(tasks, steps, -1), y.view(tasks, steps, *y.shape[2:]), real.view(tasks, steps)


def _maze(rng: np.random.Generator, size: int) -> Walls:
    """Walls grow from random points of a lattice, and never close a loop."""
    walls = np.pad(np.zeros((size, size), bool), 1, constant_values=True)
    for _ in range(27):
        at = 2 * rng.integers(size // 2 + 2, size=2)
        walls[*at] = True
        for move in np.array(MOVES)[rng.integers(len(MOVES), size=97)]:
            to = at + 2 * move
            if to.min() >= 0 and to.max() < len(walls) and not walls[*to]:
                walls[*to] = walls[*(at + move)] = True
                at = to
    return torch.from_numpy(walls[1:-1, 1:-1].copy())


def _distances(walls: Walls) -> Float[Tensor, "cell cell"]:
    adjacent = torch.zeros(walls.numel(), walls.numel()).scatter_(1, neighbours(walls), 1)
    return torch.from_numpy(shortest_path(adjacent.numpy(), unweighted=True)).float()
