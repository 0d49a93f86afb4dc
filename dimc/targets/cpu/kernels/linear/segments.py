"""Lists the rows of each expert, so that the linear kernel passes each chosen matrix once and no other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.mlir_types import I32
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.linear.open_rows import RowList
from dimc.targets.iree.lowering.work import Amount


@dataclass(frozen=True)
class SegmentList:
    """The rows, sorted by expert. An expert's lie in `order` from its entry of `starts` to the next entry."""

    kernel: Kernel
    experts: int
    starts: Memory
    order: Memory

    @classmethod
    def of(cls, kernel: Kernel, op: ops.FusedLinear, rows: Sequence[DimExpr], index: SsaTensor) -> SegmentList:
        """Sort the rows by their experts in `index`. Layers with the same index share the list."""
        low = kernel.low
        key = index.ssa, ("segments", *rows, op.blocks, op.is_partial)
        if key not in low.copies:
            low.copies[key] = _sorted(Kernel(low, kernel.machine, "segments"), op, rows, index)
        starts = kernel.input(low.copies[key])
        return cls(kernel, op.blocks, starts, starts + (op.blocks + 2))

    def rows(self, expert: Ssa) -> RowList:
        start, end = ((self.starts + expert + step).scalar().to_index() for step in range(2))
        return RowList(end - start, self.order + start)

    def total(self, amount: Callable[[Ssa, RowList, Ssa], Ssa]) -> Ssa:
        """Emit a loop that adds up `amount(expert, its rows, the total so far)` over the experts."""

        def step(expert: Ssa, before: Sequence[Ssa]) -> list[Ssa]:
            return [before[0] + amount(expert, self.rows(expert), before[0])]

        return self.kernel.fori_loop(0, self.experts, 1, [self.kernel.index(0)], step)[0]


def _sorted(kernel: Kernel, op: ops.FusedLinear, dims: Sequence[DimExpr], index: SsaTensor) -> SsaTensor:
    """Emit a counting sort that writes `op.blocks + 2` counters, and then the rows by expert.

    Expert e is counted at e + 2, so running sums leave its start at e + 1. Listing its rows moves that on to its end,
    which is the start of expert e + 1.
    """
    host = kernel.low.code
    rows = product(map(host.extent, dims))
    indices = kernel.input(host.arrange(index, dims))
    out = kernel.output([host.new_dim(rows + op.blocks + 2)], "int32")

    def count_rows(counters: Memory, *, lists: bool) -> None:
        with kernel.loop(0, kernel.size(rows)) as row:
            expert = (indices + row).scalar().min(op.blocks - 1)
            expert = expert if op.is_partial else expert.max(0)
            with kernel.when(expert.compare("ge", 0)):
                counter = counters + expert.to_index()
                count = counter.scalar()
                counter.set_scalar(count + 1)
                if lists:
                    (out + (op.blocks + 2) + count.to_index()).set_scalar(row.to_int32())

    with kernel.loop(0, op.blocks + 2) as place:
        (out + place).set_scalar(kernel.constant(0, I32))
    count_rows(out + 2, lists=False)
    with kernel.loop(2, op.blocks + 1) as place:
        (out + place + 1).set_scalar((out + place + 1).scalar() + (out + place).scalar())
    count_rows(out + 1, lists=True)
    return kernel.dispatch([1], Amount(0, []))
