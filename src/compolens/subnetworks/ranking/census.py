"""The groups of a ranking's examples. Read beforehand, they spare keeping each one's effects."""

from typing import Any

import numpy as np

from compolens.core.data.batches import count_examples, digest
from compolens.core.data.groups import Grouping, Groups, Identities, Numbers, require_order
from compolens.core.data.stream import Batches
from compolens.core.runtime.processes import ProcessGroup


class Census:
    """One pass over the data, after which a second pass looks up each batch's groups.

    Attributes:
        grouping: Of the examples of all processes.
        seen: The `Identity.inputs` and `Identity.group` of all of them.
    """

    def __init__(self, batches: Batches, groups: Groups, processes: ProcessGroup) -> None:
        require_order(reader := Identities(groups), batches)
        own, hashes = [], []
        with processes.fail_together():
            for batch in batches:
                own += reader.of(batch, count_examples(batch) or 1)
                hashes.append(digest(batch))
            reader.require_all_used()
        shares = processes.gather(own)
        identities = [identity for share in shares for identity in share]
        self.grouping = Grouping.of(identities)
        self.seen = [key for each in identities for key in each.inputs()]
        if not reader.by_order:  # a list numbers its groups for this data alone
            self.seen += [key for each in identities for key in each.group()]
        self._reader, self._hashes = reader, iter(hashes)
        self._next = sum(map(len, shares[: processes.rank]))
        names = (each.label or each.key for each in identities)
        self._by_name = dict(zip(names, self.grouping.groups, strict=True))
        self._independent = self.grouping.count == len(identities)

    def groups_of(self, batch: Any, count: int) -> Numbers:
        """Those of the next batch, for which the metric gave `count` values."""
        if count != (count_examples(batch) or 1):
            raise ValueError(
                f"The metric gave {count} values for a batch of {count_examples(batch) or 1}. It "
                "must give one for each row of the batch's first tensor or list of strings."
            )
        start, self._next = self._next, self._next + count
        if self._independent or self._reader.by_order or digest(batch) == next(self._hashes, ""):
            return self.grouping.groups[start : self._next]
        names = [each.label or each.key for each in self._reader.of(batch, count)]
        if not self._by_name.keys() >= set(names):
            raise ValueError(
                "The data gives other examples in each pass, so their groups cannot be counted. "
                "Pass list(data)."
            )
        return np.array([self._by_name[name] for name in names])
