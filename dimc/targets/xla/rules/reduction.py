"""Sums, extremes and contractions. Those of 16-bit floats are computed in float32."""

from collections.abc import Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.formulas import divided, formula, greater, plus, times
from dimc.ir.graph import Value
from dimc.targets.common.emit.summation import LONGEST_CHAIN, most_terms
from dimc.targets.xla.builder import HloBuilder, HloTensor
from dimc.targets.xla.lowering import HloLowering, rule
from dimc.targets.xla.rules.elementwise import widened

# By default, GPUs and TPUs round the factors of a float32 product.
_EXACT = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"
# XLA may add all products in one chain. From here on, its error is worth the memory for the sums of blocks.
_LONG_DEPTH = 16384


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
    longest = max(op.dims, key=lambda dim: most_terms([dim]), default=None)
    if longest is None or most_terms([longest]) < _LONG_DEPTH or op.accumulator_type != "float32":
        return _dot_general(code, op, left, right)
    blocks, within = _blocks_of(code, longest)
    by_block = replace(op, dims=tuple(within if dim == longest else dim for dim in op.dims))
    sums = _dot_general(code, by_block, *(_split(code, each, longest, blocks, within) for each in (left, right)))
    return code.reduce("sum", sums, [blocks], 0)


def _blocks_of(code: HloBuilder, dim: DimExpr) -> tuple[DimExpr, DimExpr]:
    """Return the dims of the blocks of a long sum, and of the terms in one. A short buffer is a single block."""
    capacity = code.capacity(dim)
    count = greater(times(divided(capacity, _LONG_DEPTH), _LONG_DEPTH // LONGEST_CHAIN), 1)
    rounded_up = plus(plus(capacity, count), -1)
    size = divided(rounded_up, count) if isinstance(count, int) else formula("divide", rounded_up, count)
    blocks = DimExpr(name="blocks")
    within = DimExpr(name="within")
    code.capacities |= {blocks: count, within: size}
    return blocks, within


def _split(code: HloBuilder, factor: HloTensor, dim: DimExpr, blocks: DimExpr, within: DimExpr) -> HloTensor:
    """Split a dim into blocks, the last of which is filled up with zeros."""
    axis = factor.dims.index(dim)
    capacities = [*factor.capacities]
    capacities[axis] = times(code.capacity(blocks), code.capacity(within))
    padded = code.window(factor, [0] * len(capacities), code.fresh(factor.dims, factor.dtype, capacities))
    return code.reshape(padded, [*factor.dims[:axis], blocks, within, *factor.dims[axis + 1 :]])


def _dot_general(code: HloBuilder, op: ops.Dot, left: HloTensor, right: HloTensor) -> HloTensor:
    shared, rows, columns = op.groups(left.dims, right.dims)

    def both(role: str, dims: Sequence[DimExpr]) -> str:
        return f"lhs_{role}_dimensions = {left.axes(dims)}, rhs_{role}_dimensions = {right.axes(dims)}"

    numbers = f"#stablehlo.dot<{both('batching', shared)}, {both('contracting', op.dims)}>"
    result = code.fresh(shared + rows + columns, op.accumulator_type)
    return code.emit("dot_general", [left, right], result, dot_dimension_numbers=numbers, precision_config=_EXACT)
