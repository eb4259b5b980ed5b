"""The slow, obvious way to explain a unit, with a dense mask for everything: the oracle."""

import itertools
import json

import numpy as np
import pandas
import torch
import torch.nn.functional as F

import compolens as cl

OPERATORS = (np.logical_or, np.logical_and, lambda a, b: a & ~b)


def iou(a, b):
    a, b = np.asarray(a), np.asarray(b)
    return (a & b).sum() / max((a | b).sum(), 1)


def beam(unit, masks, length, width):
    """The best IoU at each length, by the paper's search with equal masks merged."""
    unit, masks = np.asarray(unit), [np.asarray(mask) for mask in masks]
    pool, best = masks, []
    for _ in range(length):
        distinct = {mask.tobytes(): mask for mask in pool if iou(unit, mask) > 0}
        kept = sorted(distinct.values(), key=lambda mask: -iou(unit, mask))[:width]
        best.append(iou(unit, kept[0]) if kept else 0)
        pool = kept + [op(f, c) for f, c, op in itertools.product(kept, masks, OPERATORS)]
    return best


def exhaustive(unit, masks, length):
    """The best IoU at each length, over every chain."""
    unit, masks = np.ravel(unit), np.stack([np.ravel(mask) for mask in masks])
    chains = [masks]
    while len(chains) < length:
        longer = [op(chains[-1][:, None], masks) for op in OPERATORS]
        chains.append(np.concatenate(longer).reshape(-1, len(unit)))
    best = [((c & unit).sum(1) / (c | unit).sum(1).clip(1)).max() for c in chains]
    return list(itertools.accumulate(best, max))


def active(values, *, top=0.005, size=None):
    """Threshold each unit of [sample, unit, *position] at its quantile, as the paper orders it."""
    flat = values.transpose(0, 1).reshape(values.shape[1], -1).double()
    thresholds = torch.quantile(flat, 1 - top, dim=1)
    if size:
        values = F.interpolate(values, size, mode="bilinear", align_corners=False)
    return values > thresholds.view(1, -1, *[1] * (values.ndim - 2)), thresholds


def random_masks(count, shape, seed=0, density=0.3):
    generator = torch.Generator().manual_seed(seed)
    return {f"c{i}": torch.rand(shape, generator=generator) < density for i in range(count)}


def blobs(count, samples, side, seed=0):
    """A box in about half of the samples, for each concept."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, samples, side, side), bool)
    for concept, sample in zip(*np.nonzero(rng.random((count, samples)) < 0.5), strict=True):
        (top, left), (height, width) = rng.integers(side - 2, size=2), rng.integers(2, side, size=2)
        masks[concept, sample, top : top + height, left : left + width] = True
    return {f"c{i}": torch.from_numpy(mask) for i, mask in enumerate(masks)}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def explain(activations, concepts, **options):
    concepts = cl.Concepts.from_masks(concepts) if isinstance(concepts, dict) else concepts
    return cl.explain(activations, concepts, **{"progress": False} | options)


def mask_of(concepts, name):
    return cl.Formula.parse(json.dumps(name)).evaluate(concepts)


def assert_same_results(a, b):
    for view in ("to_frame", "by_length", "top_samples"):
        pandas.testing.assert_frame_equal(getattr(a, view)(), getattr(b, view)(), rtol=1e-4)
