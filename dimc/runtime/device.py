"""IREE devices, and moving arrays to and from them."""

import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import create_hal_driver  # Unlike get_driver, it reads the flags anew.

from dimc.errors import DimcError
from dimc.runtime.dtypes import Array, numpy_dtype, stored_dtype
from dimc.runtime.host import cpu_features
from dimc.runtime.manifest import TargetInfo
from dimc.runtime.tuning import taming_spinners, use_huge_pages

_DRIVERS = {"cpu": ("local-task", "local-sync"), "cuda": ("cuda",), "vulkan": ("vulkan",)}
_ELEMENT_TYPES = {
    "int32": rt.HalElementType.INT_32,
    "int64": rt.HalElementType.INT_64,
    "float16": rt.HalElementType.FLOAT_16,
    "bfloat16": rt.HalElementType.BFLOAT_16,
    "float32": rt.HalElementType.FLOAT_32,
    "float64": rt.HalElementType.FLOAT_64,
}
IREE_ERRORS = (RuntimeError, ValueError, IndexError, NotImplementedError)
ALIGNMENT = 64  # IREE uses memory in place if it is aligned to this.
# While one of these is set, IREE looks for an MPI library of its own for each device.
_MPI_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MPIEXEC_HOSTNAME")
_DTYPES = {int(element): dtype for dtype, element in _ELEMENT_TYPES.items()}
_BYTE = np.dtype(np.uint8)
_LEAST_BORROWED = 2**16  # A smaller array is copied sooner.
_MAPPABLE = int(rt.BufferUsage.MAPPING_SCOPED)
_MOST_THREADS = 256  # IREE's limit for one executor.
# IREE takes the number of workers from a process-wide flag.
_flags_lock = threading.Lock()


class NoDeviceError(DimcError):
    """The artifact may be fine, but this machine cannot run it."""


def aligned_bytes(count: int) -> Array:
    spare = np.empty(count + ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % ALIGNMENT :][:count]


def never_empty(array: Array) -> Array:
    """A buffer keeps one slot along an axis of size 0."""
    return array if array.size else np.zeros(np.maximum(array.shape, 1), array.dtype)


def dtype_of(view: Any) -> str:
    return _DTYPES[int(view.element_type)]


class Device:
    def __init__(self, handle: Any, name: str, driver: str) -> None:
        self.handle, self.name, self._allocator = handle, name, handle.allocator
        self._is_host, self.has_workers = driver in _DRIVERS["cpu"], driver == "local-task"

    def can_borrow(self, array: Array) -> bool:
        is_plain = self._is_host and array.nbytes >= _LEAST_BORROWED and array.dtype.kind != "b"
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
        """A result, which must not change when the caller changes the arrays that it lent."""
        if not view.byte_length:
            return view
        contents = view.get_buffer().map().asarray([view.byte_length], _BYTE)
        if not any(np.may_share_memory(contents, array) for array in borrowed):
            return view
        return self.upload(self.download(view, dtype_of(view)), dtype_of(view))

    def upload(self, array: Array, dtype: str) -> Any:
        stored = np.asarray(array, numpy_dtype(stored_dtype(dtype)), order="C")
        # As bytes, since the buffer protocol has no bfloat16; and never none, since not every driver allocates that.
        contents = stored.reshape(-1).view(np.uint8) if stored.size else np.zeros(8, np.uint8)
        buffer = self._allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, self.handle, contents
        )
        return rt.HalBufferView(buffer, stored.shape, _ELEMENT_TYPES[stored_dtype(dtype)])

    def download(self, view: Any, dtype: str) -> Array:
        """A copy: a mapped result may alias a parameter, and crashes the process if it outlives its device."""
        stored = numpy_dtype(stored_dtype(dtype))
        if 0 in (shape := view.shape):
            return np.zeros(shape, stored)
        buffer = view.get_buffer()
        if not buffer.allowed_usage() & _MAPPABLE:
            buffer = self._staged(buffer)
        contents = buffer.map().asarray([view.byte_length], _BYTE)
        return np.array(contents.view(stored).reshape(shape))

    def _staged(self, buffer: Any) -> Any:
        staging = self._allocator.allocate_buffer(
            rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE,
            rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED,
            buffer.byte_length(),
        )
        copied = self.handle.create_semaphore(0)
        self.handle.queue_copy(buffer, staging, [(copied, 0)], [(copied, 1)])
        copied.wait(1)
        return staging


def open_device(target: TargetInfo, device: str | None, threads: int | None, place: int = 0) -> Device:
    """The device to run an artifact on, after checking that the artifact's code suits it.

    Ranks on one host have different places. Each gets its own CPU workers, and they take the GPUs in turn.
    """
    drivers = _DRIVERS[target.name]
    # One worker had better be the caller's own thread.
    uri = drivers[-(threads == 1)] if device in (None, target.name) else str(device)
    if uri.partition(":")[0] not in drivers:
        raise DimcError(
            f"the artifact was built for {target.name} and cannot run on {device!r}; rebuild it with --target"
        )
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= _MOST_THREADS):
        raise DimcError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    if target.name == "cpu" and (missing := [name for name in target.needs if name not in cpu_features()]):
        raise NoDeviceError(
            f"the artifact was built for {target.arch} and needs {', '.join(missing)}, which this CPU lacks; "
            "rebuild it on this machine, or with an --arch that this CPU has"
        )
    try:
        with _flags_lock, _without_mpi():
            opened = _create(uri, threads if target.name == "cpu" else None, place, os.getpid())
    except IREE_ERRORS as error:
        raise NoDeviceError(f"there is no usable {target.name} device: {iree_message(error)}") from None
    if target.name != "cpu" and target.needs and not any(word in opened.name.lower() for word in target.needs):
        raise NoDeviceError(
            f"the artifact was built for {target.arch} and would compute wrong results on {opened.name}; "
            "rebuild it without --arch"
        )
    return opened


@contextmanager
def _without_mpi() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _MPI_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@functools.cache
def _create(uri: str, threads: int | None, place: int, process: int) -> Device:
    """Models share devices, and so their worker threads; a forked `process` inherits none of those."""
    driver_name, _, which = uri.partition(":")
    which = which.removeprefix("//")
    rt.flags.parse_flags(f"--task_topology_group_count={threads or 0}")
    driver = create_hal_driver(driver_name)
    found = driver.query_available_devices()
    if which:
        found = [each for number, each in enumerate(found) if which in (str(number), each["path"])]
    if not found:
        raise ValueError(f"{uri} finds none")
    alike = [each for each in found if each["name"] == found[0]["name"]]
    with taming_spinners() if "llvmpipe" in found[0]["name"] else nullcontext():
        handle = driver.create_device(alike[place % len(alike)])
    if driver_name == "local-task":
        use_huge_pages(handle)
    return Device(handle, found[0]["name"], driver_name)


def iree_message(error: Exception) -> str:
    """The explanation in an IREE status, which reads "context: file:line: CODE; explanation; while ..."."""
    parts = str(error).partition("\n")[0].split("; ")
    return "; ".join(part for part in parts[1:] if part.strip() and not part.startswith("while ")) or parts[0]
