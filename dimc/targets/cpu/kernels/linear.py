"""The linear kernel: rows times a weight that is stored in panels, and then the elementwise epilogue.

A panel is the weight's full depth for as many columns as a tile is wide (a packed B panel), so the inner loop reads it
front to back. A block of rows stays in cache while all panels pass it, a K block at a time. Its tiles take turns to
prefetch the next K block. Each sum is taken in order, so its bits depend neither on the other rows nor on the number of
workers.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.sinks import ArgmaxSink, StoreSink, winners
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.host import Position, product
from dimc.targets.emit.rounding import as_factor, needs_rounding
from dimc.targets.emit.summation import LONGEST_DEPTH
from dimc.targets.emit.tensors import SsaTensor, TensorCode
from dimc.targets.kernels.memo import memoized
from dimc.targets.kernels.regions import apply_region
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount

_BLOCK_ROWS = 144
_BLOCK_BYTES = 2**18
_K_BLOCK = 384
# So few tiles wait for memory. They stay together, and take short K blocks, since nothing prefetches the first.
_FEW_TILES = 4
_SHORT_K_BLOCK = 64
# In steps of a tile: the least work for a worker, and the least for a share that begins by waiting for memory.
_FEWEST_STEPS = 1024
_FINEST_COLD_STEPS = 16384


def lower(machine: Machine, low: Lowering, op: ops.FusedLinear, value: Value) -> SsaTensor:
    host = low.code
    (source, weight, *others) = value.operands
    row_dims = [dim for dim in low[source].dims if dim not in op.dims]
    column_dims = weight.type.without(op.weight_dims)
    depth = math.prod(dim.size for dim in op.dims)
    columns = math.prod(dim.size for dim in column_dims)
    row_count = host.index(product(map(host.width, row_dims)))
    tile = machine.linear_tile(columns)
    buffer = low.module.storage.panels_for(value)
    if buffer:
        panels = low.load(buffer)
    else:
        panels = _repack(host, as_factor(host, low[weight], op), op.weight_dims, column_dims, tile.width)
    rounding = op.operand_type if buffer and needs_rounding(buffer.dtype, op) else "float32"
    block_tiles = max(min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * depth)) // tile.rows, _FEW_TILES)

    kernel = Kernel(low, machine, "linear")
    panel_count = panels.dims[0].size
    tiles = row_count.ceildiv(tile.rows)
    are_few = tiles.compare("le", _FEW_TILES)
    grain = are_few.select(tiles, 1)
    steps = host.index(_FEWEST_STEPS), are_few.select(host.index(_FINEST_COLD_STEPS), _FEWEST_STEPS)
    share = share_of(kernel, tiles // grain * panel_count, *(each.ceildiv(grain * depth) for each in steps))
    sink = (
        ArgmaxSink.of(kernel, share.workgroups, row_count, block_tiles * tile.rows)
        if op.argmax
        else StoreSink(kernel.output([*row_dims, *column_dims]), columns)
    )
    _LinearKernel(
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
class _LinearKernel:
    kernel: Kernel
    tile: RegisterTile
    depth: int
    columns: int
    inputs: Memory
    weights: Memory
    epilogue: Block
    operands: Sequence[Operand]
    sink: StoreSink | ArgmaxSink
    sums: Memory  # Of a block's rows, in one panel.

    @property
    def panels(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def is_deep(self) -> bool:
        """Then each K block is summed on its own, so all rows must have the same K blocks."""
        return self.depth > LONGEST_DEPTH

    @memoized
    def run(self, first: Ssa, last: Ssa, rows: Ssa, most_tiles: int) -> None:
        """Compute a range of tiles. They are numbered by block, then by panel, and then from the block's top."""
        kernel = self.kernel
        tiles = rows.ceildiv(self.tile.rows)
        block_tiles = tiles.ceildiv(tiles.ceildiv(most_tiles))
        k_block = kernel.index(_K_BLOCK)
        if not self.is_deep:
            k_block = tiles.compare("le", _FEW_TILES).select(kernel.index(_SHORT_K_BLOCK), k_block)
        span = block_tiles * self.panels
        with kernel.loop(first // span, last.ceildiv(span)) as block:
            top = block * block_tiles
            height = (tiles - top).min(block_tiles)
            begin = (first - block * span).max(0)
            end = (last - block * span).min(height * self.panels)
            with (
                self.sink.block(top * self.tile.rows, ((top + height) * self.tile.rows).min(rows)) as sink,
                kernel.loop(begin // height, end.ceildiv(height)) as panel,
            ):
                first_row, end_row = (
                    ((top + (each - panel * height).max(0).min(height)) * self.tile.rows).min(rows)
                    for each in (begin, end)
                )
                dataclasses.replace(self, sink=sink).pass_panel(panel, first_row, end_row, k_block)

    def pass_panel(self, panel: Ssa, first_row: Ssa, end_row: Ssa, k_block: Ssa) -> None:
        kernel = self.kernel
        tile = self.tile
        depth = self.depth
        own = panel * (depth * tile.width)
        tiles = (end_row - first_row).ceildiv(tile.rows)
        # A tile on its own is better off without prefetching, and asks for what it has.
        has_company = tiles.compare("gt", 1)
        prefetch_stride = has_company.select(kernel.index(tile.width).ceildiv(tiles), 0)
        with kernel.loop(0, depth, k_block) as start, kernel.loop(first_row, end_row, tile.rows) as top:
            stop = (start + k_block).min(depth)
            within = top - first_row
            following = (own + stop * tile.width) % (self.panels * depth * tile.width)
            ahead = has_company.select(following + within // tile.rows * prefetch_stride * (stop - start), own)
            steps = _KBlock(
                kernel, tile, self.weights + own, start, stop, self.weights + ahead, prefetch_stride, self.is_deep
            )
            self.add_tile(steps, self.sums + within * tile.width, top, (end_row - top).min(tile.rows), panel)

    def add_tile(self, steps: "_KBlock", sums: Memory, top: Ssa, height: Ssa, panel: Ssa) -> None:
        """Take a tile through a K block, and after the last one through the epilogue."""
        kernel = self.kernel
        tile = self.tile
        left = panel * self.tile.width
        is_last = steps.stop.compare("eq", self.depth)
        is_whole = panel.compare("lt", self.columns // tile.width)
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
        # A masked store is slow on some machines, so only a last panel that is partly padding has one.
        if self.columns >= tile.width:
            with kernel.when(is_last & is_whole & ~is_direct):
                self.finish(sums, top, height, left, tile.width)
        if rest := self.columns % tile.width:
            with kernel.when(is_last & ~is_whole):
                self.finish(sums, top, height, left, rest)

    def finish(self, sums: Memory, top: Ssa, height: Ssa, left: Ssa, width: int) -> None:
        kernel = self.kernel
        tile = self.tile
        with kernel.loop(0, height) as within, kernel.loop(0, width, tile.lanes) as offset:
            mask = kernel.first_lanes(kernel.index(width) - offset) if width % tile.lanes else None
            self.write((sums + within * tile.width + offset).vector(), top + within, left + offset, mask)

    def write(self, total: Ssa, row: Ssa, column: Ssa, mask: Ssa | None = None) -> None:
        arguments = [total, *(operand.load(row, column, mask) for operand in self.operands)]
        result = apply_region(self.kernel, self.epilogue, arguments, FUNCTIONS)
        self.sink.write(result, row, column, mask)


def _unrolling(tile: RegisterTile, rows: int) -> int:
    """Only a small tile needs it, to keep the loop's own instructions out of the way."""
    return 4 if rows == tile.rows and rows * tile.vectors <= 12 else 1


@dataclass(frozen=True)
class _KBlock:
    """A K block of a panel. With each step, the prefetching moves on from `ahead` by `prefetch_stride`."""

    kernel: Kernel
    tile: RegisterTile
    panel: Memory
    start: Ssa
    stop: Ssa
    ahead: Memory
    prefetch_stride: Ssa
    is_summed_alone: bool

    def add(self, rows: Sequence[Memory], sums: Memory, unroll: int) -> list[Ssa]:
        """`rows @ panel`, plus the `sums` of any earlier K blocks."""
        tile = self.tile

        def steps(first: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            (self.ahead + (first - self.start) * self.prefetch_stride).prefetch(unroll * tile.width // 2)
            for step in range(unroll):
                line = self.panel + first * tile.width + step * tile.width
                totals = outer_product(tile, [row + first + step for row in rows], line, totals)
            return totals

        places = [sums + offset for offset in range(0, len(rows) * tile.width, tile.lanes)]

        def so_far() -> list[Ssa]:
            return [self.start.compare("gt", 0).select(place.vector(), 0) for place in places]

        if not self.is_summed_alone:
            return self.kernel.fori_loop(self.start, self.stop, unroll, so_far(), steps)
        own = self.kernel.fori_loop(self.start, self.stop, unroll, [self.kernel.splat(0)] * len(places), steps)
        return [*map(Ssa.__add__, so_far(), own)]


def outer_product(tile: RegisterTile, scalars: Sequence[Memory], line: Memory, totals: Sequence[Ssa]) -> list[Ssa]:
    """One step of a tile: add each row's scalar times the vectors of `line` to that row's totals."""
    vectors = [(line + offset).vector() for offset in range(0, tile.width, tile.lanes)]
    pending = iter(totals)
    updated = []
    for scalar in scalars:
        factor = scalar.scalar().spread(vectors[0].type)
        updated += [factor.fma(each, next(pending)) for each in vectors]
    return updated


def _repack(
    code: TensorCode, weight: SsaTensor, depth_dims: Sequence[DimExpr], column_dims: Sequence[DimExpr], width: int
) -> SsaTensor:
    """Panels made at run time, of a weight that is computed, trained, or stored for another layer."""
    depth = DimExpr(math.prod(dim.size for dim in depth_dims))
    columns = DimExpr(math.prod(dim.size for dim in column_dims))
    matrix = code.stablehlo("reshape", [code.arrange(weight, [*depth_dims, *column_dims])], [depth, columns], "float32")
    panel = DimExpr(-(-columns.size // width))
    within = DimExpr(width)

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        return code.element(
            matrix, [position(depth), (position(panel) * width + position(within)).min(columns.size - 1)]
        )

    return code.generate([panel, depth, within], "float32", [], element)
