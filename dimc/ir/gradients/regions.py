"""Builds new loops and branches out of old ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.builder import Builder
from dimc.ir.dims import DimExpr
from dimc.ir.gradients.terms import Term
from dimc.ir.graph import Block, Value
from dimc.ir.types import TUPLE, TensorType


def replay(builder: Builder, block: Block, known: dict[Value, Value]) -> list[Value]:
    """Compute a block again, from the values that are `known`, and give its results. Its effects are left out."""

    def new(value: Value) -> Value:
        return builder.broadcast(known[value], value.dims) if value in known and value.dims else known.get(value, value)

    for value in block.values:
        op = value.op
        regions = []
        if value in known or (op.is_effect and not op.regions):
            continue
        for region in op.regions:
            with builder.inside(builder.scope(is_loop=isinstance(op, ops.While))):
                known |= {argument: builder.argument(argument.type) for argument in region.arguments}
                regions.append(builder.finish(replay(builder, region, known)))
        builder.location = value.location
        known[value] = builder.emit(op.with_regions(regions) if regions else op, *map(new, value.operands))
    return [*map(new, block.results)]


class Loop:
    """A loop that counts its steps, and gains state while its body is being built. Use it inside its `scope`."""

    def __init__(self, builder: Builder, first: Sequence[Value]) -> None:
        """Begin a loop with the state `first`. The body must set `following` for each element of the state."""
        self.builder = builder
        self.scope = builder.scope(is_loop=True)
        self._first = list(first)
        self.following: dict[int, Term] = {}
        self._steps = DimExpr(name="steps")
        self._stacks: dict[int, TensorType] = {}
        with builder.inside(self.scope):
            self.tuple_value = builder.argument(TUPLE)
            self._counter, self.step = self.carry(Term(builder, builder.constant(0, "int32")))
            self.following[self._counter] = self.step + 1
            builder.emit(ops.Bind(self._steps), self.step.value)

    def carry(self, first: Term, dims: Sequence[DimExpr] | None = None) -> tuple[int, Term]:
        """Add an element to the loop's state, and return its index and its value in the body."""
        self._first.append(first.value)
        index = len(self._first) - 1
        return index, element(
            self.builder, self.tuple_value, index, TensorType(tuple(dims or first.dims), first.value.dtype)
        )

    def stack(self, timestep: Term) -> int:
        """Stack this value over all steps, and return the stack's index in the state."""
        none = self.builder.dim_for("no steps", self.builder.constant(0, "int32"), lambda: DimExpr(name="steps"))
        empty = Term.zeros(self.builder, TensorType((none, *timestep.dims), timestep.value.dtype))
        index, earlier = self.carry(empty, [self._steps, *timestep.dims])
        self.following[index] = earlier.apply(ops.Append(self._steps, self._steps + 1), timestep, self.step)
        self._stacks[index] = timestep.value.type
        return index

    def finish(self) -> "Finished":
        """Emit the loop. Call this outside of its scope."""
        with self.builder.inside(self.scope):
            body = self.builder.finish([self.following[index].value for index in range(len(self._first))])
        value = self.builder.emit(ops.While(body, is_scan=True), *self._first)
        count = element(self.builder, value, self._counter, TensorType((), "int32"))
        steps = self.builder.dim_for("steps", count.value, lambda: DimExpr(name="steps"))
        types = [each.type for each in self._first]
        for index, timestep in self._stacks.items():
            types[index] = TensorType((steps, *timestep.dims), timestep.dtype)
        return Finished(value, types, count, steps)


@dataclass(frozen=True)
class Finished:
    """A loop's last state, the number of its steps, and the dim of its stacks."""

    value: Value
    types: Sequence[TensorType]
    count: Term
    steps: DimExpr

    def __getitem__(self, index: int) -> Term:
        return element(self.count.builder, self.value, index, self.types[index])


def element(builder: Builder, tuple_value: Value, index: int, type: TensorType) -> Term:
    return Term(builder, builder.emit(ops.Get(index, type.dims, type.dtype), tuple_value))
