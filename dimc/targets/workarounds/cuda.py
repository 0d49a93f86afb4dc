"""The forms that only CUDA needs."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_

from dimc.ir.dims import Dim
from dimc.ir.types import Scalar
from dimc.runtime.dtypes import stored_itemsize
from dimc.targets.code import Size, Ssa
from dimc.targets.host import Position
from dimc.targets.mlir_types import Type
from dimc.targets.summation import is_long_sum, staged_reduce
from dimc.targets.tensors import Tensor, TensorCode


class _Fused(Flag):
    """What IREE may fuse into whatever uses a tensor."""

    NOTHING = 0
    SLICE = auto()
    GATHER = auto()
    REDUCTION = auto()
    SMALL_CONSTANT = auto()


class CudaCode(TensorCode):
    """A gather ignores the strides of a slice that it is fused with, and reads past the end when it is fused with a
    reduction. Only those pairs are kept apart, since each cut costs a launch.
    """

    # Beside narrower values, IREE plans to reduce these across a warp, which it can do only up to 32 bits.
    WIDE_DTYPES: tuple[str, ...] = ("float64", "int64")

    # Left to itself, ptxas spills a few registers to fit one more block on a multiprocessor.
    KERNEL_ATTRIBUTES = ("nvvm.minctasm = 1 : i32",)

    _MOST_INLINED_BYTES = 256  # IREE copies a constant up to this size into the kernels that read it.
    _CONSTANTS = ("stablehlo.constant", "util.global.load")
    _ORIGINS = (
        (("stablehlo.slice", "tensor.extract_slice"), _Fused.SLICE),
        (("stablehlo.reduce", "stablehlo.dot_general", "linalg.contract"), _Fused.REDUCTION),
    )

    def __init__(self) -> None:
        super().__init__()
        self._fused: dict[str, _Fused] = {}
        # Inside a `generate`: the tensors that it gathers from, and the lines that must precede it.
        self._sources: dict[str, Tensor] | None = None
        self._prologue: list[str] = []

    def _fused_with(self, names: Iterable[object]) -> _Fused:
        return reduce(or_, (self._fused.get(str(name), _Fused.NOTHING) for name in names), _Fused.NOTHING)

    def _cut(self, tensor: Tensor, kind: _Fused) -> Tensor:
        return self.unfused(tensor) if kind in self._fused_with([tensor]) else tensor

    def value(self, text: str, type: Type) -> Ssa:
        result = super().value(text, type)
        if str(type).startswith("tensor"):
            own = next((kind for ops, kind in self._ORIGINS if text.lstrip('"').startswith(ops)), _Fused.NOTHING)
            self._fused[result.name] = own | self._fused_with(re.findall(r"%\d+", text))
        return result

    def define(self, text: str, dims: Sequence[Dim], dtype: str) -> Tensor:
        result = super().define(text, dims, dtype)
        if dims and text.startswith(self._CONSTANTS):
            size = math.prod(dim.size for dim in dims) * stored_itemsize(dtype)
            if size <= self._MOST_INLINED_BYTES:
                self._fused[str(result)] |= _Fused.SMALL_CONSTANT
        return result

    def unfused(self, tensor: Tensor) -> Tensor:
        result = super().unfused(tensor)
        del self._fused[str(result)]
        return result

    def element(self, tensor: Tensor, position: Sequence[Size] = ()) -> Ssa:
        if self._sources is None:
            return super().element(tensor, position)
        if str(tensor) not in self._sources:
            start = len(self.lines)
            self._sources[str(tensor)] = self._cut(tensor, _Fused.SLICE)
            self._prologue += self.lines[start:]
            del self.lines[start:]
        return super().element(self._sources[str(tensor)], position)

    def generate(
        self,
        dims: Sequence[Dim],
        dtype: str,
        inputs: Sequence[Tensor],
        body: Callable[[Position, Sequence[Ssa]], Ssa],
    ) -> Tensor:
        inputs = self._apart(inputs)
        start = len(self.lines)
        self._sources = {}
        result = super().generate(dims, dtype, inputs, body)
        self.lines[start:start] = self._prologue
        fused = self._fused_with(inputs) | (_Fused.GATHER if self._sources else _Fused.NOTHING)
        self._sources = None
        self._prologue = []
        if _Fused.GATHER | _Fused.REDUCTION in fused:  # Only its body shows that this op is a gather.
            return self.generate(dims, dtype, [self._cut(each, _Fused.REDUCTION) for each in inputs], body)
        self._fused[str(result)] = fused
        return result

    def concat(self, tensors: Sequence[Tensor], axis: int, whole: Dim) -> Tensor:
        """IREE turns a concatenation into a gather from its pieces."""
        joined = super().concat(tensors, axis, whole)
        self._fused[str(joined)] |= _Fused.GATHER
        return joined

    def slice(self, tensor: Tensor, whole: Dim, part: Dim, start: Size = 0) -> Tensor:
        """IREE moves a slice up to the operands of elementwise ops, and crashes on one of a constant in a kernel."""
        return super().slice(self._cut(tensor, _Fused.SMALL_CONSTANT), whole, part, start)

    def line_up(self, operands: Sequence[Tensor | Scalar]) -> list[Tensor]:
        tensors = iter(self._apart([each for each in operands if isinstance(each, Tensor)]))
        return super().line_up([next(tensors) if isinstance(each, Tensor) else each for each in operands])

    def _apart(self, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """The operands of an elementwise op, which would join a gather in one to a reduction in another."""
        if _Fused.GATHER not in self._fused_with(operands):
            return operands
        return [self._cut(each, _Fused.REDUCTION) for each in operands]

    def reduce(self, name: str, tensor: Tensor, dims: Sequence[Dim], identity: Scalar) -> Tensor:
        if tensor.dtype in self.WIDE_DTYPES:
            return self.unfused(super().reduce(name, self.unfused(tensor), dims, identity))

        def at_once(source: Tensor, along: Sequence[Dim]) -> Tensor:
            return TensorCode.reduce(self, name, self._cut(source, _Fused.GATHER), along, identity)

        if is_long_sum(name, tensor, dims):
            return staged_reduce(self, name, tensor, dims, identity, at_once)
        return at_once(tensor, dims)
