"""The row reduction kernel: one pass over a row for each reduction, and a last one that writes the result.

Each operand is [rows, columns], or lacks one of those axes. Columns lie across the lanes, and workers share the rows.

    for each row:
        for each reduction of the region:
            for each vector of columns: compute its source from the operands, and combine
        for each vector of columns: compute the result, and store it
"""

from collections.abc import Callable, Sequence
from functools import reduce

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import blocked_sum, most_terms, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import compute
from dimc.targets.common.views import View
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import located
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.words.outputs import NarrowOutput
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.reuse import spent_operand
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

# The least work that repays another worker, or another share.
_FEWEST_ELEMENTS = 2048
_FINEST_ELEMENTS = 16384
_LOOKAHEAD = 1024  # While a row is written, the elements this far ahead are prefetched.
_PARTIAL_SUMS = 4  # Independent chains, so that a sum does not wait for each addition in turn.
_REDUCTIONS: dict[str, tuple[Callable[[Ssa, Ssa], Ssa], str]] = {
    "sum": (Ssa.__add__, "add"),
    "max": (Ssa.max, "maximumf"),
    "min": (Ssa.min, "minimumf"),
}

Elements = Callable[[Size, Ssa | None], Ssa]  # Gives the vector at a column, under any mask.


def lower(machine: Machine, low: Lowering, op: ops.RowReduction, value: Value) -> SsaTensor:
    host = low.code
    (*tensors, lengths) = low.operands(value)
    (result,) = op.body.results
    widest = max(tensors, key=lambda tensor: len(tensor.dims))
    row_dims = [dim for dim in dict.fromkeys([*widest.dims, *value.dims]) if dim != op.dim]
    row_count = host.index(product(map(host.extent, row_dims)))

    kernel = Kernel(low, machine, "row_reduction")
    operands = {
        argument: Operand.of(kernel, tensor, row_dims, [op.dim])
        for argument, tensor in zip(op.body.arguments, tensors, strict=True)
    }
    dims = (*row_dims, op.dim) if result.dims else tuple(row_dims)
    spent = spent_operand(low, value, value.operands, [], dims) if result.dims else None
    out = kernel.overwriting(spent) if spent else kernel.output(dims, value.dtype)
    narrow = NarrowOutput.if_wanted(kernel, value, dims) if result.dims else None
    least = (host.index(each).ceildiv(host.extent(op.dim)) for each in (_FEWEST_ELEMENTS, _FINEST_ELEMENTS))
    share = share_of(kernel, row_count, *least)
    with kernel.loop(share.start, share.stop) as row:
        columns = kernel.stride(host.size(op.dim))
        if lengths.dims:
            (place,) = located(kernel, [View.whole(lengths)], row_dims, row)
            columns = place.scalar().max(0).to_index().min(columns)
        of_row = {argument: operand.load(row) for argument, operand in operands.items() if not operand.has_columns}

        def along(wanted: Value) -> Elements:
            def at(column: Size, mask: Ssa | None) -> Ssa:
                loaded = {key: each.load(row, column, mask) for key, each in operands.items() if each.has_columns}
                return compute(kernel, wanted, of_row | loaded, FUNCTIONS)

            return at

        for step in op.body.values:
            if isinstance(step.op, ops.Reduce):
                of_row[step] = _reduce(kernel, step.op, columns, most_terms([op.dim]), along(step.operands[0]))
            elif not step.dims:
                compute(kernel, step, of_row, FUNCTIONS)

        if result.dims:
            read = [operand.at(row) for operand in operands.values() if operand.is_full]
            first = row * kernel.stride(host.extent(op.dim))
            _write_row(kernel, out + first, columns, along(result), read)
            if narrow:
                narrow.write(out + first, first, op.dim.size)
        else:
            (out + row).set_scalar(of_row[result])
    steps = sum(any(operand.dims for operand in step.operands) for step in op.body.values)
    written = kernel.dispatch([share.workgroups], Amount(steps, [*row_dims, op.dim]))
    return narrow.keep_for(written) if narrow else written


def _write_row(kernel: Kernel, out: Memory, columns: Size, elements: Elements, read: Sequence[Memory]) -> None:
    whole = columns // out.lanes * out.lanes
    with kernel.loop(0, whole, out.lanes) as column:
        for place in read:
            (place + column + _LOOKAHEAD).prefetch()
        (out + column).set_vector(elements(column, None))
    with kernel.loop(whole, columns, out.lanes) as column:
        mask = kernel.first_lanes(kernel.index(columns) - column)
        (out + column).set_vector(elements(column, mask), mask)


def _reduce(kernel: Kernel, op: ops.Reduce, columns: Size, terms: int, elements: Elements) -> Ssa:
    """Reduce a row to a scalar, in several independent chains."""
    (combine, across_lanes) = _REDUCTIONS[op.kind]
    lanes = kernel.machine.lanes
    identity = kernel.splat(op.identity("float32"))
    stride = _PARTIAL_SUMS * lanes

    def step(column: Ssa, partial: Sequence[Ssa]) -> list[Ssa]:
        return [combine(each, elements(column + chain * lanes, None)) for chain, each in enumerate(partial)]

    def rest(column: Ssa, total: Sequence[Ssa]) -> list[Ssa]:
        mask = kernel.first_lanes(kernel.index(columns) - column)
        return [combine(total[0], mask.select(elements(column, mask), identity))]

    unrolled = columns // stride * stride
    blocks = row_blocks(terms, stride) if op.kind == "sum" else []
    total = reduce(combine, blocked_sum(kernel, 0, unrolled, stride, [identity] * _PARTIAL_SUMS, step, blocks))
    return kernel.across_lanes(across_lanes, kernel.fori_loop(unrolled, columns, lanes, [total], rest)[0])
