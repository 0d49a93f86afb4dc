"""The linear kernel: rows times a weight that is stored in panels, and then the elementwise epilogue.

A panel is the weight's full depth for as many columns as a tile is wide (a packed B panel), so the inner loop reads it
front to back. A block of rows stays in cache while all panels pass it, a K block at a time. Each sum is taken in order,
so its bits depend neither on the other rows nor on the number of workers.

The input is [row, depth], the weight is [panel, line, column of the panel], and the result is [row, column].

for each block of rows in the worker's share (`layer.py`):
    for each panel, each K block and each tile of rows (`on_vectors.py`; `on_amx.py` has another order):
        for each line of the K block: add its products to the tile's sums (`k_blocks.py`)
        after the last K block, apply the epilogue and hand the results to a sink (`sinks.py`)

With experts, each one's segment of the rows is such a layer, and the workers share out the tiles of all of them.
"""

import math

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Code, Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.amx.instructions import configured
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.kernel import Kernel
from dimc.targets.cpu.kernels.linear.layer import LinearLayer
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.on_amx import FEWEST_BLOCK_ROWS, MOST_BLOCK_ROWS, AmxLayer, PackedBlocks
from dimc.targets.cpu.kernels.linear.on_vectors import FEW_TILES, VectorLayer, rows_of_block
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.linear.right_factor import RightFactor, tile_of
from dimc.targets.cpu.kernels.linear.segments import SegmentList
from dimc.targets.cpu.kernels.linear.sinks import ArgmaxSink, Sink, storing
from dimc.targets.cpu.kernels.scheduling import WorkShare, share_of, worker_count
from dimc.targets.cpu.kernels.words.inputs import InputFormat
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.kernels.gathered import Windows, layer_rows
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

# In steps of a tile: the least work for a worker, and the least for a share that begins by waiting for memory.
_FEWEST_STEPS = 1024
_FINEST_COLD_STEPS = 16384
_FINEST_AMX_TILES = 64  # A share begins by copying its rows, which costs as much as a few panels.


def lower(machine: Machine, low: Lowering, op: ops.FusedLinear, value: Value) -> SsaTensor:
    host = low.code
    (source, weight, *_) = value.operands
    windows = Windows.of(low, source, op)
    row_dims = windows.rows if windows else layer_rows(low, op, value)
    column_dims = op.columns(weight.type)
    depth = math.prod(dim.size for dim in op.weight_dims)
    columns = math.prod(dim.size for dim in column_dims)
    row_count = host.index(product(map(host.extent, row_dims)))
    tile = tile_of(machine, op, columns // op.groups)

    kernel = Kernel(low, machine, "linear")
    format = InputFormat.of(machine, low, value)
    weights = RightFactor.of(kernel, op, value, tile.width)
    if windows:
        inputs = LeftFactor.of_windows(kernel, op, windows, format)
    else:
        inputs = LeftFactor.of_rows(kernel, op, source, row_dims, format)
    is_on_amx = machine.takes_amx(op)
    block_rows = (
        MOST_BLOCK_ROWS if is_on_amx else rows_of_block(tile, depth // format.group * format.words if format else depth)
    )
    rows = RowList.of(kernel, row_dims, low[value.operands[-1]] if op.has_open_rows else None)
    sink: Sink | None = None
    if not op.argmax:
        sink, block_rows = storing(kernel, value, rows, row_dims, column_dims, tile, block_rows)
    span = sink.span // tile.width if sink else 1
    spans = op.groups * -(-columns // (op.groups * span * tile.width))
    lines = span * (-(-depth // 2) if is_on_amx else weights.lines)
    segments = SegmentList.of(kernel, op, row_dims, low[value.operands[-1]]) if op.experts else None
    if segments:
        share = _share_of_segments(segments, tile, spans, lines, row_count)
    else:
        share = _share_of_tiles(
            kernel, tile, spans, lines, row_count, rows.count, _FINEST_AMX_TILES if is_on_amx else 1
        )
    captured = [low[other] for other in op.captured(value.operands)]
    are_tables = [not set(op.experts).isdisjoint(each.dims) for each in captured]
    operands = [
        Operand.of(kernel, each, op.experts if is_table else row_dims, column_dims)
        for each, is_table in zip(captured, are_tables, strict=True)
    ]
    sink = sink or ArgmaxSink.of(kernel, share.workgroups, row_count, rows, block_rows)
    common = kernel, tile, rows, op.groups, columns // op.groups, span, inputs, weights, op.epilogue, operands, sink
    linear: LinearLayer
    most_tiles: Size = block_rows // tile.rows
    if is_on_amx:
        linear = AmxLayer(*common, PackedBlocks.of(kernel, depth, inputs, weights))
        # Workers that share a block each copy its rows.
        most_tiles = kernel.size(
            (row_count // worker_count(low)).max(FEWEST_BLOCK_ROWS).min(MOST_BLOCK_ROWS) // tile.rows
        )
    else:
        linear = VectorLayer(*common, format, kernel.stack(block_rows * tile.width))

    def run(part: LinearLayer, first: Ssa, last: Ssa) -> None:
        with kernel.when(first.compare("lt", last)), configured(kernel, is_needed=is_on_amx):
            part.run(first, last, most_tiles)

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


def _share_of_tiles(
    kernel: Kernel, tile: RegisterTile, spans: int, lines: int, most_rows: Ssa, rows: Ssa, finest_tiles: int
) -> WorkShare:
    """Share out a layer's tiles among the workers.

    The host plans the shares for `most_rows`, and the kernel cuts them to the `rows` that it finds.
    """
    host = kernel.low.code

    def grain_and_units(count: Ssa) -> tuple[Ssa, Ssa]:
        tiles = count.ceildiv(tile.rows)
        grain = tiles.compare("le", FEW_TILES).select(tiles, 1)
        return grain, tiles // grain * spans

    grain, most_units = grain_and_units(most_rows)
    are_few = most_rows.compare("le", FEW_TILES * tile.rows)
    fewest, finest = (each.ceildiv(grain * lines) for each in _least_steps(host, are_few))
    finest = finest.max(host.index(finest_tiles) // grain)
    grain, units = grain_and_units(rows)
    share = share_of(kernel, most_units, fewest, finest, units)
    return WorkShare(share.start * grain, share.stop * grain, share.workgroups)


def _share_of_segments(segments: SegmentList, tile: RegisterTile, spans: int, lines: int, rows: Ssa) -> WorkShare:
    """Share out the tiles of all experts among the workers.

    The host plans the shares for the most tiles that this many rows can take.
    """
    host = segments.kernel.low.code
    most_tiles = rows.min(rows // tile.rows + segments.experts)
    are_few = rows.compare("le", FEW_TILES * tile.rows * segments.experts)
    fewest, finest = (each.ceildiv(lines) for each in _least_steps(host, are_few))
    tiles = segments.total(lambda _, own, __: own.count.ceildiv(tile.rows))
    return share_of(segments.kernel, most_tiles * spans, fewest, finest, tiles * spans)


def _least_steps(host: Code, are_few: Ssa) -> tuple[Ssa, Ssa]:
    return host.index(_FEWEST_STEPS), are_few.select(host.index(_FINEST_COLD_STEPS), _FEWEST_STEPS)
