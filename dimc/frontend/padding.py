"""What library functions need to know about ragged dims. The masks themselves are the mask pass's job."""

from collections.abc import Sequence

from dimc.frontend.creation import convert_to_tensor
from dimc.frontend.dims import Dim, shared_dim
from dimc.frontend.tensor import Tensor, apply, as_tensor
from dimc.frontend.trace import current_trace
from dimc.ir import ops
from dimc.ir.dims import with_outer_dims


def with_lengths_of(source: Tensor, dims: Sequence[Dim], what: str) -> Tensor:
    """`source`, which must hold `dims`, with the dims that their lengths range over added in front."""
    as_tensor(source).type.require(dims, what)
    wanted = with_outer_dims(source.dims, of=dims)
    return source if wanted == source.dims else apply(ops.Broadcast(wanted), source).labelled_like(source)


def zero_padding(source: Tensor, dims: Sequence[Dim]) -> Tensor:
    """Zeros in the padding of `dims`. A tensor that holds `time` but not `batch` has no padding along `time`."""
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


def as_dense(source: Tensor, axes: Sequence[Dim]) -> tuple[Tensor, list[Dim]]:
    """For `use_mask=False`: ragged dims among or over `axes` become dense at their longest length, with zero padding.

    Returns the tensor and what has become of `axes`.
    """
    ragged = [dim for dim in source.dims if dim.over and any(each in axes for each in (dim, *dim.over))]
    source = zero_padding(source, ragged)
    for dim in sorted(ragged, key=lambda dim: -len(dim.over)):
        source = apply(ops.Rename(dim, longest_dim(dim)), source).labelled_like(source)
    return source, [longest_dim(dim) if dim in ragged else dim for dim in axes]


def as_ragged(source: Tensor) -> Tensor:
    """Undo `as_dense` for the dims that are left."""
    originals = current_trace().ragged_originals
    for alias in sorted(
        originals.keys() & source.dims_set, key=lambda alias: (len(originals[alias].over), source.dims.index(alias))
    ):
        source = apply(ops.Rename(alias, originals[alias]), source).labelled_like(source)
    return source
