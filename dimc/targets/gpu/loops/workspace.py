"""One buffer of 32-bit words for a row scan's state, its stored values and its small constants.

A dispatch takes only a few buffers, and a step may read dozens of tensors.
"""

from collections.abc import Callable, Mapping, Sequence

from dimc.format.dtypes import FLOATS
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import Position, product
from dimc.targets.common.emit.mlir_types import F32, I1, I32
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided

Extent = Callable[[DimExpr], Size]


def to_word(element: Ssa) -> Ssa:
    if element.element == I32:
        return element
    return element.convert("arith.extui" if element.element == I1 else "arith.bitcast", I32)


def from_word(word: Ssa, dtype: str) -> Ssa:
    if dtype == "bool":
        return word.compare("ne", 0)
    return word.convert("arith.bitcast", F32) if dtype in FLOATS else word


class Workspace:
    """The memory in which a row's values lie. Each value lies in row-major order of the dims that it is given here."""

    def __init__(self, code: TensorCode, dims: Mapping[Value, Sequence[DimExpr]]) -> None:
        self.dims = dims
        self.whole = code.new_dim(sum(product(map(code.extent, each)) for each in dims.values()))

    def starts(self, extent: Extent) -> dict[Value, Size]:
        starts = {}
        start: Size = 0
        for value, dims in self.dims.items():
            starts[value] = start
            start = start + product(map(extent, dims))
        return starts

    def offset(self, value: Value, extent: Extent, at: Mapping[DimExpr, Size]) -> Size:
        """Return the offset from the value's start. Along a dim that `at` lacks, it is the first element."""
        offset: Size = 0
        for dim in self.dims[value]:
            offset = offset * extent(dim) + at.get(dim, 0)
        return offset

    def operand(self, tensor: SsaTensor) -> Strided:
        return Strided.of_view(View.whole(tensor), [self.whole])

    def unpacked(self, code: TensorCode, tensor: SsaTensor, value: Value, at: Mapping[DimExpr, Size]) -> SsaTensor:
        start = self.starts(code.extent)[value]

        def element(position: Position, _: Sequence[Ssa]) -> Ssa:
            own = {**at, **{dim: position(dim) for dim in value.dims}}
            word = code.element(tensor, [start + self.offset(value, code.extent, own)])
            return word if value.dtype == "bool" else from_word(word, value.dtype)

        held = code.generate(value.dims, "float32" if value.dtype in FLOATS else value.dtype, [], element)
        return code.convert(held, value.dtype)
