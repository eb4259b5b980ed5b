"""Logical formulas over concepts, as values and as text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool
from torch import Tensor

MAX_DEPTH = 100
CONCEPT, NEIGHBORS, NOT, AND, XOR, OR = "concept", "NEIGHBORS", "NOT", "AND", "XOR", "OR"

_JOINING = {OR: np.logical_or, XOR: np.logical_xor, AND: np.logical_and}  # the loosest first
_KEYWORDS = (NEIGHBORS, NOT, *_JOINING)
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*+"|[()]|[^\s()"]++|\S', re.DOTALL)
# A bare name starts with a letter, so that a spreadsheet reads it as text and never runs it.
_BARE = re.compile(r'[^\W\d][^\s()",;]*')
_READ_AS_VALUES = {"true", "false", "na", "n/a", "nan", "null", "none", "inf", "infinity"}


class ConceptsLike(Protocol):
    """What a formula is evaluated on: a `compolens.Concepts`."""

    def _evaluate(self, formula: "Formula") -> Bool[Tensor, "sample *position"]: ...


class Formula:
    """Concepts joined by `AND`, `OR`, `XOR` and `NOT`. `str(formula)` parses back to an equal one.

    `NOT` binds tightest, then `AND`, `XOR` and `OR`. `NEIGHBORS(word)` is a word or one near it.
    A name with spaces, brackets or quotes goes in double quotes, with JSON's escapes.
    Formulas are equal when they differ only in the order of operands.
    """

    __slots__ = ("_kind", "_name", "_parts")
    _kind: str
    _name: str
    _parts: tuple["Formula", ...]

    def __init__(self, *_: Any) -> None:
        raise TypeError('Make a formula from its text: Formula.parse("water AND NOT blue").')

    @classmethod
    def parse(cls, text: str) -> "Formula":
        """Read a formula such as `(water OR river) AND NOT "sky blue"`, nested up to 100 deep."""
        if not isinstance(text, str):
            raise TypeError(f"A formula is text, not {text!r}. An unexplained unit has none.")
        return _Parser(text).whole()

    @property
    def concepts(self) -> list[str]:
        """The names in it, once each, from left to right."""
        return list(dict.fromkeys(leaf._name for leaf, _ in self._literals()))

    @property
    def length(self) -> int:
        """How many concepts it is written with. `NOT` and `NEIGHBORS` do not count."""
        return sum(1 for _ in self._literals())

    def evaluate(self, concepts: ConceptsLike) -> Bool[Tensor, "sample *position"]:
        """Where it is true. It is false on padding."""
        return concepts._evaluate(self)

    def __str__(self) -> str:
        if self._kind == CONCEPT:
            return quoted(self._name)
        if self._kind == NEIGHBORS:
            return f"NEIGHBORS({quoted(self._name)})"
        parts = [f"({part})" if part._kind in _JOINING else str(part) for part in self._parts]
        return f"NOT {parts[0]}" if self._kind == NOT else f" {self._kind} ".join(parts)

    def __repr__(self) -> str:
        return f"Formula.parse({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return (self._kind, self._name, *sorted(part._key() for part in self._parts))

    def _added_to(self, shorter: "Formula") -> str | None:
        """The one term that makes this of `shorter`, such as `AND NOT blue`, if there is one."""
        for index, term in enumerate(self._parts if self._kind != NOT else ()):
            rest = node(self._kind, self._parts[:index] + self._parts[index + 1 :])
            if term.length == 1 and rest == shorter:
                return f"{self._kind} {term}"
        return None

    def _literals(self, sign: int = 1) -> Iterator[tuple["Formula", int]]:
        """Each concept, with 1 if it makes the formula true, -1 if false, and 0 under `XOR`."""
        if not self._parts:
            yield self, sign
        for part in self._parts:
            yield from part._literals(sign * {NOT: -1, XOR: 0}.get(self._kind, 1))

    def _positive(self) -> list["Formula"]:
        """The concepts that can only make it true, once each."""
        return list(dict.fromkeys(leaf for leaf, sign in self._literals() if sign > 0))

    def _truth(self, of_leaf: Callable[["Formula"], Any]) -> Bool[np.ndarray, "..."]:
        if not self._parts:
            return of_leaf(self)
        result = self._parts[0]._truth(of_leaf)
        for part in self._parts[1:]:
            result = _JOINING[self._kind](result, part._truth(of_leaf))
        return ~result if self._kind == NOT else result


def quoted(name: str) -> str:
    """A concept's name as it is written in a formula."""
    plain = name.isprintable() and name not in _KEYWORDS and name.lower() not in _READ_AS_VALUES
    if plain and _BARE.fullmatch(name):
        return name
    return json.dumps(name, ensure_ascii=not name.isprintable())


def node(kind: str, parts: Iterable[Formula] = (), name: str = "") -> Formula:
    """A concept, or an operator with its operands. Runs of one operator are flattened."""
    flat: list[Formula] = []
    for part in parts:
        flat += part._parts if part._kind == kind != NOT else [part]
    if kind in _JOINING and len(flat) == 1:
        return flat[0]
    if kind == NOT and flat[0]._kind == NOT:
        return flat[0]._parts[0]
    formula = object.__new__(Formula)
    formula._kind, formula._name, formula._parts = kind, name, tuple(flat)
    return formula


def chain(steps: Iterable[tuple[str, Formula]]) -> Formula:
    """Concepts applied from left to right with `OR`, `XOR`, `AND` or (for `NOT`) `AND NOT`.

    The result names each concept once. Such formulas are logically equivalent only if equal.
    From an `XOR` on, no concept may come again.
    """
    result: Formula | bool | None = None
    seen = set()
    for operator, leaf in steps:
        if result is not None and (leaf._kind, leaf._name) in seen:
            # In `F AND c`, F matters only where c is true; with OR and AND NOT, where it is false.
            result = _assuming(result, leaf, operator == AND)
        seen.add((leaf._kind, leaf._name))
        term = node(NOT, [leaf]) if operator == NOT else leaf
        if operator == XOR and isinstance(result, Formula):
            negated = result._kind == NOT
            either = node(XOR, [node(NOT, [result]) if negated else result, leaf])
            result = node(NOT, [either]) if negated else either
            continue
        result = term if result is None else _joined(OR if operator == OR else AND, [result, term])
    if not isinstance(result, Formula):
        raise ValueError("A chain needs at least one concept.")
    return result


def _assuming(formula: Formula | bool, leaf: Formula, value: bool) -> Formula | bool:
    if isinstance(formula, bool):
        return formula
    if not formula._parts:
        return value if formula == leaf else formula
    parts = [_assuming(part, leaf, value) for part in formula._parts]
    if formula._kind == NOT:
        return not parts[0] if isinstance(parts[0], bool) else formula
    return _joined(formula._kind, parts)


def _joined(operator: str, parts: list[Formula | bool]) -> Formula | bool:
    absorbing = operator == OR  # true decides an OR, and false an AND
    if any(part is absorbing for part in parts):
        return absorbing
    if not (rest := [part for part in parts if isinstance(part, Formula)]):
        return not absorbing
    joined = node(operator, rest)
    if joined._kind != operator:
        return joined
    return node(operator, sorted(joined._parts, key=lambda part: part._kind == NOT))


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._matches = text, _TOKEN.finditer(text)
        self._advance()

    def whole(self) -> Formula:
        formula = self._expression(0)
        if self._token:
            raise self._error("AND, OR or XOR (a name with spaces goes in double quotes)")
        return formula

    def _expression(self, depth: int) -> Formula:
        alternatives = [[[self._operand(depth)]]]  # of OR, then XOR, then AND
        while self._token in _JOINING:
            if self._token == OR:
                alternatives.append([[]])
            elif self._token == XOR:
                alternatives[-1].append([])
            self._advance()
            alternatives[-1][-1].append(self._operand(depth))
        return node(OR, [node(XOR, [node(AND, terms) for terms in own]) for own in alternatives])

    def _operand(self, depth: int) -> Formula:
        if depth > MAX_DEPTH:
            raise ValueError(f"The formula is nested more than {MAX_DEPTH} deep. Flatten it.")
        if self._takes(NOT):
            return node(NOT, [self._operand(depth + 1)])
        if self._takes(NEIGHBORS):
            self._expect("(")
            inner = node(NEIGHBORS, name=self._name())
        elif self._takes("("):
            inner = self._expression(depth + 1)
        else:
            return node(CONCEPT, name=self._name())
        self._expect(")")
        return inner

    def _name(self) -> str:
        name = self._token
        if name in ("", "(", ")", *_KEYWORDS):
            raise self._error("a concept")
        if name.startswith('"'):
            try:
                name = json.loads(name, strict=False)
            except ValueError:
                raise self._error("a name between double quotes, with JSON's escapes") from None
        self._advance()
        return name

    def _takes(self, token: str) -> bool:
        if found := self._token == token:
            self._advance()
        return found

    def _expect(self, token: str) -> None:
        if not self._takes(token):
            raise self._error(repr(token))

    def _advance(self) -> None:
        match = next(self._matches, None)
        self._token, self._at = (match.group(), match.start()) if match else ("", len(self._text))

    def _error(self, expected: str) -> ValueError:
        found = repr(self._token[:40]) if self._token else "the end"
        return ValueError(
            f"Cannot read the formula {self._text[:200]!r}: at character {self._at + 1}, "
            f"expected {expected} but found {found}."
        )
