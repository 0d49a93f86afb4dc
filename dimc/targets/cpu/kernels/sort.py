"""The sort kernel: a stable radix sort of each row, from the least significant digit on.

The keys are [row, column], and the result is [row, rank]. Each workgroup has two buffers of keys and positions, between
which the passes move the entries. Workers share the rows:

    for each row:
        find a key that bounds the wanted ranks, and list the candidates up to it
        for each digit of 11 bits: count its values, take running sums, and move each entry to its place
        store the first positions

Only the elements that can reach the wanted ranks are sorted. To find them, the row is split into at least as many
interleaved parts as there are ranks. The parts' least keys could fill all ranks, so no key above them all is wanted.
The time is thus linear in the row, and the best few of a long row cost two passes of vector code. A few candidates are
not sorted by radix, but ranked by counting.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I32, INDEX, vector
from dimc.targets.common.emit.sort_keys import KEY_DTYPES, LAST_KEY, ordered_bits
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES

_DIGIT_BITS = 11
_DIGITS = 2**_DIGIT_BITS
_SHIFTS = (0, 11, 22)  # An odd number of passes ends in the other buffer.
_FEWEST_FOR_RADIX = 128  # Fewer do not repay the histograms.
_FEWEST_ELEMENTS = 4096  # The least work that repays another worker.
_SIGN = -(2**31)


def lower(machine: Machine, low: Lowering, op: ops.Sort, value: Value) -> SsaTensor | None:
    host = low.code
    (keys,) = low.operands(value)
    if keys.dtype not in KEY_DTYPES:
        return RULES[ops.Sort](low, op, value)
    rows = value.dims[:-1]

    kernel = Kernel(low, machine, "sort")
    source = kernel.input(host.arrange(keys, [*rows, op.dim]))
    out = kernel.output(value.dims, "int32")
    fewest = host.index(_FEWEST_ELEMENTS).ceildiv(host.extent(op.dim))
    share = share_of(kernel, host.index(product(map(host.extent, rows))), fewest, fewest)
    size = kernel.size(host.extent(op.dim))
    wanted = kernel.size(host.extent(op.ranks))
    scratch = kernel.output([host.new_dim(share.workgroups), DimExpr(4), op.dim], "int32")
    scratch += kernel.workgroup(0) * size * 4
    sorter = _RadixSort(kernel, kernel.stack(_DIGITS, "int32"))
    with kernel.loop(share.start, share.stop) as row:
        entries = _Entries(scratch, scratch + size)
        ordered = _Entries(scratch + size * 2, scratch + size * 3)
        count = _SortedRow(kernel, source + row * size, size, op.descending).select(entries, wanted)
        with kernel.when(count.compare("ge", _FEWEST_FOR_RADIX)):
            for shift, (before, after) in zip(_SHIFTS, cycle([(entries, ordered), (ordered, entries)])):
                sorter.distribute(before, after, count, shift)
        with kernel.when(count.compare("lt", _FEWEST_FOR_RADIX)):
            _place_by_counting(kernel, entries, ordered, count)
        with kernel.loop(0, wanted) as rank:
            found = (ordered.positions + rank.min(count - 1)).scalar()
            (out + row * wanted + rank).set_scalar(rank.compare("lt", size).select(found, rank.to_int32()))
    return kernel.dispatch([share.workgroups], Amount(len(_SHIFTS), [*rows, op.dim]))


def _digit(key: Ssa, shift: int) -> Ssa:
    digit: Ssa = (key ^ _SIGN).call("arith.shrui", shift) % _DIGITS
    return digit.to_index()


@dataclass(frozen=True)
class _Entries:
    keys: Memory
    positions: Memory


@dataclass(frozen=True)
class _SortedRow:
    """A row of keys that is to be sorted, from which the candidates are selected."""

    kernel: Kernel
    memory: Memory
    size: Ssa
    descending: bool

    def keys(self, at: Ssa) -> Ssa:
        return ordered_bits((self.memory + at).vector(), self.descending)

    def last_candidate(self, whole: Ssa, wanted: Ssa) -> Ssa:
        """Return an upper bound of the `wanted` least keys: the largest of the minima of the row's parts.

        The elements of a part lie `period` apart.
        """
        kernel = self.kernel
        lanes = self.memory.lanes
        period = wanted.ceildiv(lanes) * lanes
        type = vector(lanes, I32)

        def add_parts(start: Ssa, latest: Sequence[Ssa]) -> list[Ssa]:
            nothing = [kernel.constant(LAST_KEY, type)]
            (first,) = kernel.fori_loop(start, whole, period, nothing, lambda at, best: [best[0].min(self.keys(at))])
            return [latest[0].max(first)]

        (latest,) = kernel.fori_loop(0, period, lanes, [kernel.constant(_SIGN, type)], add_parts)
        return kernel.across_lanes("maxsi", latest)

    def select(self, entries: _Entries, wanted: Ssa) -> Ssa:
        """Fill `entries` with those that may be among the `wanted` first, and count them."""
        kernel = self.kernel
        lanes = self.memory.lanes
        whole = self.size // lanes * lanes
        last = self.last_candidate(whole, wanted)

        def keep(at: Ssa, kept: Sequence[Ssa]) -> list[Ssa]:
            key = ordered_bits((self.memory + at).scalar(), self.descending)
            (entries.keys + kept[0]).set_scalar(key)
            (entries.positions + kept[0]).set_scalar(at.to_int32())
            return [key.compare("le", last).select(kept[0] + 1, kept[0])]

        def keep_of_vector(at: Ssa, kept: Sequence[Ssa]) -> list[Ssa]:
            has_any = kernel.across_lanes("or", self.keys(at).compare("le", last))
            return [
                kernel.either(
                    has_any, INDEX, lambda: kernel.fori_loop(at, at + lanes, 1, kept, keep)[0], lambda: kept[0]
                )
            ]

        kept = kernel.fori_loop(0, whole, lanes, [kernel.index(0)], keep_of_vector)
        return kernel.fori_loop(whole, self.size, 1, kept, keep)[0]


def _place_by_counting(kernel: Kernel, source: _Entries, target: _Entries, count: Ssa) -> None:
    """Sort a few entries by counting.

    An entry's rank is the number of those that come before it. Only the positions are moved.
    """
    lanes = kernel.machine.lanes
    type = vector(lanes, I32)
    with kernel.loop(0, count) as own:
        key = (source.keys + own).scalar()

        def add(at: Ssa, before: Sequence[Ssa]) -> list[Ssa]:
            exists = kernel.first_lanes(count - at)
            keys = (source.keys + at).vector(exists)
            precedes = kernel.first_lanes(own - at).select(keys.compare("le", key), keys.compare("lt", key))
            return [(exists & precedes).select(before[0] + 1, before[0])]

        (before,) = kernel.fori_loop(0, count, lanes, [kernel.constant(0, type)], add)
        (target.positions + kernel.across_lanes("add", before).to_index()).set_scalar((source.positions + own).scalar())


@dataclass(frozen=True)
class _RadixSort:
    """Emits the passes of the radix sort, each a counting sort by one digit."""

    kernel: Kernel
    starts: Memory  # For each digit, how many keys have a smaller one.

    def count_digits(self, keys: Memory, count: Ssa, shift: int) -> None:
        kernel = self.kernel
        zero = kernel.constant(0, I32)
        with kernel.loop(0, _DIGITS) as digit:
            (self.starts + digit).set_scalar(zero)
        with kernel.loop(0, count) as at:
            counter = self.starts + _digit((keys + at).scalar(), shift)
            counter.set_scalar(counter.scalar() + 1)

        def accumulate(digit: Ssa, before: Sequence[Ssa]) -> list[Ssa]:
            own = (self.starts + digit).scalar()
            (self.starts + digit).set_scalar(before[0])
            return [before[0] + own]

        kernel.fori_loop(0, _DIGITS, 1, [zero], accumulate)

    def distribute(self, source: _Entries, target: _Entries, count: Ssa, shift: int) -> None:
        self.count_digits(source.keys, count, shift)
        with self.kernel.loop(0, count) as at:
            key = (source.keys + at).scalar()
            counter = self.starts + _digit(key, shift)
            place = counter.scalar()
            counter.set_scalar(place + 1)
            (target.keys + place.to_index()).set_scalar(key)
            (target.positions + place.to_index()).set_scalar((source.positions + at).scalar())
