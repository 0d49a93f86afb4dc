"""The kernel for normalisation and row reductions.

The operands and the result are [row, column]. A few threads share a row:

    for each reduction of the region:
        for each of the thread's columns: compute its source from the operands, and combine
        join the threads' partial results in shared memory
    for each of the thread's columns: compute the result, and store it
"""

from collections.abc import Callable, Sequence

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.summation import blocked_sum, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import compute
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.problems.row_reduction import RowReductionProblem
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128
_ELEMENTS_PER_THREAD = 16
_WARP = 32
_LONG_ROW = 8192
_ADJACENT_ROWS = 8  # They fill a sector of memory.
_COMBINERS: dict[str, Callable[[Ssa, Ssa], Ssa]] = {"sum": Ssa.__add__, "max": Ssa.max, "min": Ssa.min}


def _threads_per_row(columns: Size, are_rows_adjacent: bool) -> int:
    if are_rows_adjacent:
        return fitted(columns, _THREADS // _ADJACENT_ROWS)
    if not isinstance(columns, int):
        return _WARP
    return _THREADS if columns >= _LONG_ROW else fitted(columns // _ELEMENTS_PER_THREAD, _WARP)


def launch(low: Lowering, problem: RowReductionProblem) -> SsaTensor:
    # Neighbouring threads take whatever lies next to each other in memory.
    are_rows_adjacent = not any(each.is_contiguous(1) for each in problem.operands)
    lanes = _threads_per_row(problem.columns, are_rows_adjacent)
    rows = _THREADS // lanes
    lane_step, row_step = (rows, 1) if are_rows_adjacent else (1, lanes)
    kernel = Workgroup(low, "row_reduction", _THREADS)
    lane = kernel.thread // lane_step % lanes
    own_row = kernel.number * rows + kernel.thread // row_step % rows
    is_real = own_row.compare("lt", kernel.size(problem.rows))
    row = own_row.min(kernel.size(problem.rows) - 1)  # Spare threads repeat the last, to reach the barriers.
    columns = kernel.load_count(problem.lengths, kernel.size(problem.columns), row)
    operands = dict(zip(problem.body.arguments, problem.operands, strict=True))
    of_row = {argument: kernel.load(each, row, 0) for argument, each in operands.items() if not argument.dims}
    partials = kernel.shared_scalars(_THREADS)

    def element(wanted: Value, column: Ssa) -> Ssa:
        loaded = {argument: kernel.load(each, row, column) for argument, each in operands.items() if argument.dims}
        return compute(kernel, wanted, of_row | loaded, {})

    def reduce(op: ops.Reduce, source: Value) -> Ssa:
        combine = _COMBINERS[op.kind]
        identity = [kernel.constant(op.identity("float32"), F32)]

        def own_part(column: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            return [combine(so_far[0], element(source, column))]

        def all_parts(other: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            return [combine(so_far[0], partials.load(kernel.thread - lane * lane_step + other * lane_step))]

        blocks = row_blocks(problem.most_columns, lanes) if op.kind == "sum" else []
        (result,) = blocked_sum(kernel, lane, columns, lanes, identity, own_part, blocks)
        if lanes > 1:
            partials.store(kernel.thread, result)
            kernel.barrier()
            (result,) = kernel.fori_loop(0, lanes, 1, identity, all_parts)
            kernel.barrier()
        return result

    for step in problem.body.values:
        if isinstance(step.op, ops.Reduce):
            of_row[step] = reduce(step.op, step.operands[0])
        elif not step.dims:
            compute(kernel, step, of_row, {})
    (result,) = problem.body.results
    if problem.gives_rows:
        with kernel.when(is_real), kernel.loop(lane, columns, lanes) as column:
            kernel.store(problem.out, element(result, column), row, column)
    else:
        with kernel.when(is_real & lane.compare("eq", 0)):
            kernel.store(problem.out, of_row[result], row, 0)
    return kernel.dispatch(ceildiv(problem.rows, rows), problem.out)
