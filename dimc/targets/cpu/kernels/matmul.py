"""The kernel for a product of two tensors that are both computed, as in a weight's gradient.

`left` is [entry, row, depth] and `right` is [entry, depth, column], both read in place through strides. A workgroup
takes a block of one entry's rows and columns:

    for each span of the depth, and each K block of it:
        for each register tile's worth of columns:
            copy the K block of `right` into a panel on the stack, as [depth, column]
            for each tile of rows: sum its outer products with the panel, and add them to the result

Given lengths, it leaves out the padding. Each K block is summed on its own, and so is each span of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr, unique
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Extent, View, row_major, view_of
from dimc.targets.cpu.kernels.amx import instructions
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS
from dimc.targets.cpu.kernels.amx.packing import FactorBlock
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.k_blocks import outer_product
from dimc.targets.cpu.kernels.places import as_multiplied, factor_view, located, offsets
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES

_BLOCK_ROWS = 192
_BLOCK_COLUMNS = 128
_PANEL_FLOATS = 4096
_SPAN = 16384  # Each span of this much depth is summed on its own, which limits the rounding error.


@dataclass(frozen=True)
class _StridedMatrix:
    memory: Memory
    row_stride: Size
    column_stride: Size

    def at(self, row: Size, column: Size) -> Memory:
        return self.memory + row * self.row_stride + column * self.column_stride


def lower_dot(machine: Machine, low: Lowering, op: ops.Dot, value: Value) -> SsaTensor | None:
    _, *own = op.groups(*(operand.dims for operand in value.operands))
    if value.dtype != "float32" or any(all(dim.dimension == 1 for dim in group) for group in (*own, op.dims)):
        return RULES[ops.Dot](low, op, value)
    return _lower(machine, low, op, value.operands, {})


def lower(machine: Machine, low: Lowering, op: ops.RaggedMatmul, value: Value) -> SsaTensor:
    return _lower(machine, low, op, value.operands[:2], dict(zip(op.ragged, value.operands[2:], strict=True)))


def _lower(
    machine: Machine,
    low: Lowering,
    op: ops.Dot | ops.RaggedMatmul,
    factors: Sequence[Value],
    lengths: Mapping[DimExpr, Value],
) -> SsaTensor:
    """Emit the kernel, with a workgroup for each block of the result."""
    host = low.code
    (left, right) = factors
    depth = op.dims
    shared, rows, columns = ops.Dot(depth).groups(left.dims, right.dims)
    if all(dim.is_static() for dim in rows) and any(dim.is_dynamic() for dim in columns):
        left, right = right, left
        rows, columns = columns, rows
    views = [_as_matrices(low, left, shared, rows, depth), _as_matrices(low, right, shared, depth, columns)]
    is_on_amx = machine.takes_amx(op) and all(
        1 in (view.strides[own[-1]], view.strides[depth[-1]]) for view, own in zip(views, (rows, columns), strict=True)
    )
    if not is_on_amx:
        views = [factor_view(machine, low, view, op) for view in views]
    # Features stay last, and the rows go where the depth was: an attention's result then lies like its values.
    order = [dim for dim in right.dims if dim not in columns] if all(dim.is_static() for dim in columns) else shared
    dims = unique([*(each for dim in order for each in (rows if dim in depth else [dim])), *rows, *columns])
    tile = machine.product_tile()
    grid = [host.index(product(map(host.extent, group))) for group in (columns, rows, shared)]
    column_blocks = grid[0].ceildiv(_BLOCK_COLUMNS)
    row_blocks = grid[1].ceildiv(_BLOCK_ROWS)

    kernel = Kernel(low, machine, "matmul")
    out = kernel.output(dims)
    out_strides = row_major(dims)
    number = kernel.workgroup(0) // kernel.size(column_blocks)
    top = kernel.workgroup(0) % kernel.size(column_blocks)
    entry = number // kernel.size(row_blocks)
    first_row = number % kernel.size(row_blocks) * _BLOCK_ROWS
    a, b, *counts = located(kernel, [*views, *(view_of(low, each) for each in lengths.values())], shared, entry)

    def extent(group: Sequence[DimExpr]) -> Ssa:
        size = kernel.size(product(map(host.size, group)))
        given = dict(zip(lengths, counts, strict=True)).get(group[0])
        return given.scalar().max(0).to_index().min(size) if given else size

    def matrix(memory: Memory, strides: Mapping[DimExpr, Extent], *groups: Sequence[DimExpr]) -> _StridedMatrix:
        return _StridedMatrix(memory, *(kernel.stride(strides[group[-1]]) for group in groups))

    def result_in(buffer: Memory) -> _StridedMatrix:
        return matrix(buffer + offsets(kernel, [out_strides], shared, entry)[0], out_strides, rows, columns)

    earlier = None
    if most_terms(depth) > _SPAN:
        is_needed = host.index(product(map(host.size, depth))).compare("gt", _SPAN)
        floats = is_needed.select(host.index(product(map(host.extent, dims))), 1)
        earlier = result_in(kernel.output([host.new_dim(floats)]))
    if is_on_amx:
        a, b = (as_multiplied(each, op) for each in (a, b))
    block = (_AmxBlock if is_on_amx else _MatmulBlock)(
        kernel,
        tile,
        matrix(a, views[0].strides, rows, depth),
        matrix(b, views[1].strides, depth, columns),
        result_in(out),
        earlier,
        kernel.stack(_AmxBlock.FLOATS if is_on_amx else _PANEL_FLOATS),
    )
    first_column = top * _BLOCK_COLUMNS
    block.multiply(
        (first_row, (first_row + _BLOCK_ROWS).min(extent(rows))),
        (first_column, (first_column + _BLOCK_COLUMNS).min(extent(columns))),
        extent(depth),
    )
    return kernel.dispatch([column_blocks * row_blocks * grid[2]], Amount(2, [*dims, *depth]))


def _as_matrices(low: Lowering, operand: Value, shared: Sequence[DimExpr], *groups: Sequence[DimExpr]) -> View:
    """A view in which each group of dims has one stride."""
    view = view_of(low, operand)
    if all(map(view.is_flat, groups)):
        return view
    return View.whole(low.code.arrange(low[operand], [*shared, *groups[0], *groups[1]]))


@dataclass(frozen=True)
class _MatmulBlock:
    """`out = left @ right`, for some rows and columns."""

    kernel: Kernel
    tile: RegisterTile
    left: _StridedMatrix
    right: _StridedMatrix
    out: _StridedMatrix
    earlier: _StridedMatrix | None  # The sums of the spans before the present one, if there may be several.
    panel: Memory

    def multiply(self, rows: tuple[Ssa, Ssa], columns: tuple[Ssa, Ssa], depth: Ssa) -> None:
        kernel = self.kernel
        earlier = self.earlier
        if not earlier:
            self.sum_span(rows, columns, kernel.index(0), depth)
            return
        with kernel.loop(0, depth.max(1), _SPAN) as first:
            self.sum_span(rows, columns, first, (first + _SPAN).min(depth))
            with kernel.when(depth.compare("gt", _SPAN)), kernel.loop(*rows) as row, kernel.loop(*columns) as column:
                places = self.out.at(row, column), earlier.at(row, column)
                total = places[0].scalar() + first.compare("gt", 0).select(places[1].scalar(), 0)
                for place in places:
                    place.set_scalar(total)

    def sum_span(self, rows: tuple[Ssa, Ssa], columns: tuple[Ssa, Ssa], first: Ssa, end: Ssa) -> None:
        kernel = self.kernel
        tile = self.tile
        k_block = _PANEL_FLOATS // self.tile.width
        with (
            kernel.when(rows[0].compare("lt", rows[1])),
            kernel.loop(first, end.max(1), k_block) as start,  # Without depth there are still zeros to write.
            kernel.loop(*columns, tile.width) as column,
        ):
            count = (end - start).min(k_block)
            width = (columns[1] - column).min(tile.width)
            self.fill_panel(start, count, column, width)
            with kernel.loop(*rows, tile.rows) as top:
                # A tile that reaches past the end repeats the last row.
                own_rows = [(top + row).min(rows[1] - 1) for row in range(tile.rows)]
                self.add_tile(own_rows, start, count, column, width, is_first=start.compare("eq", first))

    def fill_panel(self, start: Ssa, count: Ssa, column: Ssa, width: Ssa) -> None:
        kernel = self.kernel
        tile = self.tile
        if self.right.column_stride == 1:
            with kernel.loop(0, count) as step:
                for at in range(0, tile.width, tile.lanes):
                    line = self.right.at(start + step, column + at).vector(kernel.first_lanes(width - at))
                    (self.panel + step * tile.width + at).set_vector(line)
        else:
            with kernel.loop(0, tile.width) as lane, kernel.loop(0, count) as step:
                element = self.right.at(start + step, column + lane.min(width - 1)).scalar()
                (self.panel + step * tile.width + lane).set_scalar(element)

    def add_tile(self, rows: Sequence[Ssa], start: Ssa, count: Ssa, column: Ssa, width: Ssa, is_first: Ssa) -> None:
        """Add one K block's products to a tile of the result."""
        kernel = self.kernel
        tile = self.tile
        vectors = range(0, tile.width, tile.lanes)
        places = [(self.out.at(row, column + at), kernel.first_lanes(width - at)) for row in rows for at in vectors]

        def step(number: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            scalars = [self.left.at(row, start + number) for row in rows]
            return outer_product(tile, scalars, self.panel + number * tile.width, totals)

        sums = kernel.fori_loop(0, count, 1, [kernel.splat(0)] * len(places), step)
        so_far = [(~is_first).select(place.vector(mask), 0) for place, mask in places]
        totals = [*map(Ssa.__add__, so_far, sums)]
        # A masked store is slow on some machines.
        for is_whole in (True, False):
            with kernel.when(width.compare("eq" if is_whole else "ne", tile.width)):
                for (place, mask), total in zip(places, totals, strict=True):
                    place.set_vector(total, None if is_whole else mask)


class _AmxBlock(_MatmulBlock):
    """A block of a matrix product on AMX. The `panel` holds a K block of both factors, and the block's sums."""

    WORDS = 256  # The depth of a K block, in words.
    STRIDE = WORDS + STEP_WORDS  # An odd number of cache lines keeps a tile's rows in different sets.
    RIGHT = _BLOCK_ROWS * STRIDE
    SUMS = RIGHT + WORDS * _BLOCK_COLUMNS
    FLOATS = SUMS + _BLOCK_ROWS * _BLOCK_COLUMNS

    def sum_span(self, rows: tuple[Ssa, Ssa], columns: tuple[Ssa, Ssa], first: Ssa, end: Ssa) -> None:
        """Sum one span of the depth on the tiles."""
        kernel = self.kernel
        left = self.left
        right = self.right
        height, width = (stop - start for start, stop in (rows, columns))
        sums = self.panel + self.SUMS
        with kernel.when(height.compare("gt", 0) & width.compare("gt", 0)), instructions.configured(kernel):
            with kernel.loop(first, end.max(1), 2 * self.WORDS) as start:  # Without depth there are zeros to write.
                depth = (end - start).min(2 * self.WORDS)
                block = FactorBlock(kernel, left.at(rows[0], start), height, left.row_stride, depth, left.column_stride)
                block.as_left(self.panel, self.STRIDE)
                with kernel.loop(0, width, SIDE) as column:
                    lines = self.panel + self.RIGHT + column * self.WORDS
                    count = (width - column).min(SIDE)
                    FactorBlock(
                        kernel,
                        right.at(start, columns[0] + column),
                        count,
                        right.column_stride,
                        depth,
                        right.row_stride,
                    ).as_right(lines, SIDE)
                    with kernel.loop(0, height, SIDE) as row:
                        own = sums + row * _BLOCK_COLUMNS + column
                        self.add_steps(self.panel + row * self.STRIDE, lines, depth, own, start.compare("gt", first))
            with kernel.loop(0, height) as row, kernel.loop(0, width, self.tile.lanes) as at:
                totals = (sums + row * _BLOCK_COLUMNS + at).vector()
                self.out.at(rows[0] + row, columns[0] + at).set_vector(totals, kernel.first_lanes(width - at))

    def add_steps(self, rows: Memory, lines: Memory, depth: Ssa, sums: Memory, has_sums: Ssa) -> None:
        kernel = self.kernel
        instructions.clear_sums(kernel)
        with kernel.when(has_sums):
            instructions.load_sums(kernel, sums, _BLOCK_COLUMNS)
        with kernel.loop(0, depth.ceildiv(2), STEP_WORDS) as word:
            instructions.add_step(kernel, rows + word, self.STRIDE, lines + word * SIDE, SIDE)
        instructions.store_sums(kernel, sums, _BLOCK_COLUMNS)
