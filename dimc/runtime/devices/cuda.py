"""IREE's CUDA devices, which run the artifacts of formats 1 and 2. Those have no launch plan.

IREE makes a context current only on the thread that opens it.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from dimc.errors import DimcError
from dimc.runtime.devices.gpu import GpuDevice

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so"
_VERSIONED_LIBRARY = "libcuda.so.1"
_API_VERSION = 11030  # As IREE asks for.
NEEDS = "dimc needs NVIDIA's driver 525 (CUDA 12.0) or later"

_innermost = threading.local()


def needs_beside(driver_version: int) -> str:
    return f"{NEEDS}; this one has CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"


def needs() -> str:
    if _library(_LIBRARY):
        version = ctypes.c_int()
        with suppress(DimcError):
            _call("cuDriverGetVersion", ctypes.byref(version))
            return needs_beside(version.value)
    elif _library(_VERSIONED_LIBRARY):
        return (
            f"{NEEDS}. IREE looks for it as {_LIBRARY}, but here it is only {_VERSIONED_LIBRARY}; "
            f"make a link named {_LIBRARY} to that file, in a folder that is on LD_LIBRARY_PATH"
        )
    return NEEDS


def _library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


@functools.cache
def _entry_point(name: str) -> Any:
    address = ctypes.c_void_p()
    look_up = getattr(_library(_LIBRARY), "cuGetProcAddress", None)
    if not look_up or look_up(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0)):
        raise DimcError(f"the CUDA driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int)(address.value or 0)


def _call(name: str, *arguments: object) -> None:
    if code := _entry_point(name)(*arguments):
        raise DimcError(f"the CUDA driver's {name} failed with the code {code}")


@contextmanager
def _pushed(context: ctypes.c_void_p) -> Iterator[None]:
    """Make the device's context current in this block.

    Afterwards the thread has its own context again, on which PyTorch, say, relies.
    """
    outer = getattr(_innermost, "context", None)
    if outer is context:
        yield
        return
    _call("cuCtxPushCurrent", context)
    _innermost.context = context
    try:
        yield
    finally:
        _innermost.context = outer
        _call("cuCtxPopCurrent", ctypes.byref(ctypes.c_void_p()))


class CudaDevice(GpuDevice):
    def __init__(self, driver: Any, info: Mapping[str, Any]) -> None:
        number = info["device_id"] - 1  # IREE keeps 0 for the default device.
        self._context = ctypes.c_void_p()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), number)
        with self.current():
            super().__init__(driver.create_device(info), info["name"])

    def needs(self) -> str:
        return needs()

    def current(self) -> AbstractContextManager[None]:
        return _pushed(self._context)
