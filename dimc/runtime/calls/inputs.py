"""Turns a caller's keyword arguments into a function's arguments, or says what is wrong with their names and shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dimc.errors import DimcError, suggest
from dimc.format.dtypes import PARTS_NAME, Array, kind_of, numpy_dtype, overflowed
from dimc.format.manifest import Signature, TensorInfo
from dimc.runtime.calls.packed import with_packed_inputs
from dimc.runtime.calls.validation import check_values
from dimc.runtime.devices.device_array import DeviceArray, lengths_by_axis

Argument = Array | DeviceArray


def prepare_arguments(signature: Signature, given: Mapping[str, Any], *, packed: bool = False) -> list[Argument]:
    """Return a call's arguments: the inputs in order, and then the lengths of each ragged dim.

    Rows are padded, or else `packed` where they can be.
    """
    _check_names(signature, given)
    call = _ArgumentBinder(signature, given)
    packing = signature.packable_inputs if packed else ()
    arrays = [call.packed(each) if at in packing else call.padded(each) for at, each in enumerate(signature.inputs)]
    arrays += [call.lengths_of(index) for index in signature.input_lengths]
    dtypes = signature.numpy_dtypes
    arrays = [each if each.dtype == to else _narrowed(each, to) for each, to in zip(arrays, dtypes, strict=True)]
    if [each.dtype for each in arrays] == dtypes:
        return arrays
    # Narrowing could make a wrong value look right.
    check_values(with_packed_inputs(signature) if packed else signature, arrays)
    with np.errstate(over="ignore"):
        return [each if each.dtype == to else np.asarray(each, to) for each, to in zip(arrays, dtypes, strict=True)]


def _narrowed(array: Argument, dtype: np.dtype[Any]) -> Argument:
    """Convert an array of integers to `dtype` if all of them fit, and else return it as it is."""
    if not isinstance(array, np.ndarray) or array.dtype.kind != "i":
        return array
    narrow = array.astype(dtype)
    return array if np.count_nonzero(narrow != array) else narrow


def _check_names(signature: Signature, given: Mapping[str, Any]) -> None:
    known = signature.argument_names
    for name in given:
        if name not in known:
            takes = ", ".join(known) or "nothing"
            raise DimcError(f"{signature.name} has no input {name!r}{suggest(name, known)}; it takes {takes}")
    for tensor in signature.inputs:
        if tensor.name not in given:
            raise DimcError(f"{signature.name} needs the input {tensor.name}: {signature.describe(tensor)}")


class _ArgumentBinder:
    """Converts a call's inputs one by one, and checks that they agree on each dim's size and lengths.

    It keeps which input gave each of those first, for its errors.
    """

    def __init__(self, signature: Signature, given: Mapping[str, Any]) -> None:
        self.signature = signature
        self.given = given
        self.dims = signature.dims
        self.sizes: dict[int, tuple[int, str]] = {}
        self.lengths: dict[int, tuple[Array, str]] = {}

    def padded(self, tensor: TensorInfo) -> Argument:
        value = self.given[tensor.name]
        ragged = self.signature.ragged_dims(tensor)
        if isinstance(value, DeviceArray):
            return self.from_device(tensor, value)
        if not ragged or not isinstance(value, list | tuple):
            return self.array(value, tensor.dtype, tensor.dims, tensor.name)
        if (
            len(self.given) > 1
            and all(self.dims[index].name in self.given for index in ragged)
            and _have_equal_lengths(value)
        ):
            return self.array(value, tensor.dtype, tensor.dims, tensor.name)
        outer = {index for dim in ragged for index in self.dims[dim].over}
        if len(outer) != 1 or not outer.issubset(tensor.dims):
            raise DimcError(
                f"{tensor.name} is {self.signature.describe(tensor)}, which has no one dim of rows; "
                "pass a padded array, and the lengths of each ragged dim under its name"
            )
        return self.from_rows(tensor, value, outer.pop())

    def from_device(self, tensor: TensorInfo, value: DeviceArray) -> Argument:
        self.agree_on_shape(value.shape, tensor.dims, tensor.name)
        for axis, lengths in lengths_by_axis(value).items():
            if (dim := self.dims[tensor.dims[axis]]).over:
                self.agree_on_shape(lengths.shape, dim.over, f"the lengths of {dim.name} in {tensor.name}")
                self.agree_on_lengths(tensor.dims[axis], lengths, tensor.name)
            elif (lengths != value.shape[axis]).any():
                raise DimcError(f"{dim.name} has one size, but the rows of {tensor.name} have the lengths {lengths}")
        return value if value.dtype == numpy_dtype(tensor.dtype) else _numbers(value, tensor.dtype, tensor.name)

    def lengths_of(self, index: int) -> Array:
        name = self.dims[index].name
        if name in self.given:
            self.agree_on_lengths(index, self.array(self.given[name], "int32", self.dims[index].over, name), f"{name}=")
        elif index not in self.lengths:
            holder = next((each.name for each in self.signature.inputs if index in each.dims), "an input")
            raise DimcError(
                f"{holder} is padded along {name}, so it needs lengths: pass them as {name}=[...], "
                f"or pass {holder} as a list of rows"
            )
        return self.lengths[index][0]

    def rows(self, tensor: TensorInfo, value: Sequence[Any], batch: int) -> list[Array]:
        self.agree_on_size(batch, len(value), tensor.name)
        dims = [index for index in tensor.dims if index != batch]
        rows = [
            self.array(row, tensor.dtype, dims, f"row {number} of {tensor.name}") for number, row in enumerate(value)
        ]
        for axis, index in enumerate(dims):
            if self.dims[index].over:
                sizes = np.array([row.shape[axis] for row in rows], np.int32)
                self.agree_on_lengths(index, sizes, f"the rows of {tensor.name}")
        return rows

    def packed(self, tensor: TensorInfo) -> Array:
        rows = self.rows(tensor, self.given[tensor.name], tensor.dims[0])
        return np.concatenate(rows, dtype=_widest_dtype(tensor, rows))[None]

    def from_rows(self, tensor: TensorInfo, value: Sequence[Any], batch: int) -> Array:
        rows = self.rows(tensor, value, batch)
        if len(rows) == 1 and tensor.dims[0] == batch:
            return rows[0][None]
        dims = [self.dims[index] for index in tensor.dims if index != batch]
        extents = [max((row.shape[axis] for row in rows), default=dim.size or 0) for axis, dim in enumerate(dims)]
        padded = np.zeros([len(rows), *extents], _widest_dtype(tensor, rows))
        for number, row in enumerate(rows):
            padded[number][tuple(map(slice, row.shape))] = row
        return padded if tensor.dims[0] == batch else np.moveaxis(padded, 0, tensor.dims.index(batch))

    def array(self, value: Any, dtype: str, dims: Sequence[int], name: str) -> Array:
        if dims and self.dims[dims[-1]].name == PARTS_NAME and np.iscomplexobj(value):
            value = np.stack([np.real(value), np.imag(value)], -1)
        array = _numbers(value, dtype, name)
        if array.shape == (0,) and len(dims) > 1 and self.dims[dims[0]].size is None:
            # An empty list cannot spell its inner shape.
            array = array.reshape([0, *(self.dims[index].size or self.sizes.get(index, (0,))[0] for index in dims[1:])])
        self.agree_on_shape(array.shape, dims, name)
        return array

    def agree_on_shape(self, shape: tuple[int, ...], dims: Sequence[int], name: str) -> None:
        if len(shape) != len(dims):
            raise self.wrong_shape(shape, dims, name)
        for index, size in zip(dims, shape, strict=True):
            if self.dims[index].size not in (None, size):
                raise self.wrong_shape(shape, dims, name)
        for index, size in zip(dims, shape, strict=True):
            if not self.dims[index].over:
                self.agree_on_size(index, size, name)

    def wrong_shape(self, shape: tuple[int, ...], dims: Sequence[int], name: str) -> DimcError:
        wanted = ", ".join(map(self.signature.describe_dim, dims))
        return DimcError(f"{name} has shape {shape}, but its dims are [{wanted}]")

    def agree_on_size(self, index: int, size: int, source: str) -> None:
        dim = self.dims[index]
        first = (size, source) if dim.size is None else (dim.size, "the model")
        known, known_from = self.sizes.setdefault(index, first)
        if known != size:
            raise DimcError(f"{dim.name} is {size} in {source}, but {known} in {known_from}")
        if dim.max is not None and size > dim.max:
            raise DimcError(f"{dim.name} is {size} in {source}, above its max of {dim.max}")

    def agree_on_lengths(self, index: int, lengths: Array, source: str) -> None:
        known, known_from = self.lengths.setdefault(index, (lengths, source))
        if known is not lengths and not np.array_equal(known, lengths):
            name = self.dims[index].name
            raise DimcError(f"the lengths of {name} are {lengths} in {source}, but {known} in {known_from}")


def _widest_dtype(tensor: TensorInfo, rows: Sequence[Array]) -> np.dtype[Any]:
    dtype = numpy_dtype(tensor.dtype)
    return next((row.dtype for row in rows if row.dtype != dtype), dtype)


def _have_equal_lengths(rows: Sequence[Any]) -> bool:
    return len({len(row) for row in rows if isinstance(row, list | tuple) or np.ndim(row)}) <= 1


def _imported(value: Any) -> Any:
    """Import any DLPack tensors. NumPy does not look for DLPack by itself, in an array or in its rows."""
    if isinstance(value, list | tuple):
        return [*map(_imported, value)] if value and hasattr(value[0], "__dlpack__") else value
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") and not hasattr(value, "__array__") else value


def _numbers(value: Any, dtype: str, name: str) -> Array:
    """`value` as an array of `dtype`; or in a wider type, if it holds values that may not fit."""
    try:
        array = np.asarray(value := _imported(value))
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise DimcError(f"{name} is not an array of numbers: {error}") from None
    target = numpy_dtype(dtype)
    if array.dtype == target:
        return array
    wanted = kind_of(target)
    kind = kind_of(array.dtype)
    has_own_dtype = hasattr(value, "dtype")
    if array.size == 0 and kind != "other":
        return array.astype(target)
    # Python's integers may stand for floats. An integer array for a float input is a mix-up.
    if kind != wanted and (has_own_dtype or (kind, wanted) != ("integer", "float")):
        got = array.dtype.name if has_own_dtype or kind != "other" else f"a {type(value).__name__} like this"
        raise DimcError(f"{name} must be {dtype}, not {got}")
    if wanted == "integer":
        is_unsigned = array.dtype.kind == "u" and array.itemsize == 8
        return (array.clip(max=2**63 - 1) if is_unsigned else array).astype(np.int64, copy=False)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(target)
    return array.astype(np.float64) if wanted == "float" and overflowed(array, converted).any() else converted
