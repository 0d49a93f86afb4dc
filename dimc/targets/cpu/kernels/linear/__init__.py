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
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.linear.sinks import ArgmaxSink, StoreSink, winners
from dimc.targets.cpu.kernels.scheduling import WorkShare, share_of
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.emit.code import Size, Ssa
from dimc.targets.emit.host import Position, product
from dimc.targets.emit.rounding import as_factor, needs_rounding
from dimc.targets.emit.summation import LONGEST_DEPTH
from dimc.targets.emit.tensors import SsaTensor, TensorCode
from dimc.targets.kernels.gathered import Windows
from dimc.targets.kernels.memo import memoized
from dimc.targets.kernels.regions import apply_region
from dimc.targets.kernels.reuse import spent_operand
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
    (source, weight, *_) = value.operands
    windows = Windows.of(low, source, op)
    row_dims = windows.rows if windows else [dim for dim in low[source].dims if dim not in op.dims]
    column_dims = weight.type.without(op.weight_dims)
    depth = math.prod(dim.size for dim in op.weight_dims)
    columns = math.prod(dim.size for dim in column_dims)
    row_count = host.index(product(map(host.width, row_dims)))
    tile = machine.linear_tile(columns // op.groups)
    buffer = low.module.storage.panels_for(value)
    panels = (
        low.load(buffer) if buffer else _repack(host, op, as_factor(host, low[weight], op), column_dims, tile.width)
    )
    rounding = op.operand_type if buffer and needs_rounding(buffer.dtype, op) else "float32"
    block_tiles = max(min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * depth)) // tile.rows, _FEW_TILES)

    kernel = Kernel(low, machine, "linear")
    rows = RowList.of(kernel, row_dims, low[value.operands[-1]] if op.has_open_rows else None)
    share = _share_of_tiles(kernel, tile, panels, row_count, rows.count)
    captured = op.captured(value.operands)
    dims = [*row_dims, *column_dims]
    sink: StoreSink | ArgmaxSink
    if op.argmax:
        sink = ArgmaxSink.of(kernel, share.workgroups, row_count, rows, block_tiles * tile.rows)
    else:
        spent = spent_operand(low, value, captured, [source, weight], dims)
        sink = StoreSink(kernel.overwriting(spent) if spent else kernel.output(dims), rows, columns)
    linear = _LinearKernel(
        kernel,
        tile,
        rows,
        op.groups,
        columns // op.groups,
        LeftFactor.of_windows(kernel, op, windows) if windows else LeftFactor.of_rows(kernel, op, source, row_dims),
        weights=dataclasses.replace(kernel.input(panels), rounded_to=rounding),
        epilogue=op.epilogue,
        operands=[Operand.of(kernel, low[other], row_dims, column_dims) for other in captured],
        sink=sink,
        sums=kernel.stack(block_tiles * tile.rows * tile.width),
    )
    with kernel.when(share.start.compare("lt", share.stop)):
        linear.run(share.start, share.stop, block_tiles)
    result = kernel.dispatch([share.workgroups], Amount(2 * depth, dims))
    return winners(machine, low, result, row_dims) if op.argmax else result


def _share_of_tiles(kernel: Kernel, tile: RegisterTile, panels: SsaTensor, most_rows: Ssa, rows: Ssa) -> WorkShare:
    """The host plans the shares for `most_rows`, and the kernel cuts them to the `rows` that it finds."""
    host = kernel.low.code
    panel_count, depth, _ = (dim.size for dim in panels.dims)

    def grain_and_units(count: Ssa) -> tuple[Ssa, Ssa]:
        tiles = count.ceildiv(tile.rows)
        grain = tiles.compare("le", _FEW_TILES).select(tiles, 1)
        return grain, tiles // grain * panel_count

    grain, most_units = grain_and_units(most_rows)
    are_few = most_rows.compare("le", _FEW_TILES * tile.rows)
    steps = host.index(_FEWEST_STEPS), are_few.select(host.index(_FINEST_COLD_STEPS), _FEWEST_STEPS)
    fewest, finest = (each.ceildiv(grain * depth) for each in steps)
    grain, units = grain_and_units(rows)
    share = share_of(kernel, most_units, fewest, finest, units)
    return WorkShare(share.start * grain, share.stop * grain, share.workgroups)


@dataclass(frozen=True)
class _LinearKernel:
    kernel: Kernel
    tile: RegisterTile
    rows: RowList
    groups: int
    columns: int  # Of a group. Each group has panels of its own.
    inputs: LeftFactor
    weights: Memory
    epilogue: Block
    operands: Sequence[Operand]
    sink: StoreSink | ArgmaxSink
    sums: Memory  # Of a block's rows, in one panel.

    @property
    def depth(self) -> int:
        return self.inputs.taps * self.inputs.run

    @property
    def group_panels(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def panels(self) -> int:
        return self.groups * self.group_panels

    @property
    def is_deep(self) -> bool:
        """Then each K block is summed on its own, so all rows must have the same K blocks."""
        return self.depth > LONGEST_DEPTH

    def in_whole_taps(self, steps: int) -> int:
        run = self.inputs.run
        return steps if self.inputs.taps == 1 else max(steps // run, 1) * run

    @memoized
    def run(self, first: Ssa, last: Ssa, most_tiles: int) -> None:
        """Compute a range of tiles. They are numbered by block, then by panel, and then from the block's top."""
        kernel = self.kernel
        rows = self.rows.count
        tiles = rows.ceildiv(self.tile.rows)
        block_tiles = tiles.ceildiv(tiles.ceildiv(most_tiles))
        k_block = kernel.index(self.in_whole_taps(_K_BLOCK))
        if not self.is_deep:
            k_block = tiles.compare("le", _FEW_TILES).select(kernel.index(self.in_whole_taps(_SHORT_K_BLOCK)), k_block)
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
        group = panel // self.group_panels if self.groups > 1 else 0
        own_panel = panel - group * self.group_panels
        left = own_panel * tile.width + group * self.columns
        is_last = steps.stop.compare("eq", self.depth)
        is_whole = own_panel.compare("lt", self.columns // tile.width)
        with kernel.when(is_last), kernel.loop(top, top + height) as position:
            read = [each.at(self.rows[position]) for each in self.operands if each.is_full]
            for place in (*self.sink.places(position), *read):
                (place + left).prefetch(tile.width)
        # The commonest tile goes through the epilogue straight from its registers, which halves its stores.
        is_direct = is_last & is_whole & height.compare("eq", tile.rows)
        # There is code for every second height. The others repeat their last row, so the loop needs no mask.
        for tallest in range(tile.rows, 0, -2):
            with kernel.when(height.compare("le", tallest) & height.compare("gt", tallest - 2)):
                rows = [self.rows[top + within] for within in (*range(tallest - 1), height - 1)]
                totals = steps.add(self.inputs, rows, group, sums, math.gcd(self.inputs.run, _unrolling(tile, tallest)))
                if tallest == tile.rows and self.columns >= tile.width:
                    with kernel.when(is_direct):
                        self.write_tile(totals, top, left)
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
            place = top + within, left + offset, mask
            self.sink.write(self.result((sums + within * tile.width + offset).vector(), *place), *place)

    def write_tile(self, totals: Sequence[Ssa], top: Ssa, left: Ssa) -> None:
        """All loads come first. One that follows a store to a row some pages away would wait for that store."""
        tile = self.tile
        places = [(top + row, left + at, None) for row in range(tile.rows) for at in range(0, tile.width, tile.lanes)]
        results = [self.result(total, *place) for total, place in zip(totals, places, strict=True)]
        for result, place in zip(results, places, strict=True):
            self.sink.write(result, *place)

    def result(self, total: Ssa, position: Ssa, column: Ssa, mask: Ssa | None) -> Ssa:
        arguments = [total, *(operand.load(self.rows[position], column, mask) for operand in self.operands)]
        return apply_region(self.kernel, self.epilogue, arguments, FUNCTIONS)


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

    def add(self, inputs: LeftFactor, rows: Sequence[Ssa], group: Size, sums: Memory, unroll: int) -> list[Ssa]:
        """`rows @ panel`, plus the `sums` of any earlier K blocks."""
        kernel = self.kernel
        tile = self.tile

        def add_run(tap: Size, begin: Size, end: Size, initial: Sequence[Ssa]) -> list[Ssa]:
            starts = [inputs.start(row, tap, group) for row in rows]

            def steps(feature: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
                first = feature + tap * inputs.run
                (self.ahead + (first - self.start) * self.prefetch_stride).prefetch(unroll * tile.width // 2)
                for step in range(unroll):
                    line = self.panel + first * tile.width + step * tile.width
                    totals = outer_product(tile, [start + feature + step for start in starts], line, totals)
                return totals

            return kernel.fori_loop(begin, end, unroll, initial, steps)

        def added_to(initial: Sequence[Ssa]) -> list[Ssa]:
            if inputs.taps == 1:
                return add_run(0, self.start, self.stop, initial)
            taps = self.start // inputs.run, self.stop // inputs.run
            return kernel.fori_loop(*taps, 1, initial, lambda tap, totals: add_run(tap, 0, inputs.run, totals))

        places = [sums + offset for offset in range(0, len(rows) * tile.width, tile.lanes)]

        def so_far() -> list[Ssa]:
            return [self.start.compare("gt", 0).select(place.vector(), 0) for place in places]

        if not self.is_summed_alone:
            return added_to(so_far())
        own = added_to([kernel.splat(0)] * len(places))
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
    code: TensorCode, op: ops.FusedLinear, weight: SsaTensor, column_dims: Sequence[DimExpr], width: int
) -> SsaTensor:
    """Panels made at run time: of a weight that is computed, trained or stored for another layer, or of odd groups."""
    depth = DimExpr(math.prod(dim.size for dim in op.weight_dims))
    columns = DimExpr(math.prod(dim.size for dim in column_dims))
    ordered = code.arrange(weight, [*op.weight_dims, *column_dims])
    matrix = code.stablehlo("reshape", [ordered], [depth, columns], "float32")
    group_columns = columns.size // op.groups
    group_panels = -(-group_columns // width)
    panel = DimExpr(op.groups * group_panels)
    within = DimExpr(width)

    def element(position: Position, _: Sequence[Ssa]) -> Ssa:
        own = (position(panel) % group_panels * width + position(within)).min(group_columns - 1)
        return code.element(matrix, [position(depth), position(panel) // group_panels * group_columns + own])

    return code.generate([panel, depth, within], "float32", [], element)
