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
from dimc.targets.iree.lowering.functions import LoopVariable, Lowering
from dimc.targets.iree.rules.capacities import resize
from dimc.targets.iree.rules.common import rule
from dimc.targets.iree.rules.growth import (
    backing_of,
    backing_to_return,
    growth,
    next_append,
    with_capacity,
    with_spare_capacity,
)


def _handle(
    low: Lowering, value: Value, order: Sequence[int], grows: bool = False, backing: SsaTensor | None = None
) -> Ssa:
    code = low.code
    dims = tuple(value.dims[axis] for axis in order)
    if backing and low[value].dims == dims:
        return code.handle(backing)
    tensor = code.arrange(low[value], dims)
    # A capacity may leave space for the next timestep, which would then be written into a buffer that others share.
    is_copied = grows and low.module.has_capacities
    return code.handle(with_capacity(code, tensor, code.index(code.extent(dims[0])) + 1) if is_copied else tensor)


@rule
def _cond(low: Lowering, op: ops.Cond, value: Value) -> None:
    orders = [range(len(result.dims)) for result in op.if_true.results]

    def side(block: Block) -> list[Ssa]:
        low.block(block)
        return [*map(partial(_handle, low), block.results, orders)]

    handles = low.code.branch(low.holds(value.operands[0]), len(orders), *(partial(side, each) for each in op.regions))
    low.tuples[value] = [*map(LoopVariable, handles, orders)]


def _first_variables(low: Lowering, op: ops.While, operands: Sequence[Value]) -> list[LoopVariable]:
    """The first state. An element that the body appends to has the growing dim as its first axis."""
    gets = {user.op.index: user for user in low.body.users[op.body.arguments[0]] if isinstance(user.op, ops.Get)}
    variables = []
    for index, operand in enumerate(operands):
        order = [*range(len(operand.dims))]
        get = gets.get(index)
        timesteps = None
        append = get and next_append(low.body, get)
        if get and append and isinstance(append.op, ops.Append) and append.op.axis in get.dims:
            order.insert(0, order.pop(get.dims.index(append.op.axis)))
            grows_alone = isinstance(get.op, ops.Get) and set(get.op.resized) <= {append.op.axis}
            timesteps = growth(low.body, get) if append.op.axis.is_dynamic() and grows_alone else None
        variables.append(LoopVariable(_handle(low, operand, order, bool(timesteps)), order, timesteps))
    return variables


@rule
def _while(low: Lowering, op: ops.While, value: Value) -> None:
    """Lower a loop. Its flag and the next step's sizes reach the host together."""
    sizes = early_sizes(op.body, value.operands)
    goes_on, *first_sizes = low.fetch([value.operands[0], *given_state(op.body, sizes, value.operands)])
    flag, *variables = _first_variables(low, op, value.operands)

    def with_handles(carried: Sequence[Ssa]) -> list[LoopVariable]:
        pairs = zip(variables, carried[len(sizes) :], strict=True)
        return [flag, *(dataclasses.replace(variable, handle=handle) for variable, handle in pairs)]

    def step(carried: Sequence[Ssa]) -> list[Ssa]:
        low.tuples[op.body.arguments[0]] = with_handles(carried)
        wanted = [op.body.results[0], *given_state(op.body, sizes, op.body.results)]
        again, *following = low.block(op.body, wanted, dict(zip(sizes, carried, strict=False)))
        for variable, result in zip(variables, op.body.results[1:], strict=True):
            backing = backing_to_return(low, op.body, result) if variable.growth else None
            following.append(_handle(low, result, variable.order, bool(variable.growth), backing))
        stop_flag.check(low.code)
        return [again.compare("ne", 0), *following]

    first = [*first_sizes, *(variable.handle for variable in variables)]
    low.tuples[value] = with_handles(low.code.repeat(goes_on.compare("ne", 0), first, step))


@rule
def _get(low: Lowering, op: ops.Get, value: Value) -> SsaTensor:
    """Read an element of a loop's or a branch's tuple as a tensor."""
    code = low.code
    variable = low.tuples[value.operands[0]][op.index]
    dims = [op.dims[axis] for axis in variable.order]
    is_in_body = isinstance(value.operands[0].op, Argument)
    if op.resized and not (variable.growth and is_in_body):
        own = dims_of(code, variable.handle, dims)
        changing = {old: new for old, new in zip(own, dims, strict=True) if new.is_dynamic()}
        return resize(code, code.held_by(variable.handle, own, op.dtype), changing)
    if not variable.growth:
        return code.held_by(variable.handle, dims, op.dtype)

    if not is_in_body:
        whole = backing_of(code, variable.handle, dims, op.dtype)
        return code.slice(whole, whole.dims[0], dims[0])
    # A tensor from outside the loop has no spare capacity. So the first step copies it, and the original stays.
    handle = with_spare_capacity(low, variable.handle, dims, op.dtype, variable.growth)
    return code.prefix(backing_of(code, handle, dims, op.dtype, consume=True), dims[0])
