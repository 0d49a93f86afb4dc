"""A linear layer on the vector unit. The sums of a block's rows in one panel lie on the stack.

for each panel:
    for each K block:
        for each tile of the block's rows:
            add the K block's products in registers, and prefetch a share of the next
            after the last K block, apply the epilogue
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.format.dtypes import stored_itemsize
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.summation import LONGEST_DEPTH
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.cpu.kernels.linear.k_blocks import FloatSums, IntegerSums, KBlock, by_height
from dimc.targets.cpu.kernels.linear.layer import LinearLayer
from dimc.targets.cpu.kernels.words.inputs import InputFormat
from dimc.targets.cpu.machine import RegisterTile

# With at most this many tiles of rows, a layer is bound by memory. One worker then takes them all through a panel, in
# short K blocks, since nothing prefetches the first.
FEW_TILES = 4
_BLOCK_ROWS = 144
_BLOCK_BYTES = 2**18
_K_BLOCK = 384  # In lines of a panel.
_L1_K_BLOCK = 128  # A short tile reads its weights faster than the L2 cache delivers them.
_SHORT_K_BLOCK = 64
_BYTES_AHEAD = 4096


def rows_of_block(tile: RegisterTile, row_words: int) -> int:
    return max(min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * row_words)) // tile.rows, FEW_TILES) * tile.rows


@dataclass(frozen=True)
class VectorLayer(LinearLayer):
    format: InputFormat | None
    sums: Memory

    @property
    def summation(self) -> FloatSums | IntegerSums:
        dot = self.kernel.machine.dot_product(self.weights.bits)
        if dot and self.format and not self.format.is_float:
            return IntegerSums(self.inputs, self.format, dot, self.weights.by_group)
        return FloatSums(self.inputs, dot, is_by_block=self.weights.lines > LONGEST_DEPTH)

    def in_whole_taps(self, lines: int) -> int:
        """Round the lines of a convolution's K block down to whole taps, but to no less than one."""
        inputs = self.inputs
        return lines if inputs.taps == 1 else max(lines // inputs.run, 1) * inputs.run

    def pass_block(self, top: Ssa, height: Ssa, begin: Ssa, end: Ssa) -> None:
        kernel = self.kernel
        k_block = kernel.index(self.in_whole_taps(_L1_K_BLOCK if self.tile.is_short else _K_BLOCK))
        if self.weights.lines <= LONGEST_DEPTH:  # Else each K block is summed on its own, so all rows need the same.
            are_few = self.rows.count.compare("le", FEW_TILES * self.tile.rows)
            k_block = are_few.select(kernel.index(self.in_whole_taps(_SHORT_K_BLOCK)), k_block)
        with kernel.loop(begin // height, end.ceildiv(height)) as span:
            first_row, end_row = (self.row_at(top + (each - span * height).max(0).min(height)) for each in (begin, end))
            with (
                self.sink.piece(first_row, end_row, span * (self.span * self.tile.width)) as sink,
                kernel.loop(0, self.span) as panel,
            ):
                replace(self, sink=sink).pass_panel(span * self.span + panel, first_row, end_row, k_block)

    def pass_panel(self, panel: Ssa, first_row: Ssa, end_row: Ssa, k_block: Ssa) -> None:
        """Take these rows through one panel, a K block at a time."""
        kernel = self.kernel
        tile = self.tile
        weights = self.weights.memory
        depth = self.weights.lines
        own = panel * (depth * tile.width)
        tiles = (end_row - first_row).ceildiv(tile.rows)
        # Several tiles share the prefetching of the next K block. A lone one runs a fixed distance ahead of itself.
        has_company = tiles.compare("gt", 1)
        prefetch_stride = kernel.index(tile.width).ceildiv(tiles.max(1))
        lone_start = own + _BYTES_AHEAD // stored_itemsize(weights.dtype)
        with kernel.loop(0, depth, k_block) as start, kernel.loop(first_row, end_row, tile.rows) as top:
            stop = (start + k_block).min(depth)
            within = top - first_row
            following = (own + stop * tile.width) % (self.panels * depth * tile.width)
            share = following + within // tile.rows * prefetch_stride * (stop - start)
            ahead = has_company.select(share, lone_start + start * tile.width)
            steps = KBlock(kernel, tile, weights + own, start, stop, weights + ahead, prefetch_stride)
            self.add_tile(steps, self.sums + within * tile.width, top, (end_row - top).min(tile.rows), panel)

    def add_tile(self, steps: KBlock, sums: Memory, top: Ssa, height: Ssa, panel: Ssa) -> None:
        """Take a tile through a K block, and after the last one through the epilogue."""
        kernel = self.kernel
        tile = self.tile
        summation = self.summation
        group, left, is_whole = self.place_of(panel)
        is_last = steps.stop.compare("eq", self.weights.lines)
        with kernel.when(is_last):
            self.prefetch_epilogue(top, height, left)
        # The commonest tile goes through the epilogue straight from its registers, which halves its stores.
        is_direct = is_last & is_whole & height.compare("eq", tile.rows)
        # A lone row of floats waits for memory anyway.
        for within in by_height(kernel, tile, height, has_lone_row=isinstance(summation, IntegerSums)):
            totals = summation.add(steps, [self.rows[top + each] for each in within], group, panel, sums)
            if len(within) == tile.rows and self.columns >= tile.width:
                with kernel.when(is_direct):
                    self.write_tile(totals, top, left)
            with kernel.when(~is_direct):
                for at, total in enumerate(totals):
                    (sums + at * tile.lanes).set_vector(total)
        with kernel.when(is_last & ~is_direct):
            self.finish(sums, top, height, left, is_whole)

    def write_tile(self, totals: Sequence[Ssa], top: Ssa, left: Ssa) -> None:
        """Apply the epilogue to a tile in registers, and store it.

        All loads come first. One that follows a store to a row some pages away would wait for that store.
        """
        tile = self.tile
        places = [(top + row, left + at, None) for row in range(tile.rows) for at in range(0, tile.width, tile.lanes)]
        results = [self.result(total, *place) for total, place in zip(totals, places, strict=True)]
        for result, place in zip(results, places, strict=True):
            self.sink.write(result, *place)
