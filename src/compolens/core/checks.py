"""Checks on arguments that every instrument takes."""

import sys
import warnings
from numbers import Integral, Real
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parents[1])


def require_integer(name: str, value: Any, *, minimum: int, maximum: int | None = None) -> None:
    """Refuse anything but a whole number within these limits."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} can be at most {maximum}, not {value!r}.")


def require_bytes(name: str, value: Any) -> None:
    """Refuse anything but a number of bytes."""
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{name} is a number of bytes, such as 2e9, not {value!r}.")


def warn(message: str) -> None:
    """Warn at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and _is_plumbing(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _is_plumbing(file: str) -> bool:
    return file.startswith(_PACKAGE) or file.endswith("contextlib.py")
