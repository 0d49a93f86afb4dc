"""Ops that make positions and constants, or move elements between dims."""

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule


@rule
def _constant(low: HloLowering, op: ops.Constant, value: Value) -> HloTensor:
    return low.code.constant(op.value.array, value.dtype, op.dims)


@rule
def _iota(low: HloLowering, op: ops.Iota, value: Value) -> HloTensor:
    return low.code.iota(op.dim)


@rule
def _length(low: HloLowering, op: ops.Length, value: Value) -> HloTensor:
    return low.code.size(op.dim)


@rule
def _broadcast(low: HloLowering, op: ops.Broadcast, value: Value) -> HloTensor:
    (x,) = low.operands(value)
    return x if len(x.dims) == len(op.dims) else low.code.arrange(x, op.dims)


@rule
def _rename(low: HloLowering, op: ops.Rename, value: Value) -> HloTensor:
    return low.code.rename(low[value.operands[0]], {op.old: op.new})


@rule
def _slice(low: HloLowering, op: ops.Slice, value: Value) -> HloTensor:
    return _resize(low, ops.Resize(op.whole, op.part, op.start), value)


@rule
def _resize(low: HloLowering, op: ops.Resize, value: Value) -> HloTensor:
    code = low.code
    x = low[value.operands[0]]
    if not op.start:
        return code.rename(x, {op.old: op.new})
    result = code.fresh([op.new if dim == op.old else dim for dim in x.dims], x.dtype)
    return code.window(x, [op.start if dim == op.old else 0 for dim in x.dims], result)


@rule
def _merge(low: HloLowering, op: ops.Merge, value: Value) -> HloTensor:
    (x,) = low.operands(value)
    return low.code.reshape(low.code.arrange(x, value.type.replace([op.whole], op.parts).dims), value.dims)


@rule
def _split(low: HloLowering, op: ops.Split, value: Value) -> HloTensor:
    (x,) = low.operands(value)
    return low.code.reshape(low.code.arrange(x, value.operands[0].dims), value.dims)


@rule
def _concat(low: HloLowering, op: ops.Concat, value: Value) -> HloTensor:
    code = low.code
    pieces = [
        code.arrange(piece, value.type.replace([op.whole], [part]).dims)
        for piece, part in zip(low.operands(value), op.parts, strict=True)
        if part.size
    ]
    return code.emit("concatenate", pieces, code.fresh(value.dims, value.dtype), dimension=value.dims.index(op.whole))
