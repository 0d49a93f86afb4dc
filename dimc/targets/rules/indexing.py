"""Ops that read or write elements by index."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import unique
from dimc.ir.graph import Value
from dimc.targets import workarounds
from dimc.targets.code import Ssa
from dimc.targets.host import Position
from dimc.targets.lowering import Lowering
from dimc.targets.rules.common import reader, rule, unless_empty
from dimc.targets.tensors import Tensor

_FOLDS = {"sum": Ssa.__add__, "max": Ssa.max, "min": Ssa.min}


@rule
def _gather(low: Lowering, op: ops.Gather, value: Value) -> Tensor:
    """IREE refuses a StableHLO gather whose slices have a dynamic size."""
    code, (source, *indices) = low.code, value.operands
    read, last = reader(low, source), {axis: code.index(code.width(axis)) - 1 for axis in op.axes}

    def element(position: Position, given: Sequence[Ssa]) -> Ssa:
        at = {axis: index.max(0).to_index().min(last[axis]) for axis, index in zip(op.axes, given, strict=True)}
        return read({dim: at.get(dim) or position(dim) for dim in source.dims})

    # The indices' dims take the place of the axes, so that what lies together in the source is read together.
    own = [dim for dim in value.dims if dim not in source.type.without(op.axes)]
    dims = unique(each for dim in source.dims for each in (own if dim in op.axes else [dim]))
    gathered = code.generate(dims, value.dtype, [low[index] for index in indices], element)
    return unless_empty(code, gathered, op.axes, 0) if op.masked else gathered


@rule
def _scatter(low: Lowering, op: ops.Scatter, value: Value) -> Tensor:
    """One scatter of rows into a matrix. IREE checks no index, so a spare last row takes what is to be dropped."""
    code, (source, index) = low.code, low.operands(value)
    position = value.dims.index(op.slots)
    rows, own = value.dims[:position], value.dims[position + 1 :]
    used, updates, columns = (code.flat_dim(dims) for dims in ([*rows, op.slots], index.dims, own))
    spare, size, is_empty = code.index(code.width(used)), code.index(code.size(op.slots)), code.is_empty(op.dims)
    size = is_empty.select(code.index(0), size) if is_empty else size

    def place(position: Position, given: Sequence[Ssa]) -> Ssa:
        slot = given[0].to_index()
        flat = code.flat_position(rows, position) * code.width(op.slots) + slot
        return (given[0].compare("ge", 0) & slot.compare("lt", size)).select(flat, spare).to_int32()

    places = code.collapse(code.generate(index.dims, "int32", [index], place), [index.dims], [updates])
    features = [columns] if own else []
    source = code.collapse(source, [index.dims, own][: 1 + len(features)], [updates, *features])
    source = code.unfused(source)  # IREE would move a widening into the scatter, and cannot compile it there.
    with_spare = code.new_dim(code.width(used) + 1)
    start = workarounds.unshared_fill(code, op.fold.identity(value.dtype), [with_spare, *features], value.dtype)
    folded = code.slice(code.scatter(_FOLDS[op.kind], start, places, source), with_spare, used)
    return code.expand(folded, [[*rows, op.slots], own][: 1 + len(features)])
