"""Loops and branches. Each element of a tuple lies in a buffer that is wide enough for all that it may hold."""

from collections.abc import Sequence
from functools import partial

from dimc.format import portable
from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.targets.xla.bounds.formulas import Bound, greater
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule
from dimc.targets.xla.rules.collectives import agree_on_status


def _buffer(low: HloLowering, element: Value, one: Sequence[Bound], other: Sequence[Bound]) -> HloTensor:
    return low.code.fresh(element.dims, element.dtype, [*map(greater, one, other)])


def _fitted(low: HloLowering, tensors: Sequence[HloTensor], buffers: Sequence[HloTensor]) -> list[HloTensor]:
    """The status, and then the tensors at the capacities of the buffers."""
    agree_on_status(low)
    pairs = zip(tensors, buffers, strict=True)
    return [low.status, *(low.code.resize(tensor, buffer.dims, buffer.capacities) for tensor, buffer in pairs)]


@rule
def _while(low: HloLowering, op: ops.While, value: Value) -> None:
    code = low.code
    first = [code.arrange(low[each], each.dims) for each in value.operands]
    buffers = [
        _buffer(low, result, tensor.capacities, low.bounds.handed_on[result])
        for tensor, result in zip(first, op.body.results, strict=True)
    ]

    def goes_on(status: HloTensor, flag: HloTensor, *_: HloTensor) -> HloTensor:
        return code.map("and", flag, code.compare("eq", status, 0))

    def step(status: HloTensor, *state: HloTensor) -> list[HloTensor]:
        low.status = status
        low.tuples[op.body.arguments[0]] = state
        return _fitted(low, low.block(op.body), buffers)

    mark = {portable.STOPPABLE_KEY: "true"}
    low.status, *low.tuples[value] = code.loop(_fitted(low, first, buffers), goes_on, step, **mark)


@rule
def _cond(low: HloLowering, op: ops.Cond, value: Value) -> None:
    code = low.code
    handed_on = low.bounds.handed_on
    pairs = zip(op.if_true.results, op.if_false.results, strict=True)
    buffers = [_buffer(low, one, handed_on[one], handed_on[other]) for one, other in pairs]
    before = low.status

    def branch(block: Block) -> list[HloTensor]:
        low.status = before
        return _fitted(low, low.block(block), buffers)

    regions = [code.region([], partial(branch, block)) for block in op.regions]
    results = [code.like(before), *buffers]
    low.status, *low.tuples[value] = code.emit_all("if", [low[value.operands[0]]], results, regions)


@rule
def _get(low: HloLowering, op: ops.Get, value: Value) -> HloTensor:
    return low.code.resize(low.tuples[value.operands[0]][op.index], op.dims)
