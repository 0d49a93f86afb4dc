"""What becomes of a linear kernel's results: they are stored, or only each row's largest is kept.

A sink is given a row as its position in the kernel's `RowList`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dimc.ir.dims import DimExpr
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Size, Ssa
from dimc.targets.emit.mlir_types import F32
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount

_FEWEST_ROWS = 256  # For a worker that finds winners.


@dataclass(frozen=True)
class StoreSink:
    out: Memory
    rows: RowList
    columns: int

    @contextmanager
    def block(self, first_row: Ssa, end_row: Ssa) -> Iterator[StoreSink]:
        yield self

    def places(self, row: Ssa) -> Sequence[Memory]:
        """What is worth prefetching."""
        return [self.out + self.rows[row] * self.columns]

    def write(self, values: Ssa, row: Ssa, column: Ssa, mask: Ssa | None) -> None:
        (self.out + self.rows[row] * self.columns + column).set_vector(values, mask)


@dataclass(frozen=True)
class ArgmaxSink:
    """A candidate is a score and its column. Each lane keeps one for each row of a block, and each workgroup writes one
    for every row. They begin as -inf in column 0, which is the answer if nothing beats it."""

    kernel: Kernel
    out: Memory
    rows: RowList
    lanes: Memory
    first_row: Size = 0

    @classmethod
    def of(cls, kernel: Kernel, workgroups: Ssa, count: Ssa, rows: RowList, block_rows: int) -> ArgmaxSink:
        out = kernel.output([*map(kernel.low.code.new_dim, (workgroups, count)), DimExpr(2)])
        out += kernel.workgroup(0) * kernel.size(count) * 2
        with kernel.loop(0, kernel.size(count)) as row:
            for offset, number in enumerate((-math.inf, 0)):
                (out + row * 2 + offset).set_scalar(kernel.constant(number, F32))
        return cls(kernel, out, rows, kernel.stack(block_rows * 2 * kernel.machine.lanes))

    def _candidates(self, row: Ssa) -> list[Memory]:
        return [self.lanes + ((row - self.first_row) * 2 + half) * self.lanes.lanes for half in range(2)]

    @contextmanager
    def block(self, first_row: Ssa, end_row: Ssa) -> Iterator[ArgmaxSink]:
        kernel = self.kernel
        own = dataclasses.replace(self, first_row=first_row)
        with kernel.loop(first_row, end_row) as row:
            for place, number in zip(own._candidates(row), (-math.inf, 0), strict=True):
                place.set_vector(kernel.splat(number))
        yield own
        with kernel.loop(first_row, end_row) as row:
            scores, columns = (place.vector() for place in own._candidates(row))
            best = kernel.across_lanes("maximumf", scores)
            is_best = scores.compare("eq", best) | _is_nan(scores)
            place = self.out + self.rows[row] * 2
            place.set_scalar(best)
            (place + 1).set_scalar(kernel.across_lanes("minimumf", is_best.select(columns, math.inf)))

    def places(self, row: Ssa) -> Sequence[Memory]:
        return []

    def write(self, values: Ssa, row: Ssa, column: Ssa, mask: Ssa | None) -> None:
        places = self._candidates(row)
        type = self.kernel.machine.vector
        offsets = self.kernel.value(f"arith.constant dense<{[*map(float, range(self.lanes.lanes))]}> : {type}", type)
        new = (
            mask.select(values, -math.inf) if mask else values,
            offsets + column.to_int32().convert("arith.sitofp", F32),
        )
        for place, each in zip(places, _better([place.vector() for place in places], new), strict=True):
            place.set_vector(each)


def _is_nan(x: Ssa) -> Ssa:
    return x.compare("ne", x)


def _better(earlier: Sequence[Ssa], later: Sequence[Ssa]) -> list[Ssa]:
    """Of two candidates. NaN wins, and a tie goes to the earlier."""
    wins = ~(later[0].compare("le", earlier[0]) | _is_nan(earlier[0]))
    return [*map(wins.select, later, earlier)]


def winners(machine: Machine, low: Lowering, candidates: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
    """The column of each row's best candidate. A later workgroup has a row's later columns."""
    kernel = Kernel(low, machine, "argmax")
    (workgroups, rows) = map(low.code.size, candidates.dims[:2])
    source = kernel.input(candidates)
    out = kernel.output(dims)
    share = share_of(kernel, low.code.index(rows), _FEWEST_ROWS, _FEWEST_ROWS)
    with kernel.loop(share.start, share.stop) as row:

        def candidate(workgroup: Size) -> list[Ssa]:
            return [(source + (row + workgroup * kernel.size(rows)) * 2 + half).scalar() for half in range(2)]

        _, column = kernel.fori_loop(
            1, kernel.size(workgroups), 1, candidate(0), lambda at, best: _better(best, candidate(at))
        )
        (out + row).set_scalar(column)
    return kernel.dispatch([share.workgroups], Amount(1, candidates.dims[:2]))
