"""The quantized copy of a tensor that layers in float8 read. It is made once, however many of them read it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from dimc.format.dtypes import FLOAT8
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided
from dimc.targets.iree.lowering.functions import Lowering


class Float8Rows(NamedTuple):
    """Where a kernel writes rows as a layer in float8 reads them: `levels` are [row, column], and `scales` [row]."""

    levels: Strided
    scales: Strided

    @classmethod
    def allocated(cls, low: Lowering, rows: Sequence[DimExpr], column: DimExpr) -> Self:
        levels = Strided.output(low.code, [*rows, column], FLOAT8, rows, [column])
        return cls(levels, Strided.output(low.code, rows, "float32", rows))


# Fills the rows from a source, given their number and how many of them are true. It returns the two tensors.
QuantizeRows = Callable[[Lowering, Strided, Float8Rows, Size, Strided | None], list[SsaTensor]]


def keep_float8_copy(low: Lowering, tensor: SsaTensor, levels: SsaTensor, scales: SsaTensor) -> None:
    low.copies[tensor.ssa, (FLOAT8, levels.dims)] = levels
    low.copies[tensor.ssa, ("scales", levels.dims)] = scales


def quantizes_to_float8(layer: Value, source: Value, column: DimExpr) -> bool:
    op = layer.op
    is_float8 = isinstance(op, ops.FusedLinear) and (op.operand_type, op.dims) == (FLOAT8, (column,))
    return is_float8 and layer.operands[0] is source


def float8_copy(
    low: Lowering, source: Value, rows: Sequence[DimExpr], column: DimExpr, quantize_rows: QuantizeRows
) -> list[View]:
    """Return a tensor's levels and scales in float8.

    Unless the source's own kernel has stored them, another one does.
    """
    keys = [(low[source].ssa, (kind, (*rows, column))) for kind in (FLOAT8, "scales")]
    if keys[0] not in low.copies:
        given = Strided.of(low, source, rows, [column])
        target = Float8Rows.allocated(low, rows, column)
        count = product(map(low.code.extent, rows))
        quantized = quantize_rows(low, given, target, count, Strided.of_true_size(low, rows))
        keep_float8_copy(low, low[source], *quantized)
    return [replace(View.whole(low.copies[key]), is_aligned=True) for key in keys]
