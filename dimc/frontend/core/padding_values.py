"""Finds what a program has put into a tensor's padding: a fill, or the timesteps of a `TensorArray` beyond a row's end.

No buffer keeps those values, since the passes may drop the padding. They are computed again from the tensor's ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class KnownPadding:
    """What a tensor's padding is known to hold. `values` lack the padded dim.

    With `timesteps`, the rows were cut from that dim, along which the values may vary.
    """

    values: Tensor
    timesteps: Dim | None = None

    @property
    def is_fill(self) -> bool:
        return self.timesteps not in self.values.dims


def set_padding(source: Tensor, dim: Dim, padding: KnownPadding) -> None:
    """Record what lies beyond the rows of `source`."""
    trace = current_trace()
    trace.paddings[source.value_in(trace), dim] = (padding.values.value_in(trace), padding.timesteps)


def padding_fill(source: Tensor, dim: Dim) -> Tensor | None:
    """Return what fills the padding along `dim`, or None unless that is known and the same in each timestep."""
    padding = known_padding(source, dim)
    return padding.values if padding and padding.is_fill else None


def known_padding(source: Tensor, dim: Dim) -> KnownPadding | None:
    """Return what the padding holds, if that follows timestep by timestep from the dim's mask and from what
    `set_padding` has recorded.
    """
    if not dim.over or any(dim in each.over for each in source.dims):
        return None
    trace = current_trace()
    root = source.value_in(trace)
    if dim not in root.dims:
        return None
    values = [*postorder(root, lambda each: [] if (each, dim) in trace.paddings else _inputs_by_timestep(each, dim))]
    recorded = {each: trace.paddings[each, dim] for each in values if (each, dim) in trace.paddings}
    timesteps = next((own for _, own in recorded.values() if own), None)
    if any(timesteps in each.dims for each in values):
        return None
    fills: dict[Value, Value | None] = {}
    masked: set[Value] = set()
    for value in values:
        if value in recorded:
            fills[value] = _along(trace, *recorded[value], timesteps)
            masked.add(value)
        elif (flag := _mask_in_padding(value, dim)) is not None:
            fills[value] = trace.constant(flag, "bool")
            masked.add(value)
        elif _is_by_timestep(value, dim):
            fills[value] = _evaluated(trace, value, [fills.get(each, each) for each in value.operands], dim, timesteps)
            if masked.intersection(value.operands):
                masked.add(value)
        else:
            fills[value] = None
    fill = fills[root]
    if fill is None or root not in masked:
        return None
    return KnownPadding(Tensor.holding(fill, trace, TensorType(fill.dims, fill.dtype)), timesteps)


def _along(trace: Trace, padding: Value, own: Dim | None, timesteps: Dim | None) -> Value:
    """Move a padding's values from their `own` dim to `timesteps`.

    Each array has a dim of its own, even if one loop has filled them all.
    """
    if own is None or timesteps is None or own == timesteps:
        return padding
    return trace.emit(ops.Gather((own,)), padding, trace.emit(ops.Iota(timesteps)))


def _is_by_timestep(value: Value, dim: Dim) -> bool:
    """Whether the op computes each timestep along `dim` from that timestep of its operands."""
    if isinstance(value.op, ops.Broadcast):
        return True
    return value.worked_along().isdisjoint([dim, *dim.over])


def _inputs_by_timestep(value: Value, dim: Dim) -> list[Value]:
    return [each for each in value.operands if dim in each.dims] if _is_by_timestep(value, dim) else []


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


def _evaluated(
    trace: Trace, value: Value, operands: Sequence[Value | None], dim: Dim, timesteps: Dim | None
) -> Value | None:
    """Apply a value's op to the padding of its operands. None stands for an operand that may hold anything there."""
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
        known = [
            trace.broadcast(new, [*(each for each in new.dims if each == timesteps), *old.type.without([dim])])
            for new, old in zip(known, value.operands, strict=True)
        ]
    return trace.emit(op, *known)
