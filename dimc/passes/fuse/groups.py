"""Grows a set of ops that can become one op, and turns it into a region."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType

Predicate = Callable[[Value], bool]
_MOST_COPIES = 24  # The most ops that a group computes again.
_ROW = DimExpr(1, name="row")


@dataclass(frozen=True)
class Group:
    """Values in the order of their definition, of which only the last is used elsewhere."""

    members: Sequence[Value]

    @property
    def result(self) -> Value:
        return self.members[-1]

    def inputs(self) -> list[Value]:
        """What the members read from outside. Scalar constants are copied into the region instead."""
        read = dict.fromkeys(operand for member in self.members for operand in member.operands)
        return [value for value in read if value not in self.members and not is_scalar_constant(value)]

    def region(self, arguments: Sequence[Value], along: DimExpr | None = None) -> Block:
        """Copy the members into a block whose values are scalars, or rows if they have the dim `along`."""
        builder = Builder()
        inside = {}
        for value in arguments:
            builder.location = value.location
            inside[value] = builder.argument(TensorType((_ROW,) if along in value.dims else (), value.dtype))
        for member in self.members:
            if member not in inside:
                builder.location = member.location
                operands = [inside.get(operand) or builder.emit(operand.op) for operand in member.operands]
                inside[member] = builder.emit(member.op.map_dims(lambda _: _ROW), *operands)
        return builder.finish([inside[self.result]])


def with_result_cast(region: Block, dtype: str) -> Block:
    (result,) = region.results
    cast = Value(ops.Cast(dtype), (result,), TensorType(result.dims, dtype), result.location)
    return Block(region.arguments, (*region.values, cast), (cast,))


def grow_forward(function: Block, seed: Value, admits: Predicate, can_end: Predicate) -> Group | None:
    """The largest group that begins with `seed` and takes in its users, their users and so on."""
    members = [seed]
    best = None
    waiting: list[tuple[int, Value]] = []
    while True:
        last = members[-1]
        # Users join in the order of definition, so nothing waits exactly when no earlier member is used outside.
        if not waiting and can_end(last):
            best = Group(list(members))
        for user in function.users[last]:
            if (entry := (function.position[user], user)) not in waiting:
                heapq.heappush(waiting, entry)
        if last in function.returned or not waiting or function.home[waiting[0][1]] is not function.home[seed]:
            return best
        if not admits(waiting[0][1]):
            return best
        members.append(heapq.heappop(waiting)[1])


def grow_backward(function: Block, group: Group, admits: Predicate) -> Group:
    """Take in the producers that nothing but the group uses."""
    members = set(group.members)
    pending = group.inputs()
    while pending:
        value = pending.pop()
        is_private = members.issuperset(function.users[value]) and value not in function.returned
        is_private &= function.home[value] is function.home[group.result]
        if value not in members and is_private and admits(value):
            members.add(value)
            pending += value.operands
    return Group(sorted(members, key=function.position.__getitem__))


def recomputing(function: Block, group: Group, admits: Predicate) -> Group:
    """Take in copies of producers that others use too, if the group then reads less.

    A gradient thereby computes an activation's steps again, and only its input is kept from the forward pass.
    """
    copies: set[Value] = set()
    pending = group.inputs()
    while pending and len(copies) < _MOST_COPIES:
        value = pending.pop()
        if value not in copies and admits(value) and function.home[value] is function.home[group.result]:
            copies.add(value)
            pending += value.operands
    first, *others = group.members
    larger = Group([first, *sorted({*others, *copies} - {first}, key=function.position.__getitem__)])
    old, new = (sum(len(value.dims) == len(group.result.dims) for value in each.inputs()) for each in (group, larger))
    return larger if new < old else group


def is_scalar_constant(value: Value) -> bool:
    return isinstance(value.op, ops.Constant) and not value.dims
