"""Attention as a hypernetwork: Schug et al. (2024), arXiv 2406.05816.

Each head's output-value matrix is a module, and a query-key pair's weights across heads are a code.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from compolens.batch.batch import Batch
from compolens.core import names
from compolens.core.data.codes import as_array, as_codes
from compolens.core.lazy_types import Axes
from compolens.core.results.result import TableResult
from compolens.hosts.adapters.base import Forward
from compolens.hosts.adapters.detect import host_of
from compolens.hosts.open_blocks import described
from compolens.hosts.sites.editing import select_sites
from compolens.hypernets import plots
from compolens.hypernets.probes.decode import caveats
from compolens.hypernets.probes.reading import in_order
from compolens.hypernets.probes.ridge import Decoder, Features, means, summary
from compolens.run.reading import stream
from compolens.stats.permutation import p_value
from compolens.units.calls import Position, token_places
from compolens.units.positions import one_position

ALL = "all sites"
_MAX_TOKENS = 1024


def probe_attention(
    model: Any,
    data: Any,
    *,
    true_codes: Any,
    sites: names.Patterns = "*.hook_pattern",
    query: Position = -1,
    key: Position | Sequence[Position] | None = None,
    held_out: Any = None,
    forward: Forward | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> "AttentionProbe":
    """Decode each prompt's modules from attention across heads, on unseen combinations.

    Args:
        model: A model of any host. It is not changed.
        data: Prompts, as batches or with `batch_size`. A loader must not shuffle.
        true_codes: The modules of each prompt's task, `[example, module]`.
        sites: Self-attention, of shape `[batch, head, query, key]`: one site for each layer.
        query: The position of the query token, as for `read_codes`.
        key: The position of the key, or several, whose codes are joined. By default the query's.
        held_out: As for `decode_codes`.
        forward: `forward(model, batch)` runs the model, where the default would not.
        batch_size: For data that comes as single examples; 32 by default.
        seed: Fixes the folds and the shuffles.
        progress: Whether to show a bar.

    Examples:
        >>> probe = cl.probe_attention(model, batches, true_codes=codes)
    """
    host, true = host_of(model), as_codes(true_codes, "true_codes")
    decoder = Decoder(true, held_out, seed, host.device)
    chosen = {module: name for name, module in reversed(select_sites(host, sites).items())}
    key = query if key is None else key
    keys = list(key) if isinstance(key, Sequence) and not isinstance(key, str) else [key]
    parts: dict[str, list[Tensor]] = {}
    tokens: list[list[int]] = []

    def keep(batch: Batch, activations: dict[str, Tensor]) -> None:
        for site, pattern in activations.items():
            parts.setdefault(site, []).append(_code(batch, site, pattern, query, keys).cpu())
        if forward is None and batch.ids is not None and batch.real is not None:
            rows = zip(batch.ids.cpu(), batch.real.cpu(), strict=True)
            tokens.extend(ids[real].tolist() for ids, real in rows)

    batches, distinct = in_order(data, batch_size), list(chosen.values())
    options: dict[str, Any] = {"forward": forward, "seed": seed, "progress": progress}
    stream(host, batches, distinct, keep, stop_early=True, **options)
    codes = {site: as_array(torch.cat(values), site) for site, values in parts.items()}
    as_codes(true, "true_codes", rows=len(next(iter(codes.values()))))
    if not any(values.any() for values in codes.values()):
        raise ValueError(
            "The query never attends to the key. In a causal model, put the key first."
        )
    if len(codes) > 1:
        codes[ALL] = np.hstack(list(codes.values()))
    scores = {site: decoder.r2(values) for site, values in codes.items()}
    rows: list[dict[str, Any]] = [{"site": site} | summary(r2) for site, r2 in scores.items()]
    # To correct for the number of sites, compare each with the best site of each shuffle.
    best = np.max([means(r2)[1:] for r2 in scores.values()], 0)
    for row in rows:
        row["p_value"] = p_value(row["r2"], best)
    baseline = summary(decoder.r2(_counts(tokens), shuffles=False))["r2"] if tokens else None
    record: dict[str, Any] = {"rows": rows, "tokens_r2": baseline, "seen": int(decoder.seen)}
    record |= {"constant": np.flatnonzero(~decoder.varies).tolist()}
    settings: dict[str, Any] = {"query": _shown(query), "key": [_shown(place) for place in keys]}
    settings |= {"sites": names.as_list(sites), "held_out": held_out is not None}
    settings |= {"batch_size": batch_size, "seed": seed, **described(host)}
    return AttentionProbe._build(record | {"settings": settings})


class AttentionProbe(TableResult):
    """What `probe_attention` found.

    `to_frame()` has the columns of `Decodability` for each `site`, as means over modules. The
    `p_value` is corrected for the number of sites.
    """

    @property
    def tokens_r2(self) -> float | None:
        """A baseline: the R² from the counts of each prompt's tokens, if the model takes tokens."""
        return self._record["tokens_r2"]

    @property
    def decodable(self) -> list[str]:
        """The sites whose R² is above 0, with a corrected p-value of at most 0.05."""
        rows = self._record["rows"]
        return [row["site"] for row in rows if row["r2"] > 0 and row["p_value"] <= 0.05]

    @property
    def explanation(self) -> str:
        """The best site, beside the controls."""
        best = max(self._record["rows"], key=lambda row: row["r2"])
        start = "The modules can be decoded" if self.decodable else "No site beats its controls"
        tokens = "" if self.tokens_r2 is None else f", and {self.tokens_r2:.2f} from tokens alone"
        text = (
            f"{start}: at best, R² is {best['r2']:.2f} from {best['site']}, against "
            f"{best['shuffled_r2']:.2f} for shuffled codes (p = {best['p_value']:.2f}){tokens}."
        )
        if self.decodable:
            if self.tokens_r2 is not None and self.tokens_r2 >= best["r2"]:
                text += " The tokens alone do at least as well, so attention may only reflect them."
            text += " That a code can be decoded does not show that the model uses it."
        return text + caveats(self._record)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Plot each site's R², beside the controls."""
        return plots.decodability(self.to_frame(), "site", self.tokens_r2, ax)

    def __repr__(self) -> str:
        best = max(row["r2"] for row in self._record["rows"])
        return f"AttentionProbe(best_r2={best:.2f}, decodable={names.brief(self.decodable, 2)})"


def _code(
    batch: Batch, site: str, pattern: Tensor, query: Position, keys: list[Position]
) -> Tensor:
    if pattern.ndim != 4 or pattern.shape[2] != pattern.shape[3]:
        raise ValueError(
            f"{site!r} has shape {list(pattern.shape)}, not [batch, head, query, key] with as many "
            "keys as queries. Choose self-attention, such as '*.attn.hook_pattern'."
        )
    shape, rows = (len(pattern), pattern.shape[2]), torch.arange(len(pattern), device="cpu")
    at, *others = (token_places(batch, site, place, shape) for place in (query, *keys))
    return torch.cat([pattern[rows, :, at, other] for other in others], 1)


def _counts(tokens: list[list[int]]) -> Features:
    """How often each prompt has each of the commonest tokens."""
    rows = np.repeat(np.arange(len(tokens)), [len(row) for row in tokens])
    _, columns, totals = np.unique(np.concatenate(tokens), return_inverse=True, return_counts=True)
    counts = scipy.sparse.csc_array((np.ones(len(rows)), (rows, columns)))
    return counts[:, (-totals).argsort(kind="stable")[:_MAX_TOKENS]].toarray()


def _shown(position: Position) -> int | str:
    return "a function" if callable(position) else one_position(position)
