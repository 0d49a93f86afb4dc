"""Interval arithmetic: what each op makes of the ranges of its operands' elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dimc.format.dtypes import FLOATS, Array
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.formulas import UNBOUNDED, Bound, at_least, divided, greater, lesser, plus, times
from dimc.ir.graph import Value
from dimc.ir.traits import Trait
from dimc.ir.types import highest, lowest


@dataclass(frozen=True)
class Interval:
    """The numbers from `-below` to `above`. With the lower end negated, both ends are upper bounds."""

    below: Bound = UNBOUNDED
    above: Bound = UNBOUNDED

    @classmethod
    def of(cls, numbers: Array | float) -> Interval:
        wide = np.asarray(numbers).astype(np.float64)
        return cls(at_least(-wide.min()), at_least(wide.max())) if wide.size else ZERO

    def __neg__(self) -> Interval:
        return Interval(self.above, self.below)

    def __add__(self, other: Interval) -> Interval:
        return Interval(plus(self.below, other.below), plus(self.above, other.above))

    def __mul__(self, other: Interval) -> Interval:
        a = self | ZERO
        b = other | ZERO
        above = greater(times(a.above, b.above), times(a.below, b.below))
        if self.least >= 0 and other.least >= 0:
            return Interval(at_least(-self.least * other.least), above)
        return Interval(greater(times(a.above, b.below), times(a.below, b.above)), above)

    def __or__(self, other: Interval) -> Interval:
        return Interval(greater(self.below, other.below), greater(self.above, other.above))

    def __and__(self, other: Interval) -> Interval:
        return Interval(lesser(self.below, other.below), lesser(self.above, other.above))

    @property
    def least(self) -> float:
        """A number that no element is below."""
        return -self.below if isinstance(self.below, int) else -math.inf

    @property
    def magnitude(self) -> Bound:
        return self.above if self.least >= 0 else greater(self.below, self.above)


ANYTHING = Interval()
ZERO = Interval(0, 0)
TRUTH = Interval(0, 1)


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(lesser(a.below, b.below), greater(a.above, b.above))


def _quotient(a: Interval, b: Interval) -> Interval:
    """Bound the quotient of integers, where a divisor of 0 gives -1."""
    if b.least < 1:
        return Interval(greater(a.magnitude, 1), a.magnitude)
    return Interval(divided(greater(a.below, 0), int(b.least)), divided(greater(a.above, 0), int(b.least)))


def _remainder(a: Interval, b: Interval) -> Interval:
    """Bound the remainder of integers, where a divisor of 0 gives the dividend."""
    largest = plus(b.above, -1) if b.least >= 1 else UNBOUNDED
    return (a | ZERO) & Interval(largest, largest)


BINARY: dict[str, Callable[[Interval, Interval], Interval]] = {
    "add": Interval.__add__,
    "sub": lambda a, b: a + -b,
    "mul": Interval.__mul__,
    "div": _quotient,
    "rem": _remainder,
    "max": _maximum,
    "min": lambda a, b: -_maximum(-a, -b),
}
_UNARY: dict[str, Callable[[Interval], Interval]] = {
    "neg": Interval.__neg__,
    "abs": lambda x: Interval(0, x.magnitude),
    "exp": lambda _: Interval(0, UNBOUNDED),
    "sqrt": lambda x: Interval(0, x.magnitude),
    **dict.fromkeys(["floor", "ceil", "round"], lambda x: x),
    **dict.fromkeys(["tanh", "erf", "sin", "cos"], lambda _: Interval(1, 1)),
}


def interval_of(value: Value, operands: Sequence[Interval], size: Callable[[DimExpr], Interval]) -> Interval:
    """The range of a value's elements, padding aside."""

    def count(dims: Sequence[DimExpr]) -> Interval:
        factors: list[Bound] = [1, *(size(dim).above for dim in dims)]
        return Interval(0, reduce(times, factors))

    if value.dtype == "bool":
        return TRUTH
    match value.op:
        case ops.Constant(literal):
            return Interval.of(literal.array)
        case ops.Length(dim):
            return size(dim)
        case ops.Iota(dim):
            return Interval(0, plus(size(dim).above, -1))
        case ops.Unary(kind) if kind in _UNARY:
            return _UNARY[kind](*operands)
        case ops.Binary("div" | "rem") if value.dtype in FLOATS:
            return operands[0] | ZERO if operands[1].least >= 1 else ANYTHING
        case ops.Binary(kind) if kind in BINARY:
            return BINARY[kind](*operands)
        case ops.Select():
            sides = zip(value.operands[1:], operands[1:], strict=True)
            return reduce(Interval.__or__, [own for side, own in sides if not _is_identity(side)] or [ANYTHING])
        case ops.Cast(dtype):
            is_truncated = value.operands[0].dtype in FLOATS and dtype not in FLOATS
            return operands[0] | ZERO if is_truncated else operands[0]
        case ops.Reduce("sum", dims) | ops.Scatter("sum", dims):
            return operands[0] * count(dims)
        case ops.Cumulate(dim):
            return operands[0] * count([dim])
        case ops.Dot(dims):
            return operands[0] * operands[1] * count(dims)
        case ops.Sort(dim, ranks):
            return Interval(0, greater(size(dim).above, size(ranks).above))
        case ops.SearchSorted(dim):
            return Interval(0, size(dim).above)
        case ops.Gather(axes):
            return operands[0] if all(dim.dimension for dim in axes) else operands[0] | ZERO
        case ops.Append() | ops.Overwrite():
            return operands[0] | operands[1]
        case ops.Concat():
            return reduce(Interval.__or__, operands)
        case ops.Collective("sum"):
            return ANYTHING
        case ops.Reduce() | ops.Scatter() | ops.Collective() | ops.Marker():
            return operands[0]
    return operands[0] if value.op.has(Trait.VIEW) else ANYTHING


def _is_identity(value: Value) -> bool:
    """Whether the value is the dtype's lowest or highest constant, with which a maximum or a minimum is masked.

    Intervals leave it out, since the extreme of nothing is no size, and is refused as one.
    """
    is_scalar = isinstance(value.op, ops.Constant) and not value.dims
    return is_scalar and value.op.value.array in (lowest(value.dtype), highest(value.dtype))  # type: ignore[attr-defined]
