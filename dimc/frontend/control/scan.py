"""`scan`: a loop in which each row takes its own number of steps."""

from collections.abc import Callable, Sequence
from typing import Any

from dimc.errors import DimcError
from dimc.frontend.control.carried_state import as_leaf, dims_of, lined_up
from dimc.frontend.control.loops import loop
from dimc.frontend.control.nested import map_leaves, matching, unflatten
from dimc.frontend.core.active_rows import over_active_rows
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import cast, convert_to_tensor, full, zeros
from dimc.frontend.core.dims import Dim, as_dim, as_dims, over, shared_dim
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of, positions, read
from dimc.frontend.core.tensor import Tensor, apply
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.reductions import reduce_any
from dimc.frontend.functional.shape import expand_dims
from dimc.frontend.tensor_array import TensorArray, cut_to_rows
from dimc.ir import ops


def scan(
    *,
    spatial_dim: Dim | None = None,
    cond_dims: Sequence[Dim] | None = None,
    cond_before_body: bool = True,
    initial: Any = None,
    xs: Any = None,
    ys: Any = None,
    cond: Callable[[Any, Any], Tensor] | None = None,
    body: Callable[[Any, Any], tuple[Any, Any]],
    max_seq_len: int | Tensor | None = None,
    return_tensor_arrays: bool = False,
) -> tuple[Any, Any, Dim]:
    """Run `y, state = body(x, state)` in a loop. Return the stacked `y`, the last state, and the dim of the steps.

    A row takes a step for each timestep of `xs` along `spatial_dim`; or while `cond(None, state)`, a tensor over
    `cond_dims`, holds for it, at most `max_seq_len` times. After that its state stays as it is.
    `ys` are templates of `y`.
    """
    if cond is None:
        if spatial_dim is None or max_seq_len is not None:
            raise DimcError("scan needs spatial_dim=, or else cond= and cond_dims=; max_seq_len goes with cond")
        rows = over(as_dim(spatial_dim, "spatial_dim"))
    elif cond_dims is None or xs is not None:
        raise DimcError("a scan with cond= needs cond_dims=, and takes no xs")
    else:
        rows = as_dims(cond_dims, "cond_dims")
    trace = current_trace()
    enclosing = [is_active for is_active in trace.active_rows if is_active.dims_set & set(rows)]

    def goes_on(step: Tensor, state: Any, is_asked: bool = True) -> Tensor:
        if cond is None:
            assert spatial_dim
            return step < spatial_dim.get_size_tensor()
        wanted = convert_to_tensor(cond(None, state) if is_asked else True)
        if not rows:
            wanted = over_active_rows(wanted)
        Tensor(None, rows).type.require(wanted.dims, "with this cond, cond_dims")
        with broadcasting():
            for is_active in enclosing:  # A row that an outer scan has finished holds padding, and may never stop.
                wanted &= reduce_any(is_active, axis=[dim for dim in is_active.dims if dim not in rows])
            return full(dims=rows, fill_value=wanted if max_seq_len is None else wanted & (step < max_seq_len))

    def timestep(x: Tensor | None, step: Tensor) -> Tensor | None:
        assert spatial_dim
        return None if x is None else in_place_of(x, read(x, {spatial_dim: step}), {spatial_dim: []})

    def one_step(carried: tuple[Tensor, Tensor, Tensor, Any, Any]) -> tuple[Tensor, Tensor, Tensor, Any, Any]:
        step, is_active, lengths, state, arrays = carried
        x = None if cond else map_leaves(lambda leaf: timestep(leaf, step), xs)
        with trace.stepping(is_active):
            returned = body(x, map_leaves(lambda leaf: leaf, state))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DimcError("scan's body returns a pair: its y, which may be None, and the next state")
        timesteps = matching(ys, returned[0], "the templates in ys= and the y that the body returns", "y").values()
        arrays = [array and array.push_back(y) for array, (_, y) in zip(arrays, timesteps, strict=True)]
        state = frozen_unless(is_active, state, returned[1]) if rows else returned[1]
        with trace.stepping(is_active):
            stays_active = is_active & goes_on(step + 1, state)
        return step + 1, stays_active, lengths + cast(is_active, "int32"), state, arrays

    zero = convert_to_tensor(0)
    state = by_row(initial, rows)
    arrays = [None if first is None else TensorArray(first) for first, _ in matching(ys, ys, "ys").values()]
    start = zero, goes_on(zero, state, cond_before_body), zeros(rows, dtype="int32"), state, arrays
    _, _, lengths, state, arrays = loop(
        lambda carried: _any(carried[1]), one_step, start, is_scan=True, is_by_row=not return_tensor_arrays
    )
    steps = dim_with(lengths, spatial_dim, "steps") if cond or not spatial_dim else spatial_dim
    return (
        unflatten(ys, [each if return_tensor_arrays else each and cut_to_rows(each, steps) for each in arrays]),
        state,
        steps,
    )


def by_row(state: Any, rows: Sequence[Dim]) -> Any:
    """Broadcast every tensor of a nested state to the dims `rows`."""

    def expanded(leaf: Any) -> Any:
        leaf = as_leaf(leaf)
        return expand_dims(leaf, [dim for dim in rows if dim not in leaf.dims]) if isinstance(leaf, Tensor) else leaf

    return map_leaves(expanded, state)


def _any(flags: Tensor) -> Tensor:
    return reduce_any(flags, axis=flags.dims)


@broadcasting()
def frozen_unless(is_active: Tensor, state: Any, following: Any) -> Any:
    """Return the state that has `following` in the active rows, and keeps `state` in the others."""
    pairs = matching(state, following, "the state that scan's body gets and the one that it returns")
    for path, (old, new) in pairs.items():
        if isinstance(old, Tensor) and isinstance(new, Tensor):  # The body need not know that a state is by row.
            pairs[path] = old, expand_dims(new, [dim for dim in is_active.dims if dim not in new.dims])
    leaves = []
    for (old, _), new in zip(pairs.values(), lined_up(pairs, ("before a step", "after it")).values(), strict=True):
        changed = {
            pair: shared_dim(pair, where(is_active, pair[1].get_size_tensor(), pair[0].get_size_tensor()), pair[0].name)
            for pair in zip(dims_of(old), dims_of(new), strict=True)
            if pair[0] != pair[1]
        }
        leaves.append(
            _chosen(is_active, old, new, changed) if isinstance(old, Tensor) else next(iter(changed.values()), old)
        )
    return unflatten(state, leaves)


def _chosen(is_active: Tensor, old: Tensor, new: Tensor, changed: dict[tuple[Dim, Dim], Dim]) -> Tensor:
    if len(changed) == 1 and _extends(new, old):  # The old timesteps are all still there, so only the lengths differ.
        ((_, longer), kept) = next(iter(changed.items()))
        return apply(ops.Slice(longer, kept), new).labelled_like(new)
    before, after = (
        read(tensor, {pair[side]: positions(dim) for pair, dim in changed.items()}) if changed else tensor
        for side, tensor in enumerate((old, new))
    )
    return in_place_of(new, where(is_active, after, before), {pair[1]: [dim] for pair, dim in changed.items()})


def _extends(new: Tensor, old: Tensor) -> bool:
    """Return whether `new` was made from `old` only by appending timesteps and broadcasting."""
    trace = current_trace()
    value = new.value_in(trace)
    origin = old.value_in(trace)
    while value is not origin and isinstance(value.op, ops.Append | ops.Broadcast):
        value = value.operands[0]
    return value is origin
