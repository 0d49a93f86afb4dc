"""What a value's readers show: that only a rounded copy of it is used, or that only one result needs it."""

from collections.abc import Collection, Iterator

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.traits import Trait


def rounding_of(function: Block, value: Value) -> str | None:
    """The 16-bit type to which every reader of the value rounds it first, if there is one."""
    match [*set(_types_read(function, value))]:
        case [dtype] if dtype in HALVES:
            return dtype
    return None


def layer_input_type(function: Block, value: Value) -> str | None:
    """The 16-bit type to which a linear layer rounds this float32 value, if one does."""
    for user in function.users[value] if value.dtype == "float32" else ():
        if isinstance(user.op, ops.FusedLinear) and user.operands[0] is value and user.op.operand_type in HALVES:
            return user.op.operand_type
        if user.op.has(Trait.VIEW) and (dtype := layer_input_type(function, user)):
            return dtype
        if isinstance(user.op, ops.Gather) and (
            dtype := _window_type(function, user, set(user.dims) - set(value.dims))
        ):
            return dtype
    return None


def _window_type(function: Block, windows: Value, indexed: Collection[DimExpr]) -> str | None:
    """The 16-bit type to which a convolution rounds these windows, perhaps after their margins are filled."""
    match function.users[windows]:
        case [Value(ops.Select() | ops.Broadcast() | ops.Rename()) as user]:
            return _window_type(function, user, indexed)
        case [Value(ops.FusedLinear(dims=depth, operand_type=dtype), (source, *_))] if source is windows:
            return dtype if dtype in HALVES and any(dim in indexed for dim in depth) else None
    return None


def _types_read(function: Block, value: Value) -> Iterator[str]:
    if value in function.returned:
        yield value.dtype
    for user in function.users[value]:
        if user.op.has(Trait.VIEW):
            yield from _types_read(function, user)
        elif isinstance(user.op, ops.Cast):
            yield user.dtype
        elif isinstance(user.op, ops.Contraction) and value not in user.operands[user.op.FACTOR_COUNT :]:
            yield user.op.operand_type
        else:
            yield value.dtype


def exclusive_work(function: Block, positions: Collection[int]) -> dict[int, list[Value]]:
    """Return, for some of a function's results, the values that nothing else needs.

    Vectors of integers do not count.
    """
    owners = {function.results[at]: at for at in positions if function.returned[function.results[at]] == 1}
    work: dict[Value, int] = {}
    for value in reversed(function.values):
        readers = {work.get(user) for user in function.users[value]}
        if value in function.returned:
            readers.add(owners.get(value))
        is_index = value.dtype in ("int32", "bool") and sum(dim.is_dynamic() for dim in value.dims) <= 1
        is_free = not is_index and value.dtype != "tuple" and not isinstance(value.op, ops.Get)
        match [*readers]:
            case [int(position)] if is_free:
                work[value] = position
    return {at: [value for value in function.values if work.get(value) == at] for at in positions}
