"""Dims whose lengths come from a mask."""

from collections.abc import Sequence

from dimc.errors import DimcError
from dimc.frontend.arithmetic import broadcasting, where
from dimc.frontend.creation import convert_to_tensor, full
from dimc.frontend.dims import Dim, as_dim, as_dims
from dimc.frontend.effects import assert_
from dimc.frontend.numbering import Selection
from dimc.frontend.positions import dim_with, in_place_of, positions, read
from dimc.frontend.shape import expand_dims, merge_dims, merging, split_dims
from dimc.frontend.sorting import sort
from dimc.frontend.tensor import Operand, Tensor, as_tensor
from dimc.ir.dims import show


@broadcasting()
def sequence_mask(dims: Dim | Sequence[Dim], *, like: Tensor | None = None, device: str | None = None) -> Tensor:
    """True at the positions of `dims` that are not padding."""
    dims = as_dims(dims, "sequence_mask")
    mask = full(dims=dims, fill_value=True)
    for dim in dims:
        if dim.over:
            mask &= dim.get_mask()
    return in_place_of(Tensor(None, dims), mask, {})


def masked_select(
    tensor: Tensor, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The elements along `dims` where `mask` holds, in one dim. That dim is ragged over the mask's other dims."""
    dims = as_dims(dims, "masked_select")
    selection = Selection(dims, mask)
    tensor = expand_dims(tensor, [dim for dim in dims if dim not in as_tensor(tensor).dims])
    out_dim = dim_with(selection.count, out_dim, "selected")
    selected = read(tensor, selection.coordinates(positions(out_dim)))
    return in_place_of(tensor, selected, merging(tensor, dims, out_dim)), out_dim


@broadcasting()
def masked_scatter(
    source: Tensor, backup: Operand | None = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim
) -> Tensor:
    """The inverse of `masked_select`. Where `mask` does not hold, the result is `backup`, by default 0."""
    dims = as_dims(dims, "masked_scatter")
    selection = Selection(dims, mask)
    message = f"masked_scatter's mask selects more elements than {as_dim(in_dim, 'in_dim')} has"
    assert_(selection.count <= in_dim.get_size_tensor(), message)
    other = convert_to_tensor(0 if backup is None else backup, dtype=as_tensor(source).dtype)
    return in_place_of(source, where(mask, read(source, {in_dim: selection.numbers()}), other), {in_dim: dims})


def pack_padded(
    source: Tensor, *, dims: Sequence[Dim], enforce_sorted: bool = False, out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """`merge_dims`. With `enforce_sorted`, `dims` are the rows and a ragged dim, and the longest rows come first."""
    if not enforce_sorted:
        return merge_dims(source, dims=dims, out_dim=out_dim)
    dims = as_dims(dims, "pack_padded")
    if len(dims) != 2 or dims[1].over != dims[:1]:
        raise DimcError(f"enforce_sorted needs a dim of rows and a dim that is ragged over it, not {show(dims)}")
    rows, time = dims
    lengths, order, ranks = sort(time.get_size_tensor(), axis=rows, descending=True)
    steps = Dim(lengths, name=time.name)
    ordered = in_place_of(source, read(source, {rows: order, time: positions(steps)}), {rows: [ranks], time: [steps]})
    return merge_dims(ordered, dims=[ranks, steps], out_dim=out_dim)


def pad_packed(source: Tensor, *, in_dim: Dim, dims: Sequence[Dim]) -> Tensor:
    """The inverse of `pack_padded`."""
    return split_dims(source, axis=in_dim, dims=dims, pad_to_multiples=False)
