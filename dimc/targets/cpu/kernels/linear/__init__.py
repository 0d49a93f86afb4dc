"""The linear kernel: rows times a weight that is stored in panels, and then the elementwise epilogue.

A panel is the weight's full depth for as many columns as a tile is wide (a packed B panel), so the inner loop reads it
front to back. A block of rows stays in cache while all panels pass it, a K block at a time. Its tiles take turns to
prefetch the next K block. Each sum is taken in order, so its bits depend neither on the other rows nor on the number of
workers.

With experts, each one's segment of the rows is such a layer, and the workers share out the tiles of all of them.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.targets.common.emit.code import Code, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import LONGEST_DEPTH
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.k_blocks import FloatSums, IntegerSums, KBlock
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.narrow_inputs import InputFormat
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.linear.right_factor import RightFactor, tile_of
from dimc.targets.cpu.kernels.linear.segments import SegmentList
from dimc.targets.cpu.kernels.linear.sinks import ArgmaxSink, Sink, storing
from dimc.targets.cpu.kernels.scheduling import WorkShare, share_of
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.kernels.gathered import Windows, layer_rows
from dimc.targets.iree.kernels.memo import memoized
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_BLOCK_ROWS = 144
_BLOCK_BYTES = 2**18
_K_BLOCK = 384  # In lines of a panel.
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
    row_dims = windows.rows if windows else layer_rows(low, op, value)
    column_dims = op.columns(weight.type)
    depth = math.prod(dim.size for dim in op.weight_dims)
    columns = math.prod(dim.size for dim in column_dims)
    row_count = host.index(product(map(host.width, row_dims)))
    tile = tile_of(machine, op, columns // op.groups)

    kernel = Kernel(low, machine, "linear")
    format = InputFormat.of(machine, low, value)
    weights = RightFactor.of(kernel, op, value, tile.width)
    if windows:
        inputs = LeftFactor.of_windows(kernel, op, windows, format)
    else:
        inputs = LeftFactor.of_rows(kernel, op, source, row_dims, format)
    row_words = depth // format.group * format.words if format else depth
    block_rows = max(min(_BLOCK_ROWS, _BLOCK_BYTES // (4 * row_words)) // tile.rows, _FEW_TILES) * tile.rows
    rows = RowList.of(kernel, row_dims, low[value.operands[-1]] if op.has_open_rows else None)
    sink: Sink | None = None
    if not op.argmax:
        sink, block_rows = storing(kernel, value, rows, row_dims, column_dims, tile, block_rows)
    span = sink.span // tile.width if sink else 1
    spans = op.groups * -(-columns // (op.groups * span * tile.width))
    segments = SegmentList.of(kernel, op, row_dims, low[value.operands[-1]]) if op.experts else None
    if segments:
        share = _share_of_segments(segments, tile, spans, span * weights.lines, row_count)
    else:
        share = _share_of_tiles(kernel, tile, spans, span * weights.lines, row_count, rows.count)
    captured = [low[other] for other in op.captured(value.operands)]
    are_tables = [not set(op.experts).isdisjoint(each.dims) for each in captured]
    linear = _LinearKernel(
        kernel,
        tile,
        rows,
        op.groups,
        columns // op.groups,
        span,
        weights.memory,
        _summation(machine, inputs, weights, format),
        epilogue=op.epilogue,
        operands=[
            Operand.of(kernel, each, op.experts if is_table else row_dims, column_dims)
            for each, is_table in zip(captured, are_tables, strict=True)
        ],
        sink=sink or ArgmaxSink.of(kernel, share.workgroups, row_count, rows, block_rows),
        sums=kernel.stack(block_rows * tile.width),
    )

    def run(part: _LinearKernel, first: Ssa, last: Ssa) -> None:
        with kernel.when(first.compare("lt", last)):
            part.run(first, last, block_rows // tile.rows)

    def run_segment(expert: Ssa, own: RowList, before: Ssa) -> Ssa:
        units = own.count.ceildiv(tile.rows) * spans
        first, last = ((each - before).max(0).min(units) for each in (share.start, share.stop))
        run(linear.of_expert(expert, own, are_tables), first, last)
        return units

    if segments:
        segments.total(run_segment)
    else:
        run(linear, share.start, share.stop)
    dims = [*row_dims, *column_dims]
    written = kernel.dispatch([share.workgroups], Amount(2 * depth, dims))
    return linear.sink.result(written, row_dims if op.argmax else dims)


def _summation(
    machine: Machine, inputs: LeftFactor, weights: RightFactor, format: InputFormat | None
) -> FloatSums | IntegerSums:
    dot = machine.dot_product(weights.bits)
    if dot and format and not format.is_float:
        return IntegerSums(inputs, format, dot, weights.by_group)
    return FloatSums(inputs, dot, is_by_block=weights.lines > LONGEST_DEPTH)


def _share_of_tiles(kernel: Kernel, tile: RegisterTile, spans: int, lines: int, most_rows: Ssa, rows: Ssa) -> WorkShare:
    """The host plans the shares for `most_rows`, and the kernel cuts them to the `rows` that it finds."""
    host = kernel.low.code

    def grain_and_units(count: Ssa) -> tuple[Ssa, Ssa]:
        tiles = count.ceildiv(tile.rows)
        grain = tiles.compare("le", _FEW_TILES).select(tiles, 1)
        return grain, tiles // grain * spans

    grain, most_units = grain_and_units(most_rows)
    are_few = most_rows.compare("le", _FEW_TILES * tile.rows)
    fewest, finest = (each.ceildiv(grain * lines) for each in _least_steps(host, are_few))
    grain, units = grain_and_units(rows)
    share = share_of(kernel, most_units, fewest, finest, units)
    return WorkShare(share.start * grain, share.stop * grain, share.workgroups)


def _share_of_segments(segments: SegmentList, tile: RegisterTile, spans: int, lines: int, rows: Ssa) -> WorkShare:
    """The host plans the shares for the most tiles that so many rows can take."""
    host = segments.kernel.low.code
    most_tiles = rows.min(rows // tile.rows + segments.experts)
    are_few = rows.compare("le", _FEW_TILES * tile.rows * segments.experts)
    fewest, finest = (each.ceildiv(lines) for each in _least_steps(host, are_few))
    tiles = segments.total(lambda _, own, __: own.count.ceildiv(tile.rows))
    return share_of(segments.kernel, most_tiles * spans, fewest, finest, tiles * spans)


def _least_steps(host: Code, are_few: Ssa) -> tuple[Ssa, Ssa]:
    return host.index(_FEWEST_STEPS), are_few.select(host.index(_FINEST_COLD_STEPS), _FEWEST_STEPS)


@dataclass(frozen=True)
class _LinearKernel:
    kernel: Kernel
    tile: RegisterTile
    rows: RowList
    groups: int
    columns: int  # Of a group. Each group has panels of its own.
    span: int  # So many panels go through a worker together, since the sink needs their columns at once.
    weights: Memory
    summation: FloatSums | IntegerSums
    epilogue: Block
    operands: Sequence[Operand]
    sink: Sink
    sums: Memory  # Of a block's rows, in one panel.

    @property
    def depth(self) -> int:
        """In lines."""
        return self.summation.inputs.taps * self.summation.inputs.run

    @property
    def group_panels(self) -> int:
        return -(-self.columns // self.tile.width)

    @property
    def panels(self) -> int:
        return self.groups * self.group_panels

    def of_expert(self, expert: Ssa, rows: RowList, are_tables: Sequence[bool]) -> "_LinearKernel":
        """The layer of one expert. The operands that are tables have a row for each expert."""
        columns = expert * (self.panels * self.tile.width)
        summation = self.summation
        if isinstance(summation, IntegerSums):
            by_group = [each + columns * (self.depth // summation.group_lines) for each in summation.by_group]
            summation = dataclasses.replace(summation, by_group=by_group)
        operands = [
            Operand(each.at(expert), 0, each.has_columns) if is_table else each
            for each, is_table in zip(self.operands, are_tables, strict=True)
        ]
        weights = self.weights + columns * self.depth
        sink = self.sink.of_rows(rows)
        return dataclasses.replace(self, rows=rows, weights=weights, summation=summation, operands=operands, sink=sink)

    def in_whole_taps(self, lines: int) -> int:
        inputs = self.summation.inputs
        return lines if inputs.taps == 1 else max(lines // inputs.run, 1) * inputs.run

    @memoized
    def run(self, first: Ssa, last: Ssa, most_tiles: int) -> None:
        """Compute a range of tiles. They are numbered by block, then by span, and then from the block's top."""
        kernel = self.kernel
        rows = self.rows.count
        tiles = rows.ceildiv(self.tile.rows)
        block_tiles = tiles.ceildiv(tiles.ceildiv(most_tiles))
        k_block = kernel.index(self.in_whole_taps(_K_BLOCK))
        if self.depth <= LONGEST_DEPTH:  # Else each K block is summed on its own, so all rows must have the same.
            k_block = tiles.compare("le", _FEW_TILES).select(kernel.index(self.in_whole_taps(_SHORT_K_BLOCK)), k_block)
        spans = self.panels // self.span
        per_block = block_tiles * spans
        with kernel.loop(first // per_block, last.ceildiv(per_block)) as block:
            top = block * block_tiles
            height = (tiles - top).min(block_tiles)
            begin = (first - block * per_block).max(0)
            end = (last - block * per_block).min(height * spans)
            with (
                self.sink.block(top * self.tile.rows, ((top + height) * self.tile.rows).min(rows)) as of_block,
                kernel.loop(begin // height, end.ceildiv(height)) as span,
            ):
                first_row, end_row = (
                    ((top + (each - span * height).max(0).min(height)) * self.tile.rows).min(rows)
                    for each in (begin, end)
                )
                with (
                    of_block.piece(first_row, end_row, span * (self.span * self.tile.width)) as sink,
                    kernel.loop(0, self.span) as panel,
                ):
                    dataclasses.replace(self, sink=sink).pass_panel(
                        span * self.span + panel, first_row, end_row, k_block
                    )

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
            steps = KBlock(kernel, tile, self.weights + own, start, stop, self.weights + ahead, prefetch_stride)
            self.add_tile(steps, self.sums + within * tile.width, top, (end_row - top).min(tile.rows), panel)

    def add_tile(self, steps: KBlock, sums: Memory, top: Ssa, height: Ssa, panel: Ssa) -> None:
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
        heights = {*range(tile.rows, 0, -2)}
        if isinstance(self.summation, IntegerSums):  # A lone row of floats waits for memory anyway.
            heights.add(1)
        for lower, tallest in pairwise(sorted({0, *heights})):
            with kernel.when(height.compare("le", tallest) & height.compare("gt", lower)):
                rows = [self.rows[top + within] for within in (*range(tallest - 1), height - 1)]
                totals = self.summation.add(steps, rows, group, panel, sums)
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
