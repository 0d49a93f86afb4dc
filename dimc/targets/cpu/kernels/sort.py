"""The sort kernel: a stable radix sort of each row, from the least significant digit on.

A histogram of the most significant digit first shows which elements can reach the wanted ranks, and only those are
sorted. So the time is linear in the row, and the best few of a long row cost two passes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.host import product
from dimc.targets.emit.mlir_types import I32
from dimc.targets.emit.summation import most_terms
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount
from dimc.targets.rules import RULES

_DIGIT_BITS = 11
_DIGITS = 2**_DIGIT_BITS
_SHIFTS = (0, 11, 22)
_TOP_SHIFT = 32 - _DIGIT_BITS
_SHORTEST_ROW = 64  # A shorter one does not repay the histograms.
_FEWEST_ELEMENTS = 4096  # For a worker.
_SIGN = -(2**31)
_LARGEST = 2**31 - 1
_INFINITY = 0x7F800000


def lower(machine: Machine, low: Lowering, op: ops.Sort, value: Value) -> SsaTensor | None:
    host = low.code
    (keys,) = low.operands(value)
    if keys.dtype not in ("float32", "int32") or most_terms([op.dim]) < _SHORTEST_ROW:
        return RULES[ops.Sort](low, op, value)
    rows = value.dims[:-1]

    kernel = Kernel(low, machine, "sort")
    source = kernel.input(host.arrange(keys, [*rows, op.dim]))
    out = kernel.output(value.dims, "int32")
    fewest = host.index(_FEWEST_ELEMENTS).ceildiv(host.width(op.dim))
    share = share_of(kernel, host.index(product(map(host.width, rows))), fewest, fewest)
    size = kernel.size(host.width(op.dim))
    wanted = kernel.size(host.width(op.ranks))
    scratch = kernel.output([host.new_dim(share.workgroups), DimExpr(4), op.dim], "int32")
    scratch += kernel.workgroup(0) * size * 4
    sorter = _RadixSort(kernel, kernel.stack(_DIGITS, "int32"))
    with kernel.loop(share.start, share.stop) as row:
        entries = _Entries(scratch, scratch + size)
        spare = _Entries(scratch + size * 2, scratch + size * 3)
        with kernel.loop(0, size) as at:
            (entries.keys + at).set_scalar(_ordered_bits((source + row * size + at).scalar(), op.descending))
        count = sorter.select(entries, size, wanted)
        for shift in _SHIFTS:
            sorter.distribute(entries, spare, count, shift)
            entries, spare = spare, entries
        with kernel.loop(0, wanted) as rank:
            found = (entries.positions + rank.min(count - 1)).scalar()
            (out + row * wanted + rank).set_scalar(rank.compare("lt", size).select(found, rank.to_int32()))
    return kernel.dispatch([share.workgroups], Amount(len(_SHIFTS), [*rows, op.dim]))


def _ordered_bits(key: Ssa, descending: bool) -> Ssa:
    """Bits that, read without a sign, ascend in the wanted order. Both zeros are equal, and so are all NaN."""
    if key.is_float:
        bits = key.convert("arith.bitcast", I32)
        magnitude = bits & bits.like(_LARGEST)
        signed = bits.compare("lt", 0).select(magnitude * -1, magnitude)
        key = magnitude.compare("le", _INFINITY).select(signed, _LARGEST)
    return key ^ (_LARGEST if descending else _SIGN)


def _digit(key: Ssa, shift: int) -> Ssa:
    digit: Ssa = key.call("arith.shrui", shift) % _DIGITS
    return digit.to_index()


@dataclass(frozen=True)
class _Entries:
    keys: Memory
    positions: Memory


@dataclass(frozen=True)
class _RadixSort:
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

    def select(self, entries: _Entries, size: Ssa, wanted: Ssa) -> Ssa:
        """Move the keys that may be among the `wanted` first to the front, with their positions, and count them."""
        self.count_digits(entries.keys, size, _TOP_SHIFT)

        def keep(at: Ssa, kept: Sequence[Ssa]) -> list[Ssa]:
            key = (entries.keys + at).scalar()
            (entries.keys + kept[0]).set_scalar(key)
            (entries.positions + kept[0]).set_scalar(at.to_int32())
            is_candidate = (self.starts + _digit(key, _TOP_SHIFT)).scalar().to_index().compare("lt", wanted)
            return [is_candidate.select(kept[0] + 1, kept[0])]

        return self.kernel.fori_loop(0, size, 1, [self.kernel.index(0)], keep)[0]

    def distribute(self, source: _Entries, target: _Entries, count: Ssa, shift: int) -> None:
        self.count_digits(source.keys, count, shift)
        with self.kernel.loop(0, count) as at:
            key = (source.keys + at).scalar()
            counter = self.starts + _digit(key, shift)
            place = counter.scalar()
            counter.set_scalar(place + 1)
            (target.keys + place.to_index()).set_scalar(key)
            (target.positions + place.to_index()).set_scalar((source.positions + at).scalar())
