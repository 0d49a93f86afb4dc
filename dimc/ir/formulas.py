"""Upper bounds: numbers, infinity, and formulas. A formula never falls when one of its variables rises."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from weakref import WeakValueDictionary

UNBOUNDED = math.inf
# No buffer is this long. Such a number comes from a guard against overflow, and says nothing about a size.
_HUGE = 2**28


@dataclass(frozen=True, eq=False)
class Variable:
    """An unknown in a formula. Variables are equal by identity."""

    name: str


@dataclass(frozen=True, eq=False)
class Formula:
    """An operation on bounds. Equal formulas are one object. `kind` is the StableHLO op that computes it."""

    kind: str
    left: Bound
    right: Bound


Bound = float | Variable | Formula
_FORMULAS: WeakValueDictionary[Hashable, Formula] = WeakValueDictionary()


def formula(kind: str, left: Bound, right: Bound) -> Formula:
    return _FORMULAS.setdefault((kind, left, right), Formula(kind, left, right))


def at_least(number: float) -> Bound:
    """The least bound that is no less than a number."""
    return math.ceil(max(number, -_HUGE)) if number < _HUGE else UNBOUNDED


def plus(left: Bound, right: Bound) -> Bound:
    match left, right:
        case _ if UNBOUNDED in (left, right):
            return UNBOUNDED
        case int(a), int(b):
            return at_least(a + b)
        case int(), _:
            return plus(right, left)
        case _, 0:
            return left
        case Formula("add", inner, int(a)), int(b):
            return plus(inner, a + b)
    return formula("add", left, right)


def times(left: Bound, right: Bound) -> Bound:
    """Multiply two bounds that are not negative."""
    match left, right:
        case (0, _) | (_, 0):
            return 0
        case _ if UNBOUNDED in (left, right):
            return UNBOUNDED
        case int(a), int(b):
            return at_least(a * b)
        case (1, other) | (other, 1):
            return other
    return formula("multiply", left, right)


def divided(bound: Bound, divisor: int) -> Bound:
    """Divide a bound that is not negative, rounding down."""
    if isinstance(bound, int):
        return bound // divisor
    return bound if bound == UNBOUNDED or divisor == 1 else formula("divide", bound, divisor)


def greater(left: Bound, right: Bound) -> Bound:
    return UNBOUNDED if UNBOUNDED in (left, right) else _extreme("maximum", max, left, right)


def lesser(left: Bound, right: Bound) -> Bound:
    if UNBOUNDED in (left, right):
        return left if right == UNBOUNDED else right
    return _extreme("minimum", min, left, right)


def _extreme(kind: str, pick: Callable[[int, int], int], left: Bound, right: Bound) -> Bound:
    match left, right:
        case int(a), int(b):
            return pick(a, b)
        case int(), _:
            return _extreme(kind, pick, right, left)
        case Formula(inner_kind, inner, int(a)), int(b) if inner_kind == kind:
            return formula(kind, inner, pick(a, b))
    return left if left == right else formula(kind, left, right)


def is_at_most(left: Bound, right: Bound) -> bool:
    """Whether `left <= right` follows from the structure of the two formulas alone."""

    @cache
    def holds(small: Bound, large: Bound) -> bool:
        match small, large:
            case _ if small == large or large == UNBOUNDED:
                return True
            case int(a), int(b):
                return a <= b
            case Formula("maximum", a, b), _:
                return holds(a, large) and holds(b, large)
            case _, Formula("minimum", a, b):
                return holds(small, a) and holds(small, b)
            case Formula("minimum", a, b), _ if holds(a, large) or holds(b, large):
                return True
            case _, Formula("maximum", a, b):
                return holds(small, a) or holds(small, b)
            case Formula("add", a, b), Formula("add", c, d) if holds(a, c) and holds(b, d):
                return True
            case _, Formula("add", a, int(b)):
                return b >= 0 and holds(small, a)
        return False

    return holds(left, right)


def substituted(bound: Bound, replace: Callable[[Variable], Bound]) -> Bound:
    @cache
    def visit(part: Bound) -> Bound:
        match part:
            case Variable():
                return replace(part)
            case Formula("divide", left, int(divisor)):
                return divided(visit(left), divisor)
            case Formula(kind, left, right):
                combine = {"add": plus, "multiply": times, "maximum": greater, "minimum": lesser}[kind]
                return combine(visit(left), visit(right))
        return part

    return visit(bound)


def without(bound: Bound, variable: Variable) -> Bound:
    """Return the part of a bound that still holds if the variable may be anything."""
    return substituted(bound, lambda each: UNBOUNDED if each is variable else each)


@dataclass(frozen=True)
class Drift:
    """Says that a bound is at most a variable plus `rise`, or else at most `floor`."""

    rise: Bound
    floor: Bound | None = None


def drift(bound: Bound, variable: Variable) -> Drift | None:
    """Return how fast the bound grows with the variable, or None if it does not follow it or may grow faster."""

    @cache
    def visit(part: Bound) -> Drift | None:
        if not isinstance(part, Formula):
            return Drift(0) if part is variable else None
        followed = visit(part.left)
        other = part.right
        if not followed:
            followed = visit(part.right)
            other = part.left
        if not followed or part.kind == "minimum":
            return followed
        if part.kind == "maximum" and (second := visit(other)):
            return Drift(greater(followed.rise, second.rise), _higher(followed.floor, second.floor))
        fixed = without(other, variable)
        if fixed == UNBOUNDED or part.kind == "multiply":
            return None
        if part.kind == "add":
            return Drift(plus(followed.rise, fixed), None if followed.floor is None else plus(followed.floor, fixed))
        return Drift(followed.rise, _higher(followed.floor, fixed))  # A quotient is no more than its dividend.

    return visit(bound)


def _higher(left: Bound | None, right: Bound | None) -> Bound | None:
    return right if left is None else left if right is None else greater(left, right)
