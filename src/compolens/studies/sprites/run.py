"""Which training supports let a model generalize? Wiedemer et al. (2023), arXiv 2307.05596."""

from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compolens.core.data.tables import frame
from compolens.core.runtime import seeds
from compolens.studies.common.fine_tuning import Plan, fine_tune
from compolens.studies.common.output import Output
from compolens.studies.sprites import models, report
from compolens.support.latents import LatentSupport, check_latent_support
from compolens.support.sufficient import check_sufficient_support
from compolens.tasks import sprites

_CHUNK, _CELLS, _SHOWN = 500, 8, 8


@dataclass(frozen=True)
class Run:
    """One model and its training set. `published` is the paper's R² on the whole space."""

    support: str
    published: float | None
    composition: str = "sigmoid"
    model: str = "compositional"
    head: str = "published"


@dataclass(frozen=True)
class Preset:
    """All settings of a run, except its seed."""

    name: str
    runs: tuple[Run, ...]
    size: int
    parameters: int
    samples: int
    test_samples: int
    steps: int
    batch_size: int
    learning_rate: float
    seeds: int
    resumes: bool = False


_ORTHOGONAL, _GAP = Run("orthogonal", 0.951), Run("gap", 0.895)
_COMPOSITIONAL = (
    *(Run("random", 0.957), _ORTHOGONAL, Run("gaussian", 0.951), Run("broad orthogonal", 0.954)),
    *(_GAP, Run("diagonal 0.2", 0.955), Run("diagonal 0.1", 0.945), Run("diagonal 0.05", 0.589)),
    Run("orthogonal", 0.979, "alpha"),
    *(Run("orthogonal", None, composition) for composition in ("addition", "occlusion")),
)
_MONOLITHIC = (
    Run("orthogonal", -0.5, model="monolithic"),
    Run("random", 0.931, model="monolithic"),
)
# The quick settings were chosen on seed 100.
_QUICK_RUNS = (
    *(replace(run, head="polygon") for run in _COMPOSITIONAL),
    *(replace(run, head="pixels") for run in (_ORTHOGONAL, _GAP, *_MONOLITHIC)),
)
_QUICK = Preset("quick", _QUICK_RUNS, 16, 100_000, 50_000, 10_000, 2500, 64, 0.01, seeds=1)
# Only free pixels: the polygon decoder has translation built in. Chosen on seed 100, by the fit.
_MEDIUM_RUNS = (_ORTHOGONAL, _GAP, _COMPOSITIONAL[5], _COMPOSITIONAL[7], _MONOLITHIC[0])
_MEDIUM = replace(_QUICK, name="medium", steps=10_000, resumes=True)
_MEDIUM = replace(_MEDIUM, runs=tuple(replace(run, head="pixels") for run in _MEDIUM_RUNS))
_PAPER_RUNS = _COMPOSITIONAL + _MONOLITHIC
_PAPER = Preset(
    "paper", _PAPER_RUNS, 64, 560_000, 100_000, 10_000, 392_000, 512, 1e-3, seeds=5, resumes=True
)
PRESETS = {preset.name: preset for preset in (_QUICK, _MEDIUM, _PAPER)}


def run(out: Path, preset: Preset, **options: Any) -> None:
    """Check each support, train on it, and compare the prediction with the result."""
    output = Output("sprites", out, preset, **options)
    experiment = cache(lambda own: _Experiment(preset, own, output.device))

    def outcome(key: tuple[Run, int]) -> dict[str, Any]:
        row = output.remembered(key, partial(experiment(key[1]).outcome, key[0]))
        print(f"{report.title(row)}: R² {row['r2_all']:.3f}", flush=True)
        return row

    own_seeds = output.seeds(preset.seeds)
    rows = output.spread(outcome, [(one, own) for own in own_seeds for one in preset.runs])
    print(report.summary(rows).to_string(index=False))
    output.write_results({"runs": [{k: v for k, v in r.items() if k != "pictures"} for r in rows]})
    report.write(output, rows, experiment(own_seeds[-1]).coverage("gap"))


class _Experiment:
    """One seed. All models are tested on the same scenes."""

    def __init__(self, preset: Preset, seed: int, device: torch.device) -> None:
        self._preset, self._seed, self._device = preset, seed, device
        self._test = self._sample("random", preset.test_samples, "test")
        self.coverage = cache(self._coverage)

    def outcome(self, run: Run, checkpoint: Path | None) -> dict[str, Any]:
        preset, latents = self._preset, self._sample(run.support, self._preset.samples, "train")
        rank = check_sufficient_support(
            latents,
            parts=partial(sprites.render, size=preset.size, alpha=run.composition == "alpha"),
            compose=sprites.COMPOSITIONS[run.composition],
            probes=32,
            seed=self._seed,
            progress=False,
        )
        row = asdict(run) | {"seed": self._seed, "sufficient": rank.sufficient}
        row |= {"covered": self.coverage(run.support).compositional}
        model = self._trained(run, latents, checkpoint)
        own = self._sample(run.support, preset.test_samples, "test")
        row |= {"parameters": models.count(model), "r2_id": self._score(model, run, own)[0]}
        row["r2_all"], errors = self._score(model, run, self._test)
        places, ends = self._test[:, :, 0].numpy(), [(sprites.LOW[0], sprites.HIGH[0])] * 2
        sums, counts = (np.histogramdd(places, _CELLS, ends, weights=w)[0] for w in (errors, None))
        with torch.no_grad():
            shown = self._test[:_SHOWN].to(self._device)
            pictures = torch.stack([self._scenes(shown, run), model(shown)]).clamp(0, 1) * 255
        return row | {
            "errors": (sums / counts.clip(1)).tolist(),
            "pictures": pictures.byte().tolist(),
        }

    def _coverage(self, support: str) -> LatentSupport:
        train = self._sample(support, self._preset.samples, "train")
        names = {side: [f"{side} {f}" for f in sprites.FACTORS] for side in ("front", "back")}
        columns = [name for own in names.values() for name in own]
        tables = [frame(z.flatten(1).numpy(), columns) for z in (train, self._test)]
        return check_latent_support(
            tables[0], test=tables[1], components=names, seed=self._seed, progress=False
        )

    def _trained(self, run: Run, latents: Tensor, checkpoint: Path | None) -> nn.Module:
        preset, given = self._preset, run.composition if run.model == "compositional" else None
        with seeds.fork_rng(self._seed):
            model = models.build(run.head, given, preset.size, preset.parameters)

        def loss(model: nn.Module, batch: Tensor) -> Tensor:
            # Scaled up, because most pixels are black and the mean error is tiny.
            return 100 * F.mse_loss(model(batch), self._scenes(batch, run))

        plan = Plan(preset.steps, preset.learning_rate, max(preset.steps // 20, 1), 1e-5)
        train = latents.split(preset.batch_size)
        validation = self._sample(run.support, _CHUNK, "fit")
        options: dict[str, Any] = {"seed": self._seed, "checkpoint": checkpoint}
        fine_tune(model.to(self._device), loss, train, [validation], plan, **options)
        return model

    @torch.no_grad()
    def _score(self, model: nn.Module, run: Run, latents: Tensor) -> tuple[float, np.ndarray]:
        """R², and each scene's squared error as a share of the variance."""
        errors, (total, squares) = [], torch.zeros(2, device=self._device)
        for part in latents.to(self._device).split(_CHUNK):
            scenes = self._scenes(part, run).flatten(1)
            errors.append((model(part).flatten(1) - scenes).square().sum(1))
            total, squares = total + scenes.sum(0), squares + scenes.square().sum()
        variance = squares / len(latents) - (total / len(latents)).square().sum()
        shares = (torch.cat(errors) / variance).cpu().double().numpy()
        return float(1 - shares.mean()), shares

    def _scenes(self, latents: Tensor, run: Run) -> sprites.Images:
        return sprites.scenes(latents, self._preset.size, run.composition)

    def _sample(self, support: str, count: int, purpose: str) -> sprites.Latents:
        return sprites.sample(support, count, seeds.generator(self._seed, support, purpose))
