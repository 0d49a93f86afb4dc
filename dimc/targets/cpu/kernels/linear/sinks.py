"""The sinks of the linear kernel, which take its results after the epilogue.

A sink stores them, as floats or as the next layer's words, or keeps only each row's largest.

A sink is given a row as its position in the kernel's `RowList`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.uses import rounding_of
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.words.format import WordFormat
from dimc.targets.cpu.kernels.words.inputs import InputFormat
from dimc.targets.cpu.kernels.words.outputs import NarrowOutput, wanted_format
from dimc.targets.cpu.kernels.words.rounded import RoundedFormat
from dimc.targets.cpu.machine import Machine, RegisterTile
from dimc.targets.iree.kernels.reuse import spent_operand
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_FEWEST_ROWS = 256  # The least work that repays another worker in the argmax kernel.
_WIDEST_SPAN = 64
_STAGED_ROWS = 96  # Their results lie on the stack, beside their sums.


class Sink:
    """What becomes of a linear layer's results.

    A worker takes a block of rows through spans of columns, which are panels or multiples of them.
    """

    span = 0

    def of_rows(self, rows: RowList) -> Sink:
        """The same sink for another list of rows."""
        raise NotImplementedError

    @contextmanager
    def block(self, first_row: Ssa, end_row: Ssa) -> Iterator[Sink]:
        yield self

    @contextmanager
    def piece(self, first_row: Ssa, end_row: Ssa, first_column: Ssa) -> Iterator[Sink]:
        """Yield the sink of some of a block's rows, in one span."""
        yield self

    def places(self, row: Ssa) -> Sequence[Memory]:
        """Return the starts of the rows of memory that this row's results go to, for prefetching."""
        return []

    def write(self, values: Ssa, row: Ssa, column: Ssa, mask: Ssa | None) -> None:
        raise NotImplementedError

    def result(self, written: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        """Return the layer's result, from the kernel's first output."""
        return written


def storing(
    kernel: Kernel,
    layer: Value,
    rows: RowList,
    row_dims: Sequence[DimExpr],
    column_dims: Sequence[DimExpr],
    tile: RegisterTile,
    block_rows: int,
) -> tuple[Sink, int]:
    """Choose the sink of a layer without an argmax. Return it, and the most rows that a block may then have."""
    low = kernel.low
    op = layer.op
    assert isinstance(op, ops.FusedLinear)
    dims = [*row_dims, *column_dims]
    columns = math.prod(dim.size for dim in column_dims)
    format = wanted_format(kernel.machine, low, layer)
    if format and (op.groups > 1 or not _has_whole_groups(columns, tile.width, format.group)):
        format = None
    span = math.lcm(format.group, tile.width) if format else tile.width
    if format and _is_only_multiplied(kernel, layer, column_dims, format):
        block_rows = min(block_rows, _STAGED_ROWS // tile.rows * tile.rows)
        narrow = NarrowOutput.of(kernel, format, dims)
        return _StagingSink(kernel.stack(block_rows * span), rows, columns, span, narrow), block_rows
    spent = spent_operand(low, layer, op.captured(layer.operands), layer.operands[:2], dims)
    out = kernel.overwriting(spent) if spent else kernel.output(dims, layer.dtype)
    if isinstance(format, RoundedFormat) and rounding_of(low.body, layer) == format.dtype:
        return _RoundingSink(out, rows, columns, tile.width, low=low, format=format), block_rows
    beside = NarrowOutput.of(kernel, format, dims) if format else None
    return _StoreSink(out, rows, columns, span, beside), block_rows


def _has_whole_groups(columns: int, panel_width: int, group: int) -> bool:
    """Whether the panels make up short spans, each of which holds whole groups of the next layer's features."""
    span = math.lcm(group, panel_width)
    padded = -(-columns // panel_width) * panel_width
    return span <= _WIDEST_SPAN and columns % group == 0 and padded % span == 0


def _is_only_multiplied(kernel: Kernel, layer: Value, column_dims: Sequence[DimExpr], format: WordFormat) -> bool:
    """Whether all readers are layers that take the result as it lies, in this format."""
    low = kernel.low
    return layer not in low.body.returned and all(
        isinstance(user.op, ops.FusedLinear)
        and user.op.dims == tuple(column_dims)
        and layer not in user.operands[1:]
        and InputFormat.of(kernel.machine, low, user) == format
        for user in low.body.users[layer]
    )


@dataclass(frozen=True)
class _StoreSink(Sink):
    """Stores the results. With a `narrow` output, it quantizes each piece while that is still in the cache."""

    out: Memory
    rows: RowList
    columns: int
    span: int = 0
    narrow: NarrowOutput | None = None

    def of_rows(self, rows: RowList) -> Sink:
        return dataclasses.replace(self, rows=rows)

    def place(self, row: Ssa, column: Size) -> Memory:
        return self.out + self.rows[row] * self.columns + column

    @contextmanager
    def piece(self, first_row: Ssa, end_row: Ssa, first_column: Ssa) -> Iterator[Sink]:
        yield self
        if narrow := self.narrow:
            count = (first_column.like(self.columns) - first_column).min(self.span)
            with narrow.kernel.loop(first_row, end_row) as row:
                first = self.rows[row] * self.columns + first_column
                narrow.write(self.place(row, first_column), first, count if self.columns % self.span else self.span)

    def places(self, row: Ssa) -> Sequence[Memory]:
        return [self.place(row, 0)]

    def write(self, values: Ssa, row: Ssa, column: Ssa, mask: Ssa | None) -> None:
        self.place(row, column).set_vector(values, mask)

    def result(self, written: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        return self.narrow.keep_for(written) if self.narrow else written


@dataclass(frozen=True, kw_only=True)
class _RoundingSink(_StoreSink):
    """Stores the results as all of their readers would round them."""

    low: Lowering
    format: RoundedFormat

    def write(self, values: Ssa, row: Ssa, column: Ssa, mask: Ssa | None) -> None:
        super().write(rounded(values, self.format.dtype), row, column, mask)

    def result(self, written: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        self.low.copies[written.ssa, self.format] = written
        return written


@dataclass(frozen=True)
class _StagingSink(_StoreSink):
    """Stores only the next layer's words. The floats stay on the stack, where `out` holds one piece of them."""

    def place(self, row: Ssa, column: Size) -> Memory:
        return self.out + row * self.span + column

    @contextmanager
    def piece(self, first_row: Ssa, end_row: Ssa, first_column: Ssa) -> Iterator[Sink]:
        shifted = dataclasses.replace(self, out=self.out + (first_row * self.span + first_column) * -1)
        with _StoreSink.piece(shifted, first_row, end_row, first_column) as sink:
            yield sink

    def places(self, row: Ssa) -> Sequence[Memory]:
        return []

    def result(self, written: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        """Return a placeholder for the floats. It is never read, but its users find the words by it."""
        assert self.narrow
        return self.narrow.keep_for(self.narrow.kernel.low.code.empty(dims, "float32"))


@dataclass(frozen=True)
class ArgmaxSink(Sink):
    """Keeps only the best column of each row.

    A candidate is a score and its column. Each lane keeps one for each row of a block, and each workgroup writes one
    for every row. They begin as -inf in column 0, which is the answer if nothing beats it.
    """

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

    def result(self, written: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
        return _winners(self.kernel.machine, self.kernel.low, written, dims)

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
    """Return the better of two candidates. NaN wins, and a tie goes to the earlier."""
    wins = ~(later[0].compare("le", earlier[0]) | _is_nan(earlier[0]))
    return [*map(wins.select, later, earlier)]


def _winners(machine: Machine, low: Lowering, candidates: SsaTensor, dims: Sequence[DimExpr]) -> SsaTensor:
    """Emit the kernel that picks the column of each row's best candidate.

    A later workgroup has a row's later columns, so a tie goes to the first column.
    """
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
