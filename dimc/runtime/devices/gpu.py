"""What CUDA and Vulkan devices have in common."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime._binding import disable_leak_checker

from dimc.errors import DeviceError
from dimc.format.dtypes import Array, numpy_dtype, stored_dtype
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.hal import BYTE, IREE_ERRORS, Device, as_stored, buffer_view, bytes_of, iree_message
from dimc.runtime.devices.staging import Staging, execute


def _never_destroy(handle: Any) -> None:
    """At its exit Python frees objects in any order, and freeing a buffer after its device crashes the process."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))
    disable_leak_checker()


class GpuDevice(Device, ABC):
    prefetch_bytes = 2**16  # A bus carries this in less time than a wait takes.

    def __init__(self, handle: Any, name: str) -> None:
        super().__init__(handle, name)
        self._staging = Staging(handle)
        _never_destroy(handle)

    @abstractmethod
    def needs(self) -> str:
        """What dimc asks of the driver, for an error."""

    def current(self) -> AbstractContextManager[None]:
        """Every use of the device, from any thread, lies in such a block."""
        return nullcontext()

    def require_bindable(self, what: str, size: int) -> None:
        """Refuse a tensor of `size` bytes, if that is more than a kernel can address."""

    def imports(self, callbacks: Callbacks) -> Any:
        """A module that this device's artifacts need, or None."""

    def allocate(self, size: int) -> Any:
        return self._allocator.allocate_buffer(rt.MemoryType.DEVICE_LOCAL, rt.BufferUsage.DEFAULT, size)

    def end_call(self) -> None:
        """The buffers so far belong to earlier calls."""

    def settle(self) -> None:
        """IREE lets go of a submission's buffers after it signals the end, but before it signals that of the next."""
        execute(self.handle, rt.HalCommandBuffer(self.handle))

    def trim(self) -> None:
        """Give back the memory that is only kept for reuse."""
        self.settle()
        self._allocator.trim()

    def release(self, handles: list[Any]) -> None:
        """Free a model's `handles`. A finalizer calls this, on any thread."""
        handles.clear()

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
            self._staging.upload(list(zip(contents, buffers, strict=True)))
        return [
            buffer_view(buffer, np.shape(array), dtype)
            for buffer, array, dtype in zip(buffers, arrays, dtypes, strict=True)
        ]

    def download_all(self, views: Sequence[Any], dtypes: Sequence[str]) -> list[Array]:
        arrays = [
            np.empty(view.shape, numpy_dtype(stored_dtype(dtype))) for view, dtype in zip(views, dtypes, strict=True)
        ]
        pairs = [(array.reshape(-1).view(BYTE), view.get_buffer()) for array, view in zip(arrays, views, strict=True)]
        try:
            with self.current():
                self._staging.download(pairs)
        except IREE_ERRORS as error:
            raise DeviceError(f"cannot read from {self.name}: {iree_message(error)}") from None
        return arrays
