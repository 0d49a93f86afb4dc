"""The kernel of depthwise convolution.

The source is [row, tap, channel], the weight [tap, channel], and the result [row, channel]. A thread has a few rows,
whose windows overlap, and its neighbours have the next channels:

    for each tap: load its weight, and add its product to the sum of each row
    for each row: apply the epilogue, and store
"""

from collections.abc import Sequence

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.problems.depthwise import DepthwiseProblem
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128
_ROWS = 8


def launch(low: Lowering, problem: DepthwiseProblem) -> SsaTensor:
    op = problem.op
    kernel = Workgroup(low, "depthwise", _THREADS)
    number = kernel.number * _THREADS + kernel.thread
    first = number // op.channels.size * _ROWS
    channel = number % op.channels.size
    count = kernel.size(problem.rows)
    rows = [(first + each).min(count - 1) for each in range(_ROWS)]

    def add_tap(tap: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
        weight = kernel.load_factor(problem.weight, op, tap, channel)
        elements = [kernel.load_factor(problem.source, op, row, tap, channel) for row in rows]
        return [total + element * weight for total, element in zip(totals, elements, strict=True)]

    with kernel.when(first.compare("lt", count)):
        totals = kernel.fori_loop(0, problem.taps, 1, [kernel.constant(0, F32)] * _ROWS, add_tap)
        for offset, (row, total) in enumerate(zip(rows, totals, strict=True)):
            captured = [kernel.load(each, row, channel) for each in problem.captured]
            result = apply_region(kernel, op.epilogue, [total, *captured], {})
            with kernel.when((first + offset).compare("lt", count)):
                kernel.store(problem.out, result, row, channel)
    return kernel.dispatch(ceildiv(ceildiv(problem.rows, _ROWS) * op.channels.size, _THREADS), problem.out)
