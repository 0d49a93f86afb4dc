"""Lists the rows that a search has not finished, so that the linear kernel can leave out the others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.iree.lowering.work import Amount


@dataclass(frozen=True)
class RowList:
    """The `count` rows that a kernel computes: those whose numbers are `listed`, or else all rows."""

    count: Ssa
    listed: Memory | None = None

    @classmethod
    def of(cls, kernel: Kernel, dims: Sequence[DimExpr], is_open: SsaTensor | None) -> RowList:
        host = kernel.low.code
        if not is_open:
            return cls(kernel.size(product(map(host.extent, dims))))
        numbers = kernel.input(_counted_list(Kernel(kernel.low, kernel.machine, "open_rows"), dims, is_open))
        return cls(numbers.scalar().to_index(), numbers + 1)

    def __getitem__(self, position: Ssa) -> Ssa:
        return (self.listed + position).scalar().to_index() if self.listed else position


def _counted_list(kernel: Kernel, dims: Sequence[DimExpr], is_open: SsaTensor) -> SsaTensor:
    """Emit a kernel that writes the number of open rows, and then their list. With none, it lists the last row."""
    host = kernel.low.code
    rows = product(map(host.extent, dims))
    flags = kernel.input(host.arrange(is_open, dims))
    out = kernel.output([host.new_dim(rows + 1)], "int32")

    def add(row: Ssa, count: Sequence[Ssa]) -> list[Ssa]:
        (out + count[0] + 1).set_scalar(row.to_int32())
        return [(flags + row).scalar().compare("ne", 0).select(count[0] + 1, count[0])]

    (count,) = kernel.fori_loop(0, kernel.size(rows), 1, [kernel.index(0)], add)
    out.set_scalar(count.max(1).to_int32())
    return kernel.dispatch([1], Amount(0, []))
