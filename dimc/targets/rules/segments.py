"""Reductions along packed rows.

A long row is reduced in levels, each of which turns a block of it into one slot. Row `r`, which starts at token `s`,
gets the slots from `s // block + r` on. So no rows overlap, and a level's memory follows the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.host import Position
from dimc.targets.emit.summation import BLOCK, LONGEST_CHAIN, most_terms, serial_reduce
from dimc.targets.emit.tensors import SsaTensor, TensorCode
from dimc.targets.lowering.functions import Lowering
from dimc.targets.rules.bisection import bit_length, count_leading
from dimc.targets.rules.common import NAMES, rule

_FIRST_BLOCK = 32  # Short, so that a few rows still keep a GPU's threads busy.


@dataclass(frozen=True)
class _Level:
    """The rows along `slots` of `source`, after they were reduced in each of the `blocks`."""

    code: TensorCode
    op: ops.SegmentReduce
    starts: SsaTensor
    counts: SsaTensor
    source: SsaTensor
    slots: DimExpr
    blocks: tuple[int, ...] = ()

    def start(self, row: Ssa, *more: int) -> Ssa:
        slot = self.code.element(self.starts, [row]).max(0).to_index()
        for block in (*self.blocks, *more):
            slot = slot // block + row
        return slot

    def count(self, row: Ssa) -> Ssa:
        slots = self.code.element(self.counts, [row]).max(0).to_index()
        for block in self.blocks:
            slots = slots.ceildiv(block)
        return slots

    def reduced(self, outer: DimExpr, span: Callable[[Ssa], tuple[Ssa, Ssa]]) -> SsaTensor:
        """For each position along `outer`, the reduction of the slots that `span` gives for it."""
        code = self.code
        source = self.source
        size = code.index(code.size(self.slots))  # An empty batch has one row of garbage.

        def element(position: Position, given: Sequence[Ssa]) -> Ssa:
            def read(slot: Ssa) -> Ssa:
                return code.element(source, [slot if dim == self.slots else position(dim) for dim in source.dims])

            first, end = span(position(outer))
            return serial_reduce(NAMES[self.op.kind], given[0], first.min(size), end.min(size), read)

        dims = [outer, *(dim for dim in source.dims if dim != self.slots)]
        identity = code.literal(self.op.reduction.identity(source.dtype), source.dtype)
        return code.unfused(code.generate(dims, source.dtype, [identity], element))

    def next(self, block: int) -> "_Level":
        code = self.code
        rows = code.index(code.width(self.starts.dims[0]))
        bits = bit_length(rows)
        slots = code.new_dim(code.index(code.size(self.slots)) // block + rows)

        def span(slot: Ssa) -> tuple[Ssa, Ssa]:
            row = count_leading(rows, bits, lambda row: self.start(row, block).compare("le", slot)).max(1) - 1
            first = self.start(row) + (slot - self.start(row, block)).max(0) * block
            return first, (first + block).min(self.start(row) + self.count(row))

        return replace(self, source=self.reduced(slots, span), slots=slots, blocks=(*self.blocks, block))

    def by_row(self) -> SsaTensor:
        return self.reduced(self.starts.dims[0], lambda row: (self.start(row), self.start(row) + self.count(row)))


@rule
def _segment_reduce(low: Lowering, op: ops.SegmentReduce, value: Value) -> SsaTensor:
    source, starts, counts = map(low.code.unfused, low.operands(value))
    level = _Level(low.code, op, starts, counts, source, op.tokens)
    terms = most_terms([op.padded])
    if terms > _FIRST_BLOCK:
        level = level.next(_FIRST_BLOCK)
    if terms > _FIRST_BLOCK * LONGEST_CHAIN:
        level = level.next(4 * BLOCK)
    return level.by_row()
