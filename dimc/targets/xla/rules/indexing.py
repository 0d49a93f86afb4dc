"""Ops that read or write by index, and those that find indices by order."""

from dimc.format.dtypes import FLOATS
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.summation import LONGEST_CHAIN, most_terms
from dimc.targets.xla.builder import HloBuilder, HloTensor
from dimc.targets.xla.lowering import HloLowering, rule
from dimc.targets.xla.rules.elementwise import widened


@rule
def _gather(low: HloLowering, op: ops.Gather, value: Value) -> HloTensor:
    source, *indices = low.operands(value)
    return low.code.gather(source, dict(zip(op.axes, indices, strict=True)))


@rule
def _scatter(low: HloLowering, op: ops.Scatter, value: Value) -> HloTensor:
    code = low.code
    source, index = low.operands(value)
    source = widened(code, source)
    if op.kind == "sum" and source.dtype == "float32" and most_terms(op.dims) > LONGEST_CHAIN:
        source = code.convert(source, "float64")  # XLA adds a bin's updates in one chain.
    at = {op.bins: index} | {dim: code.iota(dim) for dim in index.without(op.dims)}
    untouched = code.full(op.reduction.identity(value.dtype), source.dtype, value.dims)
    return code.convert(code.scatter(untouched, at, source, op.kind), value.dtype)


@rule
def _overwrite(low: HloLowering, op: ops.Overwrite, value: Value) -> HloTensor:
    code = low.code
    pool, timesteps, index = low.operands(value)
    last = code.map("sub", code.size(op.slots), 1)
    slots = code.map("max", code.map("min", index, last), 0)
    return code.scatter(pool, {op.slots: slots}, timesteps)


@rule
def _append(low: HloLowering, op: ops.Append, value: Value) -> HloTensor:
    code = low.code
    earlier, timestep, lengths = low.operands(value)
    at = {op.longer: lengths} | {dim: code.iota(dim) for dim in lengths.dims}
    return code.scatter(code.rename(earlier, {op.axis: op.longer}), at, timestep)


def _precedes(code: HloBuilder, left: HloTensor, right: HloTensor) -> HloTensor:
    """Compare two keys of a sort.

    NaN comes after every number. StableHLO's total order would also tell the two zeros apart.
    """
    is_less = code.compare("lt", left, right)
    if left.dtype not in FLOATS:
        return is_less
    return code.map("or", is_less, code.map("and", code.compare("eq", left, left), code.compare("ne", right, right)))


def sorted_with_order(code: HloBuilder, keys: HloTensor, dim: DimExpr, *, descending: bool) -> list[HloTensor]:
    """The keys in stable order along a dim, and their positions."""
    positions = code.arrange(code.iota(dim), keys.dims)

    def comes_first(left: HloTensor, right: HloTensor, *_: HloTensor) -> list[HloTensor]:
        return [_precedes(code, right, left) if descending else _precedes(code, left, right)]

    scalars = [code.fresh([], dtype) for dtype in (keys.dtype, keys.dtype, "int32", "int32")]
    operands = [keys, positions]
    results = [*map(code.like, operands)]
    axis = keys.dims.index(dim)
    code.emit_all("sort", operands, results, [code.region(scalars, comes_first)], dimension=axis, is_stable="true")
    return results


@rule
def _sort(low: HloLowering, op: ops.Sort, value: Value) -> HloTensor:
    code = low.code
    _, order = sorted_with_order(code, low.operands(value)[0], op.dim, descending=op.descending)
    ranks = code.iota(op.ranks)
    return code.select(code.compare("lt", ranks, code.size(op.dim)), code.rename(order, {op.dim: op.ranks}), ranks)


@rule
def _search_sorted(low: HloLowering, op: ops.SearchSorted, value: Value) -> HloTensor:
    """Lower a search as a bisection, in which each value's count is `start` or one of the next `span` numbers."""
    code = low.code
    ordered, values = (low[each] for each in value.operands)

    def step(span: HloTensor, start: HloTensor) -> list[HloTensor]:
        half = code.map("div", span, 2)
        ahead = code.map("add", start, code.map("sub", span, half))
        probe = code.gather(ordered, {op.dim: code.map("sub", ahead, 1)})
        counts = code.map("not", _precedes(code, values, probe)) if op.inclusive else _precedes(code, probe, values)
        return [half, code.arrange(code.select(counts, ahead, start), value.dims)]

    first = [code.size(op.dim), code.full(0, "int32", value.dims)]
    return code.loop(first, lambda span, _: code.compare("gt", span, 0), step)[1]
