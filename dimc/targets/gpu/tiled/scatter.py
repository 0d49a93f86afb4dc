"""The kernels for scatters. A thread reduces what falls into one element of the result, so nothing is atomic.

The updates are [row, update, feature], their indices [row, update], and the result is [row, bin, feature]:

    for each size of chunk, from the largest down to single updates:
        for each whole chunk that is left of the bin's updates: join its total

If the updates are few, each thread looks through all of them. Else they are first grouped by their bin. A large group
is cut into chunks, from its own start on, and those into smaller ones. Each whole chunk is reduced beforehand, by a
thread of its own. So a bin's bits depend on nothing but its own updates and their order.

A whole chunk of n sorted updates has exactly one position that n divides. Its total is kept under that quotient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I32
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import ceildiv
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.accumulators import Accumulator, Total, either
from dimc.targets.gpu.tiled.grouping import Groups, group
from dimc.targets.gpu.tiled.workgroup import Pointwise
from dimc.targets.iree.lowering.functions import Lowering

_FEW_UPDATES = 32  # For this many, a search by each thread is faster than a sort.
_CHUNKS = (128, 128**2)
_FEW_CHUNKS = 4  # They do not repay a launch.


@dataclass
class _GroupedUpdates:
    """A scatter's updates, grouped by their bins.

    `levels` has the totals of the whole chunks, by their size. A kernel's axes are rows, any other, and features.
    """

    accumulator: Accumulator
    source: Strided
    groups: Groups
    levels: dict[int, Strided] = field(default_factory=dict)

    def bounds(self, kernel: Pointwise, bin: Ssa) -> list[Ssa]:
        return [kernel.load(self.groups.starts, kernel.at[0], bin + step).to_index() for step in range(2)]

    def reduce(self, kernel: Pointwise, start: Ssa, end: Ssa) -> Total:
        """Reduce from the start of a group or a chunk on, in the largest pieces that are at hand."""
        total = self.accumulator.identity(kernel)
        for size in (*reversed(self.levels), 1):
            stop = start + (end - start) // size * size
            total = self._join_pieces(kernel, total, start, stop, size)
            start = stop
        return total

    def _join_pieces(self, kernel: Pointwise, total: Total, start: Ssa, stop: Ssa, size: int) -> Total:
        row, _, feature = kernel.at

        def piece(first: Ssa) -> Total:
            if size in self.levels:
                return self.accumulator.load(kernel, self.levels[size], row, first.ceildiv(size), feature)
            return _update(kernel, self.source, kernel.load(self.groups.positions, row, first).to_index())

        return kernel.fori_loop(start, stop, size, total, lambda at, so_far: self.accumulator.join(so_far, piece(at)))

    def add_level(self, low: Lowering, op: ops.Scatter, value: Value, size: int) -> None:
        code = low.code
        rows, features = _around_bins(op, value)
        chunks = code.new_dim(ceildiv(product(map(code.extent, op.dims)), size))
        totals = self.accumulator.buffer(low, rows, [chunks], features)
        kernel = Pointwise(low, "scatter_chunks", rows, [chunks], features)
        row, chunk, _ = kernel.at
        inside = chunk * size
        bin = kernel.load(self.groups.indices, row, inside).max(0).to_index()
        start, end = self.bounds(kernel, bin.min(kernel.size(code.extent(op.bins)) - 1))
        first = inside - (inside - start).max(0) % size
        with kernel.when(kernel.is_real & inside.compare("ge", start) & (first + size).compare("le", end)):
            self.accumulator.store(kernel, totals, self.reduce(kernel, first, first + size), *kernel.at)
        self.levels[size] = replace(totals, tensor=kernel.launch(totals)[0])


def _update(kernel: Pointwise, source: Strided, position: Ssa) -> Total:
    row, _, feature = kernel.at
    element = kernel.load(source, row, position, feature)
    return [element.convert("arith.extui", I32) if source.tensor.dtype == "bool" else element]


def _around_bins(op: ops.Scatter, value: Value) -> tuple[Sequence[DimExpr], Sequence[DimExpr]]:
    axis = value.dims.index(op.bins)
    return value.dims[:axis], value.dims[axis + 1 :]


def lower_scatter(low: Lowering, op: ops.Scatter, value: Value) -> SsaTensor:
    """Lower a scatter. Few updates are searched by each thread, and many are grouped first."""
    rows, features = _around_bins(op, value)
    source = Strided.of(low, value.operands[0], rows, op.dims, features)
    indices = Strided.of(low, value.operands[1], rows, op.dims)
    out = Strided.output(low.code, value.dims, value.dtype, rows, [op.bins], features)
    accumulator = Accumulator(op.kind, value.dtype)
    kernel = Pointwise(low, "scatter", rows, [op.bins], features)
    row, bin, _ = kernel.at

    def join_if_own(update: Ssa, so_far: Total) -> Total:
        is_own = kernel.load(indices, row, update).compare("eq", bin.to_int32())
        return either(is_own, accumulator.join(so_far, _update(kernel, source, update)), so_far)

    if most_terms(op.dims) <= _FEW_UPDATES:
        count = kernel.size(product(map(low.code.size, op.dims)))
        total: Total = kernel.fori_loop(0, count, 1, accumulator.identity(kernel), join_if_own)
    else:
        updates = _GroupedUpdates(accumulator, source, group(low, indices, rows, op.dims, op.bins))
        for size in _CHUNKS:
            if most_terms(op.dims) > _FEW_CHUNKS * size:
                updates.add_level(low, op, value, size)
        total = updates.reduce(kernel, *updates.bounds(kernel, bin))
    with kernel.when(kernel.is_real):
        kernel.store(out, accumulator.result(total), *kernel.at)
    return kernel.launch(out)[0]
