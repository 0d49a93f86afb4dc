"""CUDA devices. IREE makes a context current only on the thread that opens it, and keeps no memory between calls."""

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import iree.runtime as rt

from dimc.errors import DimcError
from dimc.runtime.devices.alloca import alloca_module
from dimc.runtime.devices.buffer_cache import BufferCache, BufferRequest
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.hal import IREE_ERRORS, is_out_of_memory
from dimc.support.forks import OwningProcess

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so"
_VERSIONED_LIBRARY = "libcuda.so.1"
_API_VERSION = 11030  # As IREE asks for.
_NEEDS = "dimc needs NVIDIA's driver 525 (CUDA 12.0) or later"

_innermost = threading.local()
# The ranks of a mesh may share a GPU, and each has a cache.
_devices: "weakref.WeakSet[CudaDevice]" = weakref.WeakSet()


def needs() -> str:
    if _library(_LIBRARY):
        version = ctypes.c_int()
        with suppress(DimcError):
            _call("cuDriverGetVersion", ctypes.byref(version))
            return f"{_NEEDS}; this one has CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    elif _library(_VERSIONED_LIBRARY):
        return (
            f"{_NEEDS}. IREE looks for it as {_LIBRARY}, but here it is only {_VERSIONED_LIBRARY}; "
            f"make a link named {_LIBRARY} to that file, in a folder that is on LD_LIBRARY_PATH"
        )
    return _NEEDS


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
    """Afterwards the thread has its own context again, on which PyTorch, say, relies."""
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
        self._process = OwningProcess()
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), number)
        self._cache = BufferCache()
        with self.current():
            super().__init__(driver.create_device(info), info["name"])
        _devices.add(self)

    def needs(self) -> str:
        return needs()

    def current(self) -> AbstractContextManager[None]:
        return _pushed(self._context)

    def imports(self, callbacks: Callbacks) -> Any:
        return alloca_module(callbacks, self.handle, self._take)

    def allocate(self, size: int) -> Any:
        return self._take(BufferRequest(int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT), size), None)

    def end_call(self) -> None:
        self._cache.end_call()

    def trim(self) -> None:
        with self.current():
            self.settle()
            for device in list(_devices):
                if device._context.value == self._context.value:
                    device._cache.trim()

    def release(self, handles: list[Any]) -> None:
        if self._process.is_current:
            with self.current():
                handles.clear()
                self._cache.trim(may_wait=False)

    def _take(self, request: BufferRequest, earlier: Any) -> Any:
        def settle() -> None:
            if earlier is not None:
                earlier.wait()
            self.settle()

        def allocate(rounded: BufferRequest) -> Any:
            try:
                return self._allocator.allocate_buffer(*rounded)
            except IREE_ERRORS as error:
                if not is_out_of_memory(error):
                    raise
            settle()
            self.trim()
            return self._allocator.allocate_buffer(*rounded)

        if request.memory_type & int(rt.MemoryType.HOST_VISIBLE):  # The artifact reads sizes through it.
            request = request._replace(memory_type=request.memory_type | int(rt.MemoryType.HOST_CACHED))
        return self._cache.take(request, allocate, settle)
