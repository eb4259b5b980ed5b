"""Every label is worked out again from the pixels, with SciPy."""

import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage

from compolens.tasks.shapes import RULES, SMALLEST_IMAGE, ShapeTask

AROUND = np.ones((3, 3))


def read(image):
    """How many shapes there are, whether all are in nested pairs, and whether all hang together."""
    colors = np.tensordot([1, 256, 256**2], image.numpy().astype(int), 1)
    outlines = [colors == color for color in np.unique(colors)[:-1]]
    assert all(ndimage.label(outline, AROUND)[1] == 1 for outline in outlines)
    filled = [ndimage.binary_fill_holes(outline) for outline in outlines]
    nested = sum((a >= b).all() for a, b in itertools.permutations(filled, 2))
    pieces = ndimage.label(colors < colors.max(), AROUND)[1]
    return {"number": len(outlines), "inside": 2 * nested == len(outlines), "contact": pieces == 1}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("size", [None, 128])
def test_each_set_breaks_what_it_should(rule, size):
    task, count = ShapeTask(rule, size or SMALLEST_IMAGE[rule], 0), 8 if size else 60
    yes, first, second, no = itertools.product([True, False], repeat=2)
    a, b = task.subroutines
    sets = [
        (task.base(count), {yes}, {first, second, no}),
        (task.mask_training(a, count), {yes, first}, {second, no}),
        (task.mask_training(b, count), {yes, second}, {first, no}),
        (task.probe(a, count, "test"), {yes}, {second}),
        (task.probe(b, count, "test"), {yes}, {first}),
    ]
    for problems, regular, odd in sets:
        found = [set(), set()]
        for images, place, has, shapes in zip(*problems[:4], strict=True):
            facts = [read(image) for image in images]
            assert [fact["number"] for fact in facts] == shapes.tolist()
            if "number" in rule:
                right = set(shapes[has[:, task.subroutines.index("number")]].tolist())
                assert len(right) <= 1
                facts = [fact | {"number": fact["number"] in right} for fact in facts]
            for index, fact in enumerate(facts):
                assert [fact[a], fact[b]] == has[index].tolist()
                found[index == place].add((fact[a], fact[b]))
        assert found == [regular, odd] or (size and found[0] <= regular and found[1] <= odd)


@pytest.mark.parametrize("rule", RULES)
def test_neither_ink_nor_position_solves_a_task(rule):
    task = ShapeTask(rule, SMALLEST_IMAGE[rule], 0)
    for name in task.subroutines:
        problems = task.probe(name, 400, "test")
        ink, places = (problems.images < 255).any(2).float(), torch.arange(task.size).float()
        area = ink.sum((2, 3))
        centre = torch.stack([ink.sum(axis) @ places / area for axis in (2, 3)], -1)
        distances = (centre - task.size / 2).norm(dim=-1, keepdim=True)
        for feature in (area.log()[..., None], centre, distances):
            unlike = torch.cdist(feature, feature).sum(2)
            for guess in (unlike.argmax(1), feature[..., 0].argmax(1), feature[..., 0].argmin(1)):
                assert (guess == problems.odd).float().mean() < 0.5
        assert problems.odd.bincount().min() > 70


def test_a_seed_and_a_split_fix_the_images():
    first, again, other = (ShapeTask(RULES[0], 32, seed) for seed in (0, 0, 1))
    assert first.base(2).images.equal(again.base(2).images)
    assert not first.base(2).images.equal(other.base(2).images)
    assert not first.base(2).images.equal(first.base(2, "validation").images)
