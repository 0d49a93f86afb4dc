"""Tensor types, and NumPy arrays whose axes are dims."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS, Array, numpy_dtype
from dimc.ir.dims import DimExpr, show

Scalar = bool | int | float

MLIR_ELEMENTS = {
    "bool": "i1",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
}


def _require_distinct(dims: Sequence[DimExpr]) -> None:
    if len(set(dims)) < len(dims):
        twice = next(dim for dim in dims if dims.count(dim) > 1)
        raise DimcError(
            f"the result {show(dims)} would hold dim {twice} twice; give one of the two its own dim with replace_dim"
        )


@dataclass(frozen=True)
class TensorType:
    """The dims and the dtype of a tensor."""

    dims: tuple[DimExpr, ...]
    dtype: str

    def __post_init__(self) -> None:
        _require_distinct(self.dims)

    def __str__(self) -> str:
        return f"{self.dtype}{show(self.dims)}"

    def require(self, dims: Iterable[DimExpr], what: str) -> None:
        for dim in dims:
            if dim not in self.dims:
                raise DimcError(f"{what} needs dim {dim}, but the tensor is {self}{lookalike([dim], self.dims)}")

    def require_free(self, dim: DimExpr, *, once_gone: Sequence[DimExpr] = ()) -> None:
        """Refuse a new dim that the result would hold twice. The dims in `once_gone` do not count."""
        _require_distinct((*self.without(once_gone), dim))

    def without(self, dims: Sequence[DimExpr]) -> tuple[DimExpr, ...]:
        return tuple(dim for dim in self.dims if dim not in dims)

    def replace(self, old: Sequence[DimExpr], new: Sequence[DimExpr]) -> TensorType:
        """Return this type with `new` standing where the first of `old` stood, or else at the end."""
        position = min(map(self.dims.index, old), default=len(self.dims))
        rest = self.without(old)
        return TensorType((*rest[:position], *new, *rest[position:]), self.dtype)


NOTHING = TensorType((), "none")  # The type of an op that has no result.
TUPLE = TensorType((), "tuple")  # The type of a loop's state, and of the results of a loop or a branch.


def lookalike(wanted: Iterable[DimExpr], present: Sequence[DimExpr]) -> str:
    """A hint for the commonest mistake: a second Dim made with the same name or size."""
    pairs = [(dim, other) for dim in wanted for other in present if dim != other]
    alike = [(a, b) for a, b in pairs if a.name == b.name] or [
        (a, b) for a, b in pairs if a.is_static() and a.dimension == b.dimension
    ]
    if not alike:
        return ""
    return (
        f". {alike[0][0]} and {alike[0][1]} look alike but are different dims: "
        "use one Dim object for both, or convert with replace_dim"
    )


def lowest(dtype: str) -> Scalar:
    return -np.inf if dtype in FLOATS else False if dtype == "bool" else int(np.iinfo(dtype).min)


def highest(dtype: str) -> Scalar:
    return np.inf if dtype in FLOATS else True if dtype == "bool" else int(np.iinfo(dtype).max)


@dataclass(frozen=True)
class Literal:
    """An array that can be an op's attribute: immutable, and compared bit for bit."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, value: Array | Scalar, dtype: str) -> Literal:
        with np.errstate(over="ignore"):
            array = np.asarray(value, numpy_dtype(dtype))
        return cls(dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape)


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Return a dtype's name. It is cached, since NumPy spells it anew each time, slowly."""
    return dtype.name


@dataclass(frozen=True, eq=False)
class Named:
    """An array with a dim for each axis. A ragged axis is as wide as its longest row."""

    array: Array
    dims: tuple[DimExpr, ...]

    @property
    def type(self) -> TensorType:
        return TensorType(self.dims, _dtype_name(self.array.dtype))

    def aligned(self, dims: Sequence[DimExpr]) -> Array:
        """The array with its axes in the order of `dims`, and an axis of size 1 for each dim that it lacks."""
        if dims == self.dims:
            return self.array
        axes = {dim: axis for axis, dim in enumerate(self.dims)}
        ordered = self.array.transpose([axes[dim] for dim in dims if dim in axes])
        return ordered.reshape([self.array.shape[axes[dim]] if dim in axes else 1 for dim in dims])

    def extent(self, dim: DimExpr) -> int:
        return int(self.array.shape[self.dims.index(dim)])


@dataclass(frozen=True, eq=False)
class TupleValue(Named):
    """The value of a tuple."""

    items: Sequence[Array]

    @classmethod
    def of(cls, items: Sequence[Array]) -> TupleValue:
        return cls(np.zeros(()), (), items)

    @property
    def type(self) -> TensorType:
        return TUPLE


def resized(array: Array, shape: Sequence[int]) -> Array:
    """The array, cut or padded at the end of each axis. The padding is a value that shows if it is ever read."""
    result = np.full(shape, highest(array.dtype.name), array.dtype)
    shared = tuple(map(slice, np.minimum(array.shape, shape)))
    result[shared] = array[shared]
    return result
