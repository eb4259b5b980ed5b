"""How often `explain` misses a true label, and how often it gives a false one.

Usage: python benchmarks/label_errors.py [FIRST_SEED]. No setting was chosen on the default seeds.
"""

import sys
import warnings

import numpy as np
import probe_sets
import torch
import torch.nn.functional as F
from measure import table

import compolens as cl

RUNS, IMAGES, SIDE, CONCEPTS, UNITS = 20, 400, 28, 100, 512


def explain(activations, concepts, seed, **options):
    return cl.explain(activations, concepts, seed=seed, progress=False, **options)


def from_layers(layers, names):
    return cl.Concepts.from_label_maps(list(layers), names, ignore=-1)


def passing(found):
    return (found.to_frame()["q_value"] <= 0.05).to_numpy()


def rare_concept(seed, height):
    """Unit 0 rises by `height` deviations on a concept in 5 images. All other units are noise."""
    layers, names, _ = probe_sets.pictures(IMAGES, SIDE, CONCEPTS, 1, seed)
    rng, rare = np.random.default_rng(seed), np.full((1, IMAGES, SIDE, SIDE), -1, np.int16)
    for image in rng.choice(IMAGES, 5, replace=False):
        rows, columns = rng.integers(SIDE // 4, 2 * SIDE // 3, 2)
        top, left = rng.integers(SIDE - rows), rng.integers(SIDE - columns)
        rare[0, image, top : top + rows, left : left + columns] = CONCEPTS
    values = torch.randn(IMAGES, UNITS, 7, 7)
    values[:, 0] += height * F.adaptive_avg_pool2d(torch.from_numpy(rare[0] > 0).float(), 7)
    found = explain(values, from_layers([*layers, *rare], [*names, "rare"]), seed)
    false = passing(found)[1:].sum() / max(passing(found).sum(), 1)
    return 0 in found.units("rare"), false


def unrelated(seed, frames, **options):
    """Whether any unit passes with the concepts of other images. Each image pans over `frames`."""
    count = IMAGES // frames
    layers, names, _ = probe_sets.pictures(count, SIDE + frames - 1, CONCEPTS, 1, seed)
    layers = np.stack([layers[..., :SIDE, n : n + SIDE] for n in range(frames)], 2)
    values = probe_sets.pictures(count, SIDE, CONCEPTS, UNITS // 4, seed + RUNS)[2]
    wide = F.interpolate(values, (7, SIDE + frames - 1), mode="bilinear")
    values = torch.stack([wide[..., n : n + SIDE : SIDE // 7] for n in range(frames)], 1)
    layers, values = layers.reshape(4, IMAGES, SIDE, SIDE), values.flatten(0, 1)
    values += 0.1 * torch.randn(values.shape)
    return passing(explain(values, from_layers(layers, names), seed, **options)).any()


def with_xor(seed, text):
    """The shares of 25 noisy units that get their formula, and that get any XOR."""
    masks = {f"c{index}": torch.rand(600) < 0.5 for index in range(30)}
    concepts, planted = cl.Concepts.from_masks(masks), cl.Formula.parse(text)
    units = planted.evaluate(concepts)[:, None] ^ (torch.rand(600, 25) < 0.1)
    found = explain(units, concepts, seed)
    formulas = [found.formula(unit) for unit in range(25)]
    return formulas.count(planted) / 25, sum("XOR" in str(own) for own in formulas) / 25


def main():
    first = int(sys.argv[1]) if sys.argv[1:] else 7000
    warnings.filterwarnings("ignore", "The test has too little power")

    def mean(case, *arguments, **options):
        results = []
        for seed in range(first, first + RUNS):
            torch.manual_seed(seed)
            results.append(case(seed, *arguments, **options))
        return np.mean(results, 0)

    rows = [(height, *mean(rare_concept, height)) for height in (2, 3, 5)]
    columns = ("Response, in deviations", "Share of runs that find it", "False discovery rate")
    table(f"A concept in 5 of {IMAGES} images, and 1 of {UNITS} units", columns, rows)
    rows = [
        ("independent images", mean(unrelated, 1)),
        ("40 pans of 10 frames", mean(unrelated, 10)),
        ("the same, declared independent", mean(unrelated, 10, groups=range(IMAGES))),
    ]
    table("Units with unrelated concepts", ("Samples", "Share of runs with a discovery"), rows)
    texts = ("c0 XOR c1", "NOT (c0 XOR c1)", "c0 OR c1", "c0 AND NOT c1", "c0")
    rows = [(text, *mean(with_xor, text)) for text in texts]
    table("Noisy units with a known formula", ("Formula", "Recovered", "Has XOR"), rows)


if __name__ == "__main__":
    main()
