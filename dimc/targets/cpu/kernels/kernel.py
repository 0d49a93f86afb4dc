"""What every CPU kernel is written with: its buffers, its arguments, vector operations and its dispatch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.format.dtypes import FLOAT8, stored_itemsize
from dimc.ir.dims import DimExpr
from dimc.ir.types import TensorType
from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import BINDING, F16, F32, I1, I8, I16, I32, INDEX, element_type, memref, vector
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.emit.words import from_float8
from dimc.targets.cpu.dot_products import pshufb
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.frame import KernelCode
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount

# A worker of IREE's claims 8 workgroups at a time, which leaves two workers with 16 and 8 of 24. So only every eighth
# workgroup has work, and each claim is one piece of it.
_CLAIM = 8
MOST_PREFETCHED = 128  # The most features of a token to prefetch. The processor follows a longer run by itself.
_LINE_BYTES = 64
_NARROW = {"float16": I16, "bfloat16": I16, "int8": I8, FLOAT8: I8}
_PIPELINE = "translation_info = #iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<Default>>"


@dataclass(frozen=True)
class Memory:
    """A place in a flat buffer. `memory + n` is the place `n` elements further on."""

    memref: Ssa
    lanes: int
    offset: Size = 0
    dtype: str = "float32"
    rounded_to: str = "float32"  # Vectors are rounded to this type as they are loaded.

    def __add__(self, distance: Size) -> Memory:
        return dataclasses.replace(self, offset=self.offset + distance)

    def _place(self) -> str:
        return f"{self.memref}[{self.memref.code.index(self.offset)}]"

    def scalar(self) -> Ssa:
        """Load one element. Like a vector, a narrow number is widened to float32."""
        stored = self.memref.code.value(f"memref.load {self._place()} : {self.memref.type}", self.memref.element)
        return _widened(stored, self.dtype)

    def set_scalar(self, value: Ssa) -> None:
        self.memref.code.line(f"memref.store {self._narrowed(value)}, {self._place()} : {self.memref.type}")

    def vector(self, mask: Ssa | None = None) -> Ssa:
        """Load a vector. The lanes that `mask` turns off are not read, and hold 0."""
        return rounded(_widened(self._loaded(mask), self.dtype), self.rounded_to)

    def _loaded(self, mask: Ssa | None) -> Ssa:
        code = self.memref.code
        type = vector(self.lanes, self.memref.element)
        if mask is None:
            return code.value(f"vector.load {self._place()} : {self.memref.type}, {type}", type)
        operands = f"{self._place()}, {mask}, {code.constant(0, type)}"
        return code.value(f"vector.maskedload {operands} : {self.memref.type}, {mask.type}, {type} into {type}", type)

    def set_vector(self, value: Ssa, mask: Ssa | None = None) -> None:
        code = self.memref.code
        value = self._narrowed(value)
        if mask is None:
            code.line(f"vector.store {value}, {self._place()} : {self.memref.type}, {value.type}")
        else:
            code.line(
                f"vector.maskedstore {self._place()}, {mask}, {value} : {self.memref.type}, {mask.type}, {value.type}"
            )

    def _narrowed(self, value: Ssa) -> Ssa:
        """Convert a float32 to the type in which it is stored. The value has been rounded already."""
        return bfloat16_bits(value) if self.dtype == "bfloat16" else value

    def prefetch(self, count: int = 1) -> None:
        """Ask for `count` elements in the second-level cache. They may lie outside the buffer."""
        for offset in range(0, count, _LINE_BYTES // stored_itemsize(self.dtype)):
            place = (self + offset)._place()
            self.memref.code.line(f"memref.prefetch {place}, read, locality<2>, data : {self.memref.type}")


def bfloat16_bits(value: Ssa) -> Ssa:
    """Return the bfloat16 bits of a float32 that has been rounded already."""
    return value.convert("arith.bitcast", I32).call("arith.shrui", 16).convert("arith.trunci", I16)


def shuffled(first: Ssa, second: Ssa, lanes: Sequence[int]) -> Ssa:
    """Pick lanes of two vectors. The lanes of `second` are numbered after those of `first`."""
    text = f"vector.shuffle {first}, {second} {[*lanes]} : {first.type}, {second.type}"
    return first.code.value(text, vector(len(lanes), first.element))


def _widened(bits: Ssa, dtype: str) -> Ssa:
    if dtype not in _NARROW:
        return bits
    if dtype == FLOAT8:
        return from_float8(bits)
    if dtype == "int8":
        return bits.convert("arith.sitofp", F32)
    if dtype == "float16":
        return bits.convert("arith.bitcast", F16).convert("arith.extf", F32)
    if isinstance(bits.code, Kernel) and bits.code.machine.is_avx2 and bits.type == vector(8, I16):
        # That takes one instruction beside the load, where extending and shifting take two.
        return pshufb(
            shuffled(bits, bits, range(16)), [at for lane in range(8) for at in (-1, -1, 2 * lane, 2 * lane + 1)]
        )
    return bits.convert("arith.extui", I32).call("arith.shli", 16).convert("arith.bitcast", F32)


def floats(dims: Sequence[DimExpr]) -> Amount:
    return Amount(4, dims)


class Kernel(KernelCode):
    """A CPU kernel that is being written.

    Declare what it reads and writes first, then write its body, then dispatch it.
    """

    def __init__(self, low: Lowering, machine: Machine, name: str) -> None:
        super().__init__(low, name)
        self.machine = machine
        self._inputs: dict[tuple[Ssa, str], tuple[SsaTensor, Ssa, Memory]] = {}
        self._outputs: list[tuple[TensorType, Ssa, Memory]] = []
        self._written: dict[Ssa, SsaTensor] = {}
        self._overwritten: SsaTensor | None = None
        self._read: dict[Ssa, SsaTensor] = {}
        self._allocations: list[str] = []

    def input(self, tensor: SsaTensor) -> Memory:
        return self._input(tensor, tensor.dtype, 1)

    def input_in_pairs(self, tensor: SsaTensor) -> Memory:
        """Declare an input of 16-bit numbers that is read as int32 words."""
        return self._input(tensor, "int32", 2)

    def _input(self, tensor: SsaTensor, dtype: str, together: int) -> Memory:
        self._read[tensor.ssa] = tensor
        tensor = tensor.backing or tensor  # Cutting it out could be a copy.
        if (tensor.ssa, dtype) not in self._inputs:
            self._inputs[tensor.ssa, dtype] = tensor, *self._bind(self._count(tensor.dims) // together, dtype)
        return self._inputs[tensor.ssa, dtype][2]

    def _count(self, dims: Sequence[DimExpr]) -> Size:
        return product(map(self.low.code.extent, dims))

    def output(self, dims: Sequence[DimExpr], dtype: str = "float32") -> Memory:
        binding, memory = self._bind(self._count(dims), dtype)
        self._outputs.append((TensorType(tuple(dims), dtype), binding, memory))
        return memory

    def written(self, output: Memory) -> SsaTensor:
        """Return an output's tensor after the dispatch."""
        return self._written[output.memref]

    def overwriting(self, tensor: SsaTensor) -> Memory:
        """Declare the first output, which takes the buffer of an input that nothing else needs."""
        self._overwritten = tensor
        return self.input(tensor)

    def _bind(self, elements: Size, dtype: str) -> tuple[Ssa, Memory]:
        binding = self.fresh(BINDING)
        type = memref(None, _NARROW.get(dtype) or element_type(dtype))
        count = self.size(elements)
        text = f"stream.binding.subspan {binding}[{self.index(0)}] : !stream.binding -> {type}{{{count}}}"
        return binding, Memory(self.value(text, type), self.machine.lanes, dtype=dtype)

    def stack(self, count: int, dtype: str = "float32") -> Memory:
        buffer = self.fresh(memref(count, _NARROW.get(dtype) or element_type(dtype)))
        self._allocations.append(f"{buffer} = memref.alloca() alignment = 64 : {buffer.type}")
        return Memory(buffer, self.machine.lanes, dtype=dtype)

    def workgroup(self, axis: int) -> Ssa:
        number = self.value(f"stream.dispatch.workgroup.id[{axis}] : index", INDEX)
        return number if axis else number // _CLAIM

    def opaque(self, offset: Size) -> Ssa:
        """Pass a number through empty assembly, so that LLVM cannot tell that it stays the same in a loop."""
        word = self.index(offset).to_int32()
        return self.value(f'llvm.inline_asm has_side_effects "", "=r,0" {word} : (i32) -> i32', I32).to_index()

    def splat(self, value: float) -> Ssa:
        return self.constant(value, self.machine.vector)

    def across_lanes(self, kind: str, values: Ssa) -> Ssa:
        reordering = " fastmath<reassoc>" if values.is_float else ""
        types = f"{values.type} into {values.element}"
        return self.value(f"vector.reduction <{kind}>, {values}{reordering} : {types}", values.element)

    def in_every_lane(self, combine: Callable[[Ssa, Ssa], Ssa], values: Ssa) -> Ssa:
        """Reduce across the lanes in a fixed order, and leave the result in every lane."""
        lanes = self.machine.lanes
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            values = combine(values, shuffled(values, values, [at ^ distance for at in range(lanes)]))
        return values

    def first_lane(self, values: Ssa) -> Ssa:
        return self.value(f"vector.extract {values}[0] : {values.element} from {values.type}", values.element)

    def lane_numbers(self, first: Size) -> Ssa:
        """Return a vector of consecutive int32s from `first` on."""
        type = vector(self.machine.lanes, I32)
        numbers = self.value(f"arith.constant dense<{[*range(self.machine.lanes)]}> : {type}", type)
        return numbers + self.index(first).to_int32()

    def transposed(self, vectors: Sequence[Ssa]) -> Sequence[Ssa]:
        """Transpose as many vectors as each has lanes.

        Each round interleaves the first half of them with the second.
        """
        lanes = len(vectors)
        halves = [[at // 2 + at % 2 * lanes + start for at in range(lanes)] for start in (0, lanes // 2)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(vectors[: lanes // 2], vectors[lanes // 2 :], strict=True)
            vectors = [shuffled(first, second, half) for first, second in pairs for half in halves]
        return vectors

    def horizontal_sums(self, vectors: Sequence[Ssa]) -> Ssa:
        """The sum of vector n in lane n. Each is added up in the same order, whichever lane it gets."""
        lanes = len(vectors)
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            own = [at + lanes if at & distance else at for at in range(lanes)]
            partners = [at ^ distance for at in own]
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [shuffled(first, second, own) + shuffled(first, second, partners) for first, second in pairs]
        return vectors[0]

    def first_lanes(self, count: Size, lanes: int | None = None) -> Ssa:
        """A mask of the first `count` lanes; `count` may be negative, or more than there are."""
        type = vector(lanes or self.machine.lanes, I1)
        return self.value(f"vector.create_mask {self.index(count)} : {type}", type)

    def dispatch(
        self, grid: Sequence[Size], flops: Amount, read: Sequence[Amount] = (), wrote: Sequence[Amount] = ()
    ) -> SsaTensor:
        """Run a grid of up to three axes of workgroups, and return the first output.

        The amounts are for the profile. `read` and `wrote` count bytes, by default those of all inputs and of the first
        output.
        """
        host = self.low.code
        name = self._finish()
        counts = listed(map(host.index, [grid[0] * _CLAIM, *grid[1:], 1, 1][:3]))
        tensors = [tensor for tensor, _, _ in self._inputs.values()]
        read = read or [Amount(stored_itemsize(each.dtype), each.dims) for each in self._read.values()]
        outputs: list[SsaTensor | TensorType] = [*filter(None, [self._overwritten])]
        outputs += [type for type, _, _ in self._outputs]
        wrote = wrote or [Amount(stored_itemsize(outputs[0].dtype), outputs[0].dims)]
        self.low.work.add(name, [flops], [*read, *wrote])
        types = [host.shaped_type(each.dims, each.dtype) for each in tensors] + [INDEX] * len(self._sizes)
        results = [host.fresh(host.type_of(each.dims, each.dtype)) for each in outputs]
        tie = f"{self._overwritten} as " if self._overwritten else ""
        signature = f"({listed(types)}) -> ({tie}{listed(host.shaped_type(each.dims, each.dtype) for each in outputs)})"
        operands = listed([*tensors, *self._sizes])
        host.line(f"{listed(results)} = flow.dispatch @{name}::@{name}[{counts}]({operands}) : {signature}")
        written = [SsaTensor(result, each.dims, each.dtype) for result, each in zip(results, outputs, strict=True)]
        fresh = written[1:] if self._overwritten else written
        self._written = {memory.memref: each for (_, _, memory), each in zip(self._outputs, fresh, strict=True)}
        return written[0]

    def _finish(self) -> str:
        arguments = [*(binding for _, binding, _ in self._inputs.values()), *self._sizes.values()]
        arguments += [binding for _, binding, _ in self._outputs]
        work = self.lines
        self.lines = []
        with self.when((self.value("stream.dispatch.workgroup.id[0] : index", INDEX) % _CLAIM).compare("eq", 0)):
            self.lines += work
        return self._define(arguments, _PIPELINE, [*self._allocations, *self.lines])
