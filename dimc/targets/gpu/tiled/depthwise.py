"""The depthwise kernel. Each thread computes one result, and neighbouring threads have neighbouring channels."""

from collections.abc import Sequence

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.problems import DepthwiseProblem
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128


def launch(low: Lowering, problem: DepthwiseProblem) -> SsaTensor:
    op = problem.op
    kernel = Workgroup(low, "depthwise", _THREADS)
    number = kernel.number * _THREADS + kernel.thread
    row = number // op.channels.size
    channel = number % op.channels.size

    def add_tap(tap: Ssa, total: Sequence[Ssa]) -> list[Ssa]:
        element = kernel.load_factor(problem.source, op, row, tap, channel)
        return [total[0] + element * kernel.load_factor(problem.weight, op, tap, channel)]

    with kernel.when(row.compare("lt", kernel.size(problem.rows))):
        (total,) = kernel.fori_loop(0, problem.taps, 1, [kernel.constant(0, F32)], add_tap)
        captured = [kernel.load(each, row, channel) for each in problem.captured]
        kernel.store(problem.out, apply_region(kernel, op.epilogue, [total, *captured], {}), row, channel)
    return kernel.dispatch(ceildiv(problem.rows * op.channels.size, _THREADS), problem.out)
