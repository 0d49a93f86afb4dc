"""The product of each row with its expert's matrix."""

from functools import reduce

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.formulas import Bound, times
from dimc.ir.graph import Value
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule
from dimc.targets.xla.rules.indexing import sorted_with_order
from dimc.targets.xla.rules.reduction import contracted

_PIECE = DimExpr(32, name="piece")


@rule
def _segmented_dot(low: HloLowering, op: ops.SegmentedDot, value: Value) -> HloTensor:
    """Lower a layer of experts.

    The rows are sorted by expert, and each step of a loop multiplies up to 32 rows of one expert.
    """
    code = low.code
    source, _, index = low.operands(value)
    weight = value.operands[1]
    columns = weight.type.without([*op.dims, op.experts])
    rows = value.type.without(columns)
    flat = DimExpr(name="rows")
    capacities: list[Bound] = [1, *map(code.capacity, rows)]
    code.capacities[flat] = reduce(times, capacities)
    count = code.size(flat)
    source = code.reshape(code.arrange(source, [*rows, *op.dims]), [flat, *op.dims])
    index = code.map("min", code.reshape(code.arrange(index, rows), [flat]), op.experts.size - 1)
    index = index if op.is_partial else code.map("max", index, 0)
    experts, order = sorted_with_order(code, index, flat, descending=False)

    def count_true(flags: HloTensor) -> HloTensor:
        return code.reduce("add", code.convert(flags, "int32"), flags.dims, 0)

    def step(start: HloTensor, out: HloTensor) -> list[HloTensor]:
        expert = code.gather(experts, {flat: start})
        places = code.map("add", code.iota(_PIECE), start)
        is_own = code.compare("eq", code.gather(experts, {flat: places}), expert)
        is_own = code.map("and", is_own, code.compare("lt", places, count))
        own = code.gather(order, {flat: places})
        inputs = code.gather(source, {flat: own})
        products = contracted(code, op.dense, inputs, _part(low, weight, op.experts, expert))
        written = code.scatter(out, {flat: code.select(is_own, own, count)}, products)
        return [code.map("add", start, count_true(is_own)), written]

    first = [count_true(code.compare("lt", index, 0)), code.full(0, value.dtype, [flat, *columns])]
    _, out = code.loop(first, lambda start, _: code.compare("lt", start, count), step)
    return code.reshape(out, value.dims)


def _part(low: HloLowering, value: Value, experts: DimExpr, expert: HloTensor) -> HloTensor:
    """One expert's part of a weight. It is taken from what is stored, so that no other part is widened or scaled."""
    code = low.code
    if experts not in value.dims or any(dim.dimension == 0 for dim in value.dims):
        return code.gather(low[value], {experts: expert}) if experts in value.dims else low[value]

    def operands() -> list[HloTensor]:
        return [_part(low, each, experts, expert) for each in value.operands]

    match value.op:
        case ops.ReadParameter(name):
            return code.convert(code.gather(low.parameter(name), {experts: expert}), value.dtype)
        case ops.Cast("float32"):
            return code.convert(operands()[0], "float32")
        case ops.Binary("sub" | "mul" as kind) if value.dtype == "float32":
            return code.map(kind, *operands())
        case ops.Split(whole, parts) | ops.Merge(parts, whole) if experts not in (whole, *parts):
            (source,) = operands()
            kept = source.without([whole, *parts])
            old, new = (parts, (whole,))[:: -1 if isinstance(value.op, ops.Split) else 1]
            return code.reshape(code.arrange(source, [*kept, *old]), [*kept, *new])
    return code.gather(low[value], {experts: expert})
