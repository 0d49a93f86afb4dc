"""Branches and loops that run inside the artifact."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from dimc.errors import DimcError
from dimc.frontend.control.carried_state import CarriedDims, as_leaf, lined_up
from dimc.frontend.control.nested import flatten, map_leaves, matching, unflatten
from dimc.frontend.core.active_rows import over_active_rows
from dimc.frontend.core.creation import convert_to_tensor, copy
from dimc.frontend.core.parameter import Parameter
from dimc.frontend.core.tensor import Tensor
from dimc.frontend.core.trace import Trace, current_trace
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.types import TUPLE, TupleValue

T = TypeVar("T")


def _flag(condition: Tensor | bool, what: str, otherwise: str) -> Value:
    flag = convert_to_tensor(condition)
    trace = current_trace()
    if not trace.is_active:
        raise DimcError(f"{what} runs only inside an exported function")
    if flag.dims or flag.dtype != "bool":
        raise DimcError(f"the condition of {what} is a bool scalar, not {flag.type}; {otherwise}")
    return flag.value_in(trace)


def _written(trace: Trace, before: dict[Parameter, Value]) -> list[Parameter]:
    return [parameter for parameter, value in trace.assigned.items() if before.get(parameter) is not value]


def _present(parameters: Iterable[Parameter]) -> dict[str, Tensor]:
    """Return the parameters' present values. Those that a region writes cross its border with the rest of the state."""
    return {f"parameter {current_trace().parameter_names[each]}": copy(each) for each in parameters}


def _take_parameters(leaves: dict[str, Any], parameters: Iterable[Parameter]) -> dict[str, Any]:
    """Assign the parameters their leaves of the state, and return the other leaves."""
    others = dict(leaves)
    for parameter in parameters:
        parameter.assign(others.pop(f"parameter {current_trace().parameter_names[parameter]}"))
    return others


def cond(pred: Tensor | bool, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
    """Run `true_fn` or `false_fn`, as `pred` says, and return its result. Both give matching tensors or nests."""
    if isinstance(pred, bool):
        return true_fn() if pred else false_fn()
    trace = current_trace()
    flag = _flag(pred, "cond", "to choose element by element, use rf.where")
    scopes = [trace.region(flag, expected, is_loop=False) for expected in (True, False)]
    before = trace.assigned
    results = []
    assignments = []
    written: dict[Parameter, None] = {}
    for scope, function in zip(scopes, (true_fn, false_fn), strict=True):
        trace.assigned = dict(before)
        with trace.inside(scope):
            results.append(function())
        assignments.append(trace.assigned)
        written |= dict.fromkeys(_written(trace, before))

    pairs = matching(results[0], results[1], "the results of the two branches", "result")
    with trace.inside(scopes[0]):
        pairs = {path: (as_leaf(first, second), second) for path, (first, second) in pairs.items()}
    with trace.inside(scopes[1]):
        sides = [{path: first for path, (first, _) in pairs.items()}, lined_up(pairs, ("if true", "if false"))]
    carried_dims = CarriedDims().refined(*sides)
    blocks = []
    for scope, side, assigned in zip(scopes, sides, assignments, strict=True):
        trace.assigned = assigned
        with trace.inside(scope):
            side |= _present(written)
            blocks.append(trace.finish(carried_dims.pack(side)))
    trace.assigned = before
    leaves = carried_dims.unpack(trace.emit(ops.Cond(*blocks), flag), sides[0])
    result: T = unflatten(results[0], _take_parameters(leaves, written).values())
    return result


def while_loop(cond: Callable[[T], Tensor | bool], body: Callable[[T], T], initial: T) -> T:
    """`while cond(state): state = body(state)`, over tensors and dims, alone or nested.

    A dynamic dim of the state may change from step to step, and leaves the loop as a fresh dim. `cond` and `body` are
    called a few times while compiling, until it is known which dims change.
    """
    return loop(lambda state: over_active_rows(convert_to_tensor(cond(state))), body, initial)


def loop(
    cond: Callable[[T], Tensor | bool],
    body: Callable[[T], T],
    initial: T,
    *,
    is_scan: bool = False,
    is_by_row: bool = False,
    open_rows: Callable[[T], Tensor | None] = lambda _: None,
) -> T:
    """Trace a loop.

    After the body was traced, `open_rows` may pick the tensor of its state that `While.open_rows` stands for.
    """
    hint = "reduce it with rf.reduce_any, or let each row stop on its own with rf.scan(cond=...)"
    trace = current_trace()
    initial = map_leaves(as_leaf, initial)
    flag = _flag(cond(initial), "while_loop", hint)
    before = trace.assigned
    carried_dims = CarriedDims()
    written: dict[Parameter, None] = {}
    while True:
        trace.assigned = before
        first = flatten(initial) | _present(written)
        operands = [flag, *carried_dims.pack(first)]
        trace.assigned = dict(before)
        with trace.inside(scope := trace.region(flag, True, is_loop=True)):
            tuple_value = trace.argument(TUPLE)
            if all(operand in trace.arrays for operand in operands):
                trace.arrays[tuple_value] = TupleValue.of([trace.arrays[operand].array for operand in operands])
            inner = carried_dims.unpack(tuple_value, first, 1)
            state = unflatten(initial, _take_parameters(inner, written).values())
            # The body gets containers of its own, which it may change.
            following = body(map_leaves(lambda leaf: leaf, state))
            pairs = matching(state, following, "the state that a loop's body gets and the one that it returns")
            last = lined_up(pairs, ("before a step", "after it"))
            goes_on = _flag(cond(unflatten(initial, last.values())), "while_loop", hint)
            last |= _present(written)
            newly_written = [each for each in _written(trace, before) if each not in written]
        refined = carried_dims.refined(inner, last)
        if refined == carried_dims and not newly_written:
            break
        carried_dims = refined
        written |= dict.fromkeys(newly_written)

    with trace.inside(scope):
        block = trace.finish([goes_on, *carried_dims.pack(last)])
        flags = open_rows(state)
        get = None if flags is None else flags.value_in(trace).op
    trace.assigned = before
    op = ops.While(block, is_scan, is_by_row, get.index if isinstance(get, ops.Get) else 0)
    leaves = carried_dims.unpack(trace.emit(op, *operands), last, 1)
    final: T = unflatten(initial, _take_parameters(leaves, written).values())
    return final
