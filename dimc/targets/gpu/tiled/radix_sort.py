"""The kernels of a stable radix sort, from the lowest digit up.

The keys and their positions are [row, column]. A workgroup sorts a tile of them in shared memory, and that is all that
a short row needs:

    for each digit of four bits:
        each thread counts the digits of its run of keys
        scan the counts, in the order of digits and then of threads
        move each key and its position to its place

A long row also has counts as [row, byte value, tile], and takes several launches for each byte:

    for each byte of the keys:
        sort every tile by it, and count each value
        take running sums of the counts, which say where each run of equal bytes belongs
        move the runs there
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import HANDLE, I32
from dimc.targets.common.emit.sort_keys import LAST_KEY, ordered_bits
from dimc.targets.common.emit.summation import most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.scan import running_sums
from dimc.targets.gpu.tiled.workgroup import Pointwise, SharedScalars, Workgroup
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.bisection import count_leading

_THREADS = 128
_RUN = 8
_TILE = _THREADS * _RUN
_BANKS = 32
_KEY_BITS = 32
_STEP_BITS = 4
_WORDS = 2**_STEP_BITS // 2  # A word holds two counters.
_HALF = 16
_PASS_BITS = 8
_BYTES = 2**_PASS_BITS

# An element's key, which is ordered as an unsigned number, and its first position.
Entry = Sequence[Ssa]


def _bits(word: Ssa, first: Ssa | int, count: int) -> Ssa:
    return word.call("arith.shrui", first) & word.like(2**count - 1)


class _PaddedShared:
    """Shared memory with a gap after each row of banks, so that the threads' runs begin in different banks."""

    def __init__(self, kernel: Workgroup) -> None:
        self._memory = kernel.shared_scalars(_TILE + _TILE // _BANKS, I32)

    def load(self, place: Ssa) -> Ssa:
        return self._memory.load(place + place // _BANKS)

    def store(self, place: Ssa, word: Ssa) -> None:
        self._memory.store(place + place // _BANKS, word)


class _TileSort(Workgroup):
    """A kernel that sorts the tile with its `number` in its `row`."""

    def __init__(self, low: Lowering, tiles: Size) -> None:
        super().__init__(low, "sort_tile", _THREADS)
        self.row = self.number // self.size(tiles)
        self.tile = self.number % self.size(tiles)
        self.keys = _PaddedShared(self)
        self.positions = _PaddedShared(self)
        self._counters = _PaddedShared(self)
        self._sums: SharedScalars = self.shared_scalars(_THREADS + _THREADS // _RUN, I32)

    def places(self) -> Iterator[tuple[Ssa, Ssa]]:
        """The thread's places in the tile and in the row. Neighbouring threads have neighbouring ones."""
        for number in range(_RUN):
            place = self.thread + number * _THREADS
            yield place, self.tile * _TILE + place

    def sort(self, read: Callable[[Ssa], Entry], first_bit: Ssa, bits: int) -> None:
        for place, column in self.places():
            self._put(place, read(column))
        self.barrier()
        with self.loop(first_bit, first_bit + bits, _STEP_BITS) as bit:
            self._step(bit.to_int32())

    def _put(self, place: Ssa, entry: Entry) -> None:
        self.keys.store(place, entry[0])
        self.positions.store(place, entry[1])

    def _step(self, bit: Ssa) -> None:
        """Sort the tile by one digit.

        Each thread counts the digits of its run. In the order of digits and threads, the counts give the places.
        """
        run = [self.thread * _RUN + number for number in range(_RUN)]
        entries = [(self.keys.load(place), self.positions.load(place)) for place in run]
        for number in range(_WORDS):
            self._counters.store(self.thread + number * _THREADS, self.constant(0, I32))
        ranks = []
        for key, _ in entries:
            digit = _bits(key, bit, _STEP_BITS)
            counter = (digit % _WORDS).to_index() * _THREADS + self.thread
            shift = digit // _WORDS * _HALF
            counts = self._counters.load(counter)
            self._counters.store(counter, counts + counts.like(1).call("arith.shli", shift))
            ranks.append((counter, shift, _bits(counts, shift, _HALF)))
        self.barrier()
        words = [*map(self._counters.load, run)]
        start, total = self._sums_before(sum(words[1:], words[0]))
        start += total.call("arith.shli", _HALF)  # The digits of the upper halves follow all of the lower ones.
        for place, word in zip(run, words, strict=True):
            self._counters.store(place, start)
            start += word
        self.barrier()
        for entry, (counter, shift, rank) in zip(entries, ranks, strict=True):
            self._put((_bits(self._counters.load(counter), shift, _HALF) + rank).to_index(), entry)
        self.barrier()

    def _sums_before(self, own: Ssa) -> tuple[Ssa, Ssa]:
        """The sum of the earlier threads' numbers, and that of all."""

        def scanned(first: Size, count: int, place: Ssa) -> tuple[Ssa, Ssa]:
            before = own.like(0)
            total = before
            for number in range(count):
                total += self._sums.load(first + number)
                before = place.compare("gt", number).select(total, before)
            return before, total

        self._sums.store(self.thread, own)
        self.barrier()
        group = self.thread // _RUN
        within, of_group = scanned(group * _RUN, _RUN, self.thread % _RUN)
        with self.when((self.thread % _RUN).compare("eq", 0)):
            self._sums.store(group + _THREADS, of_group)
        self.barrier()
        before, total = scanned(_THREADS, _THREADS // _RUN, group)
        return before + within, total


@dataclass(frozen=True)
class _RowSort:
    """The launches that sort the rows of one op."""

    low: Lowering
    op: ops.Sort
    value: Value

    @property
    def rows(self) -> Sequence[DimExpr]:
        return self.value.dims[:-1]

    @property
    def length(self) -> Ssa:
        """The length of a row, filled up to the number of ranks with keys that sort last.

        A rank without an element then holds its own number, as `ops.Sort` asks.
        """
        code = self.low.code
        return code.index(code.extent(self.op.dim)).max(code.extent(self.op.ranks))

    def _buffer(self, *dims: DimExpr) -> Strided:
        return Strided.output(self.low.code, [*self.rows, *dims], "int32", self.rows, *([dim] for dim in dims))

    def _given(self, kernel: _TileSort, column: Ssa) -> Entry:
        count = kernel.size(self.low.code.extent(self.op.dim))
        keys = Strided.of(self.low, self.value.operands[0], self.rows, [self.op.dim])
        key = ordered_bits(kernel.load(keys, kernel.row, column.min(count - 1)), self.op.descending)
        return column.compare("lt", count).select(key, LAST_KEY) ^ (-LAST_KEY - 1), column.to_int32()

    def in_one_tile(self) -> SsaTensor:
        code = self.low.code
        out = self._buffer(self.op.ranks)
        kernel = _TileSort(self.low, 1)
        kernel.sort(lambda column: self._given(kernel, column), kernel.index(0), _KEY_BITS)
        for place, _ in kernel.places():
            with kernel.when(place.compare("lt", kernel.size(code.extent(self.op.ranks)))):
                kernel.store(out, kernel.positions.load(place), kernel.row, place)
        return kernel.dispatch(product(map(code.extent, self.rows)), out)

    def in_passes(self) -> SsaTensor:
        code = self.low.code
        tiles = code.new_dim(self.length.ceildiv(_TILE))
        columns = code.new_dim(code.extent(tiles) * _TILE)
        entries: Sequence[Strided] = ()
        for bit in range(0, _KEY_BITS, _PASS_BITS):
            entries = self._move_runs(self._sort_tiles(entries, bit, tiles, columns), bit, tiles, columns)
        return entries[-1].tensor

    def _sort_tiles(self, entries: Sequence[Strided], bit: int, tiles: DimExpr, columns: DimExpr) -> list[Strided]:
        """Sort each tile by one byte. Return the keys, the positions, and the end and length of each value's run."""
        code = self.low.code
        values = DimExpr(_BYTES)
        outs = [self._buffer(columns), self._buffer(columns), self._buffer(tiles, values), self._buffer(values, tiles)]
        keys, positions, ends, counts = outs
        kernel = _TileSort(self.low, code.extent(tiles))
        first_bit = kernel.size(code.index(bit))  # So that the passes share one kernel.

        def read(column: Ssa) -> Entry:
            return [kernel.load(each, kernel.row, column) for each in entries] or self._given(kernel, column)

        def count_below(byte: Ssa) -> Ssa:
            def is_below(place: Ssa) -> Ssa:
                return _bits(kernel.keys.load(place), first_bit.to_int32(), _PASS_BITS).compare("lt", byte.to_int32())

            return count_leading(kernel.index(_TILE), kernel.index(_TILE.bit_length()), is_below).to_int32()

        kernel.sort(read, first_bit, _PASS_BITS)
        for place, column in kernel.places():
            kernel.store(keys, kernel.keys.load(place), kernel.row, column)
            kernel.store(positions, kernel.positions.load(place), kernel.row, column)
        share = _BYTES // _THREADS
        start = count_below(kernel.thread * share)
        for byte in (kernel.thread * share + number for number in range(share)):
            end = count_below(byte + 1)
            kernel.store(ends, end, kernel.row, kernel.tile, byte)
            kernel.store(counts, end - start, kernel.row, byte, kernel.tile)
            start = end
        tensors = kernel.dispatch_into(product(map(code.extent, [*self.rows, tiles])), outs)
        return [replace(out, tensor=tensor) for out, tensor in zip(outs, tensors, strict=True)]

    def _move_runs(self, by_tile: Sequence[Strided], bit: int, tiles: DimExpr, columns: DimExpr) -> list[Strided]:
        """Move the keys and positions into the order of this byte. The last byte moves only the wanted positions."""
        code = self.low.code
        keys, positions, ends, counts = by_tile
        runs = code.new_dim(code.extent(tiles) * _BYTES)
        flat = Strided.of_view(View.whole(counts.tensor), self.rows, counts.tensor.dims[-2:])
        totals = self._buffer(runs)
        totals = replace(totals, tensor=running_sums(self.low, flat, totals, self.rows, runs))
        is_last = bit + _PASS_BITS == _KEY_BITS
        wanted = self.op.ranks if is_last else columns
        outs = [self._buffer(wanted) for _ in range(1 if is_last else 2)]
        kernel = Pointwise(self.low, "move_runs", self.rows, [columns])
        row, column = kernel.at
        tile = column // _TILE
        entry = [kernel.load(each, row, column) for each in (keys, positions)]
        byte = _bits(entry[0], kernel.size(code.index(bit)).to_int32(), _PASS_BITS).to_index()
        end = kernel.load(totals, row, byte * kernel.size(code.extent(tiles)) + tile)
        place = (end - kernel.load(ends, row, tile, byte)).to_index() + column % _TILE
        with kernel.when(kernel.is_real & place.compare("lt", kernel.size(code.extent(wanted)))):
            for out, part in zip(outs, entry[-len(outs) :], strict=True):
                kernel.store(out, part, row, place)
        return [replace(out, tensor=tensor) for out, tensor in zip(outs, kernel.launch(*outs), strict=True)]


def radix_sort(low: Lowering, op: ops.Sort, value: Value) -> SsaTensor:
    code = low.code
    sort = _RowSort(low, op, value)
    if max(most_terms([op.dim]), most_terms([op.ranks])) <= _TILE:
        return sort.in_one_tile()
    if max(op.dim.dimension or 0, op.ranks.dimension or 0) > _TILE:
        return sort.in_passes()
    ways = (lambda: code.handle(sort.in_one_tile()), lambda: code.handle(sort.in_passes()))
    return code.held_by(code.either(sort.length.compare("le", _TILE), HANDLE, *ways), value.dims, "int32")
