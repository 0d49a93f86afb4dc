"""Looking elements up by index."""

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import combine_bc, compare_bc, where
from dimc.frontend.core.creation import convert_to_tensor
from dimc.frontend.core.dims import Dim, as_dim, shared_dim
from dimc.frontend.core.index_arithmetic import as_index, positions, read
from dimc.frontend.core.padding_values import known_padding
from dimc.frontend.core.ragged import with_lengths_of
from dimc.frontend.core.tensor import Operand, Tensor, apply
from dimc.ir import ops


def indexed_dim(given: Dim | None, indices: Tensor, what: str) -> Dim:
    if not (dim := given or indices.sparse_dim):
        raise DimcError(f"{what}, since its indices have no sparse dim")
    return as_dim(dim, what)


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """`source[indices]` along `axis`, which defaults to the sparse dim of `indices`. Shared dims are batch dims.

    Indices are clamped to the row, and an empty row reads as 0. A negative Python int counts from the row's end. A dim
    that is ragged over `axis` becomes a new one with the chosen rows' lengths.

    Padding is read only if the program has defined it: by a fill such as `where(axis.get_mask(), x, fill)`, or by
    stacking a longer `TensorArray`. An index beyond the row then reads that, unless `clip_to_valid` is set.
    """
    axis = indexed_dim(axis, convert_to_tensor(indices), "gather needs axis=")
    source = with_lengths_of(source, [axis], "gather")
    index = as_index(indices, "gather's indices")
    if not isinstance(indices, Tensor):
        if axis.is_static() and not clip_to_valid and not -axis.size <= indices < axis.size:
            raise DimcError(f"index {indices} is outside dim {axis}")
        if indices < 0:
            index = axis.get_size_tensor() + index
    if not clip_to_valid and (padding := known_padding(source, axis)):
        timesteps = gather(source, indices=indices, axis=axis, clip_to_valid=True)
        fill = padding.values if padding.is_fill else gather(padding.values, indices=index, axis=padding.timesteps)
        chosen = apply(ops.Select(), compare_bc(index, "<", axis.get_size_tensor()), timesteps, fill)
        return chosen.copy_transpose(timesteps.dims).labelled_like(timesteps)
    if axis.over:
        index = combine_bc(index, "minimum", axis.get_size_tensor() - 1)
    inner = [dim for dim in source.dims if axis in dim.over]
    if not inner:
        return apply(ops.Gather((axis,)), source, index).labelled_like(source)
    at = {axis: index}
    for dim in sorted(inner, key=lambda dim: len(dim.over)):
        at[dim] = positions(gathered_dim(dim, indices, axis))
    gathered = read(source, at)
    moved = {dim: at[dim].dims[0] for dim in inner}
    own = [moved.get(dim, dim) for dim in source.remaining_dims(axis) if dim not in index.dims]
    return gathered.copy_transpose([*gathered.remaining_dims(own), *own]).labelled_like(source)


def gathered_dim(dim: Dim, indices: Tensor | int, axis: Dim) -> Dim:
    """Return the dim that replaces one which is ragged over `axis`. It has the lengths of the chosen rows."""
    return shared_dim(("gathered", dim), gather(dim.get_size_tensor(), indices=indices, axis=axis), dim.name)


def sparse_to_dense(
    labels: Tensor | int, *, label_value: Operand, other_value: Operand, axis: Dim | None = None
) -> Tensor:
    """`label_value` at each label's position along `axis`, by default its sparse dim, and `other_value` elsewhere."""
    axis = indexed_dim(axis, convert_to_tensor(labels), "sparse_to_dense needs axis=")
    dense = where(compare_bc(as_index(labels, "labels"), "==", positions(axis)), label_value, other_value)
    dense.feature_dim = axis
    return dense


def one_hot(source: Tensor) -> Tensor:
    """Return 1 at each index's position along its sparse dim, and 0 elsewhere, in float32."""
    return sparse_to_dense(source, label_value=1.0, other_value=0.0)
