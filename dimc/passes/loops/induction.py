"""Finds the state of a loop that follows from the step's number alone, and from it how many steps there are."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dimc.ir import ops
from dimc.ir.graph import Block, Value


def unbroadcast(value: Value) -> Value:
    while isinstance(value.op, ops.Broadcast):
        value = value.operands[0]
    return value


def _number(value: Value) -> int | None:
    match value.op:
        case ops.Constant(literal, ()) if value.dtype in ("int32", "bool"):
            return int(literal.array)
    return None


@dataclass
class Induction:
    """The induction variables of a loop.

    `counters` are the places in the state that hold the step's number. Each of the `flags` holds whether that is below
    the `limit`, which may differ by row.

    `joins` are the ops that reduce those to the loop's condition, innermost first.
    """

    body: Block
    counters: set[int]
    limit: Value = field(init=False)
    flags: set[int] = field(default_factory=set)
    joins: list[Value] = field(default_factory=list)

    def place_of(self, value: Value) -> int | None:
        """Where in the state the value comes from, if it is an element of that."""
        return value.op.index if isinstance(value.op, ops.Get) and value.operands == self.body.arguments else None

    def is_step(self, value: Value) -> bool:
        return self.place_of(value) in self.counters

    def _is_next_step(self, value: Value) -> bool:
        return value.op == ops.Binary("add") and self.is_step(value.operands[0]) and _number(value.operands[1]) == 1

    def solve(self, first: Value, following: Value, start: Sequence[Value]) -> bool:
        """Match a condition that begins as `0 < limit`, and after a step is `step + 1 < limit`.

        Return whether it does, and record its `limit`, `flags` and `joins`.
        """
        first = unbroadcast(first)
        following = unbroadcast(following)
        match following.op, following.operands:
            case ops.Reduce("max"), (inner,) if first.op == following.op:
                self.joins.insert(0, following)
                return self.solve(first.operands[0], inner, start)
            case ops.Select(), (is_real, inner, fill) if first.op == following.op and _number(fill) == 0:
                self.joins.insert(0, following)
                return first.operands[::2] == (is_real, fill) and self.solve(first.operands[1], inner, start)
            case ops.Binary("and"), (so_far, inner) if (place := self.place_of(so_far)) is not None:
                self.flags.add(place)
                is_own = unbroadcast(self.body.results[place]) is following and unbroadcast(start[place]) is first
                return is_own and self._is_below_limit(first, unbroadcast(inner))
        return self._is_below_limit(first, following)

    def _is_below_limit(self, first: Value, following: Value) -> bool:
        match following:
            case Value(ops.Compare("lt"), (step, limit)) if self._is_next_step(step):
                sides = [*first.operands]
            case Value(
                ops.Compare("gt"), (Value(ops.Binary("sub"), (Value(ops.Binary("sub"), (limit, one)), step)), zero)
            ) if self.is_step(step) and (_number(one), _number(zero)) == (1, 0):
                sides = [*reversed(first.operands)]
            case _:
                return False
        self.limit = limit
        if (size := _number(limit)) is not None:
            return _number(first) == (size > 0)
        return first.op == following.op and _number(sides[0]) == 0 and sides[1] is limit


def induction_of(loop: Value) -> Induction | None:
    """Find the loop's induction variables, or return None unless its number of steps is known before the first."""
    if not isinstance(loop.op, ops.While):
        return None
    body = loop.op.body
    induction = Induction(body, set())
    for place, (first, result) in enumerate(zip(loop.operands, body.results, strict=True)):
        if result.op == ops.Binary("add") and (_number(first), _number(result.operands[1])) == (0, 1):
            induction.counters |= {place} & {induction.place_of(result.operands[0])}
    return induction if induction.solve(loop.operands[0], body.results[0], loop.operands) else None
