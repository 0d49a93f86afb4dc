"""The matmul kernel.

`left` is [entry, row, depth], `right` is [entry, depth, column], and the result is [entry, row, column]. A workgroup
has one tile of the result, and each thread keeps a part of it in registers:

    for each K block:
        copy the block of both factors to shared memory, in quads of four rows or columns
        for each step of the block: add the outer product of the thread's quads to its sums
    apply the epilogue, and store

A thread's rows and columns lie apart, so that neighbouring threads touch neighbouring memory.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import reduce

from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.sort_keys import ordered_bits
from dimc.targets.common.emit.summation import blocked_sum, depth_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.gpu.launching import FULL_GRID, fitted, launch_matmul, repays_several_tiles
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.tiled.argmax import Candidate, better
from dimc.targets.gpu.tiled.workgroup import QUAD, SharedQuads, Workgroup, lanes_of
from dimc.targets.iree.lowering.functions import Lowering

_K_BLOCK = 16
ARGMAX_RUN = 4  # The columns of a thread, which for an argmax are neighbours.


@dataclass(frozen=True)
class _ThreadTile:
    """A workgroup's tile of `down` by `across` threads. Each has `row_quads` times four rows, and four columns."""

    down: int
    across: int
    row_quads: int = 1
    fewest_blocks: int = FULL_GRID

    @property
    def rows(self) -> int:
        return 4 * self.row_quads * self.down

    @property
    def columns(self) -> int:
        return 4 * self.across


def launch(low: Lowering, problem: MatmulProblem) -> SsaTensor:
    if repays_several_tiles(problem):
        tiles = [_ThreadTile(8, 16, row_quads=2, fewest_blocks=3 * FULL_GRID), _ThreadTile(8, 16), _ThreadTile(4, 8)]
    else:
        across = fitted(problem.columns, 64, least=4) // 4
        tiles = [_ThreadTile(min(fitted(problem.rows, 128, least=4) // 4, 128 // across), across)]
    return launch_matmul(low, problem, tiles, _launch_tile)


def _launch_tile(low: Lowering, problem: MatmulProblem, tile: _ThreadTile, workgroups: Size) -> SsaTensor:
    """Emit and dispatch the kernel for one size of tile."""
    kernel = Workgroup(low, "matmul", tile.down * tile.across)
    sizes = [*map(kernel.size, (problem.rows, problem.columns, problem.depth))]
    down = sizes[0].ceildiv(tile.rows)
    across = sizes[1].ceildiv(tile.columns)
    entry = kernel.number // across // down
    top = kernel.number // across % down * tile.rows
    left = kernel.number % across * tile.columns
    rows, columns, depth = (
        kernel.load_count(lengths, size, entry) for lengths, size in zip(problem.lengths, sizes, strict=True)
    )
    with kernel.when(top.compare("lt", rows) & left.compare("lt", columns)):
        start = None
        if segments := problem.segments:
            entry, start = (kernel.load(each, entry).to_index() for each in (segments.experts, segments.starts))
        block = _OutputBlock(kernel, problem, tile, entry, top, left, rows, columns, depth, start)
        block.write(block.sums())
    return kernel.dispatch(workgroups, problem.out)


@dataclass(frozen=True)
class _OutputBlock:
    """A workgroup's part of the result. `rows`, `columns` and `depth` are those of its whole entry."""

    kernel: Workgroup
    problem: MatmulProblem
    tile: _ThreadTile
    entry: Ssa
    top: Ssa
    left: Ssa
    rows: Ssa
    columns: Ssa
    depth: Ssa
    start: Ssa | None  # Where its piece of a segment starts.

    def row(self, number: Ssa) -> Ssa:
        """Return the operands' row that has this place in the entry."""
        segments = self.problem.segments
        return self.kernel.load(segments.order, self.start + number).to_index() if segments and self.start else number

    @property
    def k_block(self) -> int:
        return fitted(self.problem.depth, _K_BLOCK)

    def column(self, number: Ssa) -> Ssa:
        """Return the operands' column that has this place in the tile."""
        across = self.tile.across
        return self.left + (number % across * ARGMAX_RUN + number // across if self.problem.has_argmax else number)

    def sums(self) -> list[Ssa]:
        """A quad of columns for each of the thread's rows."""
        kernel = self.kernel
        problem = self.problem
        tile = self.tile
        # A spare quad in each line keeps the threads that stage a column from meeting in one bank.
        left_pitch = tile.rows // 4 + 1
        right_pitch = tile.across + 1
        lefts = kernel.shared_quads(self.k_block * left_pitch)
        rights = kernel.shared_quads(self.k_block * right_pitch)
        unrolled = min(self.k_block, 4)

        def left_factor(row: Ssa, k: Ssa) -> Ssa:
            row = self.row((self.top + row).min(self.rows - 1))
            return kernel.load_factor(problem.left, problem.op, self.entry, row, k)

        def right_factor(column: Ssa, k: Ssa) -> Ssa:
            column = self.column(column).min(self.columns - 1)
            factor = kernel.load_factor(problem.right, problem.op, self.entry, k, column)
            if not problem.by_group:
                return factor
            scale, zero_point = (kernel.load(each, self.entry, k, column) for each in problem.by_group)
            return rounded((factor - zero_point) * scale, problem.op.operand_type)

        def outer_products(first: Ssa, sums: Sequence[Ssa]) -> Sequence[Ssa]:
            for k in (first + step for step in range(unrolled)):
                right = rights.load(k * right_pitch + kernel.thread % tile.across)
                own = k * left_pitch + kernel.thread // tile.across
                factors = [
                    each for quad in range(tile.row_quads) for each in lanes_of(lefts.load(own + quad * tile.down))
                ]
                sums = [right.fma(factor, total) for factor, total in zip(factors, sums, strict=True)]
            return sums

        def one_block(start: Ssa, sums: Sequence[Ssa]) -> Sequence[Ssa]:
            self.stage(lefts, tile.rows // 4, start, left_factor, problem.left.is_contiguous(2))
            self.stage(rights, tile.across, start, right_factor, problem.right.is_contiguous(1))
            kernel.barrier()
            sums = kernel.fori_loop(0, self.k_block, unrolled, sums, outer_products)
            kernel.barrier()
            return sums

        zeros = [kernel.constant(0, QUAD)] * (4 * tile.row_quads)
        return blocked_sum(kernel, 0, self.depth, self.k_block, zeros, one_block, depth_blocks(problem.most_terms))

    def stage(
        self, shared: SharedQuads, quads: int, start: Ssa, factor: Callable[[Ssa, Ssa], Ssa], is_k_fastest: bool
    ) -> None:
        """Copy a K block of `factor(row or column, k)`. Each k gets a line of quads, whose lanes lie `quads` apart."""
        is_whole = self.problem.has_whole_blocks(self.k_block)
        with self.kernel.shared_out(quads * self.k_block) as item:
            line = item % self.k_block if is_k_fastest else item // quads
            quad = item // self.k_block if is_k_fastest else item % quads
            k = start + line
            lanes = [factor(quad + lane * quads, k if is_whole else k.min(self.depth - 1)) for lane in range(4)]
            if not is_whole:
                lanes = [k.compare("lt", self.depth).select(each, 0) for each in lanes]
            shared.store(line * (quads + 1) + quad, lanes)

    def write(self, sums: Sequence[Ssa]) -> None:
        """Apply the epilogue, and store the thread's results.

        The sums rotate through a loop, so that the epilogue's code stands once and not for each row.
        """
        kernel = self.kernel
        problem = self.problem
        tile = self.tile

        def one_row(number: Ssa, pending: Sequence[Ssa]) -> Sequence[Ssa]:
            row = self.top + kernel.thread // tile.across + number // 4 * tile.down + number % 4 * (tile.rows // 4)
            totals = lanes_of(pending[0])
            columns = [self.column(kernel.thread % tile.across + lane * tile.across) for lane in range(len(totals))]
            if problem.has_argmax:
                self.write_best(totals, row, columns)
                return [*pending[1:], pending[0]]
            for total, column in zip(totals, columns, strict=True):
                with self.when_inside(row, column):
                    place = self.row(row), column
                    kernel.store(problem.out, self.finished(total, *place), self.entry, *place)
            return [*pending[1:], pending[0]]

        kernel.fori_loop(0, len(sums), 1, sums, one_row)

    def when_inside(self, row: Ssa, column: Ssa) -> AbstractContextManager[None]:
        return self.kernel.when(row.compare("lt", self.rows) & column.compare("lt", self.columns))

    def finished(self, total: Ssa, row: Ssa, column: Ssa) -> Ssa:
        if not (epilogue := self.problem.epilogue):
            return total
        captured = [self.kernel.load(each, self.entry, row, column) for each in self.problem.captured]
        return apply_region(self.kernel, epilogue, [total, *captured], {})

    def write_best(self, totals: Sequence[Ssa], row: Ssa, columns: Sequence[Ssa]) -> None:
        """Write the best of these columns. Beyond the last column, the sums repeat that one's."""
        with self.when_inside(row, columns[0]):
            candidates: list[Candidate] = [
                (ordered_bits(self.finished(total, row, column), descending=True), column.to_int32())
                for total, column in zip(totals, (each.min(self.columns - 1) for each in columns), strict=True)
            ]
            for part, word in enumerate(reduce(better, candidates)):
                self.kernel.store(self.problem.out, word, row, columns[0] // ARGMAX_RUN, part)
