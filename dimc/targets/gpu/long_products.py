"""Splits the depth of a product whose result is too small to fill a GPU, such as a weight's gradient over all tokens.

Each span of the depth is an entry of one batched product, and a second kernel adds the entries in their order. Spans
have a fixed length, so the bits do not depend on the buffer's capacity.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import Position
from dimc.targets.common.emit.mlir_types import F32
from dimc.targets.common.emit.summation import LONGEST_CHAIN, LONGEST_DEPTH, blocked_sum, most_terms, row_blocks
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.views import View
from dimc.targets.gpu.backend import Backend
from dimc.targets.gpu.operands import Strided, stored_view
from dimc.targets.gpu.problems.matmul import MatmulProblem
from dimc.targets.gpu.tiled.workgroup import Pointwise
from dimc.targets.iree.lowering.functions import Lowering

_SPAN = DimExpr(LONGEST_CHAIN, name="span")
_LARGEST_RESULT = 2**21  # A larger one has tiles enough, and its spans would take more memory than its factors.


def is_long(op: ops.Dot, value: Value) -> bool:
    """Whether a contraction is a single matrix product along one long dim, with a result of static size."""
    shared, _, _ = op.groups(*(operand.dims for operand in value.operands))
    return (
        not shared
        and len(op.dims) == 1
        and most_terms(op.dims) > LONGEST_DEPTH
        and all(dim.is_static() for dim in value.dims)
    )


def lower(backend: Backend, low: Lowering, op: ops.Dot, value: Value) -> SsaTensor:
    """Multiply each span of the depth on its own, and add the spans' results."""
    code = low.code
    (depth,) = op.dims
    (left, right), size = factors(value)
    _, rows, columns = op.groups(low[left].dims, low[right].dims)
    is_split = math.prod(dim.size for dim in value.dims) <= _LARGEST_RESULT
    span = _SPAN if is_split else depth
    spans, lengths = _spans(low, depth, span, size)

    def factor(operand: Value, *groups: Sequence[DimExpr]) -> Strided:
        view = stored_view(low, operand).replaced(depth, {spans: _SPAN.size if is_split else 0, span: 1})
        return Strided.of_view(view, [spans], *groups)

    problem = MatmulProblem(
        left=factor(left, rows, [span]),
        right=factor(right, [span], columns),
        out=Strided.output(code, [spans, *rows, *columns], value.dtype, [spans], rows, columns),
        entries=code.extent(spans),
        rows=math.prod(dim.size for dim in rows),
        columns=math.prod(dim.size for dim in columns),
        depth=code.size(span),
        op=replace(op, dims=(span,)),
        lengths=[None, None, lengths],
    )
    code.limit_loop([span], "a matmul")
    parts = backend.matmul(low, problem)
    if not is_split:
        return code.collapse(parts, [[spans, rows[0]], *([dim] for dim in (*rows[1:], *columns))], [*rows, *columns])
    return _added(low, replace(problem.out, tensor=parts), spans, most_terms([depth]) // _SPAN.size, rows, columns)


def factors(value: Value) -> tuple[Sequence[Value], Value | None]:
    """Return a long product's two factors without their masks, and the true size at which it can stop instead.

    Unless both are masked by one size, they are returned as they are, with None.
    """
    (depth,) = value.op.named_dims()
    (left, size), (right, other_size) = (unmasked(each, depth) for each in value.operands)
    return ([left, right], size) if size is other_size else (value.operands, None)


def unmasked(value: Value, dim: DimExpr) -> tuple[Value, Value | None]:
    """Look through the mask that zeroes a capacity's padding, and return its source and the true size.

    A value without such a mask is returned as it is, with None.
    """
    match value.operands[0] if isinstance(value.op, ops.Broadcast) else value:
        case Value(ops.Select(), (Value(ops.Compare("lt"), (place, size)), source, Value(ops.Constant(fill)))):
            is_mask = place.op == ops.Iota(dim) and not size.dims and not fill.array.any()
            if is_mask and set(source.dims) == set(value.dims):
                return source, size
    return value, None


def _spans(low: Lowering, depth: DimExpr, span: DimExpr, size: Value | None) -> tuple[DimExpr, Strided]:
    """A dim that counts the spans, and how much of each lies within the size."""
    code = low.code
    sizes = low[size] if size else code.splat(code.index(code.size(depth)).to_int32(), [], "int32")
    if span == depth:
        spans = DimExpr(1, name="spans")
        return spans, Strided(sizes, ((),))

    def length(position: Position, given: Sequence[Ssa]) -> Ssa:
        return (given[0] - position(spans).to_int32() * _SPAN.size).min(_SPAN.size)

    if (key := (sizes.ssa, depth)) not in low.copies:
        spans = code.new_dim(code.index(code.extent(depth)).ceildiv(_SPAN.size))
        low.copies[key] = code.generate([spans], "int32", [sizes], length)
    lengths = low.copies[key]
    return lengths.dims[0], Strided.of_view(View.whole(lengths), lengths.dims)


def _added(
    low: Lowering, parts: Strided, spans: DimExpr, most: int, rows: Sequence[DimExpr], columns: Sequence[DimExpr]
) -> SsaTensor:
    kernel = Pointwise(low, "add_spans", rows, columns)
    out = Strided.output(low.code, [*rows, *columns], "float32", rows, columns)

    def add(span: Ssa, total: Sequence[Ssa]) -> list[Ssa]:
        return [total[0] + kernel.load(parts, span, *kernel.at)]

    count = kernel.size(low.code.extent(spans))
    (total,) = blocked_sum(kernel, 0, count, 1, [kernel.constant(0, F32)], add, row_blocks(most, 1))
    with kernel.when(kernel.is_real):
        kernel.store(out, total, *kernel.at)
    return kernel.launch(out)[0]
