"""Each step of the search has two forms with the same result: array operations, and loops.

The loops are several times faster and run side by side in threads, but compiling them takes
seconds. So the array operations, of torch or NumPy, serve until that pays.
"""

import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from compolens.core.runtime.compiling import cached_jit

# Seconds of array operations, after which it pays to compile the loops, or to load them from disk.
COMPILING, LOADING = 10.0, 1.0
_SECONDS_A_STEP = 2e-8

Function = Callable[..., Any]

_helpers: list[tuple[Function, Function]] = []  # what Python calls, and what compiled code does
_kernels: list["_Kernel"] = []
_lock = threading.Lock()


def helper(loops: Any = None, *, arrays: Function | None = None) -> Any:
    """A function that kernels call. One that loops over the data needs `arrays`, its other form."""
    if loops is None:
        return partial(helper, arrays=arrays)
    _helpers.append((arrays or loops, loops))
    return arrays or loops


def kernel(
    loops: Any = None, *, arrays: Function | None = None, steps: Function | None = None
) -> Any:
    """A function to compile.

    Args:
        loops: The function.
        arrays: Its other form. It needs none if it leaves the data to helpers, or is only called
            once compiling `pays`.
        steps: Estimates the array operations' work from the arguments; by default, their size.
    """
    if loops is None:
        return partial(kernel, arrays=arrays, steps=steps)
    _kernels.append(_Kernel(loops, arrays or loops, steps or _entries))
    return _kernels[-1]


class _Account:
    """This process's time in array operations, and what was decided from it."""

    spent = 0.0
    pays = looked = announced = False


def chosen_form() -> str:
    """The one that the user asks for, if any."""
    if (form := os.environ.get("COMPOLENS_SEARCH", "")) not in ("", "numba", "torch"):
        raise ValueError(f"COMPOLENS_SEARCH must be 'numba' or 'torch', not {form!r}.")
    return form


def pays(steps: float = 0) -> bool:
    """Whether to use the loops, with so many steps of array operations ahead."""
    if form := chosen_form():
        return form == "numba"
    seconds = _Account.spent + steps * _SECONDS_A_STEP
    if not _Account.pays and seconds > LOADING and not _Account.looked:
        _Account.looked = True
        _Account.pays |= 2 * sum(own.is_on_disk() for own in _kernels) > len(_kernels)
    _Account.pays |= seconds > COMPILING
    return _Account.pays


class _Kernel:
    """Once compiled, it releases the GIL while it runs."""

    def __init__(self, loops: Function, arrays: Function, steps: Function) -> None:
        update_wrapper(self, loops)
        self._loops, self._arrays, self._steps = loops, arrays, steps
        self._compiled: Any = None

    def __call__(self, *arguments: Any) -> Any:
        if pays(0 if self._compiled else self._steps(*arguments)):
            return (self._compiled or self._compile(arguments))(*arguments)
        start = time.thread_time()
        with np.errstate(all="ignore"):  # hashes wrap around, as they do when compiled
            result = self._arrays(*arguments)
        _Account.spent += time.thread_time() - start
        return result

    def is_on_disk(self) -> bool:
        """Whether numba has kept it since its source last changed."""
        folder, source = cached_jit(self._loops).stats.cache_path, self._loops.__code__.co_filename
        name = f"{Path(source).stem}.{self._loops.__name__}-*.nbi"
        kept = Path(folder).glob(name) if folder else ()
        return any(index.stat().st_mtime >= Path(source).stat().st_mtime for index in kept)

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        import numba
        from numba.core import event
        from numba.extending import overload

        with _lock:
            while _helpers:
                called, loops = _helpers.pop()
                overload(called, {"error_model": "numpy"}, strict=False)(_always(loops))
            if not self._compiled:
                compiled = cached_jit(self._loops, nogil=True, error_model="numpy")
                with event.install_timer("numba:compile", _announce):
                    compiled.compile(tuple(map(numba.typeof, arguments)))
                self._compiled = compiled
        return self._compiled


def _always(loops: Function) -> Function:
    return lambda *_, **__: loops


def _announce(_: float) -> None:
    if not _Account.announced:
        _Account.announced = True
        message = "compolens is compiling its formula search. That takes about 20 s, once."
        print(message, file=sys.stderr, flush=True)


def _entries(*arguments: Any) -> int:
    return sum(
        _entries(*argument) if isinstance(argument, tuple) else getattr(argument, "size", 0)
        for argument in arguments
    )


def ranges(starts: Int[np.ndarray, " range"], lengths: Int[np.ndarray, " range"]) -> Any:
    """The numbers in all these ranges, one range after another."""
    lengths = lengths.astype(np.int64)
    return np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
