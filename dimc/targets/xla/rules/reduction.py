"""Sums, extremes and contractions. Those of 16-bit floats are computed in float32."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.xla.builder import HloBuilder, HloTensor
from dimc.targets.xla.lowering import HloLowering, rule
from dimc.targets.xla.rules.elementwise import widened

# By default, GPUs and TPUs round the factors of a float32 product.
_EXACT = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


@rule
def _reduce(low: HloLowering, op: ops.Reduce, value: Value) -> HloTensor:
    code = low.code
    (x,) = low.operands(value)
    return code.convert(code.reduce(op.kind, widened(code, x), op.dims, op.identity(value.dtype)), value.dtype)


@rule
def _cumulate(low: HloLowering, op: ops.Cumulate, value: Value) -> HloTensor:
    """Lower a running sum.

    Each step adds the sums from twice as far back, since `reduce_window` takes no window of a dynamic size.
    """
    code = low.code
    (x,) = low.operands(value)

    def step(distance: HloTensor, sums: HloTensor) -> list[HloTensor]:
        earlier = code.map("sub", code.iota(op.dim), distance)
        added = code.map("add", sums, code.gather(sums, {op.dim: earlier}))
        longer = code.select(code.compare("ge", earlier, 0), added, sums)
        # XLA crashes on a loop whose counter is added to itself.
        return [code.map("shift_left", distance, 1), code.arrange(longer, sums.dims)]

    first = [code.constant(1, "int32"), widened(code, x)]
    _, sums = code.loop(first, lambda distance, _: code.compare("lt", distance, code.size(op.dim)), step)
    return code.convert(sums, value.dtype)


@rule
def _dot(low: HloLowering, op: ops.Dot, value: Value) -> HloTensor:
    return contracted(low.code, op, *low.operands(value))


def contracted(code: HloBuilder, op: ops.Dot, *factors: HloTensor) -> HloTensor:
    left, right = (code.convert(each, op.operand_type) for each in factors)
    shared, rows, columns = op.groups(left.dims, right.dims)

    def both(role: str, dims: Sequence[DimExpr]) -> str:
        return f"lhs_{role}_dimensions = {left.axes(dims)}, rhs_{role}_dimensions = {right.axes(dims)}"

    numbers = f"#stablehlo.dot<{both('batching', shared)}, {both('contracting', op.dims)}>"
    result = code.fresh(shared + rows + columns, op.accumulator_type)
    return code.emit("dot_general", [left, right], result, dot_dimension_numbers=numbers, precision_config=_EXACT)
