"""The linear kernel: rows times a weight stored in panels, with the elementwise tail applied before the result is stored.

A panel is the weight's full depth for as many columns as a tile is wide, so the inner loop reads it front to back. A
workgroup takes a block of rows through a few panels, and each panel stays in cache while all of those rows pass.
"""

import math
from collections.abc import Callable, Sequence

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.elementwise import Operand, compute
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor, TensorCode, product

_BLOCK_ROWS = 96
_BLOCK_COLUMNS = 64
_UNROLL = 2


def lower(machine: Machine, low: Lowering, op: ops.Linear, value: Value) -> Tensor:
    host, (source, weight, *others) = low.code, value.operands
    row_dims = [dim for dim in low[source].dims if dim not in op.dims]
    column_dims = weight.type.without(op.weight_dims)
    depth, columns = (math.prod(dim.size for dim in dims) for dims in (op.dims, column_dims))
    row_count, tile = host.index(product(map(host.width, row_dims))), machine.linear_tile(columns)
    buffer = low.module.storage.panels_for(value)
    panels = low.load(buffer) if buffer else _repack(host, low[weight], op.weight_dims, column_dims, tile.width)
    panel_count, block_panels = panels.dims[0].size, max(_BLOCK_COLUMNS // tile.width, 1)

    blocks = row_count.ceildiv(_BLOCK_ROWS)
    block_rows = ((row_count + blocks - 1) // blocks).ceildiv(tile.rows) * tile.rows

    kernel = Kernel(low, machine, "linear")
    inputs, weights = kernel.input(host.arrange(low[source], [*row_dims, *op.dims])), kernel.input(panels)
    tail_operands = [Operand.of(kernel, low[other], row_dims, column_dims) for other in others]
    out, sums = kernel.output([*row_dims, *column_dims]), kernel.stack(tile.rows * tile.width)
    first_panel, first_row = kernel.workgroup(0) * block_panels, kernel.workgroup(1) * kernel.size(block_rows)
    end_row = (first_row + kernel.size(block_rows)).min(kernel.size(row_count))
    with (
        kernel.loop(first_panel, (first_panel + block_panels).min(panel_count)) as panel,
        kernel.loop(first_row, end_row, tile.rows) as top,
    ):
        height = (end_row - top).min(tile.rows)
        _multiply(kernel, tile, inputs + top * depth, height, weights + panel * (depth * tile.width), depth, sums)
        with kernel.loop(0, height) as within:
            for offset in range(0, tile.width, tile.lanes):
                row, column = top + within, panel * tile.width + offset
                mask = kernel.first_lanes(kernel.index(columns) - column) if columns % tile.width else None
                arguments = [(sums + within * tile.width + offset).vector()]
                arguments += [operand.load(row, column, mask) for operand in tail_operands]
                result = compute(kernel, op.tail.results[0], dict(zip(op.tail.arguments, arguments, strict=True)))
                (out + row * columns + column).set_vector(result, mask)
    return kernel.dispatch([-(-panel_count // block_panels), blocks])


def _multiply(kernel: Kernel, tile: Tile, rows: Memory, height: Ssa, panel: Memory, depth: int, sums: Memory) -> None:
    """`sums = rows @ panel` for `height` rows. There is code for every second height; the others repeat their last row."""
    for tallest in range(tile.rows, 0, -2):
        with kernel.when(height.compare("le", tallest) & height.compare("gt", tallest - 2)):
            starts = [rows + row * depth for row in range(tallest - 1)] + [rows + (height - 1) * depth]
            _accumulate(kernel, tile, starts, panel, depth, sums)


def _accumulate(kernel: Kernel, tile: Tile, rows: Sequence[Memory], panel: Memory, depth: int, sums: Memory) -> None:
    def steps(count: int) -> Callable[[Size, Sequence[Ssa]], Sequence[Ssa]]:
        def body(first: Size, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            for step in range(count):
                line = panel + first * tile.width + step * tile.width
                totals = outer_product(tile, [row + first + step for row in rows], line, totals)
            return totals

        return body

    unrolled = depth - depth % _UNROLL
    totals = kernel.fold(0, unrolled, _UNROLL, [kernel.splat(0)] * (len(rows) * tile.vectors), steps(_UNROLL))
    for position, total in enumerate(steps(depth - unrolled)(unrolled, totals)):
        (sums + position * tile.lanes).set_vector(total)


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

    def element(position: Callable[[Dim], Ssa], _: Sequence[Ssa]) -> Ssa:
        return code.element(
            matrix, [position(depth), (position(panel) * width + position(within)).min(columns.size - 1)]
        )

    return code.generate([panel, depth, within], "float32", [], element)
