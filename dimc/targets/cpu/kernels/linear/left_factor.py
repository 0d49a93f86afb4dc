"""Where the linear kernel finds its input: in rows that lie one after another, or through an indirection table.

The input is [frame, feature]. A convolution's table is [tap, row], and holds the number of each frame, or -1 for zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dimc.format.panels import steps_per_line
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Extent, View, view_of
from dimc.targets.cpu.kernels.gather import tabulated
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import factor_view, start_of
from dimc.targets.cpu.kernels.words.inputs import InputFormat
from dimc.targets.cpu.kernels.words.outputs import words_of
from dimc.targets.iree.kernels.gathered import Windows
from dimc.targets.iree.lowering.functions import Lowering

_SHORT_RUN = 8  # With fewer features, as in an image's first layer, finding a frame takes as long as multiplying it.


@dataclass(frozen=True)
class _Table:
    frames: Memory  # [taps, rows]
    rows: Size
    zeros: Memory | None  # A frame of zeros, which is read for the number -1.


@dataclass(frozen=True)
class LeftFactor:
    """The input of a linear layer.

    A row has a frame for each of its `taps`. Of each frame, a group of columns reads `run` consecutive features.

    If the memory holds words, `frame_stride` counts those, and `run` counts the panel's lines for those features.
    Each row of the input serves `repeats` rows of the result, as when a token has several experts.
    """

    memory: Memory
    taps: int
    run: int
    frame_stride: Size
    table: _Table | None = None
    repeats: Size = 1

    @classmethod
    def of_rows(
        cls, kernel: Kernel, op: ops.FusedLinear, source: Value, rows: Sequence[DimExpr], format: InputFormat | None
    ) -> LeftFactor:
        view = _view(kernel.low, source, format)
        repeats = kernel.stride(product(kernel.low.code.extent(dim) for dim in rows if dim not in source.dims))
        rows = [dim for dim in rows if dim in source.dims]
        if not view.is_contiguous([*rows, *op.dims]):
            view = View.whole(kernel.low.code.arrange(kernel.low[source], [*rows, *op.dims]))
        depth = math.prod(dim.size for dim in op.dims)
        features = op.dims[-1].size if op.groups > 1 else depth
        memory, stride = _frames(kernel, op, view, features, format)
        return cls(memory, depth // features, _lines(features // op.groups, format), stride, repeats=repeats)

    @classmethod
    def of_windows(
        cls, kernel: Kernel, op: ops.FusedLinear, windows: Windows, format: InputFormat | None
    ) -> LeftFactor:
        host = kernel.low.code
        indirect = windows.indirect(kernel.low, partial(_view, format=format))
        run = math.prod(dim.size for dim in windows.features) // op.groups
        zeros = None
        stride: Size
        if indirect.has_gaps and indirect.frame_stride == run < _SHORT_RUN and not indirect.view.offsets:
            memory = _after_zeros(kernel, factor_view(kernel.machine, kernel.low, indirect.view, op).tensor, run)
            stride = run
        else:
            memory, stride = _frames(kernel, op, indirect.view, indirect.frame_stride, format)
            if indirect.has_gaps:
                zeros = kernel.input(host.literal(np.zeros(run), memory.dtype, [DimExpr(run)]))
        frames = kernel.input(tabulated(kernel.machine, kernel.low, indirect.table))
        table = _Table(frames, kernel.stride(product(map(host.extent, windows.rows))), zeros)
        return cls(memory, math.prod(dim.size for dim in windows.taps), _lines(run, format), stride, table)

    def start(self, row: Ssa, tap: Size, group: Size) -> Memory:
        if self.table:
            return self.start_of_frame(self.frame(row, tap), group)
        return self.memory + group * self.run + (row // self.repeats * self.taps + tap) * self.frame_stride

    def frame(self, row: Ssa, tap: Size) -> Ssa:
        """Look a frame up in the table."""
        assert self.table
        return (self.table.frames + tap * self.table.rows + row).scalar().to_index()

    def start_of_frame(self, frame: Ssa, group: Size = 0) -> Memory:
        assert self.table
        place = self.memory + group * self.run + frame * self.frame_stride
        if not self.table.zeros:
            return place
        is_there = frame.compare("ge", 0)
        buffer = is_there.select(place.memref, self.table.zeros.memref)
        return replace(place, memref=buffer, offset=is_there.select(frame.code.index(place.offset), 0))


def _after_zeros(kernel: Kernel, frames: SsaTensor, run: int) -> Memory:
    """Copy the frames behind one of zeros, so that the frame -1 needs no test."""
    host = kernel.low.code
    count = product(map(host.extent, frames.dims))
    flat = host.collapse(frames, [frames.dims], [host.new_dim(count)])
    zeros = host.literal(np.zeros(run), frames.dtype, [DimExpr(run)])
    return kernel.input(host.concat([zeros, flat], 0, host.new_dim(count + run))) + run


def _view(low: Lowering, source: Value, format: InputFormat | None) -> View:
    view = view_of(low, source)
    return view if not format or view.is_made_of(format.group) else View.whole(low[source])


def _lines(features: int, format: InputFormat | None) -> int:
    return features // steps_per_line(format.weight_bits if format else 0)


def _frames(
    kernel: Kernel, op: ops.FusedLinear, view: View, stride: Extent, format: InputFormat | None
) -> tuple[Memory, Size]:
    """Return the place of the first frame, and the distance to the next."""
    if not format:
        return start_of(kernel, factor_view(kernel.machine, kernel.low, view, op)), kernel.stride(stride)
    first = words_of(kernel, format, view.tensor) + kernel.offset([*map(format.in_words, view.offsets)])
    return first, kernel.stride(format.in_words(stride))
