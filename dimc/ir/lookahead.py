"""Works out a step's sizes at the end of the step before, where the host waits for the loop's flag anyway."""

import dataclasses
from collections.abc import Sequence
from functools import cache

from dimc.ir import ops
from dimc.ir.graph import Block, Value

_DEEPEST = 6


def early_sizes(body: Block, first_state: Sequence[Value]) -> list[Value]:
    """The sizes that the body binds, if they follow from its state by a little arithmetic."""

    def is_early(value: Value, depth: int) -> bool:
        if value not in body.home:
            return True
        if isinstance(op := value.op, ops.Get) and value.operands == body.arguments:
            return value.dims == first_state[op.index].dims == body.results[op.index].dims
        is_cheap = isinstance(op, ops.Binary | ops.Reduce) and value.dtype == "int32"
        return is_cheap and depth > 0 and all(is_early(operand, depth - 1) for operand in value.operands)

    sizes = (value.operands[0] for value in body.values if isinstance(value.op, ops.Bind))
    return [size for size in dict.fromkeys(sizes) if is_early(size, _DEEPEST)]


def given_state(body: Block, sizes: Sequence[Value], state: Sequence[Value]) -> list[Value]:
    """The early sizes of the step that begins with `state`."""

    @cache
    def rebuilt(value: Value) -> Value:
        if value not in body.home:
            return value
        if isinstance(value.op, ops.Get):
            return state[value.op.index]
        return dataclasses.replace(value, operands=tuple(map(rebuilt, value.operands)))

    return [*map(rebuilt, sizes)]
