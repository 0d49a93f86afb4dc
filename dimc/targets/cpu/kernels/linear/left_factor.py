"""Where the linear kernel finds its input: in rows that lie one after another, or through an indirection table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.cpu.kernels.gather import tabulated
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.places import factor_view, start_of
from dimc.targets.emit.code import Size, Ssa
from dimc.targets.emit.host import product
from dimc.targets.kernels.gathered import Windows
from dimc.targets.kernels.views import View, view_of
from dimc.targets.lowering.functions import Lowering


@dataclass(frozen=True)
class _Table:
    frames: Memory  # [taps, rows]
    rows: Size
    zeros: Memory | None  # What the frame -1 stands for.


@dataclass(frozen=True)
class LeftFactor:
    """A row has a frame for each of its `taps`. Each group of columns reads its own `run` of a frame's features."""

    memory: Memory
    taps: int
    run: int
    frame_stride: Size
    table: _Table | None = None

    @classmethod
    def of_rows(cls, kernel: Kernel, op: ops.FusedLinear, source: Value, rows: Sequence[DimExpr]) -> LeftFactor:
        view = factor_view(kernel.low, _dense(kernel.low, source, [*rows, *op.dims]), op)
        depth = math.prod(dim.size for dim in op.dims)
        features = op.dims[-1].size if op.groups > 1 else depth
        return cls(start_of(kernel, view), depth // features, features // op.groups, features)

    @classmethod
    def of_windows(cls, kernel: Kernel, op: ops.FusedLinear, windows: Windows) -> LeftFactor:
        host = kernel.low.code
        indirect = windows.indirect(kernel.low)
        run = math.prod(dim.size for dim in windows.features) // op.groups
        zeros = kernel.input(host.literal(np.zeros(run), "float32", [DimExpr(run)])) if indirect.has_gaps else None
        frames = kernel.input(tabulated(kernel.machine, kernel.low, indirect.table))
        table = _Table(frames, kernel.stride(product(map(host.width, windows.rows))), zeros)
        memory = start_of(kernel, factor_view(kernel.low, indirect.view, op))
        taps = math.prod(dim.size for dim in windows.taps)
        return cls(memory, taps, run, kernel.stride(indirect.frame_stride), table)

    def start(self, row: Ssa, tap: Size, group: Size) -> Memory:
        own = self.memory + group * self.run
        if not self.table:
            return own + (row * self.taps + tap) * self.frame_stride
        frame = (self.table.frames + tap * self.table.rows + row).scalar().to_index()
        place = own + frame * self.frame_stride
        if not self.table.zeros:
            return place
        is_there = frame.compare("ge", 0)
        buffer = is_there.select(place.memref, self.table.zeros.memref)
        return replace(place, memref=buffer, offset=is_there.select(frame.code.index(place.offset), 0))


def _dense(low: Lowering, source: Value, dims: Sequence[DimExpr]) -> View:
    view = view_of(low, source)
    return view if view.is_contiguous(dims) else View.whole(low.code.arrange(low[source], dims))
