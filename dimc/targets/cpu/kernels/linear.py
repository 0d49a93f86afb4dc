"""The linear kernel: rows times a weight that is stored in panels, and then the elementwise tail.

A panel is the weight's full depth for as many columns as a tile is wide, so the inner loop reads it front to back. A
workgroup takes a block of rows through a few panels, and each panel stays in cache while all of those rows pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.runtime.dtypes import numpy_dtype
from dimc.targets.code import Size, Ssa
from dimc.targets.cpu.kernels.elementwise import Operand, compute
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.machine import Machine, Tile
from dimc.targets.host import Position, product
from dimc.targets.lowering import Lowering
from dimc.targets.tensors import Tensor, TensorCode
from dimc.targets.work import Amount

_BLOCK_ROWS = 96
_BLOCK_COLUMNS = 64
# Up to this many tiles of rows are too few to hide the weights' way from memory. They pass each stretch of the panel
# together, and prefetch the next stretch meanwhile.
_FEW_TILES = 4
_STRETCH = 128
_FEWEST_BLOCKS = 6
_LINE_BYTES = 64


def lower(machine: Machine, low: Lowering, op: ops.Linear, value: Value) -> Tensor:
    host, (source, weight, *others) = low.code, value.operands
    row_dims = [dim for dim in low[source].dims if dim not in op.dims]
    column_dims = weight.type.without(op.weight_dims)
    depth, columns = (math.prod(dim.size for dim in dims) for dims in (op.dims, column_dims))
    row_count, tile = host.index(product(map(host.width, row_dims))), machine.linear_tile(columns)
    buffer = low.module.storage.panels_for(value)
    panels = low.load(buffer) if buffer else _repack(host, low[weight], op.weight_dims, column_dims, tile.width)
    panel_count, least_panels = panels.dims[0].size, max(_BLOCK_COLUMNS // tile.width, 1)
    # With few rows, a workgroup takes more panels, so that what it prefetches is its own.
    most_panels = least_panels * min(max(panel_count // least_panels // _FEWEST_BLOCKS, 1), 4)
    block_panels = row_count.compare("le", _FEW_TILES * tile.rows).select(host.index(most_panels), least_panels)
    blocks = row_count.ceildiv(_BLOCK_ROWS)
    block_rows = ((row_count + blocks - 1) // blocks).ceildiv(tile.rows) * tile.rows

    kernel = Kernel(low, machine, "linear")
    inputs, weights = kernel.input(host.arrange(low[source], [*row_dims, *op.dims])), kernel.input(panels)
    tail_operands = [Operand.of(kernel, low[other], row_dims, column_dims) for other in others]
    out, sums = kernel.output([*row_dims, *column_dims]), kernel.stack(_FEW_TILES * tile.rows * tile.width)
    first_panel, first_row = (
        kernel.workgroup(0) * kernel.size(block_panels),
        kernel.workgroup(1) * kernel.size(block_rows),
    )
    end_row = (first_row + kernel.size(block_rows)).min(kernel.size(row_count))
    are_few = kernel.size(row_count).compare("le", _FEW_TILES * tile.rows)
    together = are_few.select(kernel.index(_FEW_TILES * tile.rows), tile.rows)
    stretch = are_few.select(kernel.index(_STRETCH), depth)
    with (
        kernel.loop(first_panel, (first_panel + kernel.size(block_panels)).min(panel_count)) as panel,
        kernel.loop(first_row, end_row, together) as top,
    ):
        count = (end_row - top).min(together)
        _Product(kernel, tile, inputs + top * depth, weights + panel * (depth * tile.width), depth, sums).run(
            count, stretch
        )

        def finish(width: int, mask: Callable[[Ssa], Ssa | None]) -> None:
            with kernel.loop(0, count) as within, kernel.loop(0, width, tile.lanes) as offset:
                row, column = top + within, panel * tile.width + offset
                arguments = [(sums + within * tile.width + offset).vector()]
                arguments += [operand.load(row, column, mask(column)) for operand in tail_operands]
                result = compute(kernel, op.tail.results[0], dict(zip(op.tail.arguments, arguments, strict=True)))
                (out + row * columns + column).set_vector(result, mask(column))

        # A masked store is slow on some machines, so only a last panel that overhangs has one.
        is_whole = panel.compare("lt", columns // tile.width)
        if columns >= tile.width:
            with kernel.when(is_whole):
                finish(tile.width, lambda _: None)
        if rest := columns % tile.width:
            with kernel.when(~is_whole):
                finish(
                    rest,
                    lambda column: kernel.first_lanes(kernel.index(columns) - column) if rest % tile.lanes else None,
                )
    return kernel.dispatch(
        [(block_panels + (panel_count - 1)) // block_panels, blocks], Amount(2, [*value.dims, *op.dims])
    )


@dataclass(frozen=True)
class _Product:
    """`sums = rows @ panel`."""

    kernel: Kernel
    tile: Tile
    rows: Memory
    panel: Memory
    depth: int
    sums: Memory

    def run(self, count: Ssa, stretch: Ssa) -> None:
        kernel, tile = self.kernel, self.tile
        with kernel.loop(0, self.depth, stretch) as start, kernel.loop(0, count, tile.rows) as top:
            height, stop = (count - top).min(tile.rows), (start + stretch).min(self.depth)
            # Tiles take turns to prefetch a half of the next stretch. A tile on its own is better off without.
            half = top // tile.rows % 2 * (_STRETCH // 2)
            ahead = count.compare("gt", tile.rows).select(start + _STRETCH + half, start)
            # There is code for every second height. The others repeat their last row, so the loop needs no mask.
            for tallest in range(tile.rows, 0, -2):
                with kernel.when(height.compare("le", tallest) & height.compare("gt", tallest - 2)):
                    self.add_tile(top, [*range(tallest - 1), height - 1], start, stop, self.panel + ahead * tile.width)

    def add_tile(self, top: Ssa, rows: Sequence[Size], start: Ssa, stop: Ssa, ahead: Memory) -> None:
        kernel, tile = self.kernel, self.tile
        starts = [self.rows + top * self.depth + row * self.depth for row in rows]
        places = [self.sums + top * tile.width + offset for offset in range(0, len(rows) * tile.width, tile.lanes)]
        # Only a small tile needs unrolling to keep the loop's own instructions out of the way.
        unroll = math.gcd(self.depth, 4 if len(rows) == tile.rows and len(places) <= 12 else 1)

        def steps(first: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            for offset in range(0, unroll * tile.width // 2, _LINE_BYTES // numpy_dtype(self.panel.dtype).itemsize):
                (ahead + (first - start) * (tile.width // 2) + offset).prefetch()
            for step in range(unroll):
                line = self.panel + first * tile.width + step * tile.width
                totals = outer_product(tile, [row + first + step for row in starts], line, totals)
            return totals

        so_far = [start.compare("gt", 0).select(place.vector(), 0) for place in places]
        for place, total in zip(places, kernel.fold(start, stop, unroll, so_far, steps), strict=True):
            place.set_vector(total)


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
