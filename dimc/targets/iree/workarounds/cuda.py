"""The workarounds that only CUDA needs."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_

import numpy as np

from dimc.format.dtypes import Array, stored_itemsize
from dimc.ir.dims import DimExpr
from dimc.ir.types import Scalar
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.mlir_types import Type
from dimc.targets.common.emit.summation import is_long_sum, staged_reduce
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode


class _Fusible(Flag):
    """What IREE may fuse into whatever uses a tensor."""

    NOTHING = 0
    SLICE = auto()
    GATHER = auto()
    REDUCTION = auto()
    SMALL_CONSTANT = auto()
    NEGATION = auto()  # Or the constant -1, which makes one of a product.


class CudaCode(TensorCode):
    """Emits tensor ops so that they avoid IREE's faults on CUDA.

    A gather ignores the strides of a slice that it is fused with, and reads past the end when it is fused with a
    reduction. Only those pairs are kept apart, since each cut costs a launch.
    """

    # Beside narrower values, IREE plans to reduce these across a warp, which it can do only up to 32 bits.
    WIDE_DTYPES: tuple[str, ...] = ("float64", "int64")

    # Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor.
    KERNEL_ATTRIBUTES = ("nvvm.minctasm = 1 : i32",)

    _MOST_INLINED_BYTES = 256  # IREE copies a constant up to this size into the kernels that read it.
    _CONSTANTS = ("stablehlo.constant", "util.global.load")
    _ORIGINS = (
        (("stablehlo.slice", "tensor.extract_slice"), _Fusible.SLICE),
        (("stablehlo.negate",), _Fusible.NEGATION),
        (("stablehlo.reduce", "stablehlo.dot_general", "linalg.contract"), _Fusible.REDUCTION),
    )

    def __init__(self) -> None:
        super().__init__()
        self._fused: dict[str, _Fusible] = {}
        # Inside a `generate`: the tensors that it gathers from, and the lines that must precede it.
        self._sources: dict[str, SsaTensor] | None = None
        self._prologue: list[str] = []

    def _fused_with(self, names: Iterable[object]) -> _Fusible:
        return reduce(or_, (self._fused.get(str(name), _Fusible.NOTHING) for name in names), _Fusible.NOTHING)

    def _cut(self, tensor: SsaTensor, kind: _Fusible) -> SsaTensor:
        return self.unfused(tensor) if kind in self._fused_with([tensor]) else tensor

    def value(self, text: str, type: Type) -> Ssa:
        result = super().value(text, type)
        if str(type).startswith("tensor"):
            own = next((kind for ops, kind in self._ORIGINS if text.lstrip('"').startswith(ops)), _Fusible.NOTHING)
            self._fused[result.name] = own | self._fused_with(re.findall(r"%\d+", text))
        return result

    def define(self, text: str, dims: Sequence[DimExpr], dtype: str) -> SsaTensor:
        result = super().define(text, dims, dtype)
        if dims and text.startswith(self._CONSTANTS):
            size = math.prod(dim.size for dim in dims) * stored_itemsize(dtype)
            if size <= self._MOST_INLINED_BYTES:
                self._fused[str(result)] |= _Fusible.SMALL_CONSTANT
        return result

    def literal(self, value: Array | Scalar, dtype: str, dims: Sequence[DimExpr] = ()) -> SsaTensor:
        result = super().literal(value, dtype, dims)
        if np.all(np.asarray(value) == -1):
            self._fused[str(result)] |= _Fusible.NEGATION
        return result

    def map(self, name: str, *operands: SsaTensor | Scalar) -> SsaTensor:
        result = super().map(name, *operands)
        if name not in ("negate", "multiply", "divide"):
            self._fused[str(result)] &= ~_Fusible.NEGATION
        return result

    def unfused(self, tensor: SsaTensor) -> SsaTensor:
        result = super().unfused(tensor)
        del self._fused[str(result)]
        return result

    def element(self, tensor: SsaTensor, position: Sequence[Size] = ()) -> Ssa:
        if self._sources is None:
            return super().element(tensor, position)
        if str(tensor) not in self._sources:
            start = len(self.lines)
            self._sources[str(tensor)] = self._cut(tensor, _Fusible.SLICE)
            self._prologue += self.lines[start:]
            del self.lines[start:]
        return super().element(self._sources[str(tensor)], position)

    def to_host(self, scalars: Sequence[SsaTensor]) -> list[Ssa]:
        """Fetch scalars from the device.

        IREE copies each element on its own anyway, and would first copy it out of their vector.
        """
        return [*map(self.element, scalars)]

    def generate(
        self,
        dims: Sequence[DimExpr],
        dtype: str,
        inputs: Sequence[SsaTensor],
        body: Callable[[Position, Sequence[Ssa]], Ssa],
    ) -> SsaTensor:
        inputs = self._apart(inputs)
        start = len(self.lines)
        self._sources = {}
        result = super().generate(dims, dtype, inputs, body)
        self.lines[start:start] = self._prologue
        fused = self._fused_with(inputs) | (_Fusible.GATHER if self._sources else _Fusible.NOTHING)
        self._sources = None
        self._prologue = []
        if _Fusible.GATHER | _Fusible.REDUCTION in fused:  # Only its body shows that this op is a gather.
            return self.generate(dims, dtype, [self._cut(each, _Fusible.REDUCTION) for each in inputs], body)
        self._fused[str(result)] = fused
        return result

    def concat(self, tensors: Sequence[SsaTensor], axis: int, whole: DimExpr) -> SsaTensor:
        """Concatenate tensors. IREE turns a concatenation into a gather from its pieces."""
        joined = super().concat(tensors, axis, whole)
        self._fused[str(joined)] |= _Fusible.GATHER
        return joined

    def slice(self, tensor: SsaTensor, whole: DimExpr, part: DimExpr, start: Size = 0) -> SsaTensor:
        """Slice a tensor.

        IREE moves a slice up to the operands of elementwise ops, and crashes on one of a constant in a kernel.
        """
        return super().slice(self._cut(tensor, _Fusible.SMALL_CONSTANT), whole, part, start)

    def line_up(self, operands: Sequence[SsaTensor | Scalar]) -> list[SsaTensor]:
        tensors = iter(self._apart([each for each in operands if isinstance(each, SsaTensor)]))
        return super().line_up([next(tensors) if isinstance(each, SsaTensor) else each for each in operands])

    def _apart(self, operands: Sequence[SsaTensor]) -> Sequence[SsaTensor]:
        """Cut an elementwise op's operands so that IREE cannot fuse a gather in one with a reduction in another."""
        if _Fusible.GATHER not in self._fused_with(operands):
            return operands
        return [self._cut(each, _Fusible.REDUCTION) for each in operands]

    def reduce(self, name: str, tensor: SsaTensor, dims: Sequence[DimExpr], identity: Scalar) -> SsaTensor:
        if tensor.dtype in self.WIDE_DTYPES:
            return self.unfused(super().reduce(name, self.unfused(tensor), dims, identity))

        if name == "add":  # IREE would subtract the terms, and then no longer know the reduction.
            tensor = self._cut(tensor, _Fusible.NEGATION)

        def at_once(source: SsaTensor, along: Sequence[DimExpr]) -> SsaTensor:
            return TensorCode.reduce(self, name, self._cut(source, _Fusible.GATHER), along, identity)

        if is_long_sum(name, tensor, dims):
            return staged_reduce(self, name, tensor, dims, identity, at_once)
        return at_once(tensor, dims)
