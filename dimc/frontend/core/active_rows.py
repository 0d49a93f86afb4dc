"""Keeps the rows that a loop has finished, which hold padding, out of the decisions in its body."""

from collections.abc import Collection, Iterable

from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value, postorder


def over_active_rows(condition: Tensor) -> Tensor:
    """Recompute a condition so that its reductions over the rows leave out those that have finished."""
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


def stays_in_its_rows(carried: Iterable[Tensor], rows: Collection[DimExpr]) -> bool:
    """Return whether the ops of a loop's step so far keep the rows of these tensors apart.

    They do if no row affects another row, a size, a check, a branch or an inner loop.
    """
    trace = current_trace()
    reached = {each.value_in(trace) for each in carried if each.dims_set & set(rows)}
    for value in trace.local_values():
        if value.op.regions:
            return False
        if not reached.isdisjoint(value.operands):
            mixes = not isinstance(value.op, ops.Broadcast) and value.worked_along() & set(rows)
            if mixes or value.op.is_effect or isinstance(value.op, ops.Bind):
                return False
            reached.add(value)
    return True
