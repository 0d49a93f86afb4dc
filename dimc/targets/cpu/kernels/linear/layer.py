"""What a worker does with its share of a linear layer, on the vector unit and on AMX alike.

The result is [row, column], and is cut into tiles of a few rows by one panel.

for each block of rows in the worker's share:
    take its tiles through their panels, as a subclass does
    for each row and each vector of a finished tile: apply the epilogue, and hand the result to the sink
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from dimc.ir.graph import Block
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.regions import apply_region
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.linear.right_factor import RightFactor
from dimc.targets.cpu.kernels.linear.sinks import Sink
from dimc.targets.cpu.machine import RegisterTile
from dimc.targets.iree.kernels.memo import memoized


@dataclass(frozen=True)
class LinearLayer:
    """Writes the loops over a layer's blocks, and its epilogue. A subclass writes the products."""

    kernel: Kernel
    tile: RegisterTile
    rows: RowList
    groups: int
    columns: int  # The columns of one group. Each group has panels of its own.
    span: int  # A worker takes this many panels together, since the sink needs their columns at once.
    inputs: LeftFactor
    weights: RightFactor
    epilogue: Block
    operands: Sequence[Operand]
    sink: Sink

    @property
    def group_panels(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def panels(self) -> int:
        return self.groups * self.group_panels

    def of_expert(self, expert: Ssa, rows: RowList, are_tables: Sequence[bool]) -> Self:
        """Return the layer of one expert. `are_tables` says which of the operands have a row for each expert."""
        operands = [
            Operand(each.at(expert), 0, each.has_columns) if is_table else each
            for each, is_table in zip(self.operands, are_tables, strict=True)
        ]
        weights = self.weights.from_column(expert * (self.panels * self.tile.width))
        return replace(self, rows=rows, weights=weights, operands=operands, sink=self.sink.of_rows(rows))

    @memoized
    def run(self, first: Ssa, last: Ssa, most_tiles: Size) -> None:
        """Compute a range of tiles. They are numbered by block, then by span, and then from the block's top."""
        tiles = self.rows.count.ceildiv(self.tile.rows)
        block_tiles = tiles.ceildiv(tiles.ceildiv(most_tiles))
        spans = self.panels // self.span
        per_block = block_tiles * spans
        with self.kernel.loop(first // per_block, last.ceildiv(per_block)) as block:
            top = block * block_tiles
            height = (tiles - top).min(block_tiles)
            begin = (first - block * per_block).max(0)
            end = (last - block * per_block).min(height * spans)
            with self.sink.block(self.row_at(top), self.row_at(top + height)) as sink:
                replace(self, sink=sink).pass_block(top, height, begin, end)

    def pass_block(self, top: Ssa, height: Ssa, begin: Ssa, end: Ssa) -> None:
        """Compute a range of a block's tiles. The block is `height` tiles high, and `top` of them lie above it."""
        raise NotImplementedError

    def row_at(self, tile: Ssa) -> Ssa:
        return (tile * self.tile.rows).min(self.rows.count)

    def place_of(self, panel: Ssa) -> tuple[Size, Ssa, Ssa]:
        """A panel's group, its first column, and whether it has no padding."""
        group = panel // self.group_panels if self.groups > 1 else 0
        own = panel - group * self.group_panels
        return group, own * self.tile.width + group * self.columns, own.compare("lt", self.columns // self.tile.width)

    def prefetch_epilogue(self, top: Ssa, height: Ssa, left: Ssa) -> None:
        with self.kernel.loop(top, top + height) as position:
            read = [each.at(self.rows[position]) for each in self.operands if each.is_full]
            for place in (*self.sink.places(position), *read):
                (place + left).prefetch(self.tile.width)

    def finish(self, sums: Memory, top: Ssa, height: Ssa, left: Ssa, is_whole: Ssa) -> None:
        """Take a tile's sums through the epilogue. Only a panel with padding has masked stores, which can be slow."""
        kernel = self.kernel
        tile = self.tile

        def finish_columns(width: int) -> None:
            with kernel.loop(0, height) as within, kernel.loop(0, width, tile.lanes) as offset:
                mask = kernel.first_lanes(kernel.index(width) - offset) if width % tile.lanes else None
                place = top + within, left + offset, mask
                self.sink.write(self.result((sums + within * tile.width + offset).vector(), *place), *place)

        if self.columns >= tile.width:
            with kernel.when(is_whole):
                finish_columns(tile.width)
        if rest := self.columns % tile.width:
            with kernel.when(~is_whole):
                finish_columns(rest)

    def result(self, total: Ssa, position: Ssa, column: Ssa, mask: Ssa | None) -> Ssa:
        arguments = [total, *(operand.load(self.rows[position], column, mask) for operand in self.operands)]
        return apply_region(self.kernel, self.epilogue, arguments, FUNCTIONS)
