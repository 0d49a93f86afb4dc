"""What a thread holds of a reduction that is under way.

A float32 sum comes with the sum of its rounding errors, which Knuth's TwoSum finds exactly. The two have about the
precision of float64, which most GPUs are slow at and a portable shader lacks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import element_type
from dimc.targets.common.emit.summation import COMBINERS
from dimc.targets.gpu.operands import Strided
from dimc.targets.gpu.tiled.workgroup import Workgroup
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import NAMES

Total = Sequence[Ssa]

_WIDENED = {"bool": "int32", **dict.fromkeys(HALVES, "float32")}


@dataclass(frozen=True)
class Accumulator:
    """Says how the running total of one kind of reduction is begun, combined and stored."""

    kind: str
    element_dtype: str

    @property
    def dtype(self) -> str:
        return _WIDENED.get(self.element_dtype, self.element_dtype)

    @property
    def parts(self) -> int:
        return 2 if (self.kind, self.dtype) == ("sum", "float32") else 1

    def identity(self, kernel: Workgroup) -> Total:
        identity = ops.Reduce(self.kind, ()).identity(self.element_dtype)
        return [kernel.constant(identity, element_type(self.dtype))] * self.parts

    def join(self, total: Total, other: Total) -> Total:
        """Combine two totals. `other` may also be a single element."""
        joined = COMBINERS[NAMES[self.kind]](total[0], other[0])
        if self.parts == 1:
            return [joined]
        taken = joined - total[0]
        error = (total[0] - (joined - taken)) + (other[0] - taken)
        return [joined, sum([*total[1:], *other[1:]], error)]

    def result(self, total: Total) -> Ssa:
        if self.parts == 1:
            return total[0]
        rounded, error = total
        # The error of an infinite sum is NaN.
        return error.call("math.absf").compare("lt", math.inf).select(rounded + error, rounded)

    def buffer(self, low: Lowering, *groups: Sequence[DimExpr]) -> Strided:
        """Allocate a buffer for totals, with an axis for each group of dims."""
        parts = DimExpr(self.parts)
        dims = [*(dim for group in groups for dim in group), parts]
        return Strided.output(low.code, dims, self.dtype, *groups, [parts])

    def load(self, kernel: Workgroup, buffer: Strided, *indices: Size) -> Total:
        return [kernel.load(buffer, *indices, part) for part in range(self.parts)]

    def store(self, kernel: Workgroup, buffer: Strided, total: Total, *indices: Size) -> None:
        for part, value in enumerate(total):
            kernel.store(buffer, value, *indices, part)


def either(condition: Ssa, if_true: Total, if_false: Total) -> Total:
    return [*map(condition.select, if_true, if_false)]
