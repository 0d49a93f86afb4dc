"""Finds the operand into which a kernel may write its result. Memory that was just read is much quicker to write."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value, postorder
from dimc.ir.traits import Trait
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree.lowering.functions import Lowering


def spent_operand(
    low: Lowering, user: Value, in_step: Sequence[Value], elsewhere: Sequence[Value], dims: Sequence[DimExpr]
) -> SsaTensor | None:
    """Find an operand whose buffer the kernel of `user` may overwrite with its result, which lies along `dims`.

    The candidates are `in_step`: the values that it reads at the positions that it writes. It reads the values
    `elsewhere` at other positions, and may look through the views and gathers that make any of them.
    """
    for value in in_step:
        others = [*elsewhere, *(each for each in in_step if each is not value)]
        is_alike = (low[value].dims, value.dtype) == (tuple(dims), user.dtype)
        if is_alike and _is_spent_by(low.body, value, user, others):
            return low[value]
    return None


def _is_spent_by(body: Block, value: Value, user: Value, others: Sequence[Value]) -> bool:
    """Whether the value has a buffer of its own, and every other reader is done before `user` can begin."""
    is_local = value not in body.returned and body.home[value] is body.home[user]
    if not value.op.has(Trait.FRESH_BUFFER) or not is_local:
        return False

    def since_value(each: Value) -> Sequence[Value]:
        return each.operands if each.operands and body.position[each] > body.position[value] else ()

    def read_in_place(each: Value) -> Sequence[Value]:
        is_transparent = each.op.has(Trait.VIEW) or isinstance(each.op, ops.Gather | ops.Select | ops.Cast)
        return since_value(each) if is_transparent else ()

    is_last = set(body.users[value]) <= set(postorder(user, since_value))
    return is_last and not any(value in postorder(each, read_in_place) for each in others)
