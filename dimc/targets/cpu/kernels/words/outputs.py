"""Provides a value in the format of words that its reader multiplies.

The kernel that computes the value writes the words too if it can. Otherwise a kernel of their own converts it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.kernels.words.format import WordFormat
from dimc.targets.cpu.kernels.words.heads import HeadFormat
from dimc.targets.cpu.kernels.words.inputs import InputFormat
from dimc.targets.cpu.kernels.words.rounded import RoundedFormat
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

_FEWEST_ELEMENTS = 16384  # The least work that repays another worker, or another share.
_VECTORS_AT_ONCE = 8


@dataclass(frozen=True)
class NarrowOutput:
    """A kernel's further output: its result as the next kernel takes it."""

    kernel: Kernel
    format: WordFormat
    words: Memory

    @classmethod
    def of(cls, kernel: Kernel, format: WordFormat, dims: Sequence[DimExpr]) -> NarrowOutput:
        if isinstance(format, RoundedFormat):
            return cls(kernel, format, kernel.output(dims))
        host = kernel.low.code
        count = product(map(host.extent, dims)) // format.group * format.words
        return cls(kernel, format, kernel.output([host.new_dim(count)], "int32"))

    @classmethod
    def if_wanted(cls, kernel: Kernel, value: Value, dims: Sequence[DimExpr]) -> NarrowOutput | None:
        """Declare a narrow output if a later kernel wants one, and the last of `dims` is made of whole groups.

        The kernel must compute all of that dim in one piece.
        """
        format = wanted_format(kernel.machine, kernel.low, value)
        is_possible = format and dims and (dims[-1].dimension or 1) % format.group == 0
        return cls.of(kernel, format, dims) if format and is_possible else None

    def write(self, source: Memory, first: Size, count: Size) -> None:
        """Convert and store the `count` elements at `source`, which are the result's from `first` on."""
        format = self.format
        target = self.words + first // format.group * format.words
        groups = count // format.group
        most = max(_VECTORS_AT_ONCE * source.lanes // format.group, 1)
        together = math.gcd(groups, most) if isinstance(groups, int) else 1
        with self.kernel.loop(0, groups, together) as group:
            values = replace(source + group * format.group, lanes=together * format.group).vector()
            format.write(values, target + group * format.words)

    def keep_for(self, result: SsaTensor) -> SsaTensor:
        """Record the words as a copy of the result, once the kernel is dispatched."""
        self.kernel.low.copies[result.ssa, self.format] = self.kernel.written(self.words)
        return result


def wanted_format(machine: Machine, low: Lowering, value: Value) -> WordFormat | None:
    """The format of the first kernel that reads a float32 value in words."""
    return next(filter(None, _formats_read(machine, low, value)), None) if value.dtype == "float32" else None


def _formats_read(
    machine: Machine, low: Lowering, value: Value, *, is_whole: bool = True
) -> Iterator[WordFormat | None]:
    for user in low.body.users[value]:
        if isinstance(user.op, ops.FusedLinear) and user.operands[0] is value and is_whole:
            yield InputFormat.of(machine, low, user) or RoundedFormat.of(machine, user.op)
        elif isinstance(user.op, ops.PackedAttention) and value in user.operands[: user.op.FACTOR_COUNT]:
            yield HeadFormat.of(user.op, value) or RoundedFormat.of(machine, user.op)
        elif user.op.has(Trait.VIEW):
            yield from _formats_read(machine, low, user, is_whole=is_whole and user.op.has(Trait.KEEPS_ELEMENTS))


def words_of(kernel: Kernel, format: WordFormat, tensor: SsaTensor) -> Memory:
    """Declare a tensor's words in this format as an input. If no kernel has written them yet, emit one that does."""
    low = kernel.low
    if isinstance(format, InputFormat) and format.is_float and tensor.dtype == "bfloat16":
        return kernel.input_in_pairs(tensor)
    if (tensor.ssa, format) not in low.copies:
        _narrow(Kernel(low, kernel.machine, "narrow"), format, tensor)
    return kernel.input(low.copies[tensor.ssa, format])


def _narrow(kernel: Kernel, format: WordFormat, tensor: SsaTensor) -> None:
    host = kernel.low.code
    source = kernel.input(tensor)
    out = NarrowOutput.of(kernel, format, tensor.dims)
    fewest = _FEWEST_ELEMENTS // format.group
    share = share_of(kernel, host.index(product(map(host.extent, tensor.dims)) // format.group), fewest, fewest)
    first = share.start * format.group
    out.write(source + first, first, (share.stop - share.start) * format.group)
    kernel.dispatch([share.workgroups], Amount(1, tensor.dims))
    out.keep_for(tensor)
