"""The kernels for running sums.

The source and the result are [row, column]. A few threads share a tile of a row:

    for each tile of the row:
        each thread takes the running sums of a run of neighbouring elements
        scan the runs' totals in shared memory
        add the total of all earlier runs and tiles, and store

A long row has its tiles in parallel, and takes three launches: one sums each tile, one scans those sums, and one scans
each tile from the sum of the earlier ones on. Tiles have a fixed size and begin at the row's start, so a result depends
only on the elements up to its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import element_type
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.gpu.launching import ceildiv, fitted
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.accumulators import Accumulator, Total, either
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering

_THREADS = 128
_RUN = 8
_WARP = 32
_ADJACENT_ROWS = 8  # They fill a sector of memory.
_FEW_TILES = 4  # For this many, one launch that takes them in turn is faster than three.


@dataclass(frozen=True)
class _Tiling:
    """How rows are cut into tiles, each of which `lanes` threads share.

    Neighbouring threads take whatever lies next to each other in memory.
    """

    rows: Size
    columns: Size
    lanes: int
    are_rows_adjacent: bool

    @classmethod
    def of(cls, rows: Size, columns: Size, most_columns: int, are_rows_adjacent: bool) -> "_Tiling":
        # A row of unknown length is often short, and would leave most of a whole workgroup idle.
        most = _THREADS // _ADJACENT_ROWS if are_rows_adjacent else _THREADS if isinstance(columns, int) else _WARP
        return cls(rows, columns, fitted(ceildiv(most_columns, _RUN), most), are_rows_adjacent)

    @property
    def span(self) -> int:
        return self.lanes * _RUN

    @property
    def tiles(self) -> Size:
        return ceildiv(self.columns, self.span)


class _ScanKernel(Workgroup):
    """A kernel that scans tiles of rows.

    A workgroup has a few rows, and one of `shares` parts of each. Spare threads repeat the last row or column.
    """

    def __init__(self, low: Lowering, name: str, sums: Accumulator, tiling: _Tiling, shares: Size) -> None:
        super().__init__(low, name, _THREADS)
        self._sums = sums
        self._tiling = tiling
        rows = _THREADS // tiling.lanes
        self._lane_step, row_step = (rows, 1) if tiling.are_rows_adjacent else (1, tiling.lanes)
        self._workgroups = ceildiv(tiling.rows, rows) * shares
        self._columns = self.size(tiling.columns)
        self._shared_totals = [self.shared_scalars(_THREADS, element_type(sums.dtype)) for _ in range(sums.parts)]
        self.lane = self.thread // self._lane_step % tiling.lanes
        self.share = self.number % self.size(shares)
        own_row = self.number // self.size(shares) * rows + self.thread // row_step % rows
        self.is_real = own_row.compare("lt", self.size(tiling.rows))
        self.row = own_row.min(self.size(tiling.rows) - 1)

    def _thread_of(self, lane: Size) -> Ssa:
        return self.thread - self.lane * self._lane_step + lane * self._lane_step

    def _exchange(self, total: Total, *lanes: Size) -> list[Total]:
        """Give one's own total, and get those of other lanes."""
        for shared, part in zip(self._shared_totals, total, strict=True):
            shared.store(self.thread, part)
        self.barrier()
        others: list[Total] = [[shared.load(self._thread_of(lane)) for shared in self._shared_totals] for lane in lanes]
        self.barrier()
        return others

    def scan(self, tile: Ssa, read: Callable[[Ssa], Total], before: Total) -> tuple[list[Total], Total]:
        """The running sums in the thread's run, and that at the tile's end, all from `before` on."""
        sums = self._sums
        lanes = self._tiling.lanes
        first = tile * self._tiling.span + self.lane * _RUN
        run = [read((first + step).min(self._columns - 1)) for step in range(_RUN)]
        own = [*accumulate(run, sums.join)]
        so_far = own[-1]
        start = before
        if lanes > 1:
            for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
                (earlier,) = self._exchange(so_far, (self.lane - distance).max(0))
                so_far = either(self.lane.compare("ge", distance), sums.join(earlier, so_far), so_far)
            earlier, so_far = self._exchange(so_far, (self.lane - 1).max(0), lanes - 1)
            start = either(self.lane.compare("gt", 0), sums.join(before, earlier), before)
        return [sums.join(start, each) for each in own], sums.join(before, so_far)

    def scan_row(self, read: Callable[[Ssa], Total], write: Callable[[Ssa, Sequence[Total]], None]) -> None:
        def step(tile: Ssa, before: Total) -> Total:
            run, after = self.scan(tile, read, before)
            write(tile, run)
            return after

        self.fori_loop(0, self.size(self._tiling.tiles), 1, self._sums.identity(self), step)

    def write_totals(self, out: Strided, tile: Ssa, run: Sequence[Total]) -> None:
        for step, total in enumerate(run):
            column = tile * self._tiling.span + self.lane * _RUN + step
            with self.when(self.is_real & column.compare("lt", self._columns)):
                self._sums.store(self, out, total, self.row, column)

    def write_results(self, out: Strided, tile: Ssa, run: Sequence[Total]) -> None:
        """Store a tile's results.

        They pass through shared memory, so that neighbouring lanes store neighbouring columns.
        """
        pitch = _RUN + 1  # Spreads the runs over all banks.
        shared = self.shared_scalars(_THREADS * pitch, element_type(self._sums.dtype))
        for step, total in enumerate(run):
            shared.store(self.thread * pitch + step, self._sums.result(total))
        self.barrier()
        for step in range(_RUN):
            within = self.lane + step * self._tiling.lanes
            column = tile * self._tiling.span + within
            result = shared.load(self._thread_of(within // _RUN) * pitch + within % _RUN)
            with self.when(self.is_real & column.compare("lt", self._columns)):
                self.store(out, result, self.row, column)
        self.barrier()

    def launch(self, out: Strided) -> Strided:
        return replace(out, tensor=self.dispatch(self._workgroups, out))


def lower_cumulate(low: Lowering, op: ops.Cumulate, value: Value) -> SsaTensor:
    rows = value.type.without([op.dim])
    source = Strided.of(low, value.operands[0], rows, [op.dim])
    return running_sums(low, source, Strided.output(low.code, value.dims, value.dtype, rows, [op.dim]), rows, op.dim)


def running_sums(low: Lowering, source: Strided, out: Strided, rows: Sequence[DimExpr], dim: DimExpr) -> SsaTensor:
    """Compute running sums. Both operands have an axis for the `rows`, and one for `dim`."""
    code = low.code
    sums = Accumulator("sum", out.tensor.dtype)
    most_columns = most_terms([dim])
    tiling = _Tiling.of(product(map(code.extent, rows)), code.extent(dim), most_columns, not out.is_contiguous(1))
    is_long = most_columns > _FEW_TILES * tiling.span
    kernel = _ScanKernel(low, "scan", sums, tiling, tiling.tiles if is_long else 1)

    def read(column: Ssa) -> Total:
        return [kernel.load(source, kernel.row, column)]

    if is_long:
        ends = _sums_up_to_tiles(low, sums, tiling, source, rows, -(-most_columns // tiling.span))
        tile = kernel.share
        earlier = sums.load(kernel, ends, kernel.row, (tile - 1).max(0))
        run, _ = kernel.scan(tile, read, either(tile.compare("gt", 0), earlier, sums.identity(kernel)))
        kernel.write_results(out, tile, run)
    else:
        kernel.scan_row(read, lambda tile, run: kernel.write_results(out, tile, run))
    return kernel.launch(out).tensor


def _sums_up_to_tiles(
    low: Lowering, sums: Accumulator, tiling: _Tiling, source: Strided, rows: Sequence[DimExpr], most_tiles: int
) -> Strided:
    """The running sums at the end of each tile."""
    tiles = low.code.new_dim(tiling.tiles)
    totals, ends = (sums.buffer(low, rows, [tiles]) for _ in range(2))

    first = _ScanKernel(low, "scan_totals", sums, tiling, tiling.tiles)
    _, total = first.scan(first.share, lambda column: [first.load(source, first.row, column)], sums.identity(first))
    with first.when(first.is_real & first.lane.compare("eq", 0)):
        sums.store(first, totals, total, first.row, first.share)
    totals = first.launch(totals)

    second = _ScanKernel(low, "scan_tiles", sums, _Tiling.of(tiling.rows, tiling.tiles, most_tiles, False), 1)
    second.scan_row(
        lambda tile: sums.load(second, totals, second.row, tile), lambda tile, run: second.write_totals(ends, tile, run)
    )
    return second.launch(ends)
