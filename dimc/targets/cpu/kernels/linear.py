"""The linear kernel: rows times a weight that is stored in panels, and then the elementwise epilogue.

A panel is the weight's full depth for as many columns as a tile is wide, so the inner loop reads it front to back. A
block of rows stays in cache while all panels pass it, a stretch at a time. Its tiles take turns to prefetch the next
stretch. Each sum is taken in order, so its bits depend neither on the other rows nor on the number of workers.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Block, Value
from dimc.targets.code import Ssa
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.shares import share_of
from dimc.targets.cpu.kernels.sinks import Largest, Stored, winners
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.host import Position, product
from dimc.targets.kernels.regions import apply_region
from dimc.targets.lowering import Lowering
from dimc.targets.rounding import as_factor, needs_rounding
from dimc.targets.summation import LONGEST_DEPTH
from dimc.targets.tensors import Tensor, TensorCode
from dimc.targets.work import Amount

_BLOCK_ROWS, _BLOCK_BYTES = 144, 2**18
_STRETCH = 384
# So few tiles wait for memory. They stay together, and take short stretches, since nothing prefetches the first.
_FEW_TILES, _SHORT_STRETCH = 4, 64
# In steps of a tile: the least work for a worker, and the least for a share that begins by waiting for memory.
_FEWEST_STEPS, _FINEST_COLD_STEPS = 1024, 16384


def lower(machine: Machine, low: Lowering, op: ops.Linear, value: Value) -> Tensor:
    host, (source, weight, *others) = low.code, value.operands
    row_dims = [dim for dim in low[source].dims if dim not in op.dims]
    column_dims = weight.type.without(op.weight_dims)
    depth, columns = (math.prod(dim.size for dim in dims) for dims in (op.dims, column_dims))
    row_count, tile = host.index(product(map(host.width, row_dims))), machine.linear_tile(columns)
    buffer = low.module.storage.panels_for(value)
    if buffer:
        panels = low.load(buffer)
    else:
        panels = _repack(host, as_factor(host, low[weight], op), op.weight_dims, column_dims, tile.width)
    rounding = op.operand_type if buffer and needs_rounding(buffer.dtype, op) else "float32"
    block_tiles = max(min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * depth)) // tile.rows, _FEW_TILES)

    kernel = Kernel(low, machine, "linear")
    panel_count, tiles = panels.dims[0].size, row_count.ceildiv(tile.rows)
    are_few = tiles.compare("le", _FEW_TILES)
    grain = are_few.select(tiles, 1)
    steps = host.index(_FEWEST_STEPS), are_few.select(host.index(_FINEST_COLD_STEPS), _FEWEST_STEPS)
    share = share_of(kernel, tiles // grain * panel_count, *(each.ceildiv(grain * depth) for each in steps))
    sink = (
        Largest.of(kernel, share.workgroups, row_count, block_tiles * tile.rows)
        if op.argmax
        else Stored(kernel.output([*row_dims, *column_dims]), columns)
    )
    _Layer(
        kernel,
        tile,
        depth,
        columns,
        inputs=kernel.input(host.arrange(as_factor(host, low[source], op), [*row_dims, *op.dims])),
        weights=dataclasses.replace(kernel.input(panels), rounded_to=rounding),
        epilogue=op.epilogue,
        operands=[Operand.of(kernel, low[other], row_dims, column_dims) for other in others],
        sink=sink,
        sums=kernel.stack(block_tiles * tile.rows * tile.width),
    ).run(share.start * kernel.size(grain), share.stop * kernel.size(grain), kernel.size(row_count), block_tiles)
    result = kernel.dispatch([share.workgroups], Amount(2, [*row_dims, *column_dims, *op.dims]))
    return winners(machine, low, result, row_dims) if op.argmax else result


@dataclass(frozen=True)
class _Layer:
    kernel: Kernel
    tile: Tile
    depth: int
    columns: int
    inputs: Memory
    weights: Memory
    epilogue: Block
    operands: Sequence[Operand]
    sink: Stored | Largest
    sums: Memory  # Of a block's rows, in one panel.

    @property
    def panels(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def is_deep(self) -> bool:
        """Then each stretch is summed on its own, so all rows must have the same stretches."""
        return self.depth > LONGEST_DEPTH

    def run(self, first: Ssa, last: Ssa, rows: Ssa, most_tiles: int) -> None:
        """Compute a range of tiles. They are numbered by block, then by panel, and then from the block's top."""
        kernel, tiles = self.kernel, rows.ceildiv(self.tile.rows)
        block_tiles = tiles.ceildiv(tiles.ceildiv(most_tiles))
        stretch = kernel.index(_STRETCH)
        if not self.is_deep:
            stretch = tiles.compare("le", _FEW_TILES).select(kernel.index(_SHORT_STRETCH), stretch)
        span = block_tiles * self.panels
        with kernel.loop(first // span, last.ceildiv(span)) as block:
            top = block * block_tiles
            height = (tiles - top).min(block_tiles)
            begin, end = (first - block * span).max(0), (last - block * span).min(height * self.panels)
            with (
                self.sink.block(top * self.tile.rows, ((top + height) * self.tile.rows).min(rows)) as sink,
                kernel.loop(begin // height, end.ceildiv(height)) as panel,
            ):
                first_row, end_row = (
                    ((top + (each - panel * height).max(0).min(height)) * self.tile.rows).min(rows)
                    for each in (begin, end)
                )
                dataclasses.replace(self, sink=sink).pass_panel(panel, first_row, end_row, stretch)

    def pass_panel(self, panel: Ssa, first_row: Ssa, end_row: Ssa, stretch: Ssa) -> None:
        kernel, tile, depth = self.kernel, self.tile, self.depth
        own, tiles = panel * (depth * tile.width), (end_row - first_row).ceildiv(tile.rows)
        # A tile on its own is better off without prefetching, and asks for what it has.
        has_company = tiles.compare("gt", 1)
        pace = has_company.select(kernel.index(tile.width).ceildiv(tiles), 0)
        with kernel.loop(0, depth, stretch) as start, kernel.loop(first_row, end_row, tile.rows) as top:
            stop, within = (start + stretch).min(depth), top - first_row
            following = (own + stop * tile.width) % (self.panels * depth * tile.width)
            ahead = has_company.select(following + within // tile.rows * pace * (stop - start), own)
            steps = _Steps(kernel, tile, self.weights + own, start, stop, self.weights + ahead, pace, self.is_deep)
            self.add_tile(steps, self.sums + within * tile.width, top, (end_row - top).min(tile.rows), panel)

    def add_tile(self, steps: "_Steps", sums: Memory, top: Ssa, height: Ssa, panel: Ssa) -> None:
        """Take a tile through a stretch, and after the last one through the epilogue."""
        kernel, tile, left = self.kernel, self.tile, panel * self.tile.width
        is_last, is_whole = steps.stop.compare("eq", self.depth), panel.compare("lt", self.columns // tile.width)
        with kernel.when(is_last), kernel.loop(top, top + height) as row:
            for place in (*self.sink.places(row), *(each.at(row) for each in self.operands if each.is_full)):
                (place + left).prefetch(tile.width)
        # The commonest tile goes through the epilogue straight from its registers, which halves its stores.
        is_direct = is_last & is_whole & height.compare("eq", tile.rows)
        # There is code for every second height. The others repeat their last row, so the loop needs no mask.
        for tallest in range(tile.rows, 0, -2):
            with kernel.when(height.compare("le", tallest) & height.compare("gt", tallest - 2)):
                rows = [self.inputs + top * self.depth + row * self.depth for row in (*range(tallest - 1), height - 1)]
                totals = steps.add(rows, sums, math.gcd(self.depth, _unrolling(tile, tallest)))
                if tallest == tile.rows and self.columns >= tile.width:
                    with kernel.when(is_direct):
                        for at, total in enumerate(totals):
                            self.write(total, top + at // tile.vectors, left + at % tile.vectors * tile.lanes)
                with kernel.when(~is_direct):
                    for at, total in enumerate(totals):
                        (sums + at * tile.lanes).set_vector(total)
        # A masked store is slow on some machines, so only a last panel that overhangs has one.
        if self.columns >= tile.width:
            with kernel.when(is_last & is_whole & ~is_direct):
                self.finish(sums, top, height, left, tile.width)
        if rest := self.columns % tile.width:
            with kernel.when(is_last & ~is_whole):
                self.finish(sums, top, height, left, rest)

    def finish(self, sums: Memory, top: Ssa, height: Ssa, left: Ssa, width: int) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, height) as within, kernel.loop(0, width, tile.lanes) as offset:
            mask = kernel.first_lanes(kernel.index(width) - offset) if width % tile.lanes else None
            self.write((sums + within * tile.width + offset).vector(), top + within, left + offset, mask)

    def write(self, total: Ssa, row: Ssa, column: Ssa, mask: Ssa | None = None) -> None:
        arguments = [total, *(operand.load(row, column, mask) for operand in self.operands)]
        result = apply_region(self.kernel, self.epilogue, arguments, FUNCTIONS)
        self.sink.write(result, row, column, mask)


def _unrolling(tile: Tile, rows: int) -> int:
    """Only a small tile needs it, to keep the loop's own instructions out of the way."""
    return 4 if rows == tile.rows and rows * tile.vectors <= 12 else 1


@dataclass(frozen=True)
class _Steps:
    """A stretch of a panel. With each step, the prefetching moves on from `ahead` by `pace`."""

    kernel: Kernel
    tile: Tile
    panel: Memory
    start: Ssa
    stop: Ssa
    ahead: Memory
    pace: Ssa
    is_summed_alone: bool

    def add(self, rows: Sequence[Memory], sums: Memory, unroll: int) -> list[Ssa]:
        """`rows @ panel`, plus the `sums` of any earlier stretches."""
        tile = self.tile

        def steps(first: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            (self.ahead + (first - self.start) * self.pace).prefetch(unroll * tile.width // 2)
            for step in range(unroll):
                line = self.panel + first * tile.width + step * tile.width
                totals = outer_product(tile, [row + first + step for row in rows], line, totals)
            return totals

        places = [sums + offset for offset in range(0, len(rows) * tile.width, tile.lanes)]

        def so_far() -> list[Ssa]:
            return [self.start.compare("gt", 0).select(place.vector(), 0) for place in places]

        if not self.is_summed_alone:
            return self.kernel.fold(self.start, self.stop, unroll, so_far(), steps)
        own = self.kernel.fold(self.start, self.stop, unroll, [self.kernel.splat(0)] * len(places), steps)
        return [*map(Ssa.__add__, so_far(), own)]


def outer_product(tile: Tile, scalars: Sequence[Memory], line: Memory, totals: Sequence[Ssa]) -> list[Ssa]:
    """One step of a tile: add each row's scalar times the vectors of `line` to that row's totals."""
    vectors = [(line + offset).vector() for offset in range(0, tile.width, tile.lanes)]
    pending, updated = iter(totals), []
    for scalar in scalars:
        factor = scalar.scalar().spread(vectors[0].type)
        updated += [factor.fma(each, next(pending)) for each in vectors]
    return updated


def _repack(
    code: TensorCode, weight: Tensor, depth_dims: Sequence[Dim], column_dims: Sequence[Dim], width: int
) -> Tensor:
    """Panels made at run time, of a weight that is computed, trained, or stored for another layer."""
    depth, columns = (Dim(math.prod(dim.size for dim in dims)) for dims in (depth_dims, column_dims))
    matrix = code.stablehlo("reshape", [code.arrange(weight, [*depth_dims, *column_dims])], [depth, columns], "float32")
    panel, within = Dim(-(-columns.size // width)), Dim(width)

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        return code.element(
            matrix, [position(depth), (position(panel) * width + position(within)).min(columns.size - 1)]
        )

    return code.generate([panel, depth, within], "float32", [], element)
