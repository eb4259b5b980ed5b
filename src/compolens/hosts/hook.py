"""A function of ours as a torch hook."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Hook:
    """It is idle in a deep copy, where nothing would ever remove it.

    Attributes:
        ran_early: Set by a host that has called it already, so that torch's next call is skipped.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.ran_early = function, False

    def __call__(self, _: nn.Module | None, *arguments: Any) -> Any:
        """Call the function with what torch passes after the module."""
        if self.ran_early:
            self.ran_early = False
            return None
        return self._function(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., None]:
        return _do_nothing


def _do_nothing(*_: Any) -> None:
    return None
