"""Reductions along packed rows.

A long row is reduced in levels, each of which turns a block of it into one cell. Row `r`, which starts at token `s`,
gets the cells from `s // block + r` on. So no rows overlap, and a level's memory follows the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.summation import BLOCK, LONGEST_CHAIN, most_terms, serial_reduce
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import bit_length, count_leading
from dimc.targets.iree.rules.common import NAMES, rule

FIRST_BLOCK = 32  # Short, so that a few rows still keep a GPU's threads busy.


@dataclass(frozen=True)
class RowCells:
    """Where the rows lie after they were reduced in each of the `blocks`. The functions read a row's operands."""

    rows: Ssa
    first_token: Callable[[Ssa], Ssa]
    tokens: Callable[[Ssa], Ssa]
    blocks: tuple[int, ...] = ()

    def start(self, row: Ssa, *more: int) -> Ssa:
        cell = self.first_token(row).max(0).to_index()
        for block in (*self.blocks, *more):
            cell = cell // block + row
        return cell

    def end(self, row: Ssa) -> Ssa:
        cells = self.tokens(row).max(0).to_index()
        for block in self.blocks:
            cells = cells.ceildiv(block)
        return self.start(row) + cells

    def block_behind(self, cell: Ssa, block: int) -> tuple[Ssa, Ssa]:
        """The start and the end of what becomes this cell of the next level."""
        begun = count_leading(self.rows, bit_length(self.rows), lambda row: self.start(row, block).compare("le", cell))
        row = begun.max(1) - 1
        first = self.start(row) + (cell - self.start(row, block)).max(0) * block
        return first, (first + block).min(self.end(row))


@dataclass(frozen=True)
class _Level:
    """One level of the reduction. The rows lie along the dim `cells` of `source`."""

    code: TensorCode
    op: ops.SegmentReduce
    batch: DimExpr
    rows: RowCells
    source: SsaTensor
    cells: DimExpr

    @classmethod
    def of(cls, low: Lowering, value: Value, source: SsaTensor, cells: DimExpr, *blocks: int) -> "_Level":
        assert isinstance(value.op, ops.SegmentReduce)
        code = low.code
        starts, counts = (code.unfused(low[each]) for each in value.operands[1:])
        count = code.index(code.extent(starts.dims[0]))
        rows = RowCells(count, lambda row: code.element(starts, [row]), lambda row: code.element(counts, [row]), blocks)
        return cls(code, value.op, starts.dims[0], rows, source, cells)

    def reduced(self, outer: DimExpr, span: Callable[[Ssa], tuple[Ssa, Ssa]]) -> SsaTensor:
        """Return, for each position along `outer`, the reduction of the cells that `span` gives for it."""
        code = self.code
        source = self.source
        size = code.index(code.size(self.cells))  # An empty batch has one row of garbage.

        def element(position: Position, given: Sequence[Ssa]) -> Ssa:
            def read(cell: Ssa) -> Ssa:
                return code.element(source, [cell if dim == self.cells else position(dim) for dim in source.dims])

            first, end = span(position(outer))
            return serial_reduce(NAMES[self.op.kind], given[0], first.min(size), end.min(size), read)

        dims = [outer, *(dim for dim in source.dims if dim != self.cells)]
        identity = code.literal(self.op.reduction.identity(source.dtype), source.dtype)
        return code.unfused(code.generate(dims, source.dtype, [identity], element))

    def next(self, block: int) -> "_Level":
        code = self.code
        cells = code.new_dim(code.index(code.size(self.cells)) // block + self.rows.rows)
        source = self.reduced(cells, lambda cell: self.rows.block_behind(cell, block))
        return replace(self, rows=replace(self.rows, blocks=(*self.rows.blocks, block)), source=source, cells=cells)

    def by_row(self) -> SsaTensor:
        is_long = most_terms([self.op.padded]) > FIRST_BLOCK * LONGEST_CHAIN
        last = self.next(4 * BLOCK) if is_long else self
        return last.reduced(self.batch, lambda row: (last.rows.start(row), last.rows.end(row)))


def reduce_from(low: Lowering, value: Value, first_level: SsaTensor, cells: DimExpr) -> SsaTensor:
    """Reduce the further levels, for a target that has a kernel for the first."""
    return _Level.of(low, value, first_level, cells, FIRST_BLOCK).by_row()


@rule
def _segment_reduce(low: Lowering, op: ops.SegmentReduce, value: Value) -> SsaTensor:
    level = _Level.of(low, value, low.code.unfused(low[value.operands[0]]), op.tokens)
    return (level.next(FIRST_BLOCK) if most_terms([op.padded]) > FIRST_BLOCK else level).by_row()
