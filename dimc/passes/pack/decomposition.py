"""Takes apart the ops that work along rows which will be packed, into ops that have a packed form."""

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.rewrite import Rewriter
from dimc.ir.traits import Trait


def _only_ragged_dim(value: Value) -> DimExpr | None:
    match [dim for dim in value.dims if dim.over]:
        case [dim] if len(dim.over) == 1 and dim.over[0] in value.dims:
            return dim
    return None


class Decompose(Rewriter):
    """Turns masked gathers, row reductions and products along a packed dim into plain gathers, reductions and
    elementwise ops.
    """

    def __init__(self, old: Block) -> None:
        super().__init__(old)
        self._packed_along: dict[Value, DimExpr] = {}
        for value in old.walk():
            if not (time := _only_ragged_dim(value)):
                continue
            starts_packing = value.op.has(Trait.COMPUTE_BOUND) and time not in value.op.named_dims()
            if starts_packing or any(operand in self._packed_along for operand in value.operands):
                self._packed_along[value] = time

    def rewrite(self, value: Value) -> Value | None:
        packed = [self._packed_along.get(operand) for operand in value.operands]
        operands = [*map(self.new, value.operands)]
        match value.op:
            case ops.Gather((time,), masked=True) if time == packed[0]:
                return self.gather(time, *operands)
            case ops.RowReduction(time) as op if time in packed:
                return self.normalize(op, operands)
            case ops.Dot(dims) as op if any(time in dims and time.over[0] not in dims for time in packed if time):
                smaller, larger = sorted((set(operand.dims) for operand in operands), key=len)
                if smaller <= larger:  # Else the products would be more than the padded operands.
                    return self.dot(op, *operands)
        return super().rewrite(value)

    def gather(self, time: DimExpr, source: Value, index: Value) -> Value:
        lengths = self.emit(ops.Length(time))
        last = self.binary("sub", self.emit(ops.Reduce("max", time.over), lengths), 1)
        clamped = self.binary("max", self.binary("min", index, last), 0)
        found = self.emit(ops.Gather((time,), masked=False), source, clamped)
        is_timestep = self.emit(ops.Compare("lt"), clamped, lengths)
        return self.emit(ops.Select(), is_timestep, found, self.constant(0, source.dtype))

    def normalize(self, op: ops.RowReduction, operands: list[Value]) -> Value:
        known = dict(zip(op.body.arguments, operands, strict=False))
        for step in op.body.values:
            own = ops.Reduce(step.op.kind, (op.dim,)) if isinstance(step.op, ops.Reduce) else step.op
            known[step] = self.emit(own, *(known[operand] for operand in step.operands))
        return known[op.body.results[0]]

    def dot(self, op: ops.Dot, *factors: Value) -> Value:
        left, right = (self.cast(self.cast(factor, op.operand_type), op.accumulator_type) for factor in factors)
        return self.emit(ops.Reduce("sum", op.dims), self.binary("mul", left, right))
