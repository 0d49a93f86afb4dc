"""A layer's input in the words that its dot product takes. If it can, the kernel that computes a value writes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dimc.format.panels import bias_of
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.ops.contraction import LEAST_RANGE, QUAD_LEVELS, group_size
from dimc.ir.traits import Trait
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import F32, I8, I32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import Extent, divided
from dimc.targets.cpu.dot_products import lane_count, reinterpreted
from dimc.targets.cpu.kernels.kernel import Kernel, Memory, bfloat16_bits, shuffled
from dimc.targets.cpu.kernels.linear.right_factor import multiplies_pairs, weight_bits
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

# The words after a group's levels: its scale, and what takes the weights' bias out of its sums. For 4-bit weights, that
# is the levels' negated sum as a float, which their zero points multiply.
SCALE = 0
CORRECTION = 1
_TRAILER_WORDS = 2
_FEWEST_ELEMENTS = 16384  # For a worker, and for a share.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small whole number in the lowest bits.


@dataclass(frozen=True)
class InputFormat:
    """Each `group` of consecutive elements becomes bfloat16s, or bytes of levels and a trailer.

    A word of 4-bit weights is used in two parts: its even fields, and then its odd ones. The levels lie in that order.
    """

    group: int
    weight_bits: int

    @classmethod
    def of(cls, machine: Machine, low: Lowering, layer: Value) -> InputFormat | None:
        """None for a layer that multiplies float32."""
        assert isinstance(layer.op, ops.FusedLinear)
        bits = weight_bits(machine, low, layer)
        if machine.takes_amx(layer.op):  # It converts either factor on its own.
            bits = 16 if multiplies_pairs(machine, layer.op) else 0
        return cls(group_size(layer.op.weight_dims), bits) if bits else None

    @property
    def is_float(self) -> bool:
        return self.weight_bits == 16

    @property
    def parts(self) -> int:
        return 2 if self.weight_bits == 4 else 1

    @property
    def level_words(self) -> int:
        return self.group // (2 if self.is_float else 4)

    @property
    def words(self) -> int:
        """Of a group."""
        return self.level_words + (0 if self.is_float else _TRAILER_WORDS)

    def in_words(self, elements: Extent) -> Extent:
        return divided(elements, self.group) * self.words

    def write_group(self, kernel: Kernel, source: Memory, target: Memory) -> None:
        values = replace(source, lanes=self.group).vector()
        if self.is_float:
            target.set_vector(reinterpreted(bfloat16_bits(rounded(values, "bfloat16")), I32))
            return
        # Twice the larger of the sum of a quad's positive features, and that of its negative ones.
        doubled = _quad_sums(values.call("math.absf")) + _quad_sums(values).call("math.absf")
        # Numbers without a sign are ordered as their bits are, and NaN comes last.
        least = kernel.constant(LEAST_RANGE, F32).convert("arith.bitcast", I32)
        magnitudes = doubled.call("math.absf").convert("arith.bitcast", I32)
        largest = kernel.across_lanes("maxsi", magnitudes).max(least).convert("arith.bitcast", F32)
        steps = (values * (largest.like(2 * QUAD_LEVELS) / largest)).call("math.roundeven")
        levels = _as_integer(steps).convert("arith.trunci", I8)
        in_parts = sorted(range(self.group), key=lambda at: (at // 8, at % self.parts))
        target.set_vector(reinterpreted(_picked(levels, in_parts), I32))
        trailer = target + self.level_words
        (trailer + SCALE).set_scalar((largest * (0.5 / QUAD_LEVELS)).convert("arith.bitcast", I32))
        negated_sum = kernel.across_lanes("add", steps).call("arith.negf")
        if self.weight_bits == 4:
            (trailer + CORRECTION).set_scalar(negated_sum.convert("arith.bitcast", I32))
        else:
            (trailer + CORRECTION).set_scalar(_as_integer(negated_sum) * bias_of(8))


def _as_integer(whole: Ssa) -> Ssa:
    """Unlike a conversion, this is defined for NaN too."""
    return (whole + _ROUNDER).convert("arith.bitcast", I32) - int(np.float32(_ROUNDER).view(np.int32))


def _picked(values: Ssa, lanes: Sequence[int]) -> Ssa:
    return shuffled(values, values, lanes)


def _quad_sums(values: Ssa) -> Ssa:
    """Of the features 0, 1, 4 and 5 of each 8, and of 2, 3, 6 and 7."""
    count = lane_count(values)
    pairs = _picked(values, range(0, count, 2)) + _picked(values, range(1, count, 2))
    first_lines = [at for at in range(count // 2) if at % 4 < 2]
    return _picked(pairs, first_lines) + _picked(pairs, [at + 2 for at in first_lines])


@dataclass(frozen=True)
class NarrowOutput:
    """A kernel's further output: its result as the next layer takes it."""

    kernel: Kernel
    format: InputFormat
    words: Memory

    @classmethod
    def of(cls, kernel: Kernel, format: InputFormat, dims: Sequence[DimExpr]) -> NarrowOutput:
        host = kernel.low.code
        count = product(map(host.width, dims)) // format.group * format.words
        return cls(kernel, format, kernel.output([host.new_dim(count)], "int32"))

    @classmethod
    def if_wanted(cls, kernel: Kernel, value: Value, dims: Sequence[DimExpr]) -> NarrowOutput | None:
        """For a kernel that finishes the last of `dims` at once."""
        format = wanted_format(kernel.machine, kernel.low, value)
        is_possible = format and dims and (dims[-1].dimension or 1) % format.group == 0
        return cls.of(kernel, format, dims) if format and is_possible else None

    def write(self, source: Memory, first: Size, count: Size) -> None:
        """The `count` elements at `source`, which are the result's from `first` on."""
        format = self.format
        target = self.words + first // format.group * format.words
        with self.kernel.loop(0, count // format.group) as group:
            format.write_group(self.kernel, source + group * format.group, target + group * format.words)

    def keep_for(self, result: SsaTensor) -> SsaTensor:
        """Once the kernel is dispatched."""
        self.kernel.low.copies[result.ssa, self.format] = self.kernel.written(self.words)
        return result


def wanted_format(machine: Machine, low: Lowering, value: Value) -> InputFormat | None:
    """That of the first layer that reads a float32 value in words."""
    layers = _layers_reading(low.body, value) if value.dtype == "float32" else ()
    return next(filter(None, (InputFormat.of(machine, low, layer) for layer in layers)), None)


def _layers_reading(function: Block, value: Value) -> Iterator[Value]:
    for user in function.users[value]:
        if isinstance(user.op, ops.FusedLinear) and user.operands[0] is value:
            yield user
        elif user.op.has(Trait.VIEW) and user.op.has(Trait.KEEPS_ELEMENTS):
            yield from _layers_reading(function, user)


def words_of(kernel: Kernel, format: InputFormat, tensor: SsaTensor) -> Memory:
    low = kernel.low
    if format.is_float and tensor.dtype == "bfloat16":
        return kernel.input_in_pairs(tensor)
    if (tensor.ssa, format) not in low.copies:
        _narrow(Kernel(low, kernel.machine, "narrow"), format, tensor)
    return kernel.input(low.copies[tensor.ssa, format])


def _narrow(kernel: Kernel, format: InputFormat, tensor: SsaTensor) -> None:
    host = kernel.low.code
    source = kernel.input(tensor)
    out = NarrowOutput.of(kernel, format, tensor.dims)
    fewest = _FEWEST_ELEMENTS // format.group
    share = share_of(kernel, host.index(product(map(host.width, tensor.dims)) // format.group), fewest, fewest)
    first = share.start * format.group
    out.write(source + first, first, (share.stop - share.start) * format.group)
    kernel.dispatch([share.workgroups], Amount(1, tensor.dims))
    out.keep_for(tensor)
