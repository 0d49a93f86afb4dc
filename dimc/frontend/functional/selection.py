"""Dims whose lengths come from a mask."""

from collections.abc import Mapping, Sequence

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import convert_to_tensor, full
from dimc.frontend.core.dims import Dim, as_dim, as_dims, over, shared_dim
from dimc.frontend.core.effects import assert_
from dimc.frontend.core.index_arithmetic import dim_with, in_place_of, positions, read
from dimc.frontend.core.tensor import Operand, Tensor, as_tensor
from dimc.frontend.core.trace import current_trace
from dimc.frontend.functional.numbering import Selection
from dimc.frontend.functional.shape import expand_dims, merge_dims, merging, split_dims
from dimc.frontend.functional.sorting import sort
from dimc.ir.dims import show


@broadcasting()
def sequence_mask(dims: Dim | Sequence[Dim], *, like: Tensor | None = None, device: str | None = None) -> Tensor:
    """Return true at the positions of `dims` that are not padding."""
    dims = as_dims(dims, "sequence_mask")
    mask = full(dims=dims, fill_value=True)
    for dim in dims:
        if dim.over:
            mask &= dim.get_mask()
    return in_place_of(Tensor(None, dims), mask, {})


def masked_select(
    tensor: Tensor, *, mask: Tensor, dims: Sequence[Dim], out_dim: Dim | None = None
) -> tuple[Tensor, Dim]:
    """The elements along `dims` where `mask` holds, in one dim. That dim is ragged over the mask's other dims.

    A dim that is ragged over `dims` becomes a new one with the selected rows' lengths.
    """
    dims = as_dims(dims, "masked_select")
    selection = Selection(dims, mask)
    tensor = expand_dims(tensor, [dim for dim in dims if dim not in as_tensor(tensor).dims])
    out_dim = dim_with(selection.count, out_dim, "selected")
    at = selection.coordinates(positions(out_dim))
    replaced = merging(tensor, dims, out_dim)
    for dim in _ragged_over(tensor, dims):
        replaced[dim] = [shared_dim(("selected", dim), _lengths_at(dim, at), dim.name)]
        at[dim] = positions(replaced[dim][0])
        current_trace().selected_from[replaced[dim][0]] = dim
    return in_place_of(tensor, read(tensor, at), replaced), out_dim


def _lengths_at(dim: Dim, at: Mapping[Dim, Tensor]) -> Tensor:
    return read(dim.get_size_tensor(), {outer: at[outer] for outer in over(dim) if outer in at})


def _ragged_over(tensor: Tensor, dims: Sequence[Dim]) -> list[Dim]:
    """Return the tensor's dims that are ragged over `dims`, each after those that its lengths range over."""
    inner = [dim for dim in tensor.dims if dim not in dims and set(dims).intersection(dim.over)]
    return sorted(inner, key=lambda dim: len(dim.over))


@broadcasting()
def masked_scatter(
    source: Tensor, backup: Operand | None = None, *, mask: Tensor, dims: Sequence[Dim], in_dim: Dim
) -> Tensor:
    """The inverse of `masked_select`. Where `mask` does not hold, the result is `backup`, by default 0.

    A dim that `masked_select` made for the rows' lengths turns back into the one that it stands for. Any other that is
    ragged over `in_dim` becomes a new one, in which the rows that are not selected are as long as those of `backup`.
    """
    dims = as_dims(dims, "masked_scatter")
    selection = Selection(dims, mask)
    message = f"masked_scatter's mask selects more elements than {as_dim(in_dim, 'in_dim')} has"
    assert_(selection.count <= in_dim.get_size_tensor(), message)
    other = convert_to_tensor(0 if backup is None else backup, dtype=as_tensor(source).dtype)
    at = {in_dim: selection.numbers()}
    replaced = {in_dim: list(dims)}
    lengths = {}
    backup_dims = _ragged_over(other, dims)
    for dim in _ragged_over(source, [in_dim]):
        lengths[dim] = _lengths_at(dim, at)
        theirs = backup_dims.pop(0) if backup_dims else None
        new = current_trace().selected_from.get(dim)
        if new is None or theirs not in (None, new) or not set(dims).intersection(new.over):
            either = where(mask, lengths[dim], theirs.get_size_tensor() if theirs else 0)
            new = shared_dim(("scattered", dim), either, dim.name)
        if theirs and theirs != new:
            other = read(other, {theirs: positions(new)})
        replaced[dim] = [new]
        at[dim] = positions(new)
    scattered = read(source, at)
    for dim, own in lengths.items():  # With another mask than the selection's, a row may land in a longer one.
        scattered = where(at[dim] < own, scattered, convert_to_tensor(0, dtype=source.dtype))
    return in_place_of(source, where(mask, scattered, other), replaced)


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
