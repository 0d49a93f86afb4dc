"""The element types, by the names that users write."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int32", "int64")
DTYPES = ("bool", *INTEGERS, *FLOATS)
# Inside the compiler there are quantized weights too. They are moved, converted and contracted, and no more.
IR_DTYPES = (*DTYPES, "int8")
# No value has this type, but a read-only float32 parameter may be stored in it, and a contraction may round to it.
FLOAT8 = "float8_e4m3fn"
# Only the frontend and calls know these. Everywhere else a complex tensor is a real one with a last axis of 2.
COMPLEX = {"complex64": "float32", "complex128": "float64"}
PARTS_NAME = "parts"  # The name of that last axis in an input.


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def stored_dtype(name: str) -> str:
    """The type of a buffer's elements. Truth values are int32, since portable Vulkan has no 8-bit storage."""
    return "int32" if name == "bool" else COMPLEX.get(name, name)


def stored_itemsize(name: str) -> int:
    return numpy_dtype(stored_dtype(name)).itemsize


def from_stored(array: Array, name: str) -> Array:
    """Return the values of dtype `name` that a contiguous buffer stores."""
    if name in COMPLEX:
        return array.view(name)[..., 0]
    return array.astype(bool, copy=False) if name == "bool" else array


@functools.cache
def kind_of(dtype: np.dtype[Any]) -> str:
    """One of "bool", "integer" and "float", or "other" for complex numbers, strings and objects."""
    if dtype == numpy_dtype("bfloat16"):
        return "float"
    return {"b": "bool", "i": "integer", "u": "integer", "f": "float"}.get(dtype.kind, "other")


def float_info(name: str) -> "np.finfo[Any]":
    return ml_dtypes.finfo(numpy_dtype(name))  # type: ignore[no-untyped-call, unused-ignore]


def overflowed(wide: Array, narrow: Array) -> Array:
    """Return a mask of the floats that narrowing has made infinite."""
    is_infinite: Array = np.isinf(narrow)
    return is_infinite & np.isfinite(wide) if is_infinite.any() else is_infinite
