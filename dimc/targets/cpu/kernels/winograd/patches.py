"""Recognises a convolution that suits Winograd's method, and cuts its results into patches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.summation import LONGEST_DEPTH
from dimc.targets.cpu.kernels.kernel import Kernel
from dimc.targets.cpu.kernels.linear.right_factor import tile_of
from dimc.targets.cpu.kernels.winograd.transforms import RESULTS, TAPS
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.kernels.gathered import Windows
from dimc.targets.iree.lowering.functions import Lowering

_FEWEST_CHANNELS = 32  # Of the input and of the result. With fewer, the transforms cost more than they save.
_K_BLOCK_ELEMENTS = 1024  # So that six points' blocks of the filter stay in the first-level cache.


@dataclass(frozen=True)
class Patch:
    """A block of up to 4 by 4 output pixels. Each is a row of the layer, and the top left one is the row `corner`."""

    corner: Ssa
    height: Ssa
    width: Ssa
    image_width: Ssa

    def row(self, down: Ssa, across: Ssa) -> Ssa:
        return self.corner + down * self.image_width + across


@dataclass(frozen=True)
class Convolution:
    """A layer whose windows of 3 by 3 frames slide along the last two dims of its rows, one frame at a time."""

    machine: Machine
    low: Lowering
    op: ops.FusedLinear
    value: Value
    windows: Windows
    channels: int
    columns: int
    tile: RegisterTile

    @classmethod
    def of(cls, machine: Machine, low: Lowering, op: ops.FusedLinear, value: Value) -> Convolution | None:
        source, weight, *_ = value.operands
        is_plain = op.operand_type == "float32" and op.groups == 1 and not op.argmax and not op.has_open_rows
        windows = Windows.of(low, source, op) if is_plain else None
        if not windows or not _slides_over_images(windows):
            return None
        channels = math.prod(dim.size for dim in windows.features)
        columns = math.prod(dim.size for dim in op.columns(weight.type))
        tile = tile_of(machine, op, columns)
        is_in_vectors = channels % machine.lanes == 0 and columns % tile.width == 0
        is_suited = is_in_vectors and min(channels, columns) >= _FEWEST_CHANNELS and channels <= LONGEST_DEPTH
        return cls(machine, low, op, value, windows, channels, columns, tile) if is_suited else None

    @property
    def k_block(self) -> int:
        """How many channels are multiplied at a time. They are whole vectors, and divide the number of channels."""
        sizes = range(self.tile.lanes, max(_K_BLOCK_ELEMENTS // self.tile.width, self.tile.lanes) + 1, self.tile.lanes)
        return max(size for size in sizes if self.channels % size == 0)

    @property
    def _extents(self) -> list[Ssa]:
        """The number of images, their height and their width."""
        host = self.low.code
        *images, height, width = map(host.extent, self.windows.rows)
        return [*map(host.index, (product(images), height, width))]

    @property
    def patch_count(self) -> Ssa:
        images, height, width = self._extents
        return images * height.ceildiv(RESULTS) * width.ceildiv(RESULTS)

    def patch(self, kernel: Kernel, number: Ssa) -> Patch:
        height, width = map(kernel.size, self._extents[1:])
        across, down = (each.ceildiv(RESULTS) for each in (width, height))
        left = number % across * RESULTS
        top = number // across % down * RESULTS
        corner = (number // across // down * height + top) * width + left
        return Patch(corner, (height - top).min(RESULTS), (width - left).min(RESULTS), width)


def _slides_over_images(windows: Windows) -> bool:
    """Return whether the windows are 3 by 3, overlap their neighbours along two axes, and are masked.

    A patch mixes all its frames, so unmasked garbage in a ragged image's padding would disturb its true results.
    """
    gathered = windows.gathered
    if [dim.size for dim in windows.taps] != [TAPS, TAPS] or len(windows.rows) < 2 or not gathered.conditions:
        return False
    pairs = zip(windows.rows[-2:], windows.taps, strict=True)
    return all(_skew(each, *pair) == 0 for pair in pairs for each in (*gathered.indices, *gathered.conditions))


def _skew(value: Value, place: DimExpr, tap: DimExpr) -> int | None:
    """Return how much a value changes when `place` goes up by 1 and `tap` down by 1, or None if that is unknown.

    For an index, 0 means that a window's tap reads the same frame as the next window's tap before it.
    """
    if not {place, tap} & set(value.dims):
        return 0
    if isinstance(value.op, ops.Iota):
        return 1 if place in value.dims else -1
    if not isinstance(value.op, ops.Elementwise | ops.Broadcast):
        return None
    skews: Sequence[int | None] = [_skew(each, place, tap) for each in value.operands]
    match value.op, skews:
        case _ if all(each == 0 for each in skews):
            return 0
        case ops.Broadcast(), [skew]:
            return skew
        case ops.Binary("add" | "sub" as kind), [int(left), int(right)] if value.dtype == "int32":
            return left + right if kind == "add" else left - right
        case ops.Binary("mul"), [int(skew), 0] if isinstance(factor := value.operands[1].op, ops.Constant):
            return None if value.operands[1].dims else skew * int(factor.value.array)
    return None
