"""Looking elements up by index."""

from dimc.errors import DimcError
from dimc.frontend.arithmetic import clip_by_value, combine_bc
from dimc.frontend.creation import cast, convert_to_tensor
from dimc.frontend.dims import Dim, as_dim
from dimc.frontend.padding import with_lengths_of
from dimc.frontend.tensor import Tensor, apply
from dimc.ir import ops
from dimc.runtime.dtypes import INTEGERS


def gather(source: Tensor, *, indices: Tensor | int, axis: Dim | None = None, clip_to_valid: bool = False) -> Tensor:
    """`source[indices]` along `axis`, which defaults to the sparse dim of `indices`. Shared dims are batch dims.

    Indices are always clamped to the row, whatever `clip_to_valid` says, and an empty row reads as 0. A negative Python
    int counts from the row's end.
    """
    index = convert_to_tensor(indices)
    axis = axis or index.sparse_dim
    if axis is None:
        raise DimcError("gather needs axis=, since its indices have no sparse dim")
    source = with_lengths_of(source, [as_dim(axis, "gather's axis")], "gather")
    if index.dtype not in INTEGERS:
        raise DimcError(f"gather's indices must be integers, not {index.type}; convert them with cast")
    if not isinstance(indices, Tensor):
        if axis.is_static() and not clip_to_valid and not -axis.size <= indices < axis.size:
            raise DimcError(f"index {indices} is outside dim {axis}")
        if indices < 0:
            index = axis.get_size_tensor() + index
    if index.dtype == "int64":
        index = cast(clip_by_value(index, 0, 2**31 - 1), "int32")
    if axis.over:
        index = combine_bc(index, "minimum", axis.get_size_tensor() - 1)
    return apply(ops.Gather((axis,)), source, index).labelled_like(source)
