"""Sorts the rows of a layer by their experts, in one launch and without atomics.

The indices name an expert for each row. The results are the rows' order, and a table [piece, field] with the expert,
the start and the count of each piece of that order. Each expert has a workgroup:

    for each of the thread's rows: count it if it is this expert's, or an earlier one's
    add up the threads' counts, which tell where the expert's rows and its pieces belong
    for each of the thread's rows: list it if it is this expert's
    for each of the expert's pieces: write its line of the table
"""

from collections.abc import Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.segments import LONG_PIECE, SHORT_PIECE, Segments
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.kernels.gathered import layer_rows
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128
_FIELDS = DimExpr(3, name="field")  # A piece's expert, start and count.


def segments_of(low: Lowering, op: ops.FusedLinear, layer: Value) -> Segments:
    """Sort a layer's rows by expert. Layers with one index share the launch."""
    host = low.code
    index = layer.operands[-1]
    dims = layer_rows(low, op, layer)
    rows = host.index(product(map(host.extent, dims)))
    most_rows = rows.compare("le", op.blocks * SHORT_PIECE // 2).select(host.index(SHORT_PIECE), LONG_PIECE)
    pieces = rows.min(rows // most_rows + op.blocks)
    keys = [(low[index].ssa, (name, *dims, op.blocks, op.is_partial)) for name in ("order", "pieces")]
    if keys[0] not in low.copies:
        host.limit_loop([host.new_dim(rows.ceildiv(_THREADS // 2))], "a thread that sorts rows by expert")
        low.copies.update(zip(keys, _launch(low, op, index, dims, pieces, most_rows), strict=True))
    order, table = (View.whole(low.copies[key]) for key in keys)
    column = Strided.of_view(table, table.tensor.dims[:1])
    experts, starts, counts = (replace(column, offsets=(field,)) for field in range(_FIELDS.size))
    return Segments(Strided.of_view(order, dims), experts, starts, counts, pieces, most_rows)


def _launch(
    low: Lowering, op: ops.FusedLinear, index: Value, dims: Sequence[DimExpr], pieces: Ssa, most_rows: Ssa
) -> list[SsaTensor]:
    """Emit the kernel, which gives the rows' order and the table of pieces."""
    host = low.code
    piece_dim = host.new_dim(pieces)
    order = Strided.output(host, dims, "int32", dims)
    table = Strided.output(host, [piece_dim, _FIELDS], "int32", [piece_dim], [_FIELDS])
    indices = Strided.of(low, index, dims)
    kernel = Workgroup(low, "segments", _THREADS)
    expert = kernel.number.to_int32()
    first_width, *widths = [*map(host.extent, dims)] or [1]
    rows = kernel.load_count(Strided.of_true_size(low, dims[:1]), kernel.size(first_width), 0)
    rows *= kernel.stride(product(widths))
    zero = kernel.index(0)

    def chosen(row: Ssa) -> Ssa:
        given = kernel.load(indices, row).min(op.blocks - 1)
        return given.compare("lt", 0).select(given.like(op.blocks), given) if op.is_partial else given.max(0)

    def count(row: Ssa, counts: Sequence[Ssa]) -> list[Ssa]:
        own = chosen(row)
        return [
            own.compare(kind, expert).select(each + 1, each) for kind, each in zip(("lt", "eq"), counts, strict=True)
        ]

    def list_row(row: Ssa, place: Sequence[Ssa]) -> list[Ssa]:
        is_own = chosen(row).compare("eq", expert)
        with kernel.when(is_own):
            kernel.store(order, row.to_int32(), place[0])
        return [is_own.select(place[0] + 1, place[0])]

    counts = kernel.fori_loop(kernel.thread, rows, _THREADS, [zero, zero], count)
    start, ahead, total = _totals(kernel, counts, rows.min(_THREADS))
    kernel.fori_loop(kernel.thread, rows, _THREADS, [start + ahead], list_row)

    # The experts before this one have no more pieces than rows, and each has at most one that is not full.
    length = kernel.size(most_rows)
    first, end = (at.min(at // length + kernel.number + step) for step, at in enumerate((start, start + total)))
    end = kernel.number.compare("eq", op.blocks - 1).select(kernel.size(pieces), end)
    with kernel.loop(first + kernel.thread, end, _THREADS) as piece:
        before = ((piece - first) * length).min(total)
        for field, number in enumerate((kernel.number, start + before, (total - before).min(length))):
            kernel.store(table, number.to_int32(), piece, field)
    return kernel.dispatch_into(op.blocks, [order, table])


def _totals(kernel: Workgroup, counts: Sequence[Ssa], threads: Ssa) -> list[Ssa]:
    """Add up two counts over the first `threads`: the first, the second up to this thread, and the second."""
    shared = [kernel.shared_scalars(_THREADS, I32) for _ in counts]
    for memory, count in zip(shared, counts, strict=True):
        memory.store(kernel.thread, count.to_int32())
    kernel.barrier()

    def add(thread: Ssa, sums: Sequence[Ssa]) -> list[Ssa]:
        first, second = (memory.load(thread).to_index() for memory in shared)
        return [sums[0] + first, sums[1] + thread.compare("lt", kernel.thread).select(second, 0), sums[2] + second]

    return kernel.fori_loop(0, threads, 1, [kernel.index(0)] * 3, add)
