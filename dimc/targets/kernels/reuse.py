"""Finds the operand into which a kernel may write its result. Memory that was just read is much quicker to write."""

from collections.abc import Collection, Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.traits import Trait
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.lowering.functions import Lowering


def spent_operand(
    low: Lowering, user: Value, in_step: Collection[Value], elsewhere: Collection[Value], dims: Sequence[DimExpr]
) -> SsaTensor | None:
    """One of the values that the kernel of `user` reads `in_step` with its result, which lies along `dims`.

    It also reads others `elsewhere`, and may look through the views and gathers that those are made by.
    """
    body = low.body
    for value in in_step:
        if (low[value].dims, value.dtype) == (tuple(dims), user.dtype) and _is_spent_by(body, value, user, elsewhere):
            return low[value]
    return None


def _is_kernel(value: Value) -> bool:
    return isinstance(value.op, ops.Contraction | ops.RowReduction) and value.op.has(Trait.FRESH_BUFFER)


def _is_spent_by(body: Block, value: Value, user: Value, elsewhere: Collection[Value]) -> bool:
    """Whether a kernel has made the value's buffer, and every other reader is done before `user` can begin."""
    is_local = value not in body.returned and body.home[value] is body.home[user]
    if not _is_kernel(value) or not is_local:
        return False

    def since_value(each: Value) -> Sequence[Value]:
        return each.operands if body.position[each] > body.position[value] else ()

    def read_in_place(each: Value) -> Sequence[Value]:
        is_transparent = each.op.has(Trait.VIEW) or isinstance(each.op, ops.Gather | ops.Select | ops.Cast)
        return since_value(each) if is_transparent else ()

    is_last = set(body.users[value]) <= set(postorder(user, since_value))
    return is_last and not any(value in postorder(each, read_in_place) for each in elsewhere)
