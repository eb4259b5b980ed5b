"""The state of a mask search, from which a killed one resumes."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compolens.core.results import saved
from compolens.subnetworks.training.backward.gradients import FIRST_SCALE
from compolens.subnetworks.training.gates import ScoreState
from compolens.subnetworks.training.pruning import Kept


@dataclass
class State:
    """Everything that later steps depend on.

    Attributes:
        history: A row per finished step.
        data: A hash of the batches so far, for each process, joined by spaces.
        reached: The weights that have had a gradient.
        initial_gate: The mean gate at the start of the open round.
        scale: What the loss is multiplied by, in float16.
        finished: The units kept by each finished round.
        final_scores: The scores with which each finished round ended, if the units are not entries.
        learned: The open round's scores; empty between rounds.
        means: Under mean ablation, what the units of each group are set to.
        restored: How each finished round's mask does with the rest restored, by its last step.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    data: str = ""
    reached: set[str] = field(default_factory=set)
    initial_gate: float = 0.0
    scale: float = FIRST_SCALE
    finished: list[Kept] = field(default_factory=list)
    final_scores: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    learned: dict[str, ScoreState] = field(default_factory=dict)
    means: dict[str, Tensor] = field(default_factory=dict)
    restored: dict[str, dict[str, Any]] = field(default_factory=dict)

    def packed(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The record and the tensors of a checkpoint."""
        tensors = {
            f"{part}/{group}": values
            for group, learned in self.learned.items()
            for part, values in learned._asdict().items()
        }
        for index, kept in enumerate(self.finished):
            tensors |= {f"kept/{index}/{group}": saved.pack(k) for group, k in kept.items()}
        for index, scores in self.final_scores.items():
            tensors |= {f"final/{index}/{group}": s for group, s in scores.items()}
        tensors |= {f"means/{group}": mean for group, mean in self.means.items()}
        record = vars(self) | {
            "means": list(self.means),
            "final_scores": list(self.final_scores),
            "reached": sorted(self.reached),
            "finished": [{g: list(k.shape) for g, k in kept.items()} for kept in self.finished],
            "learned": list(self.learned),
        }
        return record, tensors

    @classmethod
    def unpacked(cls, record: dict[str, Any], tensors: dict[str, Tensor]) -> "State":
        """The inverse of `packed`, on the CPU."""
        finished = [
            {g: saved.unpack(tensors[f"kept/{index}/{g}"], shape) for g, shape in kept.items()}
            for index, kept in enumerate(record["finished"])
        ]
        learned = {
            group: ScoreState(*(tensors[f"{part}/{group}"] for part in ScoreState._fields))
            for group in record["learned"]
        }
        plain = {key: record[key] for key in ("history", "data", "initial_gate", "scale")}
        final = {
            index: {group: tensors[f"final/{index}/{group}"] for group in finished[index]}
            for index in record["final_scores"]
        }
        plain["restored"] = record.get("restored", {})
        plain["reached"] = set(record["reached"])
        plain["means"] = {group: tensors[f"means/{group}"] for group in record["means"]}
        return cls(**plain, finished=finished, final_scores=final, learned=learned)
