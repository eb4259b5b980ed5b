"""Choosing weights and sites by glob, and naming things in messages."""

import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

Patterns = str | Sequence[str]


def as_list(patterns: Patterns | None) -> list[str]:
    """One pattern, several or none, as a list."""
    listed = [] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(listed, Iterable) or not all(isinstance(p, str) for p in listed):
        raise TypeError(f"Expected a name, a glob or a list of them, but got {patterns!r}.")
    return list(listed)


def select(
    names: Sequence[str],
    patterns: Patterns | None,
    *,
    kind: str,
    default: Sequence[str] = (),
    listing: str | None = None,
) -> list[str]:
    """The names that match, in their own order. A pattern that starts with `!` excludes names.

    `default` is the starting point when there are no patterns, or only excluding ones.
    `listing` is the call that errors point to for all the names.
    """
    listed, listing = as_list(patterns), listing or f"compolens.{kind}s(model)"
    wanted = [p for p in listed if not p.startswith("!")]
    chosen = set(default if patterns is None or (listed and not wanted) else ())
    for pattern in wanted:
        chosen |= _required(names, pattern, kind, listing)
    for pattern in listed:
        if pattern.startswith("!"):
            chosen -= _required(names, pattern[1:], kind, listing)
    if not chosen:
        raise ValueError(f"{kind}s={patterns!r} selects no {kind}. Choose from {listing}.")
    return [name for name in names if name in chosen]


def nearest(names: Sequence[str], pattern: str) -> str:
    """The few names most like a pattern, as text for an error message."""
    return brief(difflib.get_close_matches(pattern.replace("*", ""), names, n=5, cutoff=0))


def brief(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(map(repr, listed[:limit])) + more if listed else "none"


def percent(share: float) -> str:
    """A share as a percentage with two significant digits: `100%`, not `1e+02%`."""
    return f"{float(f'{100 * share:.2g}'):g}%"


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The names that one name or glob matches."""
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def _required(names: Sequence[str], pattern: str, kind: str, listing: str) -> set[str]:
    found = set(matching(names, pattern))
    if not found:
        raise ValueError(
            f"No {kind} matches {pattern!r}. Nearest names: {nearest(names, pattern)}. "
            f"{listing} lists them all."
        )
    return found
