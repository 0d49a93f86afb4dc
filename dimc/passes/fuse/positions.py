"""Reads arithmetic on the keys' positions, and works out from a mask which range of keys a query can see."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from dimc.format.dtypes import FLOATS
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.rewrite import Rewriter
from dimc.ir.types import highest
from dimc.passes.fuse.groups import Predicate

Summands = Sequence[tuple[Value, int]]

# This many terms of this size cannot overflow, in the mask or in the bound.
_MOST_TERMS = 6
_LARGEST_TERM = 2**28
_NEGATIONS = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def is_key_position(value: Value, keys: DimExpr) -> bool:
    origin = value
    while isinstance(origin.op, ops.Rename):
        origin = origin.operands[0]
    return value.dims == (keys,) and isinstance(origin.op, ops.Iota)


def summands(value: Value, is_open: Predicate, sign: int = 1) -> list[tuple[Value, int]]:
    """Split an integer into the terms of a sum, each with its sign. Only values that `is_open` accepts are split."""
    match value.op if is_open(value) else None:
        case ops.Binary("add"):
            signs = [sign, sign]
        case ops.Binary("sub"):
            signs = [sign, -sign]
        case ops.Unary("neg"):
            signs = [-sign]
        case ops.Broadcast():
            signs = [sign]
        case _:
            return [(value, sign)]
    pairs = zip(value.operands, signs, strict=True)
    return [part for operand, its_sign in pairs for part in summands(operand, is_open, its_sign)]


@dataclass(frozen=True)
class _Bound:
    """A bound on the keys that a query sees.

    The `first_key` or the `end_key` is the sum of the terms and the constant.
    """

    name: str
    terms: Summands
    constant: int


def key_range(rewriter: Rewriter, scores: Value, keys: DimExpr) -> dict[str, Value]:
    """Attention's `first_key` and `end_key`, as far as the masks in the old function's scores give them."""
    bounds = [bound for mask, holds in _masks(scores, keys) for bound in _bounds(mask, holds, keys)]
    found = {}
    for name, tighter in {"first_key": "max", "end_key": "min"}.items():
        if limits := [_emitted(rewriter, bound) for bound in bounds if bound.name == name]:
            found[name] = reduce(partial(rewriter.binary, tighter), limits)
    return found


def _scalar(value: Value) -> float | None:
    while isinstance(value.op, ops.Broadcast):
        value = value.operands[0]
    return float(value.op.value.array) if isinstance(value.op, ops.Constant) and not value.dims else None


def _masks(scores: Value, keys: DimExpr) -> Iterator[tuple[Value, bool]]:
    """Yield the conditions that mask the scores, each with the truth value that leaves a score visible."""
    pending = [scores]
    seen = set()
    while pending:
        value = pending.pop()
        if value in seen or keys not in value.dims or value.dtype not in FLOATS:
            continue
        seen.add(value)
        match value.op, value.operands:
            case ops.Select(), (condition, hidden, visible) if _scalar(hidden) == -math.inf:
                yield condition, False
                pending.append(visible)
            case ops.Select(), (condition, visible, hidden) if _scalar(hidden) == -math.inf:
                yield condition, True
                pending.append(visible)
            case ops.Binary("add") | ops.Broadcast() | ops.Cast(), operands:
                pending += operands
            case ops.Binary("sub"), (source, _):
                pending.append(source)
            case ops.Binary("mul" | "div"), (source, factor) if 0 < (_scalar(factor) or 0) < math.inf:
                pending.append(source)


def _bounds(condition: Value, holds: bool, keys: DimExpr) -> Iterator[_Bound]:
    match condition.op:
        case ops.Broadcast():
            yield from _bounds(condition.operands[0], holds, keys)
        case ops.Unary("not"):
            yield from _bounds(condition.operands[0], not holds, keys)
        case ops.Binary(kind) if kind == ("and" if holds else "or"):
            for operand in condition.operands:
                yield from _bounds(operand, holds, keys)
        case ops.Compare(kind) if condition.operands[0].dtype == "int32":
            kind = kind if holds else _NEGATIONS[kind]
            left, right = condition.operands
            if kind in ("lt", "le", "eq"):
                yield from _at_most_zero([(left, 1), (right, -1)], int(kind == "lt"), keys)
            if kind in ("gt", "ge", "eq"):
                yield from _at_most_zero([(left, -1), (right, 1)], int(kind == "gt"), keys)


def _at_most_zero(sides: Summands, constant: int, keys: DimExpr) -> Iterator[_Bound]:
    """The bounds that follow if the sum of the sides and the constant is not positive."""
    parts = [part for side, sign in sides for part in summands(side, lambda value: keys in value.dims, sign)]
    terms = [(value, sign) for value, sign in parts if keys not in value.dims]
    if len(terms) > _MOST_TERMS:
        return
    match [(value, sign) for value, sign in parts if keys in value.dims]:
        case [(Value(ops.Unary("abs"), (inner,)), 1)]:
            for sign in (1, -1):
                yield from _at_most_zero([(inner, sign), *terms], constant, keys)
        case [(key, -1)] if is_key_position(key, keys):
            yield _Bound("first_key", terms, constant)
        case [(key, 1)] if is_key_position(key, keys):
            yield _Bound("end_key", [(value, -sign) for value, sign in terms], 1 - constant)


def _emitted(rewriter: Rewriter, bound: _Bound) -> Value:
    """Emit a bound. Where a term is so large that the sum may overflow, it gives way to one that hides nothing."""
    total = rewriter.constant(bound.constant, "int32")
    doubtful = []
    for term, sign in bound.terms:
        total = rewriter.binary("add" if sign > 0 else "sub", total, rewriter.new(term))
        number = _scalar(term)
        if not isinstance(term.op, ops.Iota | ops.Length) and (number is None or abs(number) > _LARGEST_TERM):
            doubtful.append(rewriter.new(term))
    unbounded = rewriter.constant(0 if bound.name == "first_key" else highest("int32"), "int32")
    for term in doubtful:
        clamped = rewriter.binary("min", rewriter.binary("max", term, -_LARGEST_TERM), _LARGEST_TERM)
        total = rewriter.emit(ops.Select(), rewriter.emit(ops.Compare("eq"), clamped, term), total, unbounded)
    return total
