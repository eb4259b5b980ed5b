"""The support checks on a million samples, and the generator of the vision study."""

from functools import partial

import numpy as np
import pandas
import torch
from measure import DEVICE, table, timed

import compolens as cl
from compolens.tasks import sprites
from compolens.tasks.shapes import SMALLEST_IMAGE, ShapeTask


def best_shortcut(task, name):
    """The accuracy of picking the highest, the lowest or the least usual of each measure."""
    problems = task.probe(name, 2000, "test")
    ink, places = (problems.images < 255).any(2).float(), torch.arange(task.size).float()
    area = ink.sum((2, 3))
    centre = torch.stack([ink.sum(axis) @ places / area for axis in (2, 3)], -1)
    measures = {"ink": area.log()[..., None], "size": problems.sides.log()[..., None]}
    measures |= {"position": centre, "off centre": (centre - task.size / 2).norm(dim=-1)[..., None]}
    for x in measures.values():
        guesses = torch.cdist(x, x).sum(2).argmax(1), x[..., 0].argmax(1), x[..., 0].argmin(1)
        yield max(float((guess == problems.odd).float().mean()) for guess in guesses)


def checks(count):
    latents = sprites.sample("gap", count, torch.Generator().manual_seed(0)).to(DEVICE)
    options = {"parts": partial(sprites.render, size=64), "progress": False}
    options["compose"] = sprites.COMPOSITIONS["sigmoid"]
    covered, _ = timed(lambda: cl.check_latent_support(latents))
    return f"{count:,}", covered, timed(lambda: cl.check_sufficient_support(latents, **options))[0]


def table_of_factors(rows, count, levels):
    """Text, with levels of very unequal frequency, so that rare combinations are missing."""
    rng, names = np.random.default_rng(0), np.array([f"level {n}" for n in range(levels)])
    shares = 1 / np.arange(1, levels + 1) ** (3 if levels < 100 else 0)
    return pandas.DataFrame(
        {n: rng.choice(names, rows, p=shares / shares.sum()) for n in range(count)}
    )


def factors(rows, count, levels, order):
    data = table_of_factors(rows, count, levels)
    seconds, report = timed(lambda: cl.check_factors(data, order=order))
    missing, repaired = report.to_frame()["missing"], pandas.concat([data, report.repair])
    splitting, _ = timed(lambda: cl.split_factors(repaired, order=order, held_out=0.02))
    sizes = missing.sum(), len(report.repair), missing.max()
    return f"{rows:,}", f"{count} x {levels}", order, *(f"{n:,}" for n in sizes), seconds, splitting


def generator(rule, size):
    task = ShapeTask(rule, size, 0)
    rate = 8000 / timed(lambda: task.base(2000))[0]
    shortcuts = [best_shortcut(task, name) for name in task.subroutines]
    return rule, f"{rate:,.0f}", *map(max, zip(*shortcuts, strict=True))


if __name__ == "__main__":
    columns = ("Samples", "check_latent_support, s", "check_sufficient_support, s")
    table("The support checks", columns, map(checks, (100_000, 1_000_000)))
    columns = ("Rule", "Images a second", "Ink", "Size", "Position", "Off centre")
    rows = (generator(*item) for item in SMALLEST_IMAGE.items())
    table("The shape generator, and the accuracy of shortcuts", columns, rows)
    columns = (
        "Rows",
        "Factors x levels",
        "Order",
        "Missing",
        "Repair",
        "Bound",
        "Check, s",
        "Split, s",
    )
    cl.check_factors(table_of_factors(20, 4, 4))  # compiles the search
    sizes = (
        (10**6, 6, 20, 2),
        (10**6, 20, 10, 2),
        (10**6, 8, 10, 3),
        (10**6, 3, 1000, 2),
    )
    table("Tables of factors", columns, (factors(*size) for size in sizes))
