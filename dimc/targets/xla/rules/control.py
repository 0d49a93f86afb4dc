"""Loops and branches. Each element of a tuple lies in a buffer that is wide enough for all that it may hold."""

from collections.abc import Sequence
from functools import partial

from dimc.format import portable
from dimc.ir import ops
from dimc.ir.formulas import greater
from dimc.ir.graph import Block, Value
from dimc.targets.xla.builder import HloTensor
from dimc.targets.xla.lowering import HloLowering, rule


def _buffers(low: HloLowering, one: Sequence[Value], other: Sequence[Value]) -> list[HloTensor]:
    """Make the buffers of a tuple that holds the values of either side."""
    code = low.code
    return [
        code.fresh(a.dims, a.dtype, [*map(greater, map(code.capacity, a.dims), map(code.capacity, b.dims))])
        for a, b in zip(one, other, strict=True)
    ]


def _fitted(low: HloLowering, tensors: Sequence[HloTensor], buffers: Sequence[HloTensor]) -> list[HloTensor]:
    pairs = zip(tensors, buffers, strict=True)
    return [low.code.resize(tensor, buffer.dims, buffer.capacities) for tensor, buffer in pairs]


@rule
def _while(low: HloLowering, op: ops.While, value: Value) -> None:
    code = low.code
    buffers = _buffers(low, op.body.results, value.operands)
    first = _fitted(low, [code.arrange(low[each], each.dims) for each in value.operands], buffers)

    def step(*state: HloTensor) -> list[HloTensor]:
        low.tuples[op.body.arguments[0]] = state
        return _fitted(low, low.block(op.body), buffers)

    low.tuples[value] = code.loop(first, lambda flag, *_: flag, step, **{portable.STOPPABLE_KEY: "true"})


@rule
def _cond(low: HloLowering, op: ops.Cond, value: Value) -> None:
    code = low.code
    buffers = _buffers(low, op.if_true.results, op.if_false.results)

    def branch(block: Block) -> list[HloTensor]:
        return _fitted(low, low.block(block), buffers)

    regions = [code.region([], partial(branch, block)) for block in op.regions]
    low.tuples[value] = code.emit_all("if", [low[value.operands[0]]], buffers, regions)


@rule
def _get(low: HloLowering, op: ops.Get, value: Value) -> HloTensor:
    return low.code.resize(low.tuples[value.operands[0]][op.index], op.dims)
