"""Finds the length, index or number that is out of range. An artifact cannot name the value that it refuses."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from dimc.errors import DimcError
from dimc.format.dtypes import INTEGERS, Array, numpy_dtype, overflowed
from dimc.format.manifest import Signature, TensorInfo


def check_values(signature: Signature, given: Sequence[ArrayLike]) -> None:
    """Refuse lengths and indices that are out of range.

    `given` are the function's arguments. Their padding may hold anything.
    """
    arrays = [np.asarray(each) for each in given]
    arguments = list(zip(signature.arguments, arrays, strict=True))
    lengths = dict(zip(signature.input_lengths, arrays[len(signature.inputs) :], strict=True))
    for index, array in lengths.items():
        dim = signature.dims[index]
        values = unpadded(signature, lengths, array, dim.over).tolist()
        shortest = min(values, default=0)
        longest = max(values, default=0)
        if shortest < 0:
            raise DimcError(f"a length of {dim.name} is {shortest}; lengths cannot be negative")
        if dim.max is not None and longest > dim.max:
            raise DimcError(f"a length of {dim.name} is {longest}, above its max of {dim.max}")
        for tensor, padded in arguments:
            if index in tensor.dims and longest > (extent := padded.shape[tensor.dims.index(index)]):
                raise DimcError(f"a length of {dim.name} is {longest}, but {tensor.name} is only {extent} wide")
    for tensor, array in arguments[: len(signature.inputs)]:
        if tensor.dtype in INTEGERS and array.size:
            _check_range(signature, lengths, tensor, array)
        elif array.dtype != numpy_dtype(tensor.dtype):
            values = unpadded(signature, lengths, array, tensor.dims)
            with np.errstate(over="ignore"):
                outside = values[overflowed(values, values.astype(numpy_dtype(tensor.dtype)))]
            if outside.size:
                raise DimcError(f"{tensor.name} holds {outside[0]}, which is too large for {tensor.dtype}")


def _check_range(signature: Signature, lengths: Mapping[int, Array], tensor: TensorInfo, array: Array) -> None:
    half = 2**31 if tensor.dtype == "int32" else 2**63
    low = -half
    high = half - 1
    limit = tensor.dtype
    if tensor.sparse_dim is not None and (size := signature.dims[tensor.sparse_dim].size) is not None:
        low = 0
        high = size - 1
        limit = signature.describe_dim(tensor.sparse_dim)
    if array.min() < low or array.max() > high:
        values = unpadded(signature, lengths, array, tensor.dims)
        if (outside := values[(values < low) | (values > high)]).size:
            raise DimcError(f"{tensor.name} holds {outside[0]}, which is outside {limit} ({low} to {high})")


def unpadded(signature: Signature, lengths: Mapping[int, Array], array: Array, dims: Sequence[int]) -> Array:
    """The elements that are not padding, flattened."""
    ragged = [index for index in dims if signature.dims[index].over and set(signature.dims[index].over) <= set(dims)]
    if not ragged:
        return array.ravel()
    positions: dict[int, Array] = dict(zip(dims, np.indices(array.shape, sparse=True), strict=True))
    valid = np.ones(array.shape, bool)
    for index in ragged:
        # The lengths' own buffer may be narrower than this one; what lies beyond it is padding.
        padded = np.pad(lengths[index], [(0, 1)] * lengths[index].ndim)
        rows = [
            positions[outer].clip(max=size - 1)
            for outer, size in zip(signature.dims[index].over, padded.shape, strict=True)
        ]
        valid &= positions[index] < padded[*rows]
    return array[valid]
