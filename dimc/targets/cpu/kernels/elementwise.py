"""The elementwise ops that a kernel can compute, and the operands that those read."""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import is_computable
from dimc.targets.cpu.kernels.kernel import Kernel, Memory


def is_in_float32(step: Value) -> bool:
    dtypes = {each.dtype for each in (step, *step.operands)}
    return is_computable(step) and not isinstance(step.op, ops.Cast) and dtypes <= {"float32", "bool"}


@dataclass(frozen=True)
class Operand:
    """A tensor seen as rows by columns. It may be the same in all rows, in all columns, or in both."""

    memory: Memory
    row_stride: Size
    has_columns: bool

    @classmethod
    def of(cls, kernel: Kernel, tensor: SsaTensor, rows: Sequence[DimExpr], columns: Sequence[DimExpr]) -> "Operand":
        host = kernel.low.code
        rows = rows if set(rows) & set(tensor.dims) else ()
        columns = columns if set(columns) & set(tensor.dims) else ()
        memory = kernel.input(host.arrange(tensor, [*rows, *columns]))
        return cls(memory, kernel.stride(product(map(host.extent, columns))) if rows else 0, bool(columns))

    @property
    def is_full(self) -> bool:
        return self.has_columns and self.row_stride != 0

    def at(self, row: Ssa) -> Memory:
        return self.memory + row * self.row_stride

    def load(self, row: Ssa, column: Size = 0, mask: Ssa | None = None) -> Ssa:
        loaded = (self.at(row) + column).vector(mask) if self.has_columns else self.at(row).scalar()
        return loaded.compare("ne", 0) if self.memory.dtype == "bool" else loaded
