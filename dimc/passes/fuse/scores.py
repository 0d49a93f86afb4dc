"""Finds attention's score function: the elementwise ops between the product of queries and keys, and the softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType
from dimc.passes.fuse.groups import Predicate, is_scalar_constant
from dimc.passes.fuse.positions import is_key_position, summands


@dataclass(frozen=True)
class RelativeTerm:
    """Scores by relative position that were matched.

    The `term` is a product with a table, read at the key's position less the query's, plus some scalars.
    """

    term: Value
    query: Value
    table: Value
    queries: DimExpr
    distances: DimExpr
    offsets: Sequence[tuple[Value, int]]


@dataclass(frozen=True)
class Scores:
    """Attention's scores as they were matched.

    `steps` are all the elementwise ops along the keys that lead to the `result`, in the order of definition.
    """

    keys: DimExpr
    result: Value
    steps: Sequence[Value]
    product: Value
    relative: RelativeTerm | None

    @classmethod
    def behind(cls, function: Block, result: Value, keys: DimExpr) -> "Scores | None":
        steps, leaves = _steps_and_leaves(function, result, keys)
        products = [each for each in leaves if is_plain_product(each, keys) and {*each.dims} == {*result.dims}]
        if not products:
            return None
        relatives = (_relative(each, products[0], keys) for each in leaves)
        return cls(keys, result, steps, products[0], next(filter(None, relatives), None))

    def following(self, *sources: Value) -> list[Value]:
        """The sources, and the steps that depend on one."""
        found = dict.fromkeys(sources)
        for step in self.steps:
            if any(operand in found for operand in step.operands):
                found[step] = None
        return [*found]

    def scaled(self) -> tuple[Value, float]:
        """Follow the product through the constant factors that are its only use. Return the last value and the whole
        factor.
        """
        value = self.product
        scale = 1.0
        while value is not self.result:
            user, *others = (step for step in self.steps if value in step.operands)
            source, factor = _scaling(user)
            if others or source is not value:
                break
            value = user
            scale = scale * factor
        return value, scale

    def region(self, computes: Predicate) -> tuple[Block, list[Value]] | None:
        """The score function and the values that it captures, unless it has a step that cannot be computed there."""
        given = [self.scaled()[0], *([self.relative.term] if self.relative else [])]
        members = self._members(given, computes)
        if members is None:
            return None
        builder = Builder()
        inside = {given[0]: builder.argument(TensorType((), "float32"))}
        position = builder.argument(TensorType((), "int32"))
        inside |= {term: builder.argument(TensorType((), "float32")) for term in given[1:]}
        captured = []

        def read(value: Value) -> Value:
            if is_key_position(value, self.keys):
                return position
            if is_scalar_constant(value):
                return builder.emit(value.op)
            if value not in inside:
                captured.append(value)
                inside[value] = builder.argument(TensorType((), value.dtype))
            return inside[value]

        for member in members:
            builder.location = member.location
            operands = [*map(read, member.operands)]
            inside[member] = operands[0] if isinstance(member.op, ops.Broadcast) else builder.emit(member.op, *operands)
        return builder.finish([inside[self.result]]), captured

    def _members(self, given: Sequence[Value], computes: Predicate) -> list[Value] | None:
        """Choose the steps of the score function: those that depend on the given values, and those that would otherwise
        store a tensor larger than their sources.
        """
        mandatory = set(self.following(*given))
        cheap: set[Value] = set()
        for step in self.steps:
            is_computed = isinstance(step.op, ops.Broadcast) or computes(step)
            if step in mandatory and not is_computed:
                return None
            large = [each for each in step.operands if len(each.dims) == len(step.dims)]
            if is_computed and all(each in cheap or is_key_position(each, self.keys) for each in large):
                cheap.add(step)
        members = []
        needed = {self.result}
        for step in reversed(self.steps):
            if step in needed and step not in given and (step in mandatory or step in cheap):
                members.append(step)
                needed.update(step.operands)
        return members[::-1]


def _steps_and_leaves(function: Block, result: Value, keys: DimExpr) -> tuple[list[Value], list[Value]]:
    steps: dict[Value, None] = {}
    leaves: dict[Value, None] = {}
    pending = [result]
    while pending:
        value = pending.pop()
        if keys not in value.dims or not isinstance(value.op, ops.Elementwise | ops.Broadcast):
            leaves[value] = None
        elif value not in steps:
            steps[value] = None
            pending += reversed(value.operands)
    return sorted(steps, key=function.position.__getitem__), [*leaves]


def is_plain_product(scores: Value, keys: DimExpr) -> bool:
    """Whether the scores are a product over one static dim, in which exactly one operand has the keys."""
    is_product = isinstance(scores.op, ops.Dot) and [bool(dim.dimension) for dim in scores.op.dims] == [True]
    return is_product and keys in scores.dims and sum(keys in each.dims for each in scores.operands) == 1


def _relative(term: Value, content: Value, keys: DimExpr) -> RelativeTerm | None:
    if not isinstance(term.op, ops.Gather) or len(term.op.axes) != 1 or term.op.axes[0].over:
        return None
    product, index = term.operands
    (distances,) = term.op.axes
    if product.op != content.op or not is_plain_product(product, distances):
        return None
    parts = summands(index, lambda value: bool(value.dims))
    match sorted(((each, sign) for each, sign in parts if each.dims), key=lambda part: part[1]):
        case [(Value(op=ops.Iota(queries)), -1), (key, 1)] if is_key_position(key, keys):
            query, table = sorted(product.operands, key=lambda each: distances in each.dims)
            return RelativeTerm(term, query, table, queries, distances, [part for part in parts if not part[0].dims])
    return None


def unscaled(value: Value) -> tuple[Value, float]:
    """What a value is a constant multiple of, and that constant."""
    source, factor = _scaling(value)
    if source is value:
        return value, 1.0
    origin, scale = unscaled(source)
    return origin, scale * factor


def _scaling(value: Value) -> tuple[Value, float]:
    """Like `unscaled`, but for one op."""
    match value.op, value.operands:
        case ops.Binary("mul"), (left, right) if (factor := _number(left)) is not None:
            return right, factor
        case ops.Binary("mul"), (left, right) if (factor := _number(right)) is not None:
            return left, factor
        case ops.Binary("div"), (left, right) if (divisor := _number(right)) is not None:
            return left, 1 / divisor
    return value, 1.0


def _number(value: Value) -> float | None:
    """Return the value of a float32 constant that is neither 0 nor infinite."""
    if not isinstance(value.op, ops.Constant) or value.type != TensorType((), "float32"):
        return None
    number = float(value.op.value.array)
    return number if number and math.isfinite(number) else None
