"""Keeps the rows that a scan has finished, which hold padding, out of the decisions in its body."""

from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.ir import ops
from dimc.ir.graph import Value, postorder


def over_active_rows(condition: Tensor) -> Tensor:
    """The condition, computed again so that its reductions over the rows leave out those that have finished."""
    trace = current_trace()
    value = condition.value_in(trace)
    for is_active in (each for each in trace.active_rows if each.dims):
        value = _leaving_out_finished(trace, value, is_active.value_in(trace))
    return Tensor.holding(value, trace, condition.type)


def _leaving_out_finished(trace: Trace, root: Value, is_active: Value) -> Value:
    rows = set(is_active.dims)

    def inputs(value: Value) -> tuple[Value, ...]:
        is_plain = isinstance(value.op, ops.Elementwise | ops.Broadcast | ops.Reduce)
        return value.operands if is_plain and not rows <= set(value.dims) and not trace.is_invariant(value) else ()

    new: dict[Value, Value] = {}
    for value in postorder(root, inputs):
        operands = [new[each] for each in inputs(value)]
        if operands and isinstance(value.op, ops.Reduce) and rows <= set(operands[0].dims):
            identity = trace.constant(value.op.identity(value.dtype), value.dtype)
            chosen = trace.emit(ops.Select(), is_active, operands[0], identity)
            operands = [trace.broadcast(chosen, operands[0].dims)]
        new[value] = trace.emit(value.op, *operands) if operands else value
    return new[root]
