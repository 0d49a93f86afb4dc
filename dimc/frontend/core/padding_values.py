"""Finds the value with which a program has filled a tensor's padding, as `where(time.get_mask(), x, 0.0)` does.

No buffer keeps that value, since the passes may drop the padding. It is computed again from the tensor's ops.
"""

from collections.abc import Sequence

from dimc.frontend.core.dims import Dim
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.ir import ops
from dimc.ir.graph import Value, postorder
from dimc.ir.types import TensorType

# How a position in the padding compares with its row's length, and the other way round.
_POSITION_TO_LENGTH = {"lt": False, "ge": True}
_LENGTH_TO_POSITION = {"gt": False, "le": True}
# The constant that settles a result, whatever the other operand is.
_ABSORBING = {"mul": 0, "and": False, "or": True}


def padding_fill(source: Tensor, dim: Dim) -> Tensor | None:
    """A tensor without `dim`, or None unless the padding follows from the dim's mask alone."""
    if not dim.over or any(dim in each.over for each in source.dims):
        return None
    trace = current_trace()
    root = source.value_in(trace)
    if dim not in root.dims:
        return None
    fills: dict[Value, Value | None] = {}
    masked: set[Value] = set()
    for value in postorder(root, lambda each: _inputs_by_frame(each, dim)):
        if (flag := _mask_in_padding(value, dim)) is not None:
            fills[value] = trace.constant(flag, "bool")
            masked.add(value)
        elif _is_by_frame(value, dim):
            fills[value] = _evaluated(trace, value, [fills.get(each, each) for each in value.operands], dim)
            if masked.intersection(value.operands):
                masked.add(value)
        else:
            fills[value] = None
    fill = fills[root]
    if fill is None or root not in masked:
        return None
    return Tensor.holding(fill, trace, TensorType(fill.dims, fill.dtype))


def _is_by_frame(value: Value, dim: Dim) -> bool:
    """Whether the op computes each frame along `dim` from that frame of its operands."""
    if isinstance(value.op, ops.Broadcast):
        return True
    return value.worked_along().isdisjoint([dim, *dim.over])


def _inputs_by_frame(value: Value, dim: Dim) -> list[Value]:
    return [each for each in value.operands if dim in each.dims] if _is_by_frame(value, dim) else []


def _unbroadcast(value: Value) -> Value:
    while isinstance(value.op, ops.Broadcast):
        value = value.operands[0]
    return value


def _mask_in_padding(value: Value, dim: Dim) -> bool | None:
    if not isinstance(value.op, ops.Compare):
        return None
    sides = [_unbroadcast(each).op for each in value.operands]
    if sides == [ops.Iota(dim), ops.Length(dim)]:
        return _POSITION_TO_LENGTH.get(value.op.kind)
    if sides == [ops.Length(dim), ops.Iota(dim)]:
        return _LENGTH_TO_POSITION.get(value.op.kind)
    return None


def _number(value: Value | None) -> float | None:
    origin = value and _unbroadcast(value)
    return origin.op.value.array.item() if origin and isinstance(origin.op, ops.Constant) and not origin.dims else None


def _evaluated(trace: Trace, value: Value, operands: Sequence[Value | None], dim: Dim) -> Value | None:
    """The op on one frame of padding. None stands for an operand that may hold anything there."""
    op = value.op
    if isinstance(op, ops.Select) and (condition := _number(operands[0])) is not None:
        return operands[1 if condition else 2]
    if isinstance(op, ops.Binary) and op.kind in _ABSORBING and _ABSORBING[op.kind] in map(_number, operands):
        return trace.constant(_ABSORBING[op.kind], value.dtype)
    known = [each for each in operands if each is not None]
    if len(known) < len(operands):
        return None
    if isinstance(op, ops.Broadcast):
        return known[0]
    if not isinstance(op, ops.Elementwise):  # It may name a dim that a shortcut above has left out.
        known = [trace.broadcast(new, old.type.without([dim])) for new, old in zip(known, value.operands, strict=True)]
    return trace.emit(op, *known)
