"""Writing to a part of a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.frontend.core.arithmetic import broadcasting, where
from dimc.frontend.core.creation import convert_to_tensor, full
from dimc.frontend.core.dims import Dim, as_dims
from dimc.frontend.core.index_arithmetic import as_index, dim_with, positions
from dimc.frontend.core.tensor import Operand, Tensor
from dimc.frontend.functional.indexing import gather
from dimc.frontend.functional.scattering import scatter
from dimc.frontend.functional.shape import merge_dims, split_dims
from dimc.ir.dims import with_outer_dims

Key = int | slice | Tensor


def _index(axis: Dim, key: Key, key_dim: Dim | None) -> Tensor:
    if isinstance(key, slice):
        chosen = np.arange(axis.size)[key]
        return convert_to_tensor(chosen, dims=[dim_with(Dim(len(chosen), name="key"), key_dim)], dtype="int32")
    if not isinstance(key, Tensor) and not -axis.size <= key < axis.size:
        raise DimcError(f"index {key} is outside dim {axis}")
    index = as_index(key, "a key")
    return where(index < 0, index + axis.size, index)


@broadcasting()
def with_key(target: Tensor, axis: Dim | Sequence[Dim], key: Any, key_dim: Any, value: Operand) -> Tensor:
    """Return `target` with `target[key] = value`. The last of equal indices wins, and one out of range is dropped."""
    axes = as_dims(axis, "assign_key's axis")
    target.type.require(axes, "assign_key")
    keys, key_dims = ([key], [key_dim]) if isinstance(axis, Dim) else (key, key_dim or [None] * len(axes))
    if not isinstance(keys, Sequence) or not len(keys) == len(key_dims) == len(axes):
        raise DimcError("assign_key takes one key, and one key_dim or None, for each axis")
    place = convert_to_tensor(0)
    is_inside = convert_to_tensor(True)
    for dim, index in zip(axes, map(_index, axes, keys, key_dims), strict=True):
        place = place * dim.size + index
        is_inside = is_inside & (index >= 0) & (index < dim.size)
    dims = with_outer_dims(place.dims)
    others = target.remaining_dims(axes)
    written = convert_to_tensor(value, dtype=target.dtype)
    Tensor(None, [*dims, *others]).type.require(written.dims, "with this key, a value")
    places, count = merge_dims(full(dims=dims, fill_value=where(is_inside, place, -1)), dims=dims)
    values, _ = merge_dims(full(dims=[*dims, *others], fill_value=written), dims=dims, out_dim=count)
    flat, bins = merge_dims(target, dims=axes)
    winner = scatter(positions(count), indices=places, indices_dim=count, mode="max", fill_value=-1, out_dim=bins)
    return split_dims(where(winner >= 0, gather(values, indices=winner, axis=count), flat), axis=bins, dims=axes)
