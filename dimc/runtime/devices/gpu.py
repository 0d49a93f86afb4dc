"""What CUDA and Vulkan devices have in common."""

import atexit
import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import iree.runtime as rt
import numpy as np

from dimc.errors import DeviceError
from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.runtime.devices.hal import BYTE, IREE_ERRORS, Device, as_stored, buffer_view, bytes_of, iree_message
from dimc.runtime.devices.staging import BufferCopy, Staging, execute
from dimc.support.forks import OwningProcess

# Python would free them in any order at its exit, and freeing a buffer after its device crashes the process.
_open_devices: list["GpuDevice"] = []


@atexit.register
def _close_devices() -> None:
    """Close all devices at the process's exit.

    NVIDIA's Vulkan driver crashes if it is unloaded while a thread of IREE's is still in it.
    """
    while _open_devices:
        _open_devices.pop().close()


class GpuDevice(Device, ABC):
    """One of IREE's devices that has memory of its own."""

    prefetch_bytes = 2**16  # A bus carries this in less time than a wait takes.
    is_closed = False

    def __init__(self, handle: Any, name: str) -> None:
        super().__init__(handle, name)
        self.staging = Staging(handle)
        self._held: dict[int, list[Any]] = {}
        self._process = OwningProcess()
        _open_devices.append(self)

    @abstractmethod
    def needs(self) -> str:
        """What dimc asks of the driver, for an error."""

    def current(self) -> AbstractContextManager[None]:
        """Make the device usable by this thread in this block.

        Every use of the device, from any thread, lies in such a block.
        """
        return nullcontext()

    def require_bindable(self, what: str, size: int) -> None:
        """Refuse a tensor of `size` bytes, if that is more than a kernel can address."""

    def allocate(self, size: int) -> Any:
        return self._allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size)

    def settle(self) -> None:
        """Wait until IREE has released the buffers of finished work.

        IREE lets go of a submission's buffers after it signals the end, but before it signals that of the next.
        """
        execute(self.handle, rt.HalCommandBuffer(self.handle))

    def trim(self) -> None:
        """Give back the memory that is only kept for reuse."""
        self.settle()
        self._allocator.trim()

    def release_with(self, owner: object, handles: list[Any]) -> None:
        """Free the `handles` of a model or of a result when it is dropped, on any thread, or else before the device."""
        self._held[id(handles)] = handles
        weakref.finalize(owner, self._release, id(handles)).atexit = False

    def _release(self, key: int) -> None:
        if self._process.is_current:
            with self.current():
                self._held.pop(key, []).clear()

    def close(self) -> None:
        """Close the device. A forked child has none of the device's threads, and must not wait for them."""
        if not self._process.is_current:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        for key in [*self._held]:
            self._release(key)
        self.is_closed = True
        with self.current():
            del self.staging, self._allocator, self.handle

    def require_open(self) -> None:
        if self.is_closed:
            raise DeviceError(
                f"{self.name} was closed as the process began to exit; register with atexit after loading"
            )

    def can_borrow(self, array: Array) -> bool:
        return False

    def upload(self, array: Array, dtype: str) -> Any:
        return self.upload_all([array], [dtype])[0]

    def download(self, view: Any, dtype: str) -> Array:
        return self.download_all([view], [dtype])[0]

    def upload_all(self, arrays: Sequence[Array], dtypes: Sequence[str]) -> list[Any]:
        contents = [bytes_of(as_stored(array, dtype)) for array, dtype in zip(arrays, dtypes, strict=True)]
        with self.current():
            buffers = [self.allocate(each.size) for each in contents]
            self.staging.upload([*map(BufferCopy, contents, buffers)])
        return [
            buffer_view(buffer, np.shape(array), dtype)
            for buffer, array, dtype in zip(buffers, arrays, dtypes, strict=True)
        ]

    def download_all(self, views: Sequence[Any], dtypes: Sequence[str]) -> list[Array]:
        self.require_open()
        arrays = [
            np.empty(view.shape, numpy_dtype(stored_dtype(dtype))) for view, dtype in zip(views, dtypes, strict=True)
        ]
        pairs = zip(arrays, views, strict=True)
        transfers = [BufferCopy(array.reshape(-1).view(BYTE), view.get_buffer()) for array, view in pairs]
        try:
            with self.current():
                self.staging.download(transfers)
        except IREE_ERRORS as error:
            raise DeviceError(f"cannot read from {self.name}: {iree_message(error)}") from None
        return arrays
