"""A layer's input in the words that its dot product takes. If it can, the kernel that computes a value writes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dimc.format.panels import WORD_BITS, bias_of
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.ops.contraction import LARGEST_LEVEL, LEAST_RANGE, group_size
from dimc.ir.traits import Trait
from dimc.targets.cpu.dot_products import reinterpreted
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.right_factor import weight_bits
from dimc.targets.cpu.kernels.scheduling import share_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Size, Ssa
from dimc.targets.emit.host import product
from dimc.targets.emit.mlir_types import F32, I8, I16, I32
from dimc.targets.emit.rounding import rounded
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.kernels.views import Extent, divided
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount

# The words after a group's levels: its scale, and what takes the weights' bias or zero point out of its sums.
SCALE, UNBIASING, NEGATED_SUM = _TRAILER = range(3)
_FEWEST_ELEMENTS = 16384  # For a worker, and for a share.
_ROUNDER = 1.5 * 2**23  # Adding it leaves a small whole number in the lowest bits.


@dataclass(frozen=True)
class InputFormat:
    """Each `group` of consecutive elements becomes bfloat16s, or levels in fields of `bits` and a trailer.

    If the weights' fields are narrower, a word of them is used in two `parts`: its even fields, and then its odd ones.
    The levels lie in that order.
    """

    group: int
    bits: int
    parts: int
    is_float: bool

    @classmethod
    def of(cls, machine: Machine, low: Lowering, layer: Value) -> InputFormat | None:
        """None for a layer that multiplies float32."""
        assert isinstance(layer.op, ops.FusedLinear)
        bits = weight_bits(machine, low, layer)
        if not (dot := machine.dot_product(bits)):
            return None
        return cls(group_size(layer.op.weight_dims), dot.bits, dot.bits // bits, is_float=bits == 16)

    @property
    def level_words(self) -> int:
        return self.group * self.bits // WORD_BITS

    @property
    def words(self) -> int:
        """Of a group."""
        return self.level_words + (0 if self.is_float else len(_TRAILER))

    def in_words(self, elements: Extent) -> Extent:
        return divided(elements, self.group) * self.words

    def write_group(self, kernel: Kernel, source: Memory, target: Memory) -> None:
        values = replace(source, lanes=self.group).vector()
        if self.is_float:
            halves = rounded(values, "bfloat16").convert("arith.bitcast", I32).call("arith.shrui", 16)
            target.set_vector(reinterpreted(halves.convert("arith.trunci", I16), I32))
            return
        # Magnitudes are ordered as their bits are, and NaN comes last.
        magnitudes = values.call("math.absf").convert("arith.bitcast", I32)
        least = kernel.constant(LEAST_RANGE, F32).convert("arith.bitcast", I32)
        largest = kernel.across_lanes("maxsi", magnitudes).max(least).convert("arith.bitcast", F32)
        steps = (values * (largest.like(LARGEST_LEVEL) / largest)).call("math.roundeven")
        levels = (steps + _ROUNDER).convert("arith.bitcast", I32)
        fields = levels.convert("arith.trunci", I8 if self.bits == 8 else I16)
        target.set_vector(reinterpreted(self._in_parts(fields), I32))
        negated_sum = kernel.across_lanes("add", steps).call("arith.negf")
        trailer = target + self.level_words
        (trailer + SCALE).set_scalar((largest * (1 / LARGEST_LEVEL)).convert("arith.bitcast", I32))
        bits = [(each + _ROUNDER).convert("arith.bitcast", I32) for each in (negated_sum, negated_sum.like(0))]
        (trailer + UNBIASING).set_scalar((bits[0] - bits[1]) * bias_of(8))
        (trailer + NEGATED_SUM).set_scalar(negated_sum.convert("arith.bitcast", I32))

    def _in_parts(self, fields: Ssa) -> Ssa:
        if self.parts == 1:
            return fields
        span = self.parts * WORD_BITS // self.bits
        order = sorted(range(self.group), key=lambda at: (at // span, at % self.parts))
        text = f"vector.shuffle {fields}, {fields} {order} : {fields.type}, {fields.type}"
        return fields.code.value(text, fields.type)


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
