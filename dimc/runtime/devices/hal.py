"""What all of IREE's devices have in common, and the CPU's way of moving arrays to and from one."""

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from dimc.errors import DeviceError, DimcError, OutOfMemoryError
from dimc.format.dtypes import FLOAT8, Array, numpy_dtype, stored_dtype

_ELEMENT_TYPES = {
    "int8": rt.HalElementType.INT_8,
    FLOAT8: rt.HalElementType.INT_8,
    "int32": rt.HalElementType.INT_32,
    "int64": rt.HalElementType.INT_64,
    "float16": rt.HalElementType.FLOAT_16,
    "bfloat16": rt.HalElementType.BFLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "float64": rt.HalElementType.FLOAT_64,
}
IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError)
# A check of the artifact's own. Its message is the user's text, with any lines and semicolons.
_REFUSAL = re.compile(r"<vm>:0: INVALID_ARGUMENT; (.*?); (?:\Z|\n\[ *0\] )", re.DOTALL)
_DEVICE_FAULT = re.compile(r"VK_ERROR_|CUDA_ERROR_")
ALIGNMENT = 64  # IREE uses memory in place if it is aligned to this.
_DTYPES = {int(element): dtype for dtype, element in _ELEMENT_TYPES.items()}
BYTE = np.dtype(np.uint8)
_LEAST_BORROWED = 2**16  # A smaller array is faster to copy.


def aligned_bytes(count: int) -> Array:
    spare = np.empty(count + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:count]


def never_empty(array: Array) -> Array:
    """Return the array, or if it is empty, zeros with one element along each axis of size 0, as a buffer has."""
    return array if array.size else np.zeros(np.maximum(array.shape, 1), array.dtype)


def dtype_of(view: Any) -> str:
    return _DTYPES[int(view.element_type)]


def as_stored(array: Array, dtype: str) -> Array:
    return np.asarray(array, numpy_dtype(stored_dtype(dtype)), order="C")


def bytes_of(stored: Array) -> Array:
    """View an array as bytes, since the buffer protocol has no bfloat16.

    An empty array gives a few zeros, since not every driver can allocate 0 bytes.
    """
    return stored.reshape(-1).view(BYTE) if stored.size else np.zeros(8, BYTE)


def buffer_view(buffer: Any, shape: Sequence[int], dtype: str) -> Any:
    return rt.HalBufferView(buffer, shape, _ELEMENT_TYPES[stored_dtype(dtype)])


def iree_message(error: Exception) -> str:
    """The explanation in an IREE status, which reads "context: file:line: CODE; explanation; while ..."."""
    if refusal := _REFUSAL.search(str(error)):
        return refusal[1]
    parts = str(error).partition("\n")[0].split("; ")
    return "; ".join(part for part in parts[1:] if part.strip() and not part.startswith("while ")) or parts[0]


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def call_failure(function: str, device: str, error: Exception) -> DimcError:
    """Turn an error of IREE into one of dimc. The kind of the result says whose fault it is."""
    if not _REFUSAL.search(str(error)):
        if is_out_of_memory(error):
            return OutOfMemoryError(f"{function} failed: {device} is out of memory")
        if _DEVICE_FAULT.search(str(error)):
            return DeviceError(f"{function} failed: {iree_message(error)}")
    return DimcError(f"{function} failed: {iree_message(error)}")


class Device:
    """A device whose memory is the host's."""

    prefetch_bytes = 0  # An output up to this size is fetched with any other.

    def __init__(self, handle: Any, name: str, *, has_workers: bool = False) -> None:
        self.handle = handle
        self.name = name
        self.has_workers = has_workers
        self._allocator = handle.allocator

    def can_borrow(self, array: Array) -> bool:
        is_plain = array.nbytes >= _LEAST_BORROWED and array.dtype.kind != "b"
        return is_plain and array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT

    def borrow(self, array: Array, dtype: str) -> Any:
        """A view of the array's own memory, which may be read-only: no function writes into an argument."""
        contents = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
        contents.owner = array  # type: ignore[attr-defined]
        memory = rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE
        buffer = self._allocator.import_host_allocation(
            contents, memory, rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING
        )
        return rt.HalBufferView(buffer, array.shape, _ELEMENT_TYPES[dtype])

    def detached(self, view: Any, borrowed: Sequence[Array]) -> Any:
        """Copy a result if it aliases an array that the caller lent, and may change."""
        if not view.byte_length:
            return view
        contents = view.get_buffer().map().asarray([view.byte_length], BYTE)
        if not any(np.may_share_memory(contents, array) for array in borrowed):
            return view
        return self.upload(self.download(view, dtype_of(view)), dtype_of(view))

    def upload(self, array: Array, dtype: str) -> Any:
        stored = as_stored(array, dtype)
        buffer = self._allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.handle, bytes_of(stored)
        )
        return buffer_view(buffer, stored.shape, dtype)

    def download(self, view: Any, dtype: str) -> Array:
        """Copy a buffer view to the host.

        A mapped result may alias a parameter, and crashes if it outlives its device.
        """
        stored = numpy_dtype(stored_dtype(dtype))
        if 0 in (shape := view.shape):
            return np.zeros(shape, stored)
        contents = view.get_buffer().map().asarray([view.byte_length], BYTE)
        return np.array(contents.view(stored).reshape(shape))

    def download_all(self, views: Sequence[Any], dtypes: Sequence[str]) -> list[Array]:
        return [self.download(view, dtype) for view, dtype in zip(views, dtypes, strict=True)]
