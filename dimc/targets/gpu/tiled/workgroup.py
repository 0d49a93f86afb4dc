"""The builder of a GPU kernel in MLIR: its threads, its global and shared memory, and its dispatch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dimc.format.dtypes import FLOAT8
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Size, Ssa, listed
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import (
    BINDING,
    F16,
    F32,
    I1,
    I16,
    I32,
    INDEX,
    ScalarType,
    ShapedType,
    element_type,
    memref,
    vector,
)
from dimc.targets.common.emit.rounding import needs_rounding, rounded
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.emit.words import from_field, from_float8
from dimc.targets.common.views import extent
from dimc.targets.gpu.launching import ceildiv, dispatch
from dimc.targets.gpu.operands import Strided
from dimc.targets.iree.kernels.frame import KernelCode
from dimc.targets.iree.lowering.functions import Lowering

QUAD = vector(4)  # A quad is a vector of four float32s.
_LONGEST_AXIS = 32768  # Vulkan limits each axis of a grid, so the workgroups are numbered across two.
_POINTWISE_THREADS = 128
_SHARED = "#gpu.address_space<workgroup>"
_AT_ANY_OFFSET = "strided<[1], offset: ?>"


def lanes_of(quad: Ssa) -> list[Ssa]:
    return [quad.code.value(f"vector.extract {quad}[{lane}] : f32 from {QUAD}", F32) for lane in range(4)]


@dataclass(frozen=True)
class SharedScalars:
    memory: Ssa

    def load(self, place: Size) -> Ssa:
        code = self.memory.code
        return code.value(f"memref.load {self.memory}[{code.index(place)}] : {self.memory.type}", self.memory.element)

    def store(self, place: Ssa, value: Ssa) -> None:
        self.memory.code.line(f"memref.store {value}, {self.memory}[{place}] : {self.memory.type}")


@dataclass(frozen=True)
class SharedQuads:
    """Shared memory that is read and written four floats at a time."""

    memory: Ssa

    def _place(self, number: Size) -> str:
        return f"{self.memory}[{self.memory.code.index(number)}, {self.memory.code.index(0)}]"

    def load(self, number: Size) -> Ssa:
        code = self.memory.code
        operands = f"{self._place(number)}, {code.constant(0, F32)}"
        return code.value(f"vector.transfer_read {operands} {{in_bounds = [true]}} : {self.memory.type}, {QUAD}", QUAD)

    def store(self, number: Size, lanes: Sequence[Ssa]) -> None:
        code = self.memory.code
        quad = code.value(f"vector.from_elements {listed(lanes)} : {QUAD}", QUAD)
        operands = f"{quad}, {self._place(number)}"
        code.line(f"vector.transfer_write {operands} {{in_bounds = [true]}} : {QUAD}, {self.memory.type}")


class Workgroup(KernelCode):
    """A kernel as one thread of a workgroup sees it.

    `number` counts the workgroups, and `thread` the threads in one.
    """

    def __init__(self, low: Lowering, name: str, threads: int) -> None:
        super().__init__(low, name)
        self.threads = threads
        self._bound: dict[Ssa, tuple[SsaTensor, Ssa, Ssa]] = {}
        self.thread = self.value("gpu.thread_id x", INDEX)
        x, y = (self.value(f"stream.dispatch.workgroup.id[{axis}] : index", INDEX) for axis in range(2))
        self.number = y * _LONGEST_AXIS + x
        # SPIR-V wants `offset: ?` exactly where the offset is no constant 0, and only IREE knows that. So it never is.
        self._origin = self.value(f"util.optimization_barrier {self.index(0)} : index", INDEX)
        self._prologue = self.lines
        self.lines = []

    @contextmanager
    def _in_prologue(self) -> Iterator[None]:
        body = self.lines
        self.lines = self._prologue
        yield
        self.lines = body

    def _shared(self, shape: tuple[int, ...], element: ScalarType) -> Ssa:
        type = ShapedType("memref", shape, element, (_SHARED,))
        with self._in_prologue():
            return self.value(f"memref.alloc() : {type}", type)

    def shared_scalars(self, count: int, element: ScalarType = F32) -> SharedScalars:
        return SharedScalars(self._shared((count,), element))

    def shared_quads(self, count: int) -> SharedQuads:
        return SharedQuads(self._shared((count, 4), F32))

    def barrier(self) -> None:
        self.line("gpu.barrier")

    def _memory(self, tensor: SsaTensor) -> Ssa:
        if tensor.ssa not in self._bound:
            binding = self.fresh(BINDING)
            type = memref(None, I16 if tensor.dtype == "bfloat16" else element_type(tensor.dtype), _AT_ANY_OFFSET)
            with self._in_prologue():
                count = self.index(self.stride(extent(tensor.dims)))
                text = f"stream.binding.subspan {binding}[{self._origin}] : {BINDING} -> {type}{{{count}}}"
                self._bound[tensor.ssa] = tensor, binding, self.value(text, type)
        return self._bound[tensor.ssa][2]

    def _place(self, operand: Strided, indices: Sequence[Size], further: Size = 0) -> str:
        place = self.offset(operand.offsets) + further
        for axis, index in zip(operand.axes, indices, strict=True):
            for digit in axis[:-1]:
                radix = self.stride(digit.radix)
                place += self.index(index) % radix * self.stride(digit.stride)
                index = self.index(index) // radix
            if axis:
                place += index * self.stride(axis[-1].stride)
        memory = self._memory(operand.tensor)
        return f"{memory}[{self.index(place)}] : {memory.type}"

    def load(self, operand: Strided, *indices: Size) -> Ssa:
        """Load an element, as a float32, an int32 or a truth value."""
        if not (frames := operand.frames):
            return self._load(operand, indices)
        frame = self.load(frames.table, *indices)
        inside = frame.max(0) if frames.last is None else frame.max(0).min(frames.last)
        element = self._load(operand, indices, inside.to_index() * self.stride(frames.stride))
        return frame.compare("ge", 0).select(element, 0) if frames.has_gaps else element

    def _load(self, operand: Strided, indices: Sequence[Size], further: Size = 0) -> Ssa:
        """Load an element, and widen it from the type in which it is stored."""
        place = self._place(operand, indices, further)
        stored = self.value(f"memref.load {place}", self._memory(operand.tensor).element)
        if operand.fields:
            return from_field(stored, self.index(indices[1]) // operand.fields.repeats, operand.fields.bits)
        if operand.tensor.dtype == FLOAT8:
            return from_float8(stored)
        match operand.tensor.dtype:
            case "bool":
                return stored.compare("ne", 0)
            case "int8":
                return stored.convert("arith.sitofp", F32)
            case "float16":
                return stored.convert("arith.extf", F32)
            case "bfloat16":
                return stored.convert("arith.extui", I32).call("arith.shli", 16).convert("arith.bitcast", F32)
        return stored

    def load_factor(self, operand: Strided, op: ops.Contraction, *indices: Size) -> Ssa:
        element = self.load(operand, *indices)
        return rounded(element, op.operand_type) if needs_rounding(operand.tensor.dtype, op) else element

    def load_count(self, operand: Strided | None, most: Ssa, *indices: Size) -> Ssa:
        """Load a length or a position, clamped from 0 to `most`. In padding, the tensor may hold anything."""
        return self.load(operand, *indices).max(0).to_index().min(most) if operand else most

    def store(self, operand: Strided, value: Ssa, *indices: Size) -> None:
        if value.element == I1:
            value = value.convert("arith.extui", I32)
        elif operand.tensor.dtype == "float16":
            value = value.convert("arith.truncf", F16)
        elif operand.tensor.dtype == "bfloat16":
            bits = rounded(value, "bfloat16").convert("arith.bitcast", I32)
            value = bits.call("arith.shrui", 16).convert("arith.trunci", I16)
        self.line(f"memref.store {value}, {self._place(operand, indices)}")

    @contextmanager
    def shared_out(self, count: int) -> Iterator[Ssa]:
        """Deal out the numbers below `count` among the threads."""
        with self.loop(0, count, self.threads) as first:
            item = first + self.thread
            if count % self.threads:
                with self.when(item.compare("lt", count)):
                    yield item
            else:
                yield item

    def dispatch(self, workgroups: Size, out: Strided) -> SsaTensor:
        return self.dispatch_into(workgroups, [out])[0]

    def dispatch_into(self, workgroups: Size, outs: Sequence[Strided]) -> list[SsaTensor]:
        """Finish the kernel and dispatch it, and return what its outputs have become."""
        host = self.low.code
        body = self.lines
        self.lines = self._prologue
        with self.when(self.number.compare("lt", self.size(workgroups))):
            self.lines += body
        tensors = [tensor for tensor, _, _ in self._bound.values()]
        arguments = [*(binding for _, binding, _ in self._bound.values()), *self._sizes.values()]
        translation = f"pipeline = #iree_codegen.no_pipeline workgroup_size = [{self.threads}, 1, 1]"
        name = self._define(
            arguments,
            listed([f"translation_info = #iree_codegen.translation_info<{translation}>", *host.KERNEL_ATTRIBUTES]),
            self.lines,
        )
        count = host.index(workgroups)
        grid = [count.min(_LONGEST_AXIS), count.ceildiv(_LONGEST_AXIS), count.min(1)]
        return dispatch(host, f"@{name}::@{name}", grid, tensors, [*self._sizes], [each.tensor for each in outs])


class Pointwise(Workgroup):
    """A kernel with a thread for each position along some axes, each of which is a group of dims.

    `at` is the thread's position. Spare threads repeat the last, and for them `is_real` is false.
    """

    def __init__(self, low: Lowering, name: str, *groups: Sequence[DimExpr]) -> None:
        super().__init__(low, name, _POINTWISE_THREADS)
        extents = [product(map(low.code.extent, group)) for group in groups]
        self._count = product(extents)
        number = self.number * self.threads + self.thread
        self.is_real = number.compare("lt", self.size(self._count))
        number = number.min(self.size(self._count) - 1)
        inner: list[Ssa] = []
        for axis_extent in reversed(extents[1:]):
            inner.insert(0, number % self.size(axis_extent))
            number //= self.size(axis_extent)
        self.at = [number, *inner]

    def launch(self, *outs: Strided) -> list[SsaTensor]:
        return self.dispatch_into(ceildiv(self._count, self.threads), outs)
