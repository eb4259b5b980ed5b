"""One seed of the syntax study: train an encoder-decoder, mask it, and erase syntax from both."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compolens.core.data.padding import padded, padded_tokens
from compolens.core.results import saved
from compolens.core.runtime.seeds import fork_rng, numpy_generator
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.run.reading import read_activations
from compolens.run.scorer import Scorer
from compolens.run.scores.exact_match import exact_match
from compolens.run.scores.losses import next_token
from compolens.studies.common.fine_tuning import Plan, fine_tune
from compolens.studies.syntax.corpus import NO_GLOSS, SCOPES, Corpus, Labelled, Sizes
from compolens.subnetworks.find import find_subnetwork
from compolens.subnetworks.subnetwork import Subnetwork
from compolens.syntax import labelling
from compolens.syntax.causal.result import CausalTest
from compolens.syntax.causal.run import checkpoint_sweep
from compolens.syntax.erasers import probe
from compolens.syntax.erasers.fit import fit_scrubber
from compolens.syntax.erasers.scrubber import Scrubber
from compolens.tasks.parallel import Pair

_PAD, _START, _END = range(3)
_SITES = ["*.encoder.layers.*.self_attn_layer_norm", "*.encoder.layers.*.final_layer_norm"]
_SCORED = ("test", "generalization")
_EVAL_BATCH, _GLOSSED = 256, 1000
_PREPOSITIONS = {"in", "on", "beside"}  # those of our grammar, of COGS, and of Kumon and Yanaka


@dataclass(frozen=True, kw_only=True)
class Preset:
    """All settings of a run, except its seed and its data.

    Attributes:
        steps: The training steps for each task. Data from files gets `file_factor` times as many.
        kept: The shares of the training after which a checkpoint is kept and tested.
        scopes: The kinds of feature to erase. Earlier checkpoints get only the `early_scopes`.
        mask: Arguments of `find_subnetwork`.
        pairs: How many minimal pairs of each BLiMP paradigm a pretrained model is scored on.
    """

    name: str
    experiments: tuple[tuple[str, str], ...]
    sizes: Sizes
    width: int
    hidden: int
    layers: int
    dropout: float
    batch_size: int
    steps: dict[str, int]
    learning_rate: float
    kept: tuple[float, ...]
    mask: dict[str, Any]
    pairs: int
    scopes: tuple[str, ...] = SCOPES
    early_scopes: tuple[str, ...] = SCOPES
    seeds: int = 3
    file_factor: int = 1
    controls: int = 3
    beams: int = 1
    resumes: bool = False


@dataclass(frozen=True)
class Outcome:
    """What one seed gave.

    Attributes:
        sweep: The causal test at each checkpoint.
        masks: For the last checkpoint: the density, and the controls' generalization.
        words: The word-level control under each erasure.
        specificity: Under each erasure, the test score with and without a PP in the sentence.
    """

    seed: int
    sweep: CausalTest
    masks: dict[str, float]
    words: list[dict[str, Any]]
    specificity: Sequence[dict[str, Any]] = ()

    @property
    def final(self) -> CausalTest:
        """The test at the last checkpoint."""
        return self.sweep.at(self.sweep.to_frame()["step"].max())


class SeedRun:
    """A corpus in tokens, and the models that are trained on it."""

    def __init__(
        self, corpus: Corpus, preset: Preset, seed: int, device: torch.device, folder: Path
    ) -> None:
        self._corpus, self._preset, self._seed = corpus, preset, seed
        self._device, self._folder = device, folder
        rows = [row for pairs in corpus.splits.values() for pair in pairs for row in pair[:2]]
        rows += [row[0] for part in (*corpus.features.values(), corpus.glosses) for row in part]
        self._ids = {w: i for i, w in enumerate(sorted({w for row in rows for w in row}), _END + 1)}
        self._longest = max(map(len, rows)) + 8
        sizes = {"train": preset.batch_size, "mask": preset.batch_size}
        self._data = {
            name: self._batches(pairs, sizes.get(name, _EVAL_BATCH), tagged=name in _SCORED)
            for name, pairs in corpus.splits.items()
        }
        self._score = partial(exact_match, beams=preset.beams)

    def run(self, steps: int) -> tuple[Any, ...]:
        """Train, and save the test of each checkpoint. Returns an outcome's three controls."""
        early = self._train(steps)
        last = {steps: early.pop(steps)}
        model, found = self._load(last[steps]), list[Subnetwork]()

        def subnetwork(model: Any) -> Subnetwork:
            found.append(self._find(model, f"step-{[*early, steps][len(found)]}"))
            return found[-1]

        sweep = partial(
            checkpoint_sweep,
            data={name: self._data[name] for name in _SCORED if name in self._data},
            load=self._load,
            score=self._score,
            subnetwork=subnetwork if "mask" in self._data else None,
            controls=self._preset.controls,
            seed=self._seed,
        )
        fit = partial(fit_scrubber, model, sites=_SITES, progress=False)
        with warnings.catch_warnings():  # the report shows the outcome of every check
            warnings.filterwarnings("ignore", "The erasure is not verified|Fewer than")
            scrubbers = {
                name: fit(self._tagged(rows), labels=partial(_tags, name))
                for name, rows in self._corpus.features.items()
            }
            some = {k: s for k, s in scrubbers.items() if k.startswith(self._preset.early_scopes)}
            parts = [sweep(early, scrubbers=some or scrubbers)] if early else []
            parts.append(sweep(last, scrubbers=scrubbers))
        CausalTest._joined(parts).save(self._folder / "sweep")
        masks = self._mask_controls(model, found[-1]) if found else {}
        return masks, self._word_control(model, scrubbers), self._specificity(model, scrubbers)

    def _train(self, steps: int) -> dict[int, Path]:
        preset, model = self._preset, self._untrained()
        kept = sorted({max(1, round(share * steps)) for share in preset.kept})
        folders = {step: self._folder / "checkpoints" / f"step-{step}" for step in kept}

        def keep(step: int) -> None:
            if step in folders:
                weights = {name: p.detach().clone() for name, p in model.named_parameters()}
                saved.save(folders[step], "Checkpoint", {"vocabulary": list(self._ids)}, weights)

        fine_tune(
            model,
            next_token,
            self._data["train"],
            self._data["validation"],
            Plan(steps, preset.learning_rate, max(steps // 25, 500), weight_decay=0.1),
            seed=self._seed,
            checkpoint=self._folder / "checkpoints" / "training" if preset.resumes else None,
            after_step=keep,
            train_mode=True,
        )
        return folders

    def _untrained(self) -> Any:
        from transformers import MarianConfig, MarianMTModel

        preset = self._preset
        stack = {"layers": preset.layers, "attention_heads": 4, "ffn_dim": preset.hidden}
        config = MarianConfig(
            **{f"{side}_{key}": v for side in ("encoder", "decoder") for key, v in stack.items()},
            vocab_size=len(self._ids) + _END + 1,
            d_model=preset.width,
            max_position_embeddings=self._longest,
            activation_function="relu",
            dropout=preset.dropout,
            scale_embedding=True,
            pad_token_id=_PAD,
            decoder_start_token_id=_START,
            eos_token_id=_END,
            forced_eos_token_id=None,
        )
        with fork_rng(self._seed):
            model = MarianMTModel(config)
            for parameter in model.parameters():
                if parameter.ndim > 1 and parameter.requires_grad:
                    nn.init.xavier_uniform_(parameter)
        return model.to(self._device).eval()

    def _load(self, folder: Path) -> Any:
        model, weights = self._untrained(), saved.load(folder, "Checkpoint")[1]
        for name, parameter in model.named_parameters():
            parameter.detach().copy_(weights[name])
        return model

    def _find(self, model: Any, name: str) -> Subnetwork:
        resumed = self._folder / "checkpoints" / f"mask-{name}" if self._preset.resumes else None
        options: dict[str, Any] = self._preset.mask | {"seed": self._seed, "checkpoint": resumed}
        found = find_subnetwork(
            model, self._data["mask"], loss=next_token, weights="*.layers.*", **options
        )
        found.save(self._folder / "subnetworks" / name)
        return found

    def _mask_controls(self, model: Any, found: Subnetwork) -> dict[str, float]:
        untrained = self._untrained()
        return {
            "density": found.density,
            "validation": self._accuracy(model, found, "mask validation"),
            "random mask": self._accuracy(model, found.control(seed=self._seed)),
            "untrained, masked": self._accuracy(untrained, self._find(untrained, "untrained")),
        }

    def _accuracy(self, model: Any, mask: Subnetwork, split: str = "generalization") -> float:
        return self._means(model, {split: self._data[split]}, mask.only(model))[split]

    def _means(self, model: Any, data: dict[str, Any], block: Any) -> dict[str, float]:
        with frozen(host := host_of(model), self._seed) as reseed:
            scores = Scorer(host, self._score, data, reseed)(block)
        return {name: float(values.mean()) for name, values in scores.items()}

    def _specificity(self, model: Any, scrubbers: dict[str, Scrubber]) -> list[dict[str, Any]]:
        """Which test sentences does an erasure harm: only those with a PP, or the others too?"""
        kinds: dict[str, list[Pair]] = {"no PP": [], "PP": []}
        for pair in self._corpus.splits["test"]:
            kinds["no PP" if _PREPOSITIONS.isdisjoint(pair.source) else "PP"].append(pair)
        if not all(kinds.values()):
            return []
        data = {kind: self._batches(pairs, _EVAL_BATCH) for kind, pairs in kinds.items()}
        blocks = {"no erasure": nullcontext()} | {k: s.applied(model) for k, s in scrubbers.items()}
        return [{"condition": k} | self._means(model, data, block) for k, block in blocks.items()]

    def _word_control(self, model: Any, scrubbers: dict[str, Scrubber]) -> list[dict[str, Any]]:
        """Can a linear probe still translate each content word, at the encoder's last site?"""
        rows = self._corpus.glosses[:_GLOSSED]
        if not rows:
            return []
        batches = self._tagged([(w, [None if g == NO_GLOSS else g for g in gs]) for w, gs in rows])
        tags = torch.cat([batch["tags"][batch["tags"] >= 0] for batch in batches]).to(self._device)
        truth, halves = F.one_hot(tags).bool(), torch.arange(len(tags), device=tags.device) % 2 == 0
        site = next(iter(scrubbers.values())).sites[-1]

        def accuracy() -> float:
            read = partial(read_activations, model, sites=site, progress=False)
            states = torch.cat([read([batch])[site][batch["tags"] >= 0] for batch in batches])
            return probe.accuracy(probe.predict(states, truth, halves), truth, classes=True)

        scores = {"commonest word": float(truth.float().mean(0).max()), "no erasure": accuracy()}
        for name, scrubber in scrubbers.items():
            with scrubber.applied(model):
                scores[name] = accuracy()
        return [{"condition": name, "accuracy": value} for name, value in scores.items()]

    def _encoded(self, words: Sequence[str]) -> list[int]:
        return [*(self._ids[word] for word in words), _END]

    def _tagged(self, rows: Labelled) -> list[dict[str, Any]]:
        return self._tagged_in_order(sorted(rows, key=lambda row: len(row[0])))

    def _tagged_in_order(self, rows: Labelled) -> list[dict[str, Any]]:
        # As in the paper, the erasers are also fitted on the end token, which has no label.
        labels: list[list[Any]] = [
            [*row, set() if isinstance(row[0], set) else None] for _, row in rows
        ]
        return labelling.batches([self._encoded(w) for w, _ in rows], labels, _EVAL_BATCH, _PAD)

    def _batches(
        self, pairs: list[Pair], size: int, tagged: bool = False
    ) -> list[dict[str, Tensor]]:
        """Batches of sentences of about one length, so that they need little padding.

        `tagged` adds each feature's labels under its name, to verify its erasure on them.
        """
        jitter = numpy_generator(self._seed, "batches").uniform(0.7, 1.3, len(pairs))
        order = sorted(
            range(len(pairs)), key=lambda index: len(pairs[index].target) * jitter[index]
        )
        batches = []
        for start in range(0, len(order), size):
            part = [pairs[index] for index in order[start : start + size]]
            ids, labels = ([self._encoded(pair[side]) for pair in part] for side in (0, 1))
            batches.append(padded_tokens(ids, _PAD) | {"labels": padded(labels, -100)})
        for name, known in self._corpus.scored.items() if tagged else ():
            marks = dict(known)
            rows = [(pairs[index].source, marks[pairs[index].source]) for index in order]
            if any(any(labels) for _, labels in rows):
                for batch, own in zip(batches, self._tagged_in_order(rows), strict=True):
                    batch[name] = own["tags"]
        return batches


def _tags(feature: str, batch: dict[str, Any]) -> Tensor:
    """A fit's batch has the labels of one feature, and a scored batch those of several."""
    return batch["tags" if "tags" in batch else feature]
