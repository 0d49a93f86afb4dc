"""Ops that move elements between dims."""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.types import TensorType
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree import workarounds
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.rules.common import rule


@rule
def _broadcast(low: Lowering, op: ops.Broadcast, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    origin = value.operands[0].op
    if isinstance(origin, ops.Constant) and not origin.dims and any(dim.is_dynamic() for dim in op.dims):
        return workarounds.unshared_fill(low.code, origin.value.array.item(), op.dims, value.dtype)
    new = value.type.without(source.dims)
    keeps_layout = all(dim.dimension == 1 for dim in new)
    return low.code.arrange(source, [*source.dims, *new] if keeps_layout else op.dims)


@rule
def _detach(low: Lowering, op: ops.Detach, value: Value) -> SsaTensor:
    return low[value.operands[0]]


@rule
def _scale_gradient(low: Lowering, op: ops.ScaleGradient, value: Value) -> SsaTensor:
    return low[value.operands[0]]


@rule
def _rename(low: Lowering, op: ops.Rename, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    dims = [op.new if dim == op.old else dim for dim in source.dims]
    if low.code.branch_depth and op.old.is_dynamic() and not source.backing:
        return workarounds.opaque_rename(low.code, source, dims)
    return low.code.relabel(source, dims)


@rule
def _merge(low: Lowering, op: ops.Merge, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    dims = TensorType(source.dims, source.dtype).replace(op.parts, [op.whole]).dims
    return low.code.collapse(source, [op.parts if dim == op.whole else [dim] for dim in dims], dims)


@rule
def _split(low: Lowering, op: ops.Split, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    return low.code.expand(source, [op.parts if dim == op.whole else [dim] for dim in source.dims])


@rule
def _slice(low: Lowering, op: ops.Slice, value: Value) -> SsaTensor:
    (source,) = low.operands(value)
    if source.backing and (op.whole, op.start) == (source.dims[0], 0):
        return low.code.prefix(source.backing, op.part)
    return low.code.slice(source, op.whole, op.part, op.start)


@rule
def _concat(low: Lowering, op: ops.Concat, value: Value) -> SsaTensor:
    pieces = [
        low.code.arrange(tensor, value.type.replace([op.whole], [part]).dims)
        for tensor, part in zip(low.operands(value), op.parts, strict=True)
        if part.size
    ]
    return low.code.concat(pieces, value.dims.index(op.whole), op.whole)
