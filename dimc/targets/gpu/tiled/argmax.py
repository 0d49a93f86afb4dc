"""The last step of a layer's argmax. Its matmul keeps the best of each run of columns, and this kernel the best run.

The candidates are [row, run, part], and the result is [row]. A few threads share a row:

    for each of the thread's runs: keep the better candidate
    for each bit of the thread's number in its row: exchange with a partner in shared memory, and keep the better

A candidate is a key and its column. The least key is the best, and of equal ones the first column.
"""

from collections.abc import Sequence

from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import F32, I32
from dimc.targets.common.emit.sort_keys import LAST_KEY
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_RUNS_PER_THREAD = 4
_LEAST_THREADS = 128

Candidate = Sequence[Ssa]


def better(a: Candidate, b: Candidate) -> Candidate:
    is_first = a[0].compare("lt", b[0]) | (a[0].compare("eq", b[0]) & a[1].compare("lt", b[1]))
    return [*map(is_first.select, a, b)]


def best_columns(low: Lowering, candidates: SsaTensor, most_threads: int) -> SsaTensor:
    """Pick the best of candidates along rows, runs and their two parts. Each column is given as a float."""
    *rows, runs, parts = candidates.dims
    source = Strided.of_view(View.whole(candidates), rows, [runs], [parts])
    out = Strided.output(low.code, rows, "float32", rows)
    count = product(map(low.code.extent, rows))
    lanes = fitted(ceildiv(runs.size, _RUNS_PER_THREAD), most_threads)
    kernel = Workgroup(low, "argmax", max(lanes, _LEAST_THREADS))
    lane = kernel.thread % lanes
    own_row = kernel.number * (kernel.threads // lanes) + kernel.thread // lanes
    row = own_row.min(kernel.size(count) - 1)  # Spare threads repeat the last, to reach the barriers.

    def add_run(run: Ssa, so_far: Candidate) -> Candidate:
        return better(so_far, [kernel.load(source, row, run, part) for part in range(parts.size)])

    best: Candidate = kernel.fori_loop(lane, runs.size, lanes, [kernel.constant(LAST_KEY, I32)] * parts.size, add_run)
    shared = [kernel.shared_scalars(kernel.threads, I32) for _ in best]
    for bit in range(lanes.bit_length() - 1):
        for memory, part in zip(shared, best, strict=True):
            memory.store(kernel.thread, part)
        kernel.barrier()
        best = better(best, [memory.load(kernel.thread ^ (1 << bit)) for memory in shared])
        kernel.barrier()
    with kernel.when(own_row.compare("lt", kernel.size(count)) & lane.compare("eq", 0)):
        kernel.store(out, best[1].convert("arith.sitofp", F32), row)
    return kernel.dispatch(ceildiv(count, kernel.threads // lanes), out)
