"""What follows from a check that has passed, or from a loop that goes on."""

from collections.abc import Iterator
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.graph import Value

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


@dataclass(frozen=True)
class Inequality:
    """`small + margin <= large`."""

    small: Value
    large: Value
    margin: int


def implied(flag: Value, *, everywhere: bool) -> list[tuple[Value, bool]]:
    """Return the booleans whose truth follows if `flag` is true: in all their elements with `everywhere`, or else in
    some.
    """
    found: dict[tuple[Value, bool], None] = {}
    pending = [(flag, True)]
    while pending:
        if (known := pending.pop()) not in found:
            found[known] = None
            pending += _causes(*known, everywhere)
    return list(found)


def _causes(value: Value, truth: bool, everywhere: bool) -> list[tuple[Value, bool]]:
    match value.op, value.operands:
        case ops.Unary("not"), (operand,):
            return [(operand, not truth)]
        case ops.Binary(kind), operands if kind == ("and" if truth else "or"):
            return [(operand, truth) for operand in operands]
        case ops.Reduce(kind), (operand,) if not everywhere or kind == ("min" if truth else "max"):
            return [(operand, truth)]
        case ops.Select(), (Value(ops.Compare("gt"), (_, Value(ops.Iota()))), masked, Value(ops.Constant())):
            return [(masked, truth)]
        case ops.Broadcast() | ops.Cast(), (operand,) if operand.dtype == "bool":
            return [(operand, truth)]
        case ops.Gather() | ops.Collective(), (operand, *_) if not everywhere:
            return [(operand, truth)]
    return []


def inequalities(settled: list[tuple[Value, bool]]) -> Iterator[Inequality]:
    for value, truth in settled:
        if isinstance(value.op, ops.Compare):
            left, right = value.operands
            kind = value.op.kind if truth else _NEGATED[value.op.kind]
            margin = int(kind in ("lt", "gt") and left.dtype.startswith("int"))
            if kind in ("lt", "le", "eq"):
                yield Inequality(left, right, margin)
            if kind in ("gt", "ge", "eq"):
                yield Inequality(right, left, margin)
