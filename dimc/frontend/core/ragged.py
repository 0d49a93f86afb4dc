"""What library functions need to know about ragged dims. The masks themselves are the mask pass's job."""

from collections.abc import Sequence

import dimc.frontend as rf
from dimc.frontend.core.creation import convert_to_tensor
from dimc.frontend.core.dims import Dim, shared_dim
from dimc.frontend.core.effects import require
from dimc.frontend.core.padding_values import padding_fill
from dimc.frontend.core.tensor import Tensor, apply, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import with_outer_dims


def with_lengths_of(source: Tensor, dims: Sequence[Dim], what: str) -> Tensor:
    """Check that `source` has `dims`, and broadcast it to the dims that their lengths range over, which go in front."""
    as_tensor(source).type.require(dims, what)
    wanted = with_outer_dims(source.dims, of=dims)
    return source if wanted == source.dims else apply(ops.Broadcast(wanted), source).labelled_like(source)


def zero_padding(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Fill the padding of `dims` with zeros. A tensor that holds `time` but not `batch` has no padding along `time`."""
    for dim in dims:
        if dim.over and source.dims_set.issuperset(dim.over):
            source = apply(ops.Mask(dim), source, convert_to_tensor(0, dtype=source.dtype)).labelled_like(source)
    return source


def longest_dim(dim: Dim) -> Dim:
    """A dense dim as long as the longest row."""
    if not dim.over:
        return dim
    alias = shared_dim(("longest", dim), convert_to_tensor(dim.get_dim_value_tensor()), dim.name)
    current_trace().ragged_originals[alias] = dim
    return alias


def covering_dim(dim: Dim) -> Dim:
    """Return a dense dim that is at least as long as the longest row.

    Unlike `longest_dim`, it mixes no rows, and is for a use in which any longer dim would give the same results.
    """
    if not dim.over:
        return dim
    cover = shared_dim(("covering", dim), convert_to_tensor(dim.get_dim_value_tensor()), dim.name)
    current_trace().upper_bounds.add(cover)
    return cover


def as_dense(source: Tensor, axes: Sequence[Dim]) -> tuple[Tensor, list[Dim]]:
    """Make the ragged dims among or over `axes` dense at their longest length, as `use_mask=False` asks.

    Their padding is zero, unless the program has filled it. Returns the tensor and what has become of `axes`.
    """
    ragged = [dim for dim in source.dims if dim.over and any(each in axes for each in (dim, *dim.over))]
    dense_axes = [longest_dim(dim) if dim in ragged else dim for dim in axes]
    trace = current_trace()
    if (value := source.value_in(trace)) in trace.overflowing and isinstance(rename := value.op, ops.Rename):
        renamed = {dim: longest_dim(dim) for dim in ragged if dim == rename.new}
        if renamed:
            type = source.type.replace([rename.new], [rename.old])
            source = Tensor.holding(value.operands[0], trace, type).labelled_like(source, renamed)
            ragged = [dim for dim in ragged if dim not in renamed]
    fills = {dim: padding_fill(source, dim) for dim in ragged}
    source = zero_padding(source, [dim for dim in ragged if fills[dim] is None])
    for dim in sorted(ragged, key=lambda dim: -len(dim.over)):
        source = apply(ops.Rename(dim, longest_dim(dim)), source).labelled_like(source)
    for dim, fill in fills.items():
        if fill is not None:
            is_timestep = rf.compare_bc(rf.range_over_dim(longest_dim(dim)), "<", dim.get_size_tensor())
            fill = as_dense(fill, [each for each in fill.dims if each in ragged])[0]
            chosen = apply(ops.Select(), is_timestep, source, fill)
            source = chosen.copy_transpose([*chosen.remaining_dims(source.dims), *source.dims]).labelled_like(source)
    return source, dense_axes


def as_ragged(source: Tensor) -> Tensor:
    """Undo `as_dense` for the dims that are left."""
    originals = current_trace().ragged_originals
    for alias in sorted(
        originals.keys() & source.dims_set, key=lambda alias: (len(originals[alias].over), source.dims.index(alias))
    ):
        source = apply(ops.Rename(alias, originals[alias]), source).labelled_like(source)
    return source


def overflowing_rows(source: Tensor, dim: Dim, what: str) -> Tensor:
    """Apply `as_ragged` to a tensor that has timesteps in the padding of `dim`.

    Only `as_dense` can still reach those. Any other use refuses a call whose rows differ in length.
    """

    def check() -> None:
        are_even = dim.get_size_tensor() == longest_dim(dim).get_size_tensor()
        require(are_even, f"{what} has moved frames into the padding of {dim}, where they would be lost")

    trace = current_trace()
    ragged = as_ragged(source)
    trace.overflowing[ragged.value_in(trace)] = check
    return ragged
