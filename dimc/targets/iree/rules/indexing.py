"""Ops that read or write elements by index."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.summation import COMBINERS, is_long_sum
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree import workarounds
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import NAMES, reader, rule, unless_empty


@rule
def _gather(low: Lowering, op: ops.Gather, value: Value) -> SsaTensor:
    """Lower a gather. IREE refuses a StableHLO gather whose slices have a dynamic size."""
    code = low.code
    (source, *indices) = value.operands
    read = reader(low, source)
    last = {axis: code.index(code.extent(axis)) - 1 for axis in op.axes}

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        at = {axis: index.max(0).to_index().min(last[axis]) for axis, index in zip(op.axes, given, strict=True)}
        return read({dim: at.get(dim) or position(dim) for dim in source.dims})

    # The indices' dims take the place of the axes, so that what lies together in the source is read together.
    own = [dim for dim in value.dims if dim not in source.type.without(op.axes)]
    dims = unique(each for dim in source.dims for each in (own if dim in op.axes else [dim]))
    gathered = code.generate(dims, value.dtype, [low[index] for index in indices], element)
    return unless_empty(code, gathered, op.axes, 0) if op.masked else gathered


@rule
def _scatter(low: Lowering, op: ops.Scatter, value: Value) -> SsaTensor:
    """Lower a scatter as one scatter of rows into a matrix.

    IREE checks no index, so a spare last row takes what is to be dropped.
    """
    code = low.code
    (source, index) = low.operands(value)
    position = value.dims.index(op.bins)
    rows = value.dims[:position]
    own = value.dims[position + 1 :]
    is_long = is_long_sum(NAMES[op.kind], source, op.dims)
    used, updates, columns = (code.flat_dim(dims) for dims in ([*rows, op.bins], index.dims, own))
    spare = code.index(code.extent(used))
    size = code.index(code.size(op.bins))
    is_empty = code.is_empty(op.dims)
    size = is_empty.select(code.index(0), size) if is_empty else size

    def place(position: Position, given: Sequence[Ssa]) -> Ssa:
        bin = given[0].to_index()
        flat = code.flat_position(rows, position) * code.extent(op.bins) + bin
        return (given[0].compare("ge", 0) & bin.compare("lt", size)).select(flat, spare).to_int32()

    places = code.collapse(code.generate(index.dims, "int32", [index], place), [index.dims], [updates])
    features = [columns] if own else []
    source = code.collapse(source, [index.dims, own][: 1 + len(features)], [updates, *features])
    if is_long:
        source = code.convert(source, "float64")
    source = code.unfused(source)  # IREE would move a widening into the scatter, and cannot compile it there.
    with_spare = code.new_dim(code.extent(used) + 1)
    start = workarounds.unshared_fill(code, op.reduction.identity(value.dtype), [with_spare, *features], source.dtype)
    reduced = code.scatter(COMBINERS[NAMES[op.kind]], start, places, source)
    reduced = code.convert(code.slice(reduced, with_spare, used), value.dtype)
    return code.expand(reduced, [[*rows, op.bins], own][: 1 + len(features)])


@rule
def _overwrite(low: Lowering, op: ops.Overwrite, value: Value) -> SsaTensor:
    """Write timesteps into their slots of a pool, in place."""
    code = low.code
    (pool, timesteps, index) = low.operands(value)
    pool = low.pools.get(value.operands[0], pool)
    own = [features] if (features := value.type.without([op.slots])) else []
    along = index.dims or (DimExpr(1),)
    updates, *columns = (code.flat_dim(dims) for dims in (along, *own))
    last = code.index(code.extent(op.slots)) - 1
    # The one element of an empty index holds garbage, which must reach no stream's timesteps.
    if is_empty := code.is_empty(op.dims):
        last = is_empty.select(code.index(0), last)

    def place(_: Position, given: Sequence[Ssa]) -> Ssa:
        return given[0].max(0).to_index().min(last).to_int32()

    places = code.collapse(code.generate(along, "int32", [index], place), [along], [updates])
    rows = code.collapse(timesteps, [along, *own], [updates, *columns])
    written = code.overwrite(code.collapse(pool, [[op.slots], *own], [op.slots, *columns]), places, rows)
    return code.expand(written, [[op.slots], *own])
