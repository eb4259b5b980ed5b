"""Does the recombined score predict generalization? generalization.md has the rule.

Usage: python findings/generalization.py [--train]
It writes the report's figures from the stored results. `--train` first makes those anew.
"""

import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import nn

import compolens as cl

RESULTS = Path(__file__).parent / "results" / "generalization.json"
REPORT = Path(__file__).with_suffix(".md")
FACTORS, LEVELS, SYNONYMS, FILLERS = ["a", "b"], 8, 3, 8
TASKS = {"pair": lambda a, b: 3 * (a % 3) + b % 3, "sum": lambda a, b: a % 3 + b % 3}
HELD_OUT, WIDTHS, REPEATS, FIRST_SEED = (0.25, 0.45, 0.65), (16, 48), 4, 200
PREDICTORS = {
    "recombined": "Recombined",
    "loss": "Training loss",
    "levels": "Probe: levels",
    "remainders": "Probe: remainders",
    "coverage": "`check_factors`",
    "neighbours": "Neighbours",
}


class MLP(nn.Sequential):
    """It sees both levels and four nuisance values, mixed by a fixed random network."""

    sites = ("1", "3", "5")

    def __init__(self, width, answers):
        sizes = itertools.pairwise([32, width, width, width])
        layers = [layer for pair in sizes for layer in (nn.Linear(*pair), nn.ReLU())]
        super().__init__(*layers, nn.Linear(width, answers))
        self.mixing = torch.randn(2 * LEVELS + 4, 64), torch.randn(64, 32) / 8

    def inputs(self, levels):
        causes = [F.one_hot(levels, LEVELS).flatten(1), 0.15 * torch.randn(len(levels), 4)]
        return torch.tanh(torch.cat(causes, 1) @ self.mixing[0]) @ self.mixing[1]


class Transformer(nn.Module):
    """It sees a synonym for each level and two fillers, in any order, and then a query."""

    sites = ("blocks.0", "blocks.1")

    def __init__(self, width, answers):
        super().__init__()
        self.embed = nn.Embedding(2 * LEVELS * SYNONYMS + FILLERS + 1, width)
        nn.init.normal_(self.embed.weight, std=0.1)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 2, 2 * width, 0, batch_first=True, norm_first=True
                )
                for _ in self.sites
            )
        )
        self.head = nn.Linear(width, answers)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens))[:, -1])

    def inputs(self, levels):
        shape, first_filler = levels.shape, 2 * LEVELS * SYNONYMS
        words = (levels + torch.tensor([0, LEVELS])) * SYNONYMS + torch.randint(SYNONYMS, shape)
        tokens = torch.cat([words, first_filler + torch.randint(FILLERS, shape)], 1)
        tokens = tokens.gather(1, torch.rand(tokens.shape).argsort(1))
        return F.pad(tokens, (0, 1), value=first_filler + FILLERS)


FAMILIES = {"MLP": MLP, "transformer": Transformer}


def split(grid, held_out, seed):
    """The first split in which every answer occurs in training."""
    for attempt in itertools.count(1000 * seed):
        seen, unseen = cl.split_factors(grid, factors=FACTORS, held_out=held_out, seed=attempt)
        if seen.answer.nunique() == grid.answer.nunique():
            return seen, unseen


def draw(model, combinations, each):
    """Fresh inputs with their answers, combination by combination."""
    rows = torch.tensor(combinations.to_numpy()).repeat_interleave(each, 0)
    return model.inputs(rows[:, :2]), rows[:, 2]


def train(model, x, y, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * min((step + 1) / 20, 2 - 2 * step / steps, 1)
        rows = torch.randint(len(x), (64,))
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    model.eval()


def recombined(model, x, seen, unseen, seed):
    """The score of each unseen combination, NaN where it has no case, and the verdict."""
    rows = seen.loc[seen.index.repeat(len(x) // len(seen))].to_dict("records")
    result = cl.composition_test(
        model,
        [row | {"input": own} for row, own in zip(rows, x, strict=True)],
        factors=FACTORS,
        unseen=unseen,
        sites=list(model.sites),
        seed=seed,
        batch_size=512,
        progress=False,
    )
    return unseen.merge(result.combinations(), on=FACTORS).recombined.to_numpy(), result.verdict


def probe(model, site, x, labels):
    """For each combination and factor, the accuracy of a ridge probe fitted on the others."""
    found = []
    with model.get_submodule(site).register_forward_hook(lambda *call: found.append(call[2])):
        model(x)
    vectors = (found[0][:, -1] if found[0].ndim == 3 else found[0]).double()
    vectors = ((vectors - vectors.mean(0)) / (vectors.std(0) + 1e-9)).numpy()
    combination, right = np.arange(len(x)) // (len(x) // len(labels)), []
    for number, own in enumerate(labels):
        others = combination != number
        mean, targets = vectors[others].mean(0), np.eye(LEVELS)[labels[combination[others]].T]
        fit = vectors[others] - mean
        weights = np.linalg.solve(fit.T @ fit + 10 * np.eye(len(mean)), fit.T @ targets)
        scores = (vectors[~others] - mean) @ weights + targets.mean(1, keepdims=True)
        right.append((own == scores.argmax(2).T).mean(0))
    return np.array(right)


def measure(task, family, held_out, width, seed, steps=400, levels=LEVELS):
    """Train one model. Each list has a value for each of its held-out combinations."""
    torch.manual_seed(seed)
    grid = pandas.DataFrame(itertools.product(range(levels), repeat=2), columns=FACTORS)
    grid["answer"] = TASKS[task](grid.a, grid.b)
    seen, unseen = split(grid, held_out, seed)
    model = FAMILIES[family](width, grid.answer.nunique())
    x, y = draw(model, seen, 64)
    train(model, x, y, steps)

    known, new = seen[FACTORS].to_numpy(), unseen[FACTORS].to_numpy()
    shared = new[:, None] == known  # unseen, seen, factor
    near = shared.any(2)
    missing = cl.check_factors(seen[FACTORS], thin=0).missing[FACTORS].to_numpy(int)
    with torch.no_grad():
        losses = F.cross_entropy(model(x).double(), y, reduction="none").view(len(seen), -1)
        losses = losses.mean(1).numpy()
        fresh, answers = draw(model, seen, 16)
        scores, verdict = recombined(model, fresh, seen, unseen, seed)
        mean = 0.0 if np.isnan(scores).all() else np.nanmean(scores)
        found = {
            "recombined": (mean, np.nan_to_num(scores, nan=mean)),
            "loss": (-np.log(losses.mean()), -np.log(near @ losses / near.sum(1))),
            "coverage": (1 - len(missing) / len(grid), -(new[:, None] == missing).any(2).sum(1)),
        }
        for name, labels in (("levels", known), ("remainders", known % 3)):
            right = max((probe(model, site, fresh, labels) for site in model.sites), key=np.mean)
            found[name] = right.mean(), ((shared * right).sum(1) / shared.sum(1)).prod(1)
        alike = (near & (unseen.answer.to_numpy()[:, None] == seen.answer.to_numpy())).sum(1)
        found["neighbours"] = alike.mean(), alike
        # No held-out input exists until here.
        x, y = draw(model, unseen, 50)
        accuracy = (model(x).argmax(1) == y).view(len(unseen), -1).double().mean(1).numpy()
        found["accuracy"] = accuracy.mean(), accuracy
        on_seen = (model(fresh).argmax(1) == answers).double().mean().item()
    run = {"task": task, "family": family, "held_out": held_out, "width": width, "seed": seed}
    run |= {"verdict": verdict, "seen": round(on_seen, 3), "no_case": int(np.isnan(scores).sum())}
    run["model"] = {name: round(float(whole), 4) for name, (whole, _) in found.items()}
    run["combinations"] = {name: each.round(3).tolist() for name, (_, each) in found.items()}
    return run


def spearman(x, y, strata):
    """For each row, the correlation of the ranks within strata. Constant ranks give 0."""
    x, y = (
        np.hstack([rankdata(v[:, own], axis=1) - (len(own) + 1) / 2 for own in strata])
        for v in (x, y)
    )
    return (x * y).sum(1) / np.sqrt((x * x).sum(1) * (y * y).sum(1)).clip(1e-9)


def aucs(runs, name, counts):
    """Pooled and within models, for each row of `counts`: how often each model is drawn."""
    scores = [np.array(run["combinations"][name]) for run in runs]
    good = [np.array(run["combinations"]["accuracy"]) > 0.5 for run in runs]
    passed = np.concatenate([own[mask] for own, mask in zip(scores, good, strict=True)])
    owner = np.repeat(np.arange(len(runs)), [mask.sum() for mask in good])
    wins = []
    for own, mask in zip(scores, good, strict=True):
        failed = np.sort(own[~mask])
        below = (failed.searchsorted(passed, "left") + failed.searchsorted(passed, "right")) / 2
        wins.append(np.bincount(owner, below, len(runs)))
    wins, pairs = np.array(wins), np.outer([(~g).sum() for g in good], [g.sum() for g in good])
    pooled = (counts @ wins * counts).sum(1) / (counts @ pairs * counts).sum(1)
    mixed = pairs.diagonal() > 0
    within = wins.diagonal()[mixed] / pairs.diagonal()[mixed]
    return pooled, counts[:, mixed] @ within / counts[:, mixed].sum(1)


def measures(runs, draws=1000):
    """For each predictor, the five measures: on the models as they are, then on each resample."""
    table, rng = pandas.DataFrame(runs), np.random.default_rng(0)
    cells, coverages = (
        list(table.groupby(keys).indices.values())
        for keys in (["task", "family", "held_out"], "held_out")
    )
    drawn = np.tile(np.arange(len(runs)), (draws + 1, 1))
    for own in cells:
        drawn[1:, own] = rng.choice(own, (draws, len(own)))
    counts = np.array([np.bincount(row, minlength=len(runs)) for row in drawn], float)
    models, found = pandas.DataFrame(list(table.model)), {}
    for name in PREDICTORS:
        x, y = (models[key].to_numpy()[drawn] for key in (name, "accuracy"))
        over_models = [spearman(x, y, s) for s in ([np.arange(len(runs))], coverages, cells)]
        found[name] = np.array([*over_models, *aucs(runs, name, counts)])
    return found


def figures(runs):
    """The table, and the counts and means below it."""

    def cell(values, ours):
        low, high = np.quantile(values[1:], [0.025, 0.975])
        least, most = np.quantile((ours - values)[1:], [0.025, 0.975])
        mark = " ▼" if least > 0 else " ▲" if most < 0 else ""
        return f"{values[0]:z.2f} [{low:z.2f}, {high:z.2f}]{mark}"

    found = measures(runs)
    header = ["Predictor", "Models: all", "**Same coverage**", "Same cell"]
    header += ["Combinations: all", "**Same model**"]
    rows = [[text, *map(cell, found[n], found["recombined"])] for n, text in PREDICTORS.items()]
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    good = [np.array(run["combinations"]["accuracy"]) > 0.5 for run in runs]
    table = pandas.DataFrame([run | run["model"] for run in runs])
    means = table.groupby(["task", "family"])[["accuracy", "recombined"]].mean()
    each = (f"{t} {f} {a:.2f} ({r:.2f})" for (t, f), a, r in means.itertuples())
    best = table[table.accuracy >= 0.95]
    return "\n".join(lines) + (
        f"\n\nAccuracy on seen combinations is at least {table.seen.min():.2f}. Of "
        f"{sum(map(len, good)):,} held-out ones, {sum(map(sum, good)):,} generalize and "
        f"{table.no_case.sum()} have no case; {sum(0 < g.mean() < 1 for g in good)} models have "
        f"both outcomes.\nMean held-out accuracy (and recombined score): {', '.join(each)}.\n"
        f"Of {len(best)} models that reach 0.95, {sum(best.verdict == 'joint')} are `joint`.\n"
    )


def rewritten():
    """The report's text, with its figures written anew."""
    block = r"(?<=<!-- findings/generalization.py -->\n).*?(?=<!-- end -->)"
    text = figures(json.loads(RESULTS.read_text("utf-8")))
    return re.sub(block, f"\n{text}\n", REPORT.read_text("utf-8"), flags=re.S)


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["--train"]):
        sys.exit(__doc__)
    if sys.argv[1:]:
        torch.set_num_threads(1)
        design = itertools.product(range(REPEATS), TASKS, FAMILIES, HELD_OUT, WIDTHS)
        runs = [measure(*own[1:], seed) for seed, own in enumerate(design, FIRST_SEED)]
        lines = (json.dumps(run, separators=(",", ":")) for run in runs)
        RESULTS.write_text("[\n" + ",\n".join(lines) + "\n]\n", "utf-8")
    REPORT.write_text(rewritten(), "utf-8")
