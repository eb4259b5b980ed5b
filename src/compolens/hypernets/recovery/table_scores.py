"""`combination_test` on tables: any model's score on seen and on held-out combinations."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from compolens.core.data.groups import Grouping, Groups, Identities
from compolens.core.data.levels import MISSING, UNSEEN, as_table, combination_name, whole_table
from compolens.core.data.ranges import as_setting, carried_factors, read_binned
from compolens.core.data.stream import Batches
from compolens.core.names import brief
from compolens.hosts.adapters.detect import host_of, is_a
from compolens.hosts.frozen import frozen
from compolens.hosts.open_blocks import described
from compolens.hypernets.recovery.table_result import KINDS, CombinationScores
from compolens.run.scorer import Scorer
from compolens.run.scores.metric import Metric
from compolens.stats.estimate import Sample, ends, skew_of, t_half_width

Values = Float[np.ndarray, " row"]
Numbers = Int[np.ndarray, " row"]


def score_tables(
    model: Any,
    test: Any,
    train: Any,
    *,
    factors: Any,
    categorical: Any,
    bins: Any,
    score: Any,
    metric: Any,
    loss: Any,
    groups: Groups,
    batch_size: int | None,
    seed: int,
) -> CombinationScores:
    """See `combination_test`."""
    functions = {"score": score, "metric": metric, "loss": loss}
    given = {name: function for name, function in functions.items() if function is not None}
    if len(given) > 1 or not all(map(callable, given.values())):
        raise TypeError("Pass one of score=, metric= and loss=, as a function of (model, rows).")
    if factors is None and not (factors := carried_factors(train)):
        raise TypeError(
            "For tables, pass factors=, the columns whose levels make a combination. For tasks "
            "(x, y), pass true_codes=."
        )
    test, train = (_filled(whole_table(*each)) for each in ((test, "tasks"), (train, "trained_on")))
    ours, theirs = as_table(train, factors, "trained_on"), as_table(test, factors, "tasks")
    read = read_binned(ours, categorical, bins, theirs)
    trained = np.stack([factor.codes for factor in read], 1)
    tested = np.stack([factor.seen_codes(theirs[factor.key]) for factor in read], 1)
    for name, table, codes in (("trained_on", ours, trained), ("tasks", theirs, tested)):
        for row, column in np.argwhere(codes == MISSING)[:1]:
            raise ValueError(
                f"Row {table.index[row]} of {name} has no value for {read[column].key!r}, so its "
                "combination is unknown. Drop such rows, or fill in a level such as 'none'."
            )
    distinct, numbers = np.unique(np.r_[tested, trained], axis=0, return_inverse=True)
    own, known = np.split(numbers.ravel(), [len(tested)])
    kinds = np.where((distinct == UNSEEN).any(1), 2, ~np.isin(np.arange(len(distinct)), known))
    if not (kinds[own] == 1).any():
        raise ValueError(
            "No row of tasks has a new combination of seen levels. Make the two tables with "
            "split_factors, or see what they hold with check_factors(train, test=test)."
        )
    # Without other rows of seen combinations, those that the model was trained on stand in.
    stand_in = not (kinds[own] == 0).any()
    sets = {"tasks": test} | ({"trained_on": train} if stand_in else {})
    values, grouped, settings = _scores(model, sets, given, groups, batch_size, seed)
    combination = np.r_[own, known] if stand_in else own

    def summary(marked: np.ndarray) -> dict[str, Any]:
        counts = {"rows": int(marked.sum()), "groups": len(np.unique(grouped[marked]))}
        return counts | _interval(values[marked], grouped[marked], loss is None)

    rows = [
        {"levels": combination_name(read, distinct[n]), "combination": KINDS[kinds[n]]}
        | summary(combination == n)
        for n in sorted(set(combination.tolist()), key=lambda n: (kinds[n], n))
    ]
    kind = kinds[combination]
    totals = {KINDS[k]: summary(kind == k) for k in np.unique(kind)}
    settings |= {"factors": [f.name for f in read], "bins": as_setting(bins), "seed": seed}
    settings |= {"categorical": list(map(str, np.ravel(categorical))), "batch_size": batch_size}
    settings |= {"measure": next(iter(given), "metric"), "groups": groups is not None}
    record = {"rows": rows, "totals": totals, "stand_in": stand_in, "settings": settings}
    return CombinationScores._build(record, {"scores": torch.from_numpy(values[: len(own)].copy())})


def _filled(table: Any) -> Any:
    """Without the empty rows that spreadsheets save."""
    return table.dropna(how="all") if hasattr(table, "iloc") else table


def _interval(values: Values, groups: Numbers, accuracy: bool) -> dict[str, float]:
    if accuracy:
        return Sample(values[None], groups=groups).mean().as_score()
    mean, half = float(values.mean()), t_half_width(values, groups=groups)
    half = half if len(values) > 1 and math.isfinite(half) else math.nan
    low, high = ends(mean, half, skew_of(values, groups)).values()
    low = np.maximum(low, 0.0) if values.min() >= 0 else low
    return {"loss": mean, "low": float(low), "high": float(high)}


def _scores(
    model: Any,
    sets: dict[str, Any],
    given: dict[str, Any],
    groups: Groups,
    batch_size: int | None,
    seed: int,
) -> tuple[Values, Numbers, dict[str, Any]]:
    """The value and the group of each row of all sets, and the settings that name the model."""
    if len(sets) > 1 and Identities(groups).by_order:
        raise ValueError("The training rows are scored too, so groups= must name a column.")
    if is_network := isinstance(model, nn.Module) or is_a(model, "nnsight", "Envoy"):
        host, labels = host_of(model), groups
        data = {name: Batches(table, batch_size, name=name) for name, table in sets.items()}
    elif not given:
        raise TypeError(
            "Say which rows the model gets right, as in "
            "score=lambda model, rows: model.predict(rows[inputs]) == rows['label']."
        )
    else:  # the scorer passes the rows' numbers, and the user's function gets those rows
        tables = {k: t if hasattr(t, "iloc") else t.to_pandas() for k, t in sets.items()}
        host, joined = host_of(nn.Identity()), pandas.concat(tables.values())
        given = {name: _on_rows(function, model, tables) for name, function in given.items()}
        found = Grouping.of(Identities(groups).of_examples(joined.to_dict("records"))).groups
        parts = torch.arange(len(joined), device="cpu").split(list(map(len, tables.values())))
        data = {
            name: Batches(list(part.split(batch_size or len(part))))
            for name, part in zip(sets, parts, strict=True)
        }
        labels = lambda row: int(found[int(row)])  # noqa: E731
    function = (
        given.get("loss") or Metric.of(given.get("metric"), None, given.get("score")).accuracy
    )
    with frozen(host, seed) as reseed:
        scorer = Scorer(host, function, data, reseed, groups=labels, accuracies="loss" not in given)
        scores = scorer()
    values = np.concatenate(list(scores.values()))
    if scorer.pooled or any(len(scores[name]) != len(table) for name, table in sets.items()):
        raise ValueError(
            f"{next(iter(given), 'score')}= must give one number for each row, and not their mean, "
            "since the rows are counted by combination."
        )
    # The sets are compared as independent, and no figure mixes their rows.
    grouped = np.concatenate([scorer.grouping(name).groups for name in sets])
    return values, grouped, described(host) if is_network else {"model": type(model).__name__}


def _on_rows(
    function: Any, model: Any, tables: dict[str, pandas.DataFrame]
) -> Callable[[Any, Tensor], Any]:
    """The tables stay apart, since joining them would fill a column that one lacks with NaN."""
    test = tables["tasks"]

    def call(_: Any, numbers: Tensor) -> Any:
        table, start = (test, 0) if numbers[0] < len(test) else (tables["trained_on"], len(test))
        rows = table.iloc[numbers.numpy() - start]
        index = rows.index
        try:
            result = function(model, rows)
        except (KeyError, AttributeError) as error:
            if lacking := [key for key in test if key not in table]:
                error.add_note(
                    f"The training rows are scored too, and trained_on lacks {brief(lacking)}. "
                    "Add those columns, or put rows of seen combinations in the test table."
                )
            raise
        return result if isinstance(result, Tensor) else _as_numbers(_in_order(result, index))

    return call


def _in_order(result: Any, index: pandas.Index) -> Any:
    """A Series that was sorted or grouped has the rows' labels in another order."""
    if not hasattr(result, "iloc") or len(result) != len(index) or result.index.equals(index):
        return result
    if Counter(result.index) != Counter(index):  # an index of its own
        return result
    if not index.is_unique or result.index.equals(pandas.RangeIndex(len(index))):
        raise ValueError(
            "The scores have the rows' index in another order, which does not tell whose each is. "
            "Return them in the order of the rows, as an array."
        )
    return result.reindex(index)


def _as_numbers(result: Any) -> np.ndarray:
    """A copy, since torch warns of pandas's read-only arrays. A metric tells bools from numbers."""
    values = np.array(result)
    return values if values.dtype == bool else values.astype(float)
