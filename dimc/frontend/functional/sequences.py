"""Moving elements along one dim, each row by its own length."""

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, clip_by_value, maximum, minimum, where
from dimc.frontend.core.creation import cast, convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim
from dimc.frontend.core.effects import require
from dimc.frontend.core.index_arithmetic import Amount, as_index, dim_with, in_place_of, moved, positions, read
from dimc.frontend.core.overflow import checked_sum
from dimc.frontend.core.padding_values import KnownPadding, known_padding, set_padding
from dimc.frontend.core.ragged import as_dense, as_ragged, overflowing_rows, with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.numbering import search_running_sum
from dimc.frontend.functional.reductions import cumsum, reduce_sum
from dimc.frontend.functional.shape import expand_dims, replace_dim
from dimc.ir import ops


@broadcasting()
def slice(
    source: Tensor,
    *,
    axis: Dim,
    start: int | Tensor | None = None,
    end: int | Tensor | None = None,
    step: int | Tensor | None = None,
    size: Amount | None = None,
    out_dim: Dim | None = None,
) -> tuple[Tensor, Dim]:
    """`row[start:end:step]` of each row, where a negative number counts from the row's end.

    With `size`, the result has that many elements. Beyond the row they are 0, or the row's nearest element if `start`
    is a tensor.
    """
    as_tensor(source).type.require([as_dim(axis, "axis")], "slice")
    start = 0 if start is None else start
    step = 1 if step is None else step
    if not isinstance(step, Tensor) and step < 1:
        raise DimcError(f"slice takes a positive step, not {step}; reverse_sequence reverses")
    if size is not None and end is not None:
        raise DimcError("slice takes end= or size=, not both")
    if size is None and end is None and isinstance(start, Tensor) and out_dim and current_trace().is_bound(out_dim):
        size = out_dim
    first: Amount = axis + start if not isinstance(start, Tensor) and start < 0 else start
    if size is None:
        out_dim = dim_with(_slice_lengths(axis, first, end, step), out_dim, "slice")
    else:
        out_dim = dim_with(size if isinstance(size, Dim) else Dim(size, name="slice"), out_dim)
    offset = first.dimension if isinstance(first, Dim) else first
    if isinstance(offset, int) and isinstance(step, int) and step == 1:
        if offset == 0 and out_dim == axis:
            return replace_dim(source, in_dim=axis, out_dim=out_dim)
        if axis.is_static() and out_dim.is_static() and offset + out_dim.size <= axis.size:
            return apply(ops.Slice(axis, out_dim, offset), source).labelled_like(source, {axis: out_dim}), out_dim
    index = as_index(first, "start") + positions(out_dim) * as_index(step, "step")
    if isinstance(start, Tensor):
        index = clip_by_value(index, 0, axis.get_size_tensor() - 1)
    is_within = size is None and not isinstance(start, Tensor)
    return moved(source, axis, index, out_dim, None if is_within else 0), out_dim


def _slice_lengths(axis: Dim, first: Amount, end: int | Tensor | None, step: int | Tensor) -> Dim | Tensor:
    last: Dim | Tensor = axis
    if isinstance(end, Tensor):
        last = minimum(as_index(end, "end"), axis.get_size_tensor())
    elif end is not None:
        last = axis + end if end < 0 else axis - (axis - end)
    if isinstance(last, Dim) and not isinstance(first, Tensor) and not isinstance(step, Tensor):
        return (last - first).ceildiv_right(step)
    stride = maximum(as_index(step, "step"), 1)
    return (maximum(as_index(last, "end") - as_index(first, "start"), 0) + stride - 1) // stride


@broadcasting()
def shift(source: Tensor, *, axis: Dim, offset: Amount, wrap: bool = False, pad_value: Operand = 0) -> Tensor:
    """Move each row right by `offset`, or left if that is negative. With `wrap`, what leaves comes in again."""
    index = positions(as_dim(axis, "axis")) - as_index(offset, "the offset")
    return moved(source, axis, index % axis.get_size_tensor() if wrap else index, axis, pad_value)


def shift_right(source: Tensor, *, axis: Dim, pad_value: Operand, amount: Amount = 1) -> Tensor:
    """Move each row `amount` places towards its end, and fill its start with `pad_value`."""
    return shift(source, axis=axis, offset=amount, pad_value=pad_value)


def shift_left(source: Tensor, *, axis: Dim, pad_value: Operand, amount: Amount = 1) -> Tensor:
    """Move each row `amount` places towards its start, and fill its end with `pad_value`."""
    return shift(source, axis=axis, offset=-as_index(amount, "the amount"), pad_value=pad_value)


@broadcasting()
def reverse_sequence(tensor: Tensor, *, axis: Dim, handle_dynamic_dims: bool = True) -> Tensor:
    """Reverse each row, within its own length.

    Without `handle_dynamic_dims`, a short row's timesteps move into its padding. They stay there for whatever else
    reads padding, such as a second reversal. Any other use refuses rows of different lengths, which would lose those
    timesteps. A stacked `TensorArray` is reversed over all of its timesteps, and is then cut to the rows again.
    """
    if not handle_dynamic_dims and as_dim(axis, "axis").over:
        if (padding := known_padding(as_tensor(tensor), axis)) and padding.timesteps:
            return _reversed_timesteps(tensor, axis, padding.timesteps)
        dense, (dense_axis,) = as_dense(tensor, [axis])
        reversed_dense = reverse_sequence(dense, axis=dense_axis)
        if tensor.value_in(current_trace()) in current_trace().overflowing:  # The timesteps are back in their rows.
            return as_ragged(reversed_dense)
        return overflowing_rows(reversed_dense, axis, "reverse_sequence(handle_dynamic_dims=False)")
    return moved(tensor, axis, as_dim(axis, "axis").get_size_tensor() - 1 - positions(axis), axis)


def _reversed_timesteps(tensor: Tensor, axis: Dim, timesteps: Dim) -> Tensor:
    backwards = gather(tensor, indices=timesteps.get_size_tensor() - 1 - positions(timesteps), axis=axis)
    rows = in_place_of(tensor, read(backwards, {timesteps: positions(axis)}, outside=0), {})
    set_padding(rows, axis, KnownPadding(backwards, timesteps))
    return rows


@broadcasting()
def repeat(
    values: Tensor,
    *,
    in_spatial_dim: Dim,
    repeats: int | Tensor,
    out_spatial_dim: Dim | None = None,
    max_len_factor: float | None = None,
) -> tuple[Tensor, Dim]:
    """Repeat each element as many times as `repeats` says.

    If a row would grow by more than `max_len_factor`, its repeats beyond the first are scaled down to fit.
    """
    axis = as_dim(in_spatial_dim, "in_spatial_dim")
    if max_len_factor is None:
        counts = _counts(repeats, axis)
    else:
        counts = limit_repeats(repeats, in_spatial_dim=axis, max_len_factor=max_len_factor)
    out_dim = dim_with(checked_sum(counts, [axis], "the length of a repeated row"), out_spatial_dim, "repeated")
    index = search_running_sum(cumsum(counts, spatial_dim=axis), axis, positions(out_dim))
    return moved(values, axis, index, out_dim), out_dim


@broadcasting()
def limit_repeats(repeats: int | Tensor, *, in_spatial_dim: Dim, max_len_factor: float) -> Tensor:
    """`repeats`, with those beyond the first scaled down in each row that would grow by more than `max_len_factor`."""
    axis = as_dim(in_spatial_dim, "in_spatial_dim")
    counts = _counts(repeats, axis)
    once = minimum(counts, 1)
    headroom = maximum(axis.get_size_tensor() * float(max_len_factor) - reduce_sum(once, axis=axis), 0)
    further = reduce_sum(counts - once, axis=axis)
    limited = where(further > headroom, once + cast((counts - once) * (headroom / further), "int32"), counts)
    return in_place_of(counts, limited, {})


def _counts(repeats: int | Tensor, axis: Dim) -> Tensor:
    counts = maximum(as_index(repeats, "repeats"), 0)
    if axis not in counts.dims:
        counts = expand_dims(counts, [axis])
    return with_lengths_of(counts, [axis], "repeat")


def replace_dim_v2(
    source: Tensor, *, in_dim: Dim, out_dim: Dim, allow_expand: bool = True, allow_shrink: bool = True
) -> Tensor:
    """Move `source` from `in_dim` to `out_dim`, cutting each row or filling it up with 0 to its new length.

    Without `allow_expand` the longest row must not grow, and without `allow_shrink` it must not shrink.
    """
    # `masked_select` gives the selected rows a new ragged dim, and `in_dim` may still name the old one.
    stand_ins = [dim for dim in as_tensor(source).dims if current_trace().selected_from.get(dim) == in_dim]
    axis = stand_ins[0] if stand_ins and in_dim not in source.dims else as_dim(in_dim, "in_dim")
    source.type.require([axis], "replace_dim_v2")
    if axis == as_dim(out_dim, "out_dim"):
        return source
    if not allow_expand:
        _require_no_longer(out_dim, axis)
    if not allow_shrink:
        _require_no_longer(axis, out_dim)
    return moved(source, axis, positions(out_dim), out_dim, 0)


def _require_no_longer(dim: Dim, other: Dim) -> None:
    fits = convert_to_tensor(dim.get_dim_value_tensor()) <= other.get_dim_value_tensor()
    require(fits, f"replace_dim_v2 was told that {dim} is no longer than {other}")


def expand_make_non_empty(source: Tensor, *, axis: Dim, out_dim: Dim | None = None) -> tuple[Tensor, Dim]:
    """`source` with one timestep of zeros in each empty row, and its dim."""
    is_filled = bool(as_dim(axis, "axis").dimension)
    out_dim = dim_with(axis if is_filled else (axis - 1) + 1, out_dim)
    return replace_dim_v2(source, in_dim=axis, out_dim=out_dim), out_dim


@broadcasting()
def slice_update(target: Tensor, value: Operand, *, axis: Dim, start: int | Tensor) -> Tensor:
    """`target` with the timestep `value` at the position `start` along `axis`."""
    as_tensor(target).type.require([as_dim(axis, "axis")], "slice_update")
    return in_place_of(target, where(positions(axis) == as_index(start, "start"), value, target), {})
