"""Making tensors, and changing their dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import dimc.frontend as rf
from dimc.errors import DimcError
from dimc.format.dtypes import COMPLEX, DTYPES, FLOATS, HALVES, INTEGERS, kind_of
from dimc.frontend.core.default_dtypes import get_default_float_dtype
from dimc.frontend.core.dims import Dim, as_dim, as_dims
from dimc.frontend.core.tensor import Operand, Tensor, apply, as_tensor
from dimc.ir import ops
from dimc.ir.types import Literal


def dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in DTYPES:
        raise DimcError(f"dimc has no dtype {name!r}; it has {', '.join(DTYPES)}")
    return name


def _labelled(tensor: Tensor, sparse_dim: Dim | None, feature_dim: Dim | None) -> Tensor:
    tensor = copy(tensor)
    tensor.sparse_dim = sparse_dim or tensor.sparse_dim
    tensor.feature_dim = feature_dim or tensor.feature_dim
    return tensor


def convert_to_tensor(
    value: Any,
    *,
    dims: Sequence[Dim] | None = None,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    shape: Sequence[Dim] | None = None,
    name: str | None = None,
    device: str | None = None,
    keep_scalar_on_cpu: bool = False,
) -> Tensor:
    """A number, nested list or array as a constant. Python numbers become float32, int32 or bool."""
    if isinstance(value, Tensor):
        return _labelled(cast(value, dtype or value.dtype), sparse_dim, feature_dim)
    array = np.asarray(value)
    kind = kind_of(array.dtype)
    if array.dtype.kind == "c" or dtype in COMPLEX:
        real = convert_to_tensor(array.real, dims=dims, shape=shape, dtype=COMPLEX.get(dtype or "", "float32"))
        imag = convert_to_tensor(array.imag, dims=real.dims, dtype=real.dtype)
        return _labelled(rf.make_complex(real, imag), None, feature_dim)
    if kind == "other":
        raise DimcError(f"expected a tensor or numbers, but got {type(value).__name__}")
    if dtype is None:
        has_own = isinstance(value, np.ndarray | np.generic) and array.dtype.name in DTYPES
        defaults = {"bool": "bool", "integer": "int32", "float": get_default_float_dtype()}
        dtype = array.dtype.name if has_own else defaults[kind]
    dtype = dtype_name(dtype)
    if dtype in INTEGERS and not np.all((array >= np.iinfo(dtype).min) & (array <= np.iinfo(dtype).max)):
        raise DimcError(f"{value!r} does not fit in {dtype}")
    dims = shape if dims is None else dims
    dims = tuple(Dim(size) for size in array.shape) if dims is None else as_dims(dims, "dims")
    return _labelled(apply(ops.Constant(Literal.of(array, dtype), dims)), sparse_dim, feature_dim)


def full(
    *,
    dims: Sequence[Dim],
    fill_value: Operand,
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """Return a tensor over `dims` that holds `fill_value`. `like` gives the dtype, unless that is given."""
    filler = convert_to_tensor(fill_value, dtype=dtype or (None if like is None else like.dtype))
    return _labelled(apply(ops.Broadcast(as_dims(dims, "dims")), filler), sparse_dim, feature_dim)


def constant(
    fill_value: Operand,
    *,
    dims: Sequence[Dim],
    dtype: str | None = None,
    sparse_dim: Dim | None = None,
    feature_dim: Dim | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """`full` with the value first."""
    return full(
        dims=dims,
        fill_value=fill_value,
        dtype=dtype,
        sparse_dim=sparse_dim,
        feature_dim=feature_dim,
        like=like,
        device=device,
    )


def zeros(
    dims: Sequence[Dim],
    *,
    sparse_dim: Dim | None = None,
    dtype: str | None = None,
    feature_dim: Dim | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """Zeros over `dims`: float32, or int32 with a `sparse_dim`."""
    return full(
        dims=dims,
        fill_value=0 if sparse_dim else 0.0,
        sparse_dim=sparse_dim,
        dtype=dtype,
        feature_dim=feature_dim,
        like=like,
        device=device,
    )


def ones(
    dims: Sequence[Dim],
    *,
    sparse_dim: Dim | None = None,
    dtype: str | None = None,
    feature_dim: Dim | None = None,
    like: Tensor | None = None,
    device: str | None = None,
) -> Tensor:
    """Ones over `dims`: float32, or int32 with a `sparse_dim`."""
    return full(
        dims=dims,
        fill_value=1 if sparse_dim else 1.0,
        sparse_dim=sparse_dim,
        dtype=dtype,
        feature_dim=feature_dim,
        like=like,
        device=device,
    )


def zeros_like(other: Tensor) -> Tensor:
    """Zeros with the dims and the dtype of `other`."""
    return zeros(other.dims, dtype=other.dtype).labelled_like(other)


def ones_like(other: Tensor) -> Tensor:
    """Ones with the dims and the dtype of `other`."""
    return ones(other.dims, dtype=other.dtype).labelled_like(other)


def range_over_dim(dim: Dim, *, dtype: str | None = None, device: str | None = None) -> Tensor:
    """Return the positions 0, 1, 2, ... along `dim`. Integer positions are sparse over `dim`."""
    positions = apply(ops.Iota(as_dim(dim, "range_over_dim")))
    positions.sparse_dim = dim
    return cast(positions, dtype or "int32")


def copy(tensor: Tensor) -> Tensor:
    """Return the value that `tensor` has now. The copy of a parameter does not follow later assignments."""
    return as_tensor(tensor).copy_transpose(tensor.dims)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """Convert to another dtype.

    Floats become integers by truncating; beyond the integer's range they saturate, and NaN becomes 0.
    """
    if as_tensor(tensor).dtype == dtype:
        return tensor
    if dtype in COMPLEX:
        return rf.make_complex(*(cast(part(tensor), COMPLEX[dtype]) for part in (rf.real, rf.imag)))
    dtype = dtype_name(dtype)
    return tensor if tensor.dtype == dtype else apply(ops.Cast(dtype), tensor).labelled_like(tensor)


def widened(tensor: Tensor) -> Tensor:
    """Cast 16-bit floats to float32, in which sums are accumulated. Any other tensor stays as it is."""
    return cast(tensor, "float32") if as_tensor(tensor).dtype in HALVES else tensor


def as_float(tensor: Tensor) -> Tensor:
    return tensor if as_tensor(tensor).dtype in (*FLOATS, *COMPLEX) else cast(tensor, "float32")
