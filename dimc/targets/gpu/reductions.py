"""Reductions on a target where IREE gives each element of the result one block."""

import math
from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.tensors import SsaTensor, TensorCode
from dimc.targets.gpu.problems import RowReductionProblem
from dimc.targets.gpu.tiled import TiledBackend
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.common import NAMES, unless_empty

_MANY_ELEMENTS = 32


def are_many(dims: Sequence[DimExpr]) -> bool:
    """Whether these dims have elements enough for a warp, whatever the call."""
    return math.prod(dim.dimension or 1 for dim in dims) >= _MANY_ELEMENTS


def lower_reduce(low: Lowering, op: ops.Reduce, value: Value) -> SsaTensor | None:
    code = low.code
    source = low[value.operands[0]]
    if not are_many(value.dims) and len(op.dims) > 1 and any(dim.is_dynamic() for dim in op.dims):
        # A whole batch would pass through a single block, and IREE cannot compile that with a mask on the rows.
        identity = op.identity(value.dtype)
        by_row, rows = _first_stage(code, op, source)
        return unless_empty(code, code.reduce(NAMES[op.kind], by_row, [rows], identity), op.dims, identity)
    if are_many(value.dims) and value.dtype == "float32" and op.dims and source.dims[-1] not in op.dims:
        # Each block would read an outer dim, such as time under features, one float at a time.
        return TiledBackend.row_reduction(low, RowReductionProblem.of_reduce(low, op, value))
    return RULES[ops.Reduce](low, op, value)


def _first_stage(code: TensorCode, op: ops.Reduce, source: SsaTensor) -> tuple[SsaTensor, DimExpr]:
    """The reduction along all of its dims but the outermost dynamic one, and that one."""
    rows = next(dim for dim in source.dims if dim in op.dims and dim.is_dynamic())
    others = [dim for dim in op.dims if dim != rows]
    return code.unfused(code.reduce(NAMES[op.kind], source, others, op.identity(source.dtype))), rows
