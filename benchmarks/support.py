"""The support checks on a million samples, and the generator of the vision study."""

import time
from functools import partial

import torch

import compolens as cl
from compolens.tasks import sprites
from compolens.tasks.shapes import SMALLEST_IMAGE, ShapeTask


def seconds(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def best_shortcut(task, name):
    """The accuracy of picking the highest, the lowest or the least usual of each measure."""
    problems = task.probe(name, 2000, "test")
    ink, places = (problems.images < 255).any(2).float(), torch.arange(task.size).float()
    area = ink.sum((2, 3))
    centre = torch.stack([ink.sum(axis) @ places / area for axis in (2, 3)], -1)
    measures = {"ink": area.log()[..., None], "size": problems.sides.log()[..., None]}
    measures |= {"position": centre, "off centre": (centre - task.size / 2).norm(dim=-1)[..., None]}
    for measure, x in measures.items():
        guesses = torch.cdist(x, x).sum(2).argmax(1), x[..., 0].argmax(1), x[..., 0].argmin(1)
        yield f"{measure} {max((guess == problems.odd).float().mean() for guess in guesses):.2f}"


def main():
    for count in (100_000, 1_000_000):
        latents = sprites.sample("gap", count, torch.Generator().manual_seed(0))
        covered = seconds(cl.check_latent_support, latents)
        options = {"parts": partial(sprites.render, size=64), "progress": False}
        compose = sprites.COMPOSITIONS["sigmoid"]
        rank = seconds(cl.check_sufficient_support, latents, compose=compose, **options)
        print(f"{count:,} samples: coverage {covered:.1f} s, rank {rank:.1f} s")
    for rule, size in SMALLEST_IMAGE.items():
        task = ShapeTask(rule, size, 0)
        print(f"{rule}: {8000 / seconds(task.base, 2000):,.0f} images a second")
        for name in task.subroutines:
            print(f"  odd in {name}:", ", ".join(best_shortcut(task, name)))


if __name__ == "__main__":
    main()
