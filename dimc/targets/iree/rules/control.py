"""Loops and branches. The host runs them, and waits for the device once for each decision."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from dimc.ir import ops
from dimc.ir.graph import Argument, Block, Value
from dimc.ir.lookahead import early_sizes, given_state
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.iree.lowering import stop_flag
from dimc.targets.iree.lowering.entries import dims_of
from dimc.targets.iree.lowering.functions import Lowering, Slot
from dimc.targets.iree.rules.capacities import resize
from dimc.targets.iree.rules.common import rule
from dimc.targets.iree.rules.growth import backing_of, backing_to_return, growth, next_append, with_capacity, with_room


def _handle(
    low: Lowering, value: Value, order: Sequence[int], grows: bool = False, backing: SsaTensor | None = None
) -> Ssa:
    code = low.code
    dims = tuple(value.dims[axis] for axis in order)
    if backing and low[value].dims == dims:
        return code.handle(backing)
    tensor = code.arrange(low[value], dims)
    # A capacity may leave room for the next frame, which would then be written into a buffer that others share.
    is_copied = grows and low.module.has_capacities
    return code.handle(with_capacity(code, tensor, code.index(code.width(dims[0])) + 1) if is_copied else tensor)


@rule
def _cond(low: Lowering, op: ops.Cond, value: Value) -> None:
    orders = [range(len(result.dims)) for result in op.if_true.results]

    def side(block: Block) -> list[Ssa]:
        low.block(block)
        return [*map(partial(_handle, low), block.results, orders)]

    handles = low.code.branch(low.holds(value.operands[0]), len(orders), *(partial(side, each) for each in op.regions))
    low.tuples[value] = [*map(Slot, handles, orders)]


def _first_slots(low: Lowering, op: ops.While, operands: Sequence[Value]) -> list[Slot]:
    """The first state. An element that the body appends to has the growing dim as its first axis."""
    gets = {user.op.index: user for user in low.body.users[op.body.arguments[0]] if isinstance(user.op, ops.Get)}
    slots = []
    for index, operand in enumerate(operands):
        order = [*range(len(operand.dims))]
        get = gets.get(index)
        frames = None
        append = get and next_append(low.body, get)
        if get and append and isinstance(append.op, ops.Append) and append.op.axis in get.dims:
            order.insert(0, order.pop(get.dims.index(append.op.axis)))
            grows_alone = isinstance(get.op, ops.Get) and set(get.op.resized) <= {append.op.axis}
            frames = growth(low.body, get) if append.op.axis.is_dynamic() and grows_alone else None
        slots.append(Slot(_handle(low, operand, order, bool(frames)), order, frames))
    return slots


@rule
def _while(low: Lowering, op: ops.While, value: Value) -> None:
    sizes = early_sizes(op.body, value.operands)
    goes_on, *first_sizes = low.fetch([value.operands[0], *given_state(op.body, sizes, value.operands)])
    flag, *slots = _first_slots(low, op, value.operands)

    def with_handles(carried: Sequence[Ssa]) -> list[Slot]:
        pairs = zip(slots, carried[len(sizes) :], strict=True)
        return [flag, *(dataclasses.replace(slot, handle=handle) for slot, handle in pairs)]

    def step(carried: Sequence[Ssa]) -> list[Ssa]:
        low.tuples[op.body.arguments[0]] = with_handles(carried)
        wanted = [op.body.results[0], *given_state(op.body, sizes, op.body.results)]
        again, *following = low.block(op.body, wanted, dict(zip(sizes, carried, strict=False)))
        for slot, result in zip(slots, op.body.results[1:], strict=True):
            backing = backing_to_return(low, op.body, result) if slot.growth else None
            following.append(_handle(low, result, slot.order, bool(slot.growth), backing))
        stop_flag.check(low.code)
        return [again.compare("ne", 0), *following]

    first = [*first_sizes, *(slot.handle for slot in slots)]
    low.tuples[value] = with_handles(low.code.repeat(goes_on.compare("ne", 0), first, step))


@rule
def _get(low: Lowering, op: ops.Get, value: Value) -> SsaTensor:
    code = low.code
    slot = low.tuples[value.operands[0]][op.index]
    dims = [op.dims[axis] for axis in slot.order]
    is_in_body = isinstance(value.operands[0].op, Argument)
    if op.resized and not (slot.growth and is_in_body):
        own = dims_of(code, slot.handle, dims)
        changing = {old: new for old, new in zip(own, dims, strict=True) if new.is_dynamic()}
        return resize(code, code.held_by(slot.handle, own, op.dtype), changing)
    if not slot.growth:
        return code.held_by(slot.handle, dims, op.dtype)

    if not is_in_body:
        whole = backing_of(code, slot.handle, dims, op.dtype)
        return code.slice(whole, whole.dims[0], dims[0])
    # A tensor from outside the loop has no spare capacity. So the first step copies it, and the original stays.
    handle = with_room(low, slot.handle, dims, op.dtype, slot.growth)
    return code.prefix(backing_of(code, handle, dims, op.dtype, consume=True), dims[0])
