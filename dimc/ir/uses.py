"""Finds the values of which only a rounded copy is ever used."""

from collections.abc import Iterator

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.traits import Trait


def rounding_of(function: Block, value: Value) -> str | None:
    """The 16-bit type to which every reader of the value rounds it first, if there is one."""
    match [*set(_types_read(function, value))]:
        case [dtype] if dtype in HALVES:
            return dtype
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
