"""How far an edit moves the activations."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from compolens.core.runtime.processes import ProcessGroup
from compolens.hosts.adapters.base import Host
from compolens.hosts.sites.editing import editable_sites, editing
from compolens.syntax.erasers.leace import Fit
from compolens.units.calls import Call, tracking
from compolens.units.patch import Activation


class Distance:
    """The root mean square change of a token, over the spread of the tokens that were fitted."""

    def __init__(self, host: Host, fits: dict[str, Fit], processes: ProcessGroup) -> None:
        self._host, self._fits, self._processes = host, fits, processes
        self._before: dict[str, Activation] = {}
        self._sums: dict[str, Tensor] = {}  # of squares, and of tokens

    @contextmanager
    def around(self, edit: AbstractContextManager[None]) -> Iterator[None]:
        """Open the block, with a reading at each site before it acts and after."""
        host, sites = self._host, list(self._fits)
        with (
            tracking(host, {} if host.virtual_tokens else editable_sites(host, sites)) as calls,
            editing(host, sites, lambda x, site: self._before.update({site: x}), copies=False),
            edit,
            editing(host, sites, lambda x, s: self._add(x, s, calls.get(s, Call())), copies=False),
        ):
            yield

    def take(self) -> float:
        """The distance since the last call, at the site where it is largest."""
        sums, self._sums, moves = self._processes.gather(self._sums), {}, [0.0]
        for site, fit in self._fits.items():
            if parts := [part[site].cpu() for part in sums if site in part]:
                squares, tokens = torch.stack(parts).sum(0).tolist()
                spread = float(fit.covariance.trace())
                moves.append((squares / max(tokens * spread, 1e-30)) ** 0.5)
        return max(moves)

    def _add(self, x: Activation, site: str, call: Call) -> None:
        change = (x.float() - self._before.pop(site).float()).detach()
        squares = change.flatten(-len(self._fits[site].subspace.shape)).square().sum(-1)
        real = torch.ones_like(squares)
        if call.real is not None and (own := call.real[:, call.past :]).numel() == real.numel():
            real = own.reshape(real.shape).to(real)
        sums = torch.stack([squares.where(real > 0, 0).sum(), real.sum()])
        self._sums[site] = self._sums.get(site, 0) + sums
