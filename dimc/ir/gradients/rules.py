"""The vector-Jacobian product of each op that takes and gives floats. `g` is the cotangent of its result."""

import math
import typing
from collections.abc import Callable, Sequence
from dataclasses import replace

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.gradients.backward import BackwardPass, VjpRule
from dimc.ir.gradients.terms import Term, is_number, widest
from dimc.ir.graph import Op, Value

RULES: dict[type[Op], VjpRule] = {}


def rule(function: VjpRule) -> VjpRule:
    RULES[typing.get_type_hints(function)["op"]] = function
    return function


def _is_finite(x: Term) -> Term:
    return x.unary("abs").compare("lt", math.inf)


def _sign(x: Term) -> Term:
    return x.like(1).where(x.compare("gt", 0), x.like(-1).where(x.compare("lt", 0)))


# The derivative at x, where the result is y. None stands for 0.
UNARY: dict[str, Callable[[Term, Term], Term] | None] = {
    "neg": lambda x, y: x.like(-1),
    "abs": lambda x, y: _sign(x),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: x.unary("exp"),
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (x + 1),
    "sqrt": lambda x, y: 0.5 / y,
    "rsqrt": lambda x, y: y / x * -0.5,
    "tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: (-(x * x)).unary("exp") * (2 / math.sqrt(math.pi)),
    "sin": lambda x, y: x.unary("cos"),
    "cos": lambda x, y: -x.unary("sin"),
    **dict.fromkeys(["floor", "ceil", "round"]),
}

_Partial = Callable[[Term, Term, Term, Term], Term]


def _winner(kind: str) -> _Partial:
    """Differentiate a maximum or a minimum. A tie is shared evenly."""
    return lambda g, a, b, y: g.where(a.compare(kind, b), (g * 0.5).where(a.compare("eq", b)))


def _over(g: Term, divisor: Term) -> Term:
    return g / divisor if is_number(divisor.value) else g.chain(1 / divisor)


# The cotangents of the operands a and b.
BINARY: dict[str, tuple[_Partial, _Partial]] = {
    "add": (lambda g, a, b, y: g, lambda g, a, b, y: g),
    "sub": (lambda g, a, b, y: g, lambda g, a, b, y: -g),
    "mul": (lambda g, a, b, y: g.chain(b), lambda g, a, b, y: g.chain(a)),
    "scale": (
        lambda g, a, b, y: g.chain(b).where(a.compare("ne", 0).binary("or", _is_finite(b))),
        lambda g, a, b, y: g.chain(a),
    ),
    "div": (lambda g, a, b, y: _over(g, b), lambda g, a, b, y: -_over(g, b).chain(y)),
    "rem": (lambda g, a, b, y: g, lambda g, a, b, y: g.chain(((y - a) / b).unary("round"))),
    "pow": (
        lambda g, a, b, y: g.chain(b.binary("scale", a.binary("pow", b - 1))),
        lambda g, a, b, y: g.chain((y * a.unary("log")).where(a.compare("ne", 0))),
    ),
    "max": (_winner("gt"), _winner("lt")),
    "min": (_winner("lt"), _winner("gt")),
}


@rule
def _unary(backward: BackwardPass, op: ops.Unary, value: Value, g: Term) -> None:
    if derivative := UNARY[op.kind]:
        backward.accumulate(value.operands[0], g.chain(derivative(*map(backward.term, (*value.operands, value)))))


@rule
def _binary(backward: BackwardPass, op: ops.Binary, value: Value, g: Term) -> None:
    for operand, partial in zip(value.operands, BINARY[op.kind], strict=True):
        if backward.is_active(operand):
            backward.accumulate(operand, partial(g, *map(backward.term, (*value.operands, value))))


@rule
def _select(backward: BackwardPass, op: ops.Select, value: Value, g: Term) -> None:
    condition, if_true, if_false = value.operands
    backward.accumulate(if_true, g.where(backward.term(condition)))
    backward.accumulate(if_false, g.like(0).where(backward.term(condition), g))


@rule
def _cast(backward: BackwardPass, op: ops.Cast, value: Value, g: Term) -> None:
    backward.accumulate(value.operands[0], g.cast(value.operands[0].dtype))


@rule
def _scale_gradient(backward: BackwardPass, op: ops.ScaleGradient, value: Value, g: Term) -> None:
    if len(value.operands) > 1:
        scale, shift = map(backward.term, value.operands[1:])
        g = g * scale + (shift * g.unary("abs").sum(op.summed) if op.summed else shift)
    backward.accumulate(value.operands[0], g)


@rule
def _reduce(backward: BackwardPass, op: ops.Reduce, value: Value, g: Term) -> None:
    source = backward.term(value.operands[0])
    if op.kind != "sum":
        has_won = source.compare("eq", backward.term(value))
        g = (g / g.like(1).where(has_won).sum(op.dims)).where(has_won)
    backward.accumulate(source.value, g)


@rule
def _cumulate(backward: BackwardPass, op: ops.Cumulate, value: Value, g: Term) -> None:
    """Differentiate a running sum, as the running sum from the other end.

    Reversing a dim would move its padding, so there must be none.
    """
    ragged = sorted((dim for dim in g.dims if dim.over and op.dim in (dim, *dim.over)), key=lambda dim: -len(dim.over))
    dense = {dim: widest(backward.builder, dim, dim.over) for dim in ragged}
    axis = dense.get(op.dim, op.dim)
    turn = ops.Gather((axis,), masked=False)
    backwards = g.new(ops.Length(axis)) - 1 - g.positions(axis)
    sums = g.masked(ragged).renamed(dense).apply(turn, backwards).apply(ops.Cumulate(axis)).apply(turn, backwards)
    backward.accumulate(value.operands[0], sums.renamed({dense[dim]: dim for dim in reversed(ragged)}))


def _factor(backward: BackwardPass, value: Value, g: Term) -> Term:
    """Return a product's operand, with 0 for what is not finite and has a cotangent of 0.

    A row that has finished its loop goes on with garbage, which its cotangent of 0 must not pick up.
    """
    factor = backward.term(value)
    if not backward.in_loop or backward.builder.is_invariant(value):
        return factor
    is_used = g.like(1).where(g.compare("ne", 0)).sum(g.value.type.without(value.dims)).compare("gt", 0)
    return factor.where(is_used.binary("or", _is_finite(factor)))


@rule
def _segmented_dot(backward: BackwardPass, op: ops.SegmentedDot, value: Value, g: Term) -> None:
    """Differentiate a layer of experts.

    The weight's gradient is a dense product, in which each expert sees zeros for the rows of the others.
    """
    source, weight, _ = value.operands
    index = backward.term(value.operands[2])
    columns = weight.type.without([*op.dims, op.experts])
    if backward.is_active(source):
        backward.accumulate(source, g.apply(replace(op, dims=columns), backward.term(weight), index))
    if backward.is_active(weight):
        is_chosen = index.binary("max", 0).binary("min", op.experts.size - 1).compare("eq", g.positions(op.experts))
        inputs = _factor(backward, source, g).where(is_chosen)
        backward.accumulate(weight, inputs.dot(g.where(is_chosen), value.type.without(columns), op.arithmetic))


@rule
def _dot(backward: BackwardPass, op: ops.Dot, value: Value, g: Term) -> None:
    for own, other in (value.operands, value.operands[::-1]):
        if not backward.is_active(own):
            continue
        factor = _factor(backward, other, g)
        columns = other.type.without(own.dims)
        # In the operands' order, so that the result needs no transposing.
        left, right = (g, factor) if own is value.operands[0] else (factor, g)
        backward.accumulate(own, left.dot(right, columns, op.arithmetic))


@rule
def _broadcast(backward: BackwardPass, op: ops.Broadcast, value: Value, g: Term) -> None:
    backward.accumulate(value.operands[0], g)


@rule
def _mask(backward: BackwardPass, op: ops.Mask, value: Value, g: Term) -> None:
    backward.accumulate(value.operands[0], g)


@rule
def _rename(backward: BackwardPass, op: ops.Rename, value: Value, g: Term) -> None:
    # What is padding under the new dim may be none under the old.
    g = g if set(op.new.over) == set(op.old.over) else g.masked([op.new])
    backward.accumulate(value.operands[0], g.renamed({op.new: op.old}))


@rule
def _merge(backward: BackwardPass, op: ops.Merge, value: Value, g: Term) -> None:
    backward.accumulate(value.operands[0], g.apply(ops.Split(op.whole, op.parts)))


@rule
def _split(backward: BackwardPass, op: ops.Split, value: Value, g: Term) -> None:
    backward.accumulate(value.operands[0], g.apply(ops.Merge(op.parts, op.whole)))


@rule
def _slice(backward: BackwardPass, op: ops.Slice, value: Value, g: Term) -> None:
    if op.whole.is_static() and op.part.is_static():
        backward.accumulate_slice(value.operands[0], op, g)
    else:
        backward.accumulate(value.operands[0], padded(g, op))


def padded(g: Term, op: ops.Slice) -> Term:
    """The inverse of a slice, with zeros around it."""
    return _read(g, op.part, g.positions(op.whole) - op.start)


def _read(g: Term, dim: DimExpr, index: Term) -> Term:
    """Gather a cotangent at `index` along `dim`, with 0 beyond the row's end."""
    is_inside = index.compare("ge", 0).binary("and", index.compare("lt", g.lengths(dim)))
    inner = [each for each in g.dims if dim in each.over]
    return g.masked(inner).apply(ops.Gather((dim,), masked=False), index).where(is_inside)


@rule
def _concat(backward: BackwardPass, op: ops.Concat, value: Value, g: Term) -> None:
    start = 0
    for operand, part in zip(value.operands, op.parts, strict=True):
        backward.accumulate(operand, g.apply(ops.Slice(op.whole, part, start)))
        start += part.size


@rule
def _append(backward: BackwardPass, op: ops.Append, value: Value, g: Term) -> None:
    earlier, timestep, lengths = value.operands
    backward.accumulate(earlier, g.apply(ops.Slice(op.longer, op.axis)))
    backward.accumulate(timestep, g.apply(ops.Gather((op.longer,), masked=False), backward.term(lengths)))


@rule
def _gather(backward: BackwardPass, op: ops.Gather, value: Value, g: Term) -> None:
    source, *indices = value.operands
    backward.accumulate(source, scattered(g, source, op.axes, [*map(backward.term, indices)]))


def scattered(g: Term, source: Value, axes: Sequence[DimExpr], indices: Sequence[Term]) -> Term:
    """Return the cotangent of a gather's source, by a scatter. Several axes count as one, in row-major order."""
    dense = [widest(g.builder, axis, axis.over) for axis in axes]

    def flat(coordinates: Sequence[Term]) -> Term:
        number = coordinates[0]
        for axis, coordinate in zip(dense[1:], coordinates[1:], strict=True):
            number = number * g.new(ops.Length(axis)) + coordinate
        return number

    last = [g.new(ops.Length(axis)) - 1 for axis in dense]
    index = flat([each.binary("min", end).binary("max", 0) for each, end in zip(indices, last, strict=True)])
    every = flat([*map(g.positions, axes)])
    if not (summed := g.value.type.without(source.type.without(axes))):
        return g.where(every.compare("eq", index))
    names = {dim: g.extent(dim) for dim in summed}
    index = index.spread(unique([*index.dims, *summed])).beside(g, summed).renamed(names)
    bins = axes[0] if len(axes) == 1 else math.prod(dense[1:], start=dense[0])
    dtype = g.value.dtype
    terms = g.renamed(names).cast("float32" if dtype in HALVES else dtype)
    sums = terms.apply(ops.Scatter("sum", tuple(names.values()), bins), index).cast(dtype)
    return sums if len(axes) == 1 else sums.apply(ops.Gather((bins,), masked=False), every)


@rule
def _scatter(backward: BackwardPass, op: ops.Scatter, value: Value, g: Term) -> None:
    source, index = map(backward.term, value.operands)
    if op.kind == "sum":
        backward.accumulate(source.value, _read(g, op.bins, index))
        return
    has_won = source.compare("eq", _read(backward.term(value), op.bins, index))
    winners = g.like(1).where(has_won).apply(ops.Scatter("sum", op.dims, op.bins), index)
    backward.accumulate(source.value, _read(g / winners, op.bins, index).where(has_won))


@rule
def _get(backward: BackwardPass, op: ops.Get, value: Value, g: Term) -> None:
    backward.accumulate_element(value.operands[0], op, g)
