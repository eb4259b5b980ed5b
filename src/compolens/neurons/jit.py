"""Compiled loops, which run side by side in threads."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, keep the code on disk, and let other threads run meanwhile."""
    return numba.njit(function, nogil=True, cache=True, error_model="numpy")
