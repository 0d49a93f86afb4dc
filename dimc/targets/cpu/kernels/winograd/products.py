"""Multiplies a convolution's transformed patches by its filter, and transforms the sums into its results.

The filter lies in the linear kernel's panels of [tap, channel, column]. A workgroup keeps the sums of one block of
patches and one panel in a buffer of its own, as [point, patch, column].

for each block of patches and each panel of the worker's share:
    for each K block and each row of 6 points:
        transform that part of the filter on the stack, as [point, channel, column]
        for each of those points and each tile of patches: add the K block's products to the sums
    for each patch: transform its sums, apply the epilogue, and store its results
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.k_blocks import by_height, outer_product
from dimc.targets.cpu.kernels.linear.left_factor import LeftFactor
from dimc.targets.cpu.kernels.linear.right_factor import RightFactor
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.winograd import transforms
from dimc.targets.cpu.kernels.winograd.patches import Convolution, Patch
from dimc.targets.cpu.kernels.winograd.transforms import FILTER, POINTS, RESULTS, TAPS
from dimc.targets.cpu.machine import RegisterTile
from dimc.targets.iree.lowering.work import Amount

_LINE_FLOATS = 16
_BLOCK_TILES = 10  # A block's patches share the filter's transform, and their sums stay in the second-level cache.


def multiplied(convolution: Convolution, points: SsaTensor) -> SsaTensor:
    """Return the convolution's result, from its transformed inputs."""
    low = convolution.low
    op = convolution.op
    value = convolution.value
    tile = convolution.tile
    kernel = Kernel(low, convolution.machine, "winograd")
    count = convolution.patch_count
    tiles = count.ceildiv(tile.rows)
    block_patches = tiles.ceildiv(tiles.ceildiv(_BLOCK_TILES)) * tile.rows
    panels = convolution.columns // tile.width
    share = share_of(kernel, count.ceildiv(block_patches) * panels, 1, 1)
    row_dims = convolution.windows.rows
    column_dims = op.columns(value.operands[1].type)
    out = kernel.output([*row_dims, *column_dims], value.dtype)
    sum_count = POINTS**2 * _BLOCK_TILES * tile.rows * tile.width
    sums = kernel.output([low.code.new_dim(share.workgroups), DimExpr(sum_count)]) + kernel.workgroup(0) * sum_count
    weights = RightFactor.of(kernel, op, value, tile.width).memory
    inputs = LeftFactor.of_windows(kernel, op, convolution.windows, None)
    operands = [Operand.of(kernel, low[each], row_dims, column_dims) for each in op.captured(value.operands)]
    with kernel.loop(share.start, share.stop) as unit:
        first = unit // panels * kernel.size(block_patches)
        height = (kernel.size(count) - first).min(kernel.size(block_patches))
        left = unit % panels * tile.width
        panel = weights + left * (TAPS**2 * convolution.channels)
        products = _Products(kernel, tile, convolution.channels, convolution.k_block, panel, sums, height)
        products.sum(kernel.input(points) + first * convolution.k_block, kernel.size(count) * convolution.k_block)
        results = _Results(products, inputs, op.epilogue, operands, out, convolution.columns, left)
        with kernel.loop(0, height) as number:
            results.write(number, convolution.patch(kernel, first + number))
    # The flops are those of a direct convolution, so that a profile's rates compare.
    return kernel.dispatch([share.workgroups], Amount(2 * TAPS**2 * convolution.channels, [*row_dims, *column_dims]))


@dataclass(frozen=True)
class _Products:
    """Emits the products of a block of `height` patches with one panel of the filter, and sums them over channels."""

    kernel: Kernel
    tile: RegisterTile
    channels: int
    k_block: int
    panel: Memory
    sums: Memory
    height: Ssa

    @property
    def filter_stride(self) -> int:
        """The distance of two points' blocks on the stack. A spare line keeps them out of each other's cache sets."""
        return (self.k_block + 1) * self.tile.width

    def sums_at(self, point: Size, patch: Ssa) -> Memory:
        return self.sums + (patch + point * (_BLOCK_TILES * self.tile.rows)) * self.tile.width

    def filter_at(self, tap: Size, channel: Ssa) -> Memory:
        return self.panel + (channel + tap * self.channels) * self.tile.width

    def sum(self, points: Memory, point_stride: Ssa) -> None:
        kernel = self.kernel
        filters = kernel.stack(POINTS * self.filter_stride)
        with kernel.loop(0, self.channels, self.k_block) as channel, kernel.loop(0, POINTS) as row:
            self.transform_filter(channel, row, filters)
            with kernel.loop(0, POINTS) as column:
                point = row * POINTS + column
                own = points + (channel // self.k_block * POINTS**2 + point) * point_stride
                self.prefetch_filter(channel, point)
                with kernel.loop(0, self.height, self.tile.rows) as top:
                    self.add_tile(own, filters + column * self.filter_stride, point, top, channel.compare("gt", 0))

    def transform_filter(self, channel: Ssa, row: Ssa, filters: Memory) -> None:
        """Write a K block of the filter at one row of points."""
        kernel = self.kernel
        factors = [kernel.constant(0, F32)] * TAPS
        for number, own in enumerate(FILTER):
            factors = [*map(row.compare("eq", number).select, map(factors[0].like, own), factors)]
        # The nine taps may fall into one cache set and evict each other, so each cache line is read whole at once.
        together = math.gcd(self.tile.width, _LINE_FLOATS)
        with kernel.loop(0, self.k_block * self.tile.width, together) as at:

            def column_of_taps(across: int) -> Ssa:
                places = [self.filter_at(down * TAPS + across, channel) + at for down in range(TAPS)]
                first, *others = (replace(place, lanes=together).vector() for place in places)
                total = first * factors[0]
                for tap, factor in zip(others, factors[1:], strict=True):
                    total = tap.fma(factor, total)
                return total

            for column, point in enumerate(transforms.of_filter([*map(column_of_taps, range(TAPS))])):
                (filters + at + column * self.filter_stride).set_vector(point)

    def prefetch_filter(self, channel: Ssa, point: Ssa) -> None:
        """Prefetch one point's share of the filter's next K block, which after a panel's last is in the next panel."""
        following = channel + self.k_block
        following = following.compare("lt", self.channels).select(following, TAPS**2 * self.channels)
        shares = POINTS**2 // TAPS**2
        size = self.k_block * self.tile.width // shares
        (self.filter_at(point // shares, following) + point % shares * size).prefetch(size)

    def add_tile(self, points: Memory, filter: Memory, point: Ssa, top: Ssa, has_sums: Ssa) -> None:
        """Take a tile of patches through a K block. There is code for every second height, as in the linear kernel."""
        kernel = self.kernel
        tile = self.tile
        height = (self.height - top).min(tile.rows)
        for within in by_height(kernel, tile, height):
            rows = [points + (top + each) * self.k_block for each in within]
            places = [self.sums_at(point, top) + at for at in range(0, len(rows) * tile.width, tile.lanes)]
            before = [has_sums.select(place.vector(), 0) for place in places]
            for place, total in zip(places, self.added(rows, filter, before), strict=True):
                place.set_vector(total)

    def added(self, rows: Sequence[Memory], filter: Memory, before: Sequence[Ssa]) -> Sequence[Ssa]:
        unroll = self.tile.unroll_factor(self.k_block)

        def steps(first: Ssa, totals: Sequence[Ssa]) -> Sequence[Ssa]:
            for channel in (first + step for step in range(unroll)):
                line = filter + channel * self.tile.width
                totals = outer_product(self.tile, [row + channel for row in rows], line, totals)
            return totals

        return self.kernel.fori_loop(0, self.k_block, unroll, before, steps)


@dataclass(frozen=True)
class _Results:
    """Turns the sums of a panel, whose first column is `left`, into results."""

    products: _Products
    inputs: LeftFactor
    epilogue: Block
    operands: Sequence[Operand]
    out: Memory
    columns: int
    left: Ssa

    def write(self, number: Ssa, patch: Patch) -> None:
        kernel = self.products.kernel
        tile = self.products.tile
        staged = kernel.stack(RESULTS**2 * tile.width)
        with kernel.loop(0, tile.width, tile.lanes) as offset:

            def point(row: int, column: int) -> Ssa:
                return (self.products.sums_at(row * POINTS + column, number) + offset).vector()

            rows = transforms.along_both_axes(transforms.of_sums, point)
            for at, total in enumerate(total for row in rows for total in row):
                (staged + offset + at * tile.width).set_vector(total)
        with (
            kernel.loop(0, patch.height) as down,
            kernel.loop(0, patch.width) as across,
            kernel.loop(0, tile.width, tile.lanes) as offset,
        ):
            row = patch.row(down, across)
            column = self.left + offset
            total = self.mended((staged + (down * RESULTS + across) * tile.width + offset).vector(), row, offset)
            arguments = [total, *(operand.load(row, column) for operand in self.operands)]
            result = apply_region(kernel, self.epilogue, arguments, FUNCTIONS)
            (self.out + row * self.columns + column).set_vector(result)

    def mended(self, total: Ssa, row: Ssa, offset: Ssa) -> Ssa:
        """Return `total`, or if a lane of it is not finite, the same vector from a direct convolution.

        The transforms spread an infinity or a NaN over a whole patch, and so to results whose windows do not hold it.
        """
        kernel = self.products.kernel

        def add_tap(tap: Ssa, so_far: Sequence[Ssa]) -> list[Ssa]:
            frame = self.inputs.start(row, tap, 0)

            def add(channel: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
                return [
                    (self.products.filter_at(tap, channel) + offset).vector().fma((frame + channel).scalar(), *totals)
                ]

            return kernel.fori_loop(0, self.products.channels, 1, so_far, add)

        def directly() -> Ssa:
            return kernel.fori_loop(0, TAPS**2, 1, [kernel.splat(0)], add_tap)[0]

        return kernel.either(
            kernel.across_lanes("or", (total - total).compare("ne", 0)), total.type, directly, lambda: total
        )
