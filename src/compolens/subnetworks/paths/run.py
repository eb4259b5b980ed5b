"""The path test: path patching (Wang et al., 2022; Goldowsky-Dill et al., 2023) with controls."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from compolens.batch.batch import Batch
from compolens.core.checks import require_integer
from compolens.core.data.groups import Groups, new_to
from compolens.core.data.stream import Batches
from compolens.core.runtime import seeds
from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hosts.weights.fingerprint import fingerprint
from compolens.run.patches import chosen_positions
from compolens.run.ready import Function, called
from compolens.run.runner import Run
from compolens.run.scorer import Scorer
from compolens.run.scores.metric import default_metric, metric_name
from compolens.run.shortcuts.budget import Budget
from compolens.stats.verdicts import require_shares
from compolens.subnetworks.paths.ends import End, Units, end_of
from compolens.subnetworks.paths.result import PathTest
from compolens.subnetworks.paths.runner import PathRunner
from compolens.subnetworks.paths.verdict import ALL, AROUND, CONTROLS, THROUGH, Evidence
from compolens.units.hooks import firing

_ALL_SEEN = (
    "The senders or the receivers were ranked or learned on these very examples or groups, so "
    "their paths would look stronger than they are. Use others, such as the test set of "
    "Subroutine.split."
)


def path_test(
    model: Any,
    data: Any,
    *,
    senders: Any,
    receivers: Any,
    via: str | None = None,
    metric: Function | None = None,
    groups: Groups = None,
    margin: float = 0.2,
    controls: int = 5,
    seed: int = 0,
    batch_size: int | None = None,
    cache_gb: float = 1.0,
    accelerator: Any = None,
    progress: bool = True,
) -> PathTest:
    """Test whether some units act through others, by patching only the paths between them.

    Args:
        model: A model of any host.
        data: Prompts with counterfactuals, as in `rank_units`. Those on which the senders or
            the receivers were ranked or learned are left out.
        senders: A `Subnetwork` of heads, neurons or features, or one of a composition test's
            `parts()`. It is patched at the positions at which it was found.
        receivers: The same, later in the model.
        via: For receivers that are heads, only their queries (`"q"`), keys (`"k"`) or values
            (`"v"`), or several, as in `"kv"`.
        metric: As in `rank_units`.
        groups: As in `rank_units`.
        margin: The smallest effect that counts, as a share of the senders' whole effect.
        controls: The number of random senders, and of random receivers.
        seed: Fixes them.
        batch_size: For data that comes as single examples; 32 by default.
        cache_gb: Gigabytes for the results that the passes share, on the CPU.
        accelerator: An `accelerate.Accelerator`. Each process passes its own share of the batches.
        progress: Whether to show a bar.

    Examples:
        >>> early, late = (cl.Subnetwork.from_heads(model, [head]) for head in [(0, 1), (1, 2)])
        >>> result = cl.path_test(model, batches, senders=early, receivers=late, via="q")
    """
    host, processes = host_of(model), ProcessGroup(accelerator, model)
    require_shares(margin=margin)
    require_integer("controls", controls, minimum=2)
    require_integer("seed", seed, minimum=0)
    batches = Batches(data, batch_size).repeatable()
    with seeds.fork_rng(seed), processes.fail_together():
        metric, first = metric or default_metric(batches), Batch(host, next(batches.peek()))
        start = end_of(host, senders, "senders", first)
        end = end_of(host, receivers, "receivers", first, via)
    if isinstance(start, Units) and isinstance(end, Units):
        start.keep_apart(end)
        end.keep_apart(start)
    settings = {"senders": start.record, "receivers": end.record, "via": via, "margin": margin}
    settings |= {"metric": metric_name(metric), "controls": controls, "seed": seed}
    settings |= {"batch_size": batch_size, **described(host)}
    processes.require_same(settings=settings, weights=(found_on := fingerprint(host)))
    budget, hidden = Budget.of(cache_gb), not (progress and processes.is_main)
    runner = PathRunner(host, start.taps, {}, "counterfactual", start.positions, budget, end)

    def conditions(run: Run, batch: Batch) -> list[Any]:
        def received(senders: Any) -> Any:
            return runner.swapped(run, batch, senders)

        def through(receivers: Any, sent: Any) -> Any:
            return runner.swapped(run, batch, {}, receivers, sent)[0]

        with runner.resuming(lambda: received({}), lambda: runner.prepare(run, batch)) as plain:
            (intact, usual), (whole, sent) = plain, received(start.own)
            values = [intact, runner.on_counterfactual, whole, through(end.own, sent)]
            values.append(runner.swapped(run, batch, start.own, end.own, usual)[0])
            values += [through(end.own, received(other)[1]) for other in drawn[0]]
            values += [through(other, sent) for other in drawn[1]]
        bar.update()
        return values

    with (
        torch.inference_mode(False),
        frozen(host, seed) as reseed,
        tqdm(desc="Path test", total=batches.count, disable=hidden, leave=False) as bar,
    ):
        scorer = Scorer(host, metric, {"data": batches}, reseed, processes, None, groups, False)
        drawn = []
        for side, own in enumerate((start, end)):
            _drop_silent_features(host, own, metric, scorer.read["data"], processes)
            drawn.append([own.random(seeds.derive(seed, side, n)) for n in range(controls)])
        with runner.open():
            intact, twin, *values = scorer.several("data", conditions)
    if any(processes.gather(scorer.pooled)):
        raise ValueError(
            "metric(model, batch) must return one number for each example, not their mean. Use "
            "compolens.metrics.logit_diff, or leave out .mean()."
        )
    seen = [n for own in (senders, receivers) for n in getattr(own, "_ranked_on", ())]
    new = new_to(scorer.identities("data"), torch.tensor(seen, device="cpu").long(), _ALL_SEEN)
    intact, twin, *values = (own[new] for own in (intact, twin, *values))
    falls = np.split(intact - np.stack(values), [1, 2, 3, 3 + controls])
    evidence = Evidence(
        dict(zip((ALL, THROUGH, AROUND, *CONTROLS), falls, strict=True)),
        intact - twin,
        scorer.grouping("data").where(new),
        margin,
        tuple(name for name, own in zip(CONTROLS, (start, end), strict=True) if own.scarce),
    )
    record = {"rows": evidence.rows(), **evidence.finding()._asdict(), "settings": settings}
    record |= {"intact": float(intact.mean()), "counterfactual": float(twin.mean())}
    left_out = f", without {(~new).sum():,} that chose the units" * bool((~new).any())
    tested_on = f"{evidence.grouping}{left_out}"
    return PathTest._build(record | {"tested_on": tested_on, "fingerprint": found_on})


def _drop_silent_features(
    host: Host, end: End, metric: Run, batches: Iterable[Batch], processes: ProcessGroup
) -> None:
    """Most features never fire on the data, and would be no control."""
    taps = {name: tap for name, tap in end.taps.items() if tap.features}
    if not (taps and isinstance(end, Units)):
        return
    positions = chosen_positions(taps, end.positions)
    with processes.fail_together(), firing(host, taps, positions) as fired:
        for batch in batches:
            called(metric, batch.anew())
    for name, pool in end.pool.items():
        if name in taps:
            own = fired.get(name, torch.zeros_like(pool)).cpu()
            pool &= torch.stack(processes.gather(own)).any(0)
