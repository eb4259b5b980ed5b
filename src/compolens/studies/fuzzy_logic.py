"""Does attention across heads code the task? The fuzzy logic of Schug et al., arXiv 2406.05816."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from compolens.core.runtime import seeds
from compolens.hypernets.probes.attention import AttentionProbe, probe_attention
from compolens.report.page import Figure, Section
from compolens.studies.common.fine_tuning import Plan, fine_tune
from compolens.studies.common.output import Output
from compolens.tasks.fuzzy_logic import FuzzyLogic

_BATCH, _QUERIES, _PROMPTS_PER_TASK = 16, 17, 20
_WIDTH, _HEADS, _LAYERS = 64, 8, 2

Prompts = Float[Tensor, "prompt position variable_or_value"]
States = Float[Tensor, "prompt position width"]


def trial(output: Output, steps: int, seed: int) -> dict[str, Any]:
    """Train on the seen pairs of terms, and probe the attention on the others."""
    tasks, name = FuzzyLogic(seed), f"fuzzy-logic-{seed}"
    with seeds.fork_rng(seed):
        model = _Transformer(tasks.variables).to(output.device).eval()
    untrained = _probe(model, tasks, seed)
    train = _FreshBatches(tasks, seeds.derive(seed, "training"), steps)
    validation = _FreshBatches(tasks, seeds.derive(seed, "validation"), 8)
    plan = Plan(steps, 5e-3, max(steps // 10, 1), weight_decay=0.03)
    checkpoint = output.checkpoint(name)
    fine_tune(model, _loss, train, validation, plan, seed=seed, checkpoint=checkpoint)

    record: dict[str, Any] = {"name": name}
    generator = seeds.generator(seed, "test")
    for split, masks in {"seen": tasks.seen, "unseen": tasks.unseen}.items():
        prompts = tasks.prompts(masks.repeat(_PROMPTS_PER_TASK, 1), _QUERIES, generator)
        with torch.no_grad():
            error = _loss(model, prompts.to(output.device)).item()
        record[f"{split}_r2"] = 1 - error / prompts[..., -1].var().item()
    attention = _probe(model, tasks, seed)
    attention.save(output.folder / name / "attention")
    print(f"\n{name}\n{_competence(record)}\n{attention.explanation}")
    probes = {"attention": attention, "untrained_attention": untrained}
    return record | {key: probe.to_frame().to_dict("records") for key, probe in probes.items()}


def section(record: dict[str, Any], output: Output) -> Section:
    """One trial's part of the page."""
    attention = AttentionProbe.load(output.folder / record["name"] / "attention")
    control = max(row["r2"] for row in record["untrained_attention"])
    parts = [
        "A transformer learns in context which two of 16 terms make up a function of fuzzy logic. "
        f"Half of the pairs are held out, from it and from the probe. {_competence(record)}",
        f"{attention.explanation} Before training, the best R² was {control:.2f}.",
        Figure.of(attention.plot(), "Terms, decoded from the query's attention to itself."),
    ]
    return Section(record["name"], parts)


def _competence(record: dict[str, Any]) -> str:
    return (
        f"Its predictions have an R² of {record['seen_r2']:.2f} on the pairs that it trained on, "
        f"and {record['unseen_r2']:.2f} on the others."
    )


def _probe(model: nn.Module, tasks: FuzzyLogic, seed: int) -> AttentionProbe:
    """As in the paper, all prompts have one query, and the code is what each term negates."""
    masks = torch.cat([tasks.seen, tasks.unseen]).repeat_interleave(_PROMPTS_PER_TASK, 0)
    prompts = tasks.prompts(masks, 1, seeds.generator(seed, "prompts"))
    prompts[:, -1] = prompts[0, -1].clone()
    held_out = torch.arange(len(masks)) >= _PROMPTS_PER_TASK * len(tasks.seen)
    options: dict[str, Any] = {"sites": "*.pattern", "batch_size": 256, "progress": False}
    codes = tasks.terms(masks).flatten(1)
    return probe_attention(
        model, prompts, true_codes=codes, held_out=held_out, seed=seed, **options
    )


def _loss(model: nn.Module, prompts: Prompts) -> Float[Tensor, ""]:
    return F.mse_loss(model(prompts), prompts[:, FuzzyLogic.shots :, -1])


@dataclass(frozen=True)
class _FreshBatches(Sequence[Prompts]):
    """Prompts of the seen pairs, drawn on demand: all of the paper's would fill 7 GB."""

    tasks: FuzzyLogic
    seed: int
    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        generator = seeds.generator(self.seed, "batch", range(self.size)[index])
        draw = torch.randint(len(self.tasks.seen), (_BATCH,), generator=generator)
        return self.tasks.prompts(self.tasks.seen[draw], _QUERIES, generator)


class _Transformer(nn.Module):
    """Predicts each query's value. A query sees the examples and itself, but not its value."""

    def __init__(self, variables: int) -> None:
        super().__init__()
        self.embed = nn.Linear(variables + 2, _WIDTH)
        self.blocks = nn.ModuleList(_Block() for _ in range(_LAYERS))
        self.head = nn.Linear(_WIDTH, 1)

    def forward(self, prompts: Prompts) -> Float[Tensor, "prompt query"]:
        place = torch.arange(prompts.shape[1], device=prompts.device)
        shown, (inputs, values) = place < FuzzyLogic.shots, prompts.tensor_split([-1], 2)
        flags = shown[:, None].expand_as(values).to(values)
        x = self.embed(torch.cat([4 * inputs - 2, (6 * values - 2) * flags, flags], 2))
        for block in self.blocks:
            x = block(x, shown | (place[:, None] == place))
        return self.head(x[:, FuzzyLogic.shots :])[..., 0]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.pattern, self.out = nn.Softmax(-1), nn.Linear(_WIDTH, _WIDTH)
        hidden = [nn.Linear(_WIDTH, 2 * _WIDTH), nn.GELU(), nn.Linear(2 * _WIDTH, _WIDTH)]
        self.mlp = nn.Sequential(nn.LayerNorm(_WIDTH), *hidden)

    def forward(self, x: States, visible: Bool[Tensor, "query key"]) -> States:
        q, k, v = self.qkv(x).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT + visible.to(x).log()
        x = x + self.out((self.pattern(scores) @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)
