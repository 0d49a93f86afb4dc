"""A linear layer on AMX. The stack holds a K block of the block's rows, as bfloat16, and the sums.

for each run of panels:
    for each K block:
        copy the rows' K block, through any list of rows or table of frames
        for each panel of the run, and each tile of the rows:
            add the K block's products in the tile registers, and prefetch a share of the next panel
            after the last K block, apply the epilogue

The tiles load a weight in place if it is stored in pairs. Any other is converted, while the first tile passes it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from dimc.format.dtypes import stored_itemsize
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32, I32, vector
from dimc.targets.cpu.kernels.amx import instructions
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS, in_steps
from dimc.targets.cpu.kernels.amx.packing import FactorBlock
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.layer import LinearLayer
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.right_factor import RightFactor

# The fewest rows whose products hide the reading of the weight, and the most whose K block stays in the L2 cache.
FEWEST_BLOCK_ROWS = 128
MOST_BLOCK_ROWS = 256
_K_BLOCK = 1024  # In features.
_RUN_PANELS = 24  # Their sums wait on the stack from one K block to the next.
_CONVERTED_STEPS = 4  # They are multiplied while they are still in the L1 cache.
_PREFETCHES = 8  # The prefetches of one step. Four tiles then ask for every cache line of the next panel.


@dataclass(frozen=True)
class PackedBlocks:
    """The stack buffers of a layer on AMX. A K block has `steps` steps of 32 features."""

    depth: int
    steps: int
    rows: Memory
    weights: Memory | None
    sums: Memory

    @classmethod
    def of(cls, kernel: Kernel, depth: int, inputs: LeftFactor, weights: RightFactor) -> PackedBlocks:
        count = -(-depth // _K_BLOCK)
        steps = -(-in_steps(depth) // (SIDE * count))
        dtype = "int32" if inputs.memory.dtype == "int32" else "bfloat16"
        rows = kernel.stack(MOST_BLOCK_ROWS * _row_words(steps) * 4 // stored_itemsize(dtype), dtype)
        converted = None if weights.bits else kernel.stack(steps * STEP_WORDS * SIDE)
        return cls(
            depth, steps, rows, converted, kernel.stack(SIDE * (_RUN_PANELS * MOST_BLOCK_ROWS if count > 1 else SIDE))
        )

    @property
    def is_split(self) -> bool:
        return self.depth > self.steps * SIDE

    @property
    def per_step(self) -> int:
        """How many elements of a packed row one step takes."""
        return STEP_WORDS * 4 // stored_itemsize(self.rows.dtype)

    def row(self, number: Size) -> Memory:
        return self.rows + number * (_row_words(self.steps) // STEP_WORDS * self.per_step)


def _row_words(steps: int) -> int:
    """Return the size of a packed row.

    A copy may write a vector beyond a row. An odd number of cache lines keeps a tile's rows in different sets.
    """
    return ((steps + 1) | 1) * STEP_WORDS


@dataclass(frozen=True)
class AmxLayer(LinearLayer):
    blocks: PackedBlocks

    def pass_block(self, top: Ssa, height: Ssa, begin: Ssa, end: Ssa) -> None:
        """Compute a range of a block's tiles. A panel goes to the share that has its first tile."""
        kernel = self.kernel
        blocks = self.blocks
        first_row = self.row_at(top)
        end_row = self.row_at(top + height)
        first, last = (each.ceildiv(height) for each in (begin, end))
        steps = in_steps(blocks.depth) // SIDE
        run = _RUN_PANELS if blocks.is_split else self.group_panels
        with (
            kernel.loop(first // self.group_panels, last.ceildiv(self.group_panels)) as group,
        ):
            group_end = last.min((group + 1) * self.group_panels)
            with (
                kernel.loop(first.max(group * self.group_panels), group_end, run) as left,
                kernel.loop(0, steps, blocks.steps) as start,
            ):
                stop = (start + blocks.steps).min(steps)
                with kernel.loop(first_row, end_row) as position:
                    self.copy_row(self.rows[position], group, start, stop, blocks.row(position - first_row))
                with (
                    kernel.loop(left, (left + run).min(group_end)) as panel,
                    kernel.loop(first_row, end_row, SIDE) as row,
                ):
                    sums = blocks.sums
                    if blocks.is_split:
                        sums += ((panel - left) * MOST_BLOCK_ROWS + row - first_row) * SIDE
                    self.add_tile(panel, start, stop, first_row, row, end_row, sums)

    def copy_row(self, row: Ssa, group: Ssa, start: Ssa, stop: Ssa, target: Memory) -> None:
        """Copy a row's features for these steps. Each tap's last vector ends in zeros, which the next overwrites."""
        kernel = self.kernel
        inputs = self.inputs
        lanes = self.tile.lanes
        first, padded = (each * self.blocks.per_step for each in (start, stop))
        end = padded.min(inputs.taps * inputs.run)
        with kernel.loop(first // inputs.run, end.ceildiv(inputs.run)) as tap:
            before = tap * inputs.run
            source = inputs.start(row, tap, group)
            last = (end - before).min(inputs.run)
            with kernel.loop((first - before).max(0), last, lanes) as at:
                mask = kernel.first_lanes(last - at) if inputs.run % lanes else None
                (target + (before + at - first)).set_vector((source + at).vector(mask))
        with kernel.loop(end, padded, lanes) as at:
            (target + (at - first)).set_vector(
                kernel.constant(0, vector(lanes, I32 if target.dtype == "int32" else F32))
            )

    def add_tile(self, panel: Ssa, start: Ssa, stop: Ssa, first_row: Ssa, top: Ssa, end_row: Ssa, sums: Memory) -> None:
        """Take a tile through a K block, and after the last one through the epilogue."""
        kernel = self.kernel
        height = (end_row - top).min(SIDE)
        _, left, is_whole = self.place_of(panel)
        is_last = (stop * SIDE).compare("ge", self.blocks.depth)
        with kernel.when(is_last):
            self.prefetch_epilogue(top, height, left)
        instructions.clear_sums(kernel)
        if self.blocks.is_split:
            with kernel.when(start.compare("gt", 0)):
                instructions.load_sums(kernel, sums, SIDE)
        self.multiply(panel, start, stop, top - first_row, height, (end_row - first_row).ceildiv(SIDE))
        instructions.store_sums(kernel, sums, SIDE)
        with kernel.when(is_last), self.sink.piece(top, top + height, left) as sink:
            replace(self, sink=sink).finish(sums, top, height, left, is_whole)

    def multiply(self, panel: Ssa, start: Ssa, stop: Ssa, top: Ssa, height: Ssa, tiles: Ssa) -> None:
        """Add one K block of a panel's products to the sums of a block of rows."""
        kernel = self.kernel
        blocks = self.blocks
        weights = self.weights
        step_size = SIDE * (STEP_WORDS if weights.bits else SIDE)
        own, following = (weights.memory + each * (weights.lines * SIDE) for each in (panel, (panel + 1) % self.panels))
        distance = kernel.index(step_size // _PREFETCHES).ceildiv(tiles)
        ahead = following + start * step_size + top // SIDE * (stop - start) * distance * _PREFETCHES
        # With few rows, the lower tile loads the upper one's again, which are in the L1 cache.
        lower = top + height.compare("gt", SIDE // 2).select(kernel.index(SIDE // 2), 0)

        def add_steps(right: Memory, first: Ssa, end: Ssa) -> None:
            with kernel.loop(first - start, end - start) as step:
                for each in range(_PREFETCHES):
                    (ahead + (step * _PREFETCHES + each) * distance).prefetch()
                rows = [blocks.row(each) + step * blocks.per_step for each in (top, lower)]
                lines = right + step * (STEP_WORDS * SIDE)
                instructions.add_step(kernel, rows[0], _row_words(blocks.steps), lines, SIDE, rows[1])

        if not blocks.weights:
            add_steps(own + start * step_size, start, stop)
            return
        piece = top.compare("eq", 0).select(kernel.index(_CONVERTED_STEPS), blocks.steps)
        with kernel.loop(start, stop, piece) as first:
            end = (first + piece).min(stop)
            # A lone tile reads each converted piece only once, so all pieces reuse the place of the first.
            right = blocks.weights + tiles.compare("eq", 1).select((start - first) * (STEP_WORDS * SIDE), 0)
            with kernel.when(top.compare("eq", 0)), kernel.loop(first, end) as step:
                depth = (kernel.index(blocks.depth) - step * SIDE).min(SIDE) if blocks.depth % SIDE else SIDE
                lines = FactorBlock(kernel, own + step * step_size, SIDE, 1, depth, SIDE)
                lines.as_right(right + (step - start) * (STEP_WORDS * SIDE), SIDE)
            add_steps(right, first, end)
