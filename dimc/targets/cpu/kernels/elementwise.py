"""Elementwise ops inside kernels, and the operands that they read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.code import Code, Size, Ssa
from dimc.targets.cpu.kernels.functions import erf
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.host import product
from dimc.targets.mlir_types import F32, I1
from dimc.targets.tensors import Tensor

_UNARY = {"neg": "arith.negf", "abs": "math.absf", "round": "math.roundeven"}
_BINARY: dict[str, Callable[[Ssa, Ssa], Ssa]] = {
    "add": Ssa.__add__,
    "sub": Ssa.__sub__,
    "mul": Ssa.__mul__,
    "scale": lambda a, b: a.compare("ne", 0).select(a * b, 0),
    "div": Ssa.__truediv__,
    "max": lambda a, b: a.max(b) if a.is_float else a | b,
    "min": lambda a, b: a.min(b) if a.is_float else a & b,
    "and": Ssa.__and__,
    "or": Ssa.__or__,
}


def compute(code: Code, value: Value, known: dict[Value, Ssa]) -> Ssa:
    """A value of a fused op's region, from those that are `known`. Scalars and vectors mix freely."""
    if value not in known:
        operands = [compute(code, operand, known) for operand in value.operands]
        match value.op:
            case ops.Constant(literal):
                known[value] = code.constant(literal.array.item(), I1 if literal.dtype == "bool" else F32)
            case ops.Unary("not"):
                known[value] = ~operands[0]
            case ops.Unary("erf") if operands[0].type.is_vector:
                known[value] = erf(operands[0])
            case ops.Unary(kind):
                known[value] = operands[0].call(_UNARY.get(kind, f"math.{kind}"))
            case ops.Binary(kind):
                known[value] = _BINARY[kind](*operands)
            case ops.Compare(kind):
                known[value] = operands[0].compare(kind, operands[1])
            case ops.Select():
                known[value] = operands[0].select(*operands[1:])
    return known[value]


@dataclass(frozen=True)
class Operand:
    """A tensor seen as rows by columns. It may be the same in all rows, in all columns, or in both."""

    memory: Memory
    row_stride: Size
    has_columns: bool

    @classmethod
    def of(cls, kernel: Kernel, tensor: Tensor, rows: Sequence[Dim], columns: Sequence[Dim]) -> "Operand":
        host = kernel.low.code
        rows, columns = (dims if set(dims) & set(tensor.dims) else () for dims in (rows, columns))
        memory = kernel.input(host.arrange(tensor, [*rows, *columns]))
        return cls(memory, kernel.stride(product(map(host.width, columns))) if rows else 0, bool(columns))

    @property
    def is_full(self) -> bool:
        return self.has_columns and self.row_stride != 0

    def at(self, row: Ssa) -> Memory:
        return self.memory + row * self.row_stride

    def load(self, row: Ssa, column: Size = 0, mask: Ssa | None = None) -> Ssa:
        return (self.at(row) + column).vector(mask) if self.has_columns else self.at(row).scalar()
