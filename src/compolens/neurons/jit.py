"""Compiled loops, which run side by side in threads.

Compiling them all takes seconds, so on small inputs they run as plain Python until it pays. Both
forms are the same code, and give the same result.
"""

import sys
import threading
import time
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import numpy as np

from compolens.core.runtime.compiling import cached_jit

MOST_STEPS = 100_000  # in one call, as plain Python
PATIENCE = 0.5  # the seconds that a loop may spend so, which is about what compiling it takes

_helpers: list[Callable[..., Any]] = []
_lock = threading.Lock()


def helper(function: Callable[..., Any]) -> Any:
    """A function that kernels call."""
    _helpers.append(function)
    return function


def kernel(function: Any = None, *, steps: Callable[..., float] | None = None) -> Any:
    """A loop to compile. `steps(*arguments)` estimates its work; by default, the arrays' size."""
    return _Kernel(function, steps or _entries) if function else partial(kernel, steps=steps)


class _Kernel:
    """Once compiled, it releases the GIL while it runs.

    Attributes:
        pays: Whether a large input has come, or compiled code was found on disk.
    """

    pays = False
    _announced = False

    def __init__(self, function: Callable[..., Any], steps: Callable[..., float]) -> None:
        update_wrapper(self, function)
        self._function, self._steps, self._spent = function, steps, 0.0
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled:
            return self._compiled(*arguments)
        if _Kernel.pays or self._spent > PATIENCE or self._steps(*arguments) > MOST_STEPS:
            _Kernel.pays |= _entries(*arguments) > MOST_STEPS
            return self._compile(arguments)(*arguments)
        start = time.perf_counter()
        with np.errstate(all="ignore"):  # hashes wrap around, as they do when compiled
            result = self._function(*arguments)
        self._spent += time.perf_counter() - start
        return result

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        import numba
        from numba.core import event
        from numba.extending import register_jitable

        with _lock:
            while _helpers:
                register_jitable(error_model="numpy")(_helpers.pop())
            if not self._compiled:
                compiled = cached_jit(self._function, nogil=True, error_model="numpy")
                with event.install_timer("numba:compile", _Kernel._announce):
                    compiled.compile(tuple(map(numba.typeof, arguments)))
                _Kernel.pays |= bool(compiled.stats.cache_hits)
                self._compiled = compiled
        return self._compiled

    @staticmethod
    def _announce(_: float) -> None:
        if _Kernel.pays and not _Kernel._announced:
            _Kernel._announced = True
            message = "compolens is compiling its formula search. That takes about 20 s, once."
            print(message, file=sys.stderr, flush=True)


def _entries(*arguments: Any) -> int:
    return sum(
        _entries(*argument) if isinstance(argument, tuple) else getattr(argument, "size", 0)
        for argument in arguments
    )
