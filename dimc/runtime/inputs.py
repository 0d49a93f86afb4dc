"""Turns a caller's keyword arguments into a function's arguments, or says what is wrong with them.

The artifact checks lengths and indices again for callers that bypass this; here the message can name the value.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.runtime.dtypes import Array, kind_of, numpy_dtype
from dimc.runtime.manifest import Signature, TensorInfo


def prepare_arguments(signature: Signature, given: Mapping[str, Any]) -> list[Array]:
    """The padded inputs in order, then the lengths of each ragged dim."""
    return _Call(signature, given).arguments()


class _Call:
    def __init__(self, signature: Signature, given: Mapping[str, Any]) -> None:
        self.signature, self.given, self.dims = signature, given, signature.dims
        self.sizes: dict[int, tuple[int, str]] = {}
        self.lengths: dict[int, tuple[Array, str]] = {}

    def arguments(self) -> list[Array]:
        signature = self.signature
        self.check_names()
        arrays = {tensor.name: self.padded(tensor, self.given[tensor.name]) for tensor in signature.inputs}
        for index in signature.input_lengths:
            tensor = signature.lengths_tensor(index)
            if tensor.name in self.given:
                self.agree_on_lengths(index, self.dense(tensor, self.given[tensor.name]), f"{tensor.name}=")
            elif index not in self.lengths:
                holder = next((each.name for each in signature.inputs if index in each.dims), "an input")
                raise DimcError(
                    f"{holder} is padded along {tensor.name}, so it needs lengths: pass them as {tensor.name}=[...], "
                    f"or pass {holder} as a list of rows"
                )
            arrays[tensor.name] = self.lengths[index][0]
        tensors = [*signature.inputs, *map(signature.lengths_tensor, signature.input_lengths)]
        for index in signature.input_lengths:
            self.check_lengths(
                index,
                {each.name: arrays[each.name].shape[each.dims.index(index)] for each in tensors if index in each.dims},
            )
        for tensor in signature.inputs:
            self.check_indices(tensor, arrays[tensor.name])
        return [arrays[tensor.name].astype(numpy_dtype(tensor.dtype), copy=False) for tensor in tensors]

    def check_names(self) -> None:
        inputs = [tensor.name for tensor in self.signature.inputs]
        known = inputs + [self.dims[index].name for index in self.signature.input_lengths]
        for name in self.given:
            if name not in known:
                takes = ", ".join(known) or "nothing"
                raise DimcError(f"{self.signature.name} has no input {name!r}{suggest(name, known)}; it takes {takes}")
        for tensor in self.signature.inputs:
            if tensor.name not in self.given:
                raise DimcError(
                    f"{self.signature.name} needs the input {tensor.name}: {self.signature.describe(tensor)}"
                )

    def padded(self, tensor: TensorInfo, value: Any) -> Array:
        ragged = self.signature.ragged_dims(tensor)
        if not ragged or not isinstance(value, list | tuple) or all(self.dims[i].name in self.given for i in ragged):
            if not _is_uneven(value):
                return self.dense(tensor, value)
        outer = {index for dim in ragged for index in self.dims[dim].over}
        if len(outer) != 1 or not outer.issubset(tensor.dims):
            raise DimcError(
                f"{tensor.name} is {self.signature.describe(tensor)}, which no list of uneven rows can give; pass an array"
            )
        return self.from_rows(tensor, value, outer.pop())

    def dense(self, tensor: TensorInfo, value: Any) -> Array:
        array = _numbers(value, tensor.dtype, tensor.name)
        return self.shaped(array, tensor.dims, tensor.name)

    def from_rows(self, tensor: TensorInfo, value: Sequence[Any], batch: int) -> Array:
        self.agree_on_size(batch, len(value), tensor.name)
        row_dims = [index for index in tensor.dims if index != batch]
        names = [f"row {number} of {tensor.name}" for number in range(len(value))]
        rows = [
            self.shaped(_numbers(row, tensor.dtype, name), row_dims, name)
            for row, name in zip(value, names, strict=True)
        ]
        shapes = np.array([row.shape for row in rows], np.int64).reshape(len(rows), len(row_dims))
        for axis, index in enumerate(row_dims):
            if self.dims[index].over:
                self.agree_on_lengths(index, shapes[:, axis], f"the rows of {tensor.name}")
        shape = [self.dims[index].size or int(shapes[:, axis].max(initial=0)) for axis, index in enumerate(row_dims)]
        padded = np.zeros([len(rows), *shape], np.result_type(numpy_dtype(tensor.dtype), *{row.dtype for row in rows}))
        for target, row in zip(padded, rows, strict=True):
            target[tuple(map(slice, row.shape))] = row
        return np.moveaxis(padded, 0, tensor.dims.index(batch))

    def shaped(self, array: Array, dims: Sequence[int], name: str) -> Array:
        if (
            array.shape == (0,) and len(dims) > 1 and self.dims[dims[0]].size is None
        ):  # `[]` cannot spell its inner shape.
            array = array.reshape([0, *(self.dims[index].size or self.sizes.get(index, (0,))[0] for index in dims[1:])])
        sizes = [self.dims[index].size for index in dims]
        if array.ndim != len(dims) or any(
            size not in (None, got) for size, got in zip(sizes, array.shape, strict=True)
        ):
            wanted = ", ".join(map(self.signature.describe_dim, dims))
            raise DimcError(f"{name} has shape {array.shape}, but its dims are [{wanted}]")
        for index, size in zip(dims, array.shape, strict=True):
            if not self.dims[index].over:
                self.agree_on_size(index, size, name)
        return array

    def agree_on_size(self, index: int, size: int, source: str) -> None:
        dim = self.dims[index]
        known, known_from = self.sizes.setdefault(
            index, (size, source) if dim.size is None else (dim.size, "the model")
        )
        if known != size:
            raise DimcError(f"{dim.name} is {size} in {source}, but {known} in {known_from}")
        if dim.max is not None and size > dim.max:
            raise DimcError(f"{dim.name} is {size} in {source}, above its max of {dim.max}")

    def agree_on_lengths(self, index: int, lengths: Array, source: str) -> None:
        known, known_from = self.lengths.setdefault(index, (lengths, source))
        if not np.array_equal(known, lengths):
            raise DimcError(
                f"the lengths of {self.dims[index].name} are {lengths} in {source}, but {known} in {known_from}"
            )

    def unpadded(self, array: Array, dims: Sequence[int]) -> Array:
        """The elements that are not padding, in no particular shape."""
        valid: Array | None = None
        for axis, index in enumerate(dims):
            over = self.dims[index].over
            if over and set(over).issubset(dims):
                grid = np.indices(array.shape, sparse=True)
                lengths = self.lengths[index][0]
                if lengths.size == 0:
                    return array.ravel()[:0]
                rows = tuple(
                    np.minimum(grid[dims.index(outer)], size - 1)
                    for outer, size in zip(over, lengths.shape, strict=True)
                )
                inside = grid[axis] < lengths[rows]
                valid = inside if valid is None else valid & inside
        return array if valid is None else array[np.broadcast_to(valid, array.shape)]

    def check_lengths(self, index: int, widths: Mapping[str, int]) -> None:
        dim = self.dims[index]
        lengths = self.unpadded(self.lengths[index][0], dim.over)
        shortest, longest = lengths.min(initial=0), lengths.max(initial=0)
        if shortest < 0:
            raise DimcError(f"a length of {dim.name} is {shortest}; lengths cannot be negative")
        if dim.max is not None and longest > dim.max:
            raise DimcError(f"a length of {dim.name} is {longest}, above its max of {dim.max}")
        for name, width in widths.items():
            if longest > width:
                raise DimcError(f"a length of {dim.name} is {longest}, but {name} is only {width} wide")

    def check_indices(self, tensor: TensorInfo, array: Array) -> None:
        """Integers must fit their dtype, and sparse ones their dim. Padding may hold anything."""
        if not tensor.dtype.startswith("int") or array.size == 0:
            return
        low, high, limit = np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max, tensor.dtype
        if tensor.sparse_dim is not None and (size := self.dims[tensor.sparse_dim].size) is not None:
            low, high, limit = 0, size - 1, self.signature.describe_dim(tensor.sparse_dim)
        if array.min() < low or array.max() > high:
            values = self.unpadded(array, tensor.dims)
            if (outside := values[(values < low) | (values > high)]).size:
                raise DimcError(f"{tensor.name} holds {outside[0]}, which is outside {limit} ({low} to {high})")


def _is_uneven(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return len({len(row) for row in value if isinstance(row, list | tuple) or getattr(row, "ndim", 0)}) > 1


def _numbers(value: Any, dtype: str, name: str) -> Array:
    """`value` as an array of the right kind. Integers keep their width until their range has been checked."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DimcError(f"{name} is not an array of numbers: {error}") from None
    wanted, kind = kind_of(numpy_dtype(dtype)), kind_of(array.dtype)
    has_own_dtype = hasattr(value, "dtype")
    if array.size == 0 and kind != "other":
        return array.astype(numpy_dtype(dtype))
    if kind != wanted and (has_own_dtype or (kind, wanted) != ("integer", "float")):
        got = array.dtype.name if has_own_dtype or kind != "other" else type(value).__name__
        raise DimcError(f"{name} must be {dtype}, not {got}")
    if wanted == "integer":
        return array if array.dtype != np.uint64 else array.clip(max=2**63 - 1).astype(np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(numpy_dtype(dtype), copy=False)
