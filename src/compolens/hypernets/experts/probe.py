"""Which expert serves which task factor, judged by behaviour alone."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas
import torch
from jaxtyping import Bool, Float, Shaped
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.checks import require_integer
from compolens.core.data.codes import as_array
from compolens.core.data.groups import Grouping, Groups, Identities, Numbers
from compolens.core.data.levels import as_table
from compolens.core.data.ranges import read_binned
from compolens.core.lazy_types import Axes, DataFrame
from compolens.core.results.result import TableResult
from compolens.core.runtime.seeds import numpy_generator
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.expert_groups import ADAPTERS, Expert, find_experts
from compolens.hypernets import plots
from compolens.hypernets.experts.measures import Measures
from compolens.hypernets.probes.reading import in_order
from compolens.run.scorer import Score
from compolens.stats.permutation import FALSE_DISCOVERY_RATE, p_from_counts, q_values
from compolens.stats.verdicts import require_shares
from compolens.units.positions import Chosen, Positions

MAX_LEVELS = 256
_ENTRIES = 2**18  # of the shuffles that are done at once
_MEASURES = ("use", "damage")
_NEGLIGIBLE = 1e-4  # of the largest value, so that rounding gives no expert a share


def probe_experts(
    model: Any,
    data: Any,
    *,
    factors: Any,
    score: Score | None = None,
    metric: Any = None,
    groups: Groups = None,
    experts: names.Patterns | Mapping[str, names.Patterns] | None = None,
    positions: Positions | None = None,
    margin: float = 0.1,
    shuffles: int = 9999,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "ExpertProbe":
    """For each expert and level of a factor: is it used more there, and missed more if removed?

    A task is a combination of levels. The control shuffles the levels among the tasks. An expert
    must also gain on the others of its layer, since a level may raise the figures of all alike.

    Args:
        model: A mixture of experts, a peft model with several LoRA adapters, or your own.
        data: Batches or single examples. A loader must not shuffle.
        factors: A row for each example, and a column for each factor of its task: a DataFrame, or
            an array `[example, module]` of codes. A column of 0 and 1 says whether it has a module.
        score: `score(model, batch)` gives each example a number, where higher is better: its
            accuracy, or minus its loss.
        metric: The same, under the name that the other instruments have for it.
        groups: Examples that are not independent. With a single factor, whole groups are shuffled.
        experts: By default the LoRA adapters, or else the modules named `experts`. A glob chooses
            your own modules, or parameters that stack the experts along their first axis. A dict
            gives each expert's name its globs. To remove an expert, its parameters read as 0.
        positions: The tokens at which use is read, such as -1 for the last. By default all. Damage
            is always that of removing the expert at all tokens.
        margin: The smallest difference that counts, as a share of the largest mean use or damage.
        shuffles: How often to shuffle the tasks.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Fixes the shuffles.
        progress: Whether to show a bar.

    Examples:
        >>> probe = cl.probe_experts(model, batches, factors=table, score=cl.accuracy.logit_diff)
    """
    require_integer("shuffles", shuffles, minimum=19)
    require_shares(margin=margin)
    host, batches = host_of(model), in_order(data, batch_size)
    if (score is None) == (metric is None):
        raise TypeError("Pass either metric= or score=, which mean the same here.")
    _tasks(factors, None)  # refuses a faulty table before the run
    reader, parts, examples = Identities(groups), [], []
    found = find_experts(host, experts)
    chosen = None if positions is None else Chosen.of(positions)
    peers, measures = _peers(found), Measures(host, found, score or metric, forward, chosen)
    with frozen(host, seed), torch.no_grad():
        bar = tqdm(batches, "Removing experts", batches.count, leave=False, disable=not progress)
        for batch in bar:
            parts.append(measures(Batch(host, batch)))
            examples += reader.of(batch, parts[-1].shape[1])
    reader.require_all_used()
    measures.require_all_used()
    values = torch.cat(parts, 1).cpu().double().numpy()
    levels, has, tasks = _tasks(factors, Grouping.of(examples).groups)
    if not np.isfinite(values).all():
        raise FloatingPointError("The model or the score gave NaN or infinity. Run it in float32.")
    use, damage, intact = (pandas.DataFrame(v).groupby(tasks).mean().to_numpy() for v in values)
    idle = [e for e, used in zip(found, use.any(0) | damage.any(0), strict=True) if not used]
    if any(expert.layer == ADAPTERS for expert in idle):
        raise ValueError(
            f"The adapters {names.brief(e.name for e in idle)} change nothing. Switch them on with "
            "model.base_model.set_adapter([...]), or remove them with model.delete_adapter(name)."
        )
    (by_use, most_used), (by_damage, most_missed) = (
        _compared(each, has, levels, peers, margin, shuffles, seed) for each in (use, damage)
    )
    # On a fragile level an accuracy suffers without small experts too, but their order stays.
    overtakes = _overtakes(by_damage[""], by_damage["_without"], peers, margin)
    by_damage["_linked"] &= by_use["_linked"] | overtakes
    rows = [
        {"layer": expert.layer, "expert": expert.name, "factor": factor, "level": level}
        for expert in found
        for factor, level in levels
    ]
    for measure, columns in zip(_MEASURES, (by_use, by_damage), strict=True):
        for suffix, column in columns.items():
            for row, value in zip(rows, column.ravel().tolist(), strict=True):
                row[measure + suffix] = value
    few = _too_few_tasks(use, has, by_use["_q"]) | most_used | (most_missed & overtakes)
    few &= ~(by_use["_linked"] | by_damage["_linked"])
    for row, value in zip(rows, few.ravel().tolist(), strict=True):
        row["too_few_tasks"] = value
    # The p-value of a perfect link, for the typical level, if each level had one such expert.
    ways = np.median([min(math.comb(len(has), int(count)), shuffles + 1) for count in has.sum(0)])
    record: dict[str, Any] = {"rows": rows, "tasks": len(has)}
    record["use"] = measures.use + (f" at {chosen}" if chosen else "")
    record |= {"powerless": bool(len(found) / ways > FALSE_DISCOVERY_RATE)}
    record |= {"intact": float(intact[:, 0].mean()), "idle": len(idle)}
    settings: dict[str, Any] = {"margin": margin, "positions": chosen and str(chosen)}
    settings |= {"experts": dict(experts) if isinstance(experts, Mapping) else experts}
    settings |= {"shuffles": shuffles, "batch_size": batch_size, "seed": seed}
    return ExpertProbe._build(record | {"settings": settings | described(host)})


class ExpertProbe(TableResult):
    """What `probe_experts` found.

    `to_frame()` has a row for each `layer`, `expert`, `factor` and `level`. `use` is the mean over
    the tasks with that level, and `use_without` over the others. `use_shuffled` is the 95th
    percentile of `use` when the tasks are shuffled, `use_q` the q-value, and `use_linked` says
    whether the expert is clearly used more there, also as a share of its layer. `damage` is the
    score lost when the expert is removed, and has the same five columns. `too_few_tasks` marks
    the pairs that have no link because their tasks were too few to show one.
    """

    @property
    def explanation(self) -> str:
        """For each level, the experts that it uses and those that it needs."""
        table, record = self._labelled(), self._record
        lines = [
            f"The intact model scores {record['intact']:.3g} on {record['tasks']} tasks. Use is "
            f"the {record['use']}, and damage the score lost without the expert."
        ]
        silent, rare = [], []
        for level, rows in table.groupby("task factor", sort=False):
            uses, needs = (
                rows[rows[f"{m}_linked"]].sort_values(m, ascending=False)["name"] for m in _MEASURES
            )
            if len(uses) or len(needs):
                lines.append(f"{level} uses {_listed(uses)}, and suffers without {_listed(needs)}.")
            elif rows["too_few_tasks"].all():
                rare.append(level)
            elif not rows["too_few_tasks"].any():
                silent.append(level)
            if not rows["too_few_tasks"].all() and len(few := rows["name"][rows["too_few_tasks"]]):
                lines.append(f"{level} may use {_listed(few)}, with too few tasks to tell.")
        if rare:
            lines.append(
                f"Too few tasks have {names.brief(rare, 8)} to tell. Add some, or merge levels."
            )
        if silent:
            lines.append(f"No expert stands out for {names.brief(silent, 8)}.")
        if table["name"].nunique() == 1:
            lines.append(
                "With one expert, a level that needs it cannot be told from one that is merely "
                "harder, so nothing is linked. The table has its use and its damage."
            )
        elif record["powerless"]:
            lines.append(
                "There are too few tasks or shuffles for so many experts: a level with one expert "
                "of its own could not pass. Add combinations of levels, or raise shuffles."
            )
        if record["idle"]:
            lines.append(f"{record['idle']} experts are never used.")
        return "\n".join(lines)

    def plot(self, *, ax: Axes | None = None, measure: Literal["use", "damage"] = "damage") -> Axes:
        """Plot how much more each expert is missed, or used, with each level than without it."""
        if measure not in _MEASURES:
            raise ValueError(f"measure is 'use' or 'damage', not {measure!r}.")
        table = self._labelled()
        experts, levels = (list(table[c].unique()) for c in ("name", "task factor"))
        gap = (table[measure] - table[f"{measure}_without"]).to_numpy().reshape(len(experts), -1)
        linked = table[f"{measure}_linked"].to_numpy().reshape(gap.shape)
        label = f"{measure.capitalize()} with it, less that without"
        return plots.expert_links(gap, linked, experts, levels, label, ax)

    def __repr__(self) -> str:
        used, needed = (sum(r[f"{m}_linked"] for r in self._record["rows"]) for m in _MEASURES)
        return f"ExpertProbe(links_by_use={used}, links_by_damage={needed})"

    def _plots(self) -> Any:
        yield self.plot(measure="use")
        yield self.plot()

    def _labelled(self) -> DataFrame:
        rows = self._record["rows"]
        several = len({row["layer"] for row in rows}) > 1
        experts = [f"{r['layer']}.{r['expert']}" if several else str(r["expert"]) for r in rows]
        levels = [r["factor"] + ("" if r["level"] is True else f"={r['level']}") for r in rows]
        return self.to_frame().assign(**{"name": experts, "task factor": levels})

    def _summary(self) -> DataFrame:
        """The links."""
        table = self._labelled().query("use_linked or damage_linked")
        shown = [measure + part for measure in _MEASURES for part in ("", "_without", "_shuffled")]
        return table[["name", "task factor", *shown]].rename(columns={"name": "expert"})


def _listed(experts: Any) -> str:
    shown = ", ".join(experts[:4]) + (f" and {len(experts) - 4} more" if len(experts) > 4 else "")
    return f"expert{'s' * (len(experts) > 1)} {shown}" if len(experts) else "none in particular"


def _tasks(
    factors: Any, groups: Numbers | None
) -> tuple[list[tuple[str, Any]], Bool[np.ndarray, "task level"], np.ndarray]:
    """Each level with its factor, which tasks have it, and each example's task."""
    if isinstance(factors, torch.Tensor | np.ndarray):
        codes = as_array(factors, "factors")
        if codes.ndim != 2 or (codes.max() > 1 and (codes == codes.round()).all()):
            raise ValueError(
                "As an array, factors must be codes [example, module], with 0 for a module that "
                "the task lacks. For levels, pass a DataFrame with a column for each factor."
            )
        factors = pandas.DataFrame(codes != 0).add_prefix("module ")
    read = read_binned(as_table(factors, None, "factors"), (), None)
    codes = np.stack([factor.codes for factor in read], 1)
    if (codes < 0).any():
        raise ValueError(f"factors has a missing value in row {(codes < 0).any(1).argmax()}.")
    distinct, tasks = np.unique(codes, axis=0, return_inverse=True)
    if groups is not None and len(groups) != len(codes):
        raise ValueError(f"The data has {len(groups)} examples, but factors {len(codes)} rows.")
    if len(read) == 1 and groups is not None:  # a level would be one task, so groups are shuffled
        pairs, tasks = np.unique(np.c_[groups, codes], axis=0, return_inverse=True)
        distinct = pairs[:, 1:]
    levels, columns = [], []
    for factor, own in zip(read, distinct.T, strict=True):
        flag = factor.labels in ([False, True], [0, 1]) and len(read) > 1
        for index, label in list(enumerate(factor.labels))[flag:]:
            if 0 < (own == index).sum() < len(own):
                levels.append((factor.name, True if flag else label))
                columns.append(own == index)
    if not 0 < len(levels) <= MAX_LEVELS:
        raise ValueError(
            f"factors has {len(levels)} levels that some tasks have and others lack. It needs 1 "
            f"to {MAX_LEVELS}."
        )
    first: dict[bytes, tuple[str, Any]] = {}
    for level, column in zip(levels, columns, strict=True):
        if (twin := first.setdefault(column.tobytes(), level)) != level:
            raise ValueError(
                f"{twin[0]}={twin[1]} and {level[0]}={level[1]} occur in the same tasks, so an "
                "expert of one would pass for one of the other. Add tasks that have just one of "
                "them, or leave a factor out."
            )
    return levels, np.stack(columns, 1), tasks.ravel()


def _peers(experts: list[Expert]) -> Bool[np.ndarray, "expert peer"]:
    """The experts of each one's layer. One that is alone there is compared with all."""
    layers = np.array([expert.layer for expert in experts])
    together = layers[:, None] == layers
    return together | (together.sum(1, keepdims=True) == 1)


def _compared(
    values: Float[np.ndarray, "task expert"],
    has: Bool[np.ndarray, "task level"],
    levels: list[tuple[str, Any]],
    peers: Bool[np.ndarray, "expert peer"],
    margin: float,
    shuffles: int,
    seed: int,
) -> tuple[dict[str, Shaped[np.ndarray, "expert level"]], Bool[np.ndarray, "expert level"]]:
    """One measure's columns, by their suffix. A link must hold for values and shares alike.

    Also where the gap is that of a link, and each task with the level is above each without.
    """
    shares, rng = _shares(values, peers), numpy_generator(seed, "experts")
    both = _contrasts(np.hstack([values, shares]), has, shuffles, rng)
    (mean, without, shuffled, p), (share, _, _, p_of_share) = np.split(both, 2, 1)
    q = q_values(np.maximum(p, p_of_share))
    large = _least_gaps(values, has, levels) > margin * max(mean.max(), 0)
    large &= _least_gaps(shares, has, levels) > margin * share
    apart = np.stack([values[own].min(0) > values[~own].max(0) for own in has.T], 1)
    columns = {"": mean, "_without": without, "_shuffled": shuffled, "_q": q}
    return columns | {"_linked": large & (q <= FALSE_DISCOVERY_RATE)}, large & apart


def _too_few_tasks(
    use: Float[np.ndarray, "task expert"],
    has: Bool[np.ndarray, "task level"],
    q: Float[np.ndarray, "expert level"],
) -> Bool[np.ndarray, "expert level"]:
    """Where no link of a level could pass, or an expert serves only that level and still fails."""
    bound = FALSE_DISCOVERY_RATE * ((q <= FALSE_DISCOVERY_RATE).sum() + 1) / q.size
    rare = np.array([math.comb(len(has), int(count)) < 1 / bound for count in has.sum(0)])
    used = np.abs(use) > _NEGLIGIBLE * np.abs(use).max()
    confined = used.any(0)[:, None] & ~(used.T @ ~has)
    return (rare | confined) & (q > FALSE_DISCOVERY_RATE)


def _shares(
    values: Float[np.ndarray, "task expert"], peers: Bool[np.ndarray, "expert peer"]
) -> Float[np.ndarray, "task expert"]:
    """Each expert's share of the total of its peers. Where none matters, the shares are equal."""
    values = values.clip(0) + (_NEGLIGIBLE * np.abs(values).max() or 1)
    return values / (values @ peers.T)


def _overtakes(
    mean: Float[np.ndarray, "expert level"],
    without: Float[np.ndarray, "expert level"],
    peers: Bool[np.ndarray, "expert peer"],
    margin: float,
) -> Bool[np.ndarray, "expert level"]:
    """Whether it is ahead of some peer by the margin with the level, and behind it without."""
    least = margin * max(mean.max(), 0)
    return np.stack(
        [
            ((mean[e] - mean[own] > least) & (without[e] < without[own])).any(0)
            for e, own in enumerate(peers)
        ]
    )


def _least_gaps(
    values: Float[np.ndarray, "task column"],
    has: Bool[np.ndarray, "task level"],
    levels: list[tuple[str, Any]],
) -> Float[np.ndarray, "column level"]:
    """The mean with each level less that without, or what another factor's level leaves of it.

    Levels that tend to occur together would share each other's experts. So each such rival in
    turn is held fixed by regression, and the smallest gap counts.
    """
    centred, factors = has - has.mean(0), np.array([factor for factor, _ in levels])
    along, together = values.T @ centred, centred.T @ centred
    spread = together.diagonal()
    gaps = along / spread
    for rival, overlap in enumerate(together):
        tied = (overlap > 1e-9) & (factors != factors[rival])
        slope = overlap[tied] / spread[rival]
        left = (along[:, tied] - along[:, [rival]] * slope) / (spread[tied] - overlap[tied] * slope)
        gaps[:, tied] = np.minimum(gaps[:, tied], left)
    return gaps


def _contrasts(
    values: Float[np.ndarray, "task column"],
    has: Bool[np.ndarray, "task level"],
    shuffles: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "4 column level"]:
    """The mean with each level and without it, its shuffled 95th percentile, and its p-value."""
    weights = has / has.sum(0)
    mean, without = values.T @ weights, values.T @ (~has / (~has).sum(0))
    bound, reached = mean - 1e-9 * np.abs(values).max(0)[:, None], np.zeros_like(mean)
    kept, step = [], max(_ENTRIES // max(weights.size, mean.size), 1)
    for done in range(0, shuffles, step):
        orders = rng.permuted(np.tile(np.arange(len(has)), (min(step, shuffles - done), 1)), axis=1)
        shuffled = values.T @ weights[orders]
        reached += (shuffled >= bound).sum(0)
        kept += list(shuffled[: max(500 - done, 0)])
    high = np.quantile(kept, 0.95, axis=0)
    return np.stack([mean, without, high, p_from_counts(reached, shuffles)])
