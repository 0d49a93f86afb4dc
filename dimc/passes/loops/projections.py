"""Takes a scan's contractions of its timesteps out of the loop, where one contraction serves all timesteps."""

import math
from collections.abc import Iterable

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.rewrite import Rewriter
from dimc.ir.traits import Trait
from dimc.passes.loops.induction import Induction, induction_of

# The result for all timesteps must fit in memory. It may have this many times the features of the state or a timestep.
_MOST_GROWTH = 8
_PARALLEL = ops.Elementwise | ops.Reduce | ops.Dot | ops.Gather | ops.Rename | ops.Slice | ops.Split | ops.Merge


def hoist_projections(function: Block) -> Block:
    inductions = filter(None, map(induction_of, function.walk()))
    hoisted = {value: timestep for each in inductions for value, timestep in _projections(each).items()}
    return _HoistProjections(function, hoisted).run() if hoisted else function


def _features(dims: Iterable[DimExpr]) -> int:
    return math.prod(dim.dimension or 1 for dim in dims)


def _is_timestep(induction: Induction, value: Value) -> bool:
    """Whether the value is the step's timestep of a tensor from outside, along a dim that the loop reads whole."""
    match value:
        case Value(ops.Gather((axis,)), (source, index)) if induction.is_step(index):
            limit = induction.limit.op
            size = int(limit.value.array) if isinstance(limit, ops.Constant) and not limit.dims else -1
            return source not in induction.body.home and (limit == ops.Length(axis) or axis.dimension == size)
    return False


def _projections(induction: Induction) -> dict[Value, Value]:
    """Find the contractions that depend on timesteps alone, with the ops around them. Map each to a timestep that it
    reads.
    """
    body = induction.body
    timesteps: dict[Value, Value] = {}
    for value in body.values:
        inner = [each for each in value.operands if each in body.home and not _is_cast(body, each)]
        if _is_timestep(induction, value):
            timesteps[value] = value
        elif isinstance(value.op, _PARALLEL) and inner and all(each in timesteps for each in inner):
            axis, *others = {timesteps[each].op.named_dims()[0] for each in inner}
            if not others and axis not in value.dims and value.worked_along().isdisjoint(axis.over):
                timesteps[value] = timesteps[inner[0]]
    largest = max(_features(each.dims) for each in (*body.results, *timesteps.values()))

    def sources(value: Value) -> list[Value]:
        return [each for each in value.operands if each in timesteps]

    hoisted: dict[Value, Value] = {}
    for value, timestep in timesteps.items():
        has_dot = isinstance(value.op, ops.Dot) or any(each in hoisted for each in sources(value))
        if has_dot and (isinstance(value.op, ops.Dot | ops.Elementwise) or value.op.has(Trait.VIEW)):
            parts = postorder(value, sources)
            if all(_is_small(each, timesteps[each], largest) for each in parts):
                hoisted[value] = timestep
    return {part: timesteps[part] for value in hoisted for part in postorder(value, sources)}


def _is_cast(body: Block, value: Value) -> bool:
    """Whether the value casts one from outside the loop, such as a weight. The builder leaves that in the loop."""
    return isinstance(value.op, ops.Cast) and value.operands[0] not in body.home


def _is_small(value: Value, timestep: Value, largest: int) -> bool:
    has_new_dim = any(dim.is_dynamic() and dim not in timestep.dims for dim in value.dims)
    return not has_new_dim and _features(value.dims) <= _MOST_GROWTH * largest


class _HoistProjections(Rewriter):
    def __init__(self, old: Block, hoisted: dict[Value, Value]) -> None:
        super().__init__(old)
        self._hoisted = hoisted
        self._wholes: dict[Value, Value] = {}

    def rewrite(self, value: Value) -> Value | None:
        if not (timestep := self._hoisted.get(value)):
            return super().rewrite(value)
        source, step = map(self.new, timestep.operands)
        if value is timestep:
            self._wholes[value] = source
            return super().rewrite(value)
        with self.before_region():
            self._wholes[value] = self.emit(value.op, *map(self._whole, value.operands))
        return self.emit(timestep.op, self._wholes[value], step)

    def _whole(self, value: Value) -> Value:
        if value in self._wholes:
            return self._wholes[value]
        is_cast = isinstance(value.op, ops.Cast) and self.old.home[value] is not self.old.home[value.operands[0]]
        return self.emit(value.op, self.new(value.operands[0])) if is_cast else self.new(value)
