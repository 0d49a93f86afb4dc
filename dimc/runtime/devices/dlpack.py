"""DLPack, by which libraries hand each other tensors that lie on a GPU."""

import ctypes
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from dimc.format.dtypes import numpy_dtype

CPU = 1
CUDA = 2
_CUDA_MANAGED = 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CODES = {kind: code for code, kind in _KINDS.items()}

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_number", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class StridedTensor(NamedTuple):
    """A tensor in another library's memory. Its strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _tensor_in(capsule: Any) -> _DLTensor:
    """Return the tensor inside a capsule. Every library makes and takes the capsules without a version."""
    return _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))


def gpu_of(value: Any) -> int | None:
    """The number of the CUDA device that holds a tensor. None for anything else."""
    try:
        kind, number = value.__dlpack_device__()
    except (AttributeError, BufferError, ValueError):  # As for an array that lies on several devices.
        return None
    return int(number) if kind in (CUDA, _CUDA_MANAGED) else None


def described(capsule: Any) -> StridedTensor:
    """The tensor in a capsule. It is valid as long as the capsule is kept."""
    tensor = _tensor_in(capsule)
    kind = _KINDS.get(tensor.code)
    if not kind or tensor.lanes != 1:
        raise BufferError("its elements have a type that dimc does not know")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    strides = tuple(tensor.strides[: tensor.rank]) if tensor.strides else row_major(shape)
    dtype = kind if kind == "bool" else f"{kind}{tensor.bits}"
    return StridedTensor(tensor.data + tensor.byte_offset, shape, strides, dtype)


def capsule_of(address: int, shape: tuple[int, ...], dtype: str, device: tuple[int, int], owner: object) -> Any:
    """Make the DLPack capsule of a contiguous tensor. It keeps `owner` until its consumer lets go.

    NumPy makes it, of an array that nobody reads, since a deleter in Python could not run while the interpreter exits.
    """
    stand_in = numpy_dtype("uint16" if dtype == "bfloat16" else dtype)
    interface = {"data": (address, False), "shape": shape, "typestr": stand_in.str, "version": 3}
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    capsule = array.__dlpack__()
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_number = device
    tensor.code = _CODES[dtype.rstrip("0123456789")]
    return capsule
