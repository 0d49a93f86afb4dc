"""The dtypes of tensors and parameters that are made without one."""

from collections.abc import Iterator
from contextlib import contextmanager

from dimc.errors import DimcError
from dimc.format.dtypes import FLOATS

_default_float = "float32"


def is_float_dtype(dtype: str) -> bool:
    """Whether the dtype is one of real floats."""
    return dtype in FLOATS


def get_default_float_dtype() -> str:
    """The dtype of parameters, random values and constants of Python floats. It is float32 until it is set."""
    return _default_float


def set_default_float_dtype(dtype: str) -> None:
    """Set the dtype of the parameters, random values and constants that are made from now on."""
    global _default_float
    if not is_float_dtype(dtype):
        raise DimcError(f"the default float dtype is one of {', '.join(FLOATS)}, not {dtype!r}")
    _default_float = dtype


@contextmanager
def set_default_float_dtype_ctx(dtype: str) -> Iterator[None]:
    """`set_default_float_dtype` for the length of a `with` block."""
    before = _default_float
    set_default_float_dtype(dtype)
    try:
        yield
    finally:
        set_default_float_dtype(before)


def get_default_int_dtype() -> str:
    """Return "int32"."""
    return "int32"


def get_default_array_index_dtype() -> str:
    """Return "int32"."""
    return "int32"
