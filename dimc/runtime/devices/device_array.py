"""An output that has not left its device."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from dimc.format.dtypes import Array, from_stored, numpy_dtype
from dimc.runtime.devices.dlpack import CPU, CUDA, capsule_of, gpu_of
from dimc.runtime.devices.hal import Device


class ResultMemory(Protocol):
    """A device, as far as the results that lie on it need it."""

    name: str
    prefetch_bytes: int

    def download(self, view: Any, dtype: str, /) -> Array: ...

    def download_all(self, views: Sequence[Any], dtypes: Sequence[str], /) -> list[Array]: ...


@runtime_checkable
class ExportingMemory(Protocol):
    """A device whose results can be exported through DLPack, as a CUDA device's can."""

    number: int

    def export(self, view: Any, shape: tuple[int, ...], dtype: str, /) -> Any:
        """A DLPack capsule of a copy on the device."""


class Owner(Protocol):
    """A loaded model. It must outlive its results, which may lie in its weights."""

    @property
    def device(self) -> ResultMemory: ...


class DeviceArray:
    """A result that stays on its device, as `Result.on_device` returns it.

    As the input of a later call it brings its lengths, and is not copied.

    Through DLPack, other libraries get a copy of it: on the GPU if it lies on a CUDA device, and else on the host.
    """

    def __init__(self, contents: Any, owner: Owner | None, dtype: str, lengths: Mapping[int, Array]) -> None:
        """Wrap a result.

        `contents` is a buffer view of `owner`'s, or else an array. `lengths` are those of each ragged axis.
        """
        self._contents = contents
        self._owner = owner
        self._dtype = dtype
        self._lengths = lengths
        self._device = owner.device if owner else None
        self.dtype = numpy_dtype(dtype)
        self.shape: tuple[int, ...] = tuple(contents.shape[: -1 if self.dtype.kind == "c" else None])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(from_stored(self._stored(), self._dtype), dtype, copy=copy or None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CUDA, self._device.number) if isinstance(self._device, ExportingMemory) else (CPU, 0)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Export the array through DLPack. The copy is complete when this returns, so it is ready on any `stream`."""
        device = tuple(dl_device or self.__dlpack_device__())
        if copy is False or device not in ((CPU, 0), self.__dlpack_device__()):
            raise BufferError("a result can only be copied, on its own device or to the host")
        if device[0] == CUDA and isinstance(self._device, ExportingMemory):
            return self._device.export(self._contents, self.shape, self._dtype)
        array = np.array(self, order="C")
        return capsule_of(array.ctypes.data, self.shape, self._dtype, (CPU, 0), array)

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceArray, (self._stored(), None, self._dtype, self._lengths)

    def _stored(self) -> Array:
        return self._device.download(self._contents, self._dtype) if self._device else np.asarray(self._contents)

    def __repr__(self) -> str:
        return f"<{self._dtype}{list(self.shape)} on {self._device.name if self._device else 'the host'}>"


def is_borrowable(value: Any) -> bool:
    """Whether it is another library's tensor on a CUDA device, or a list of rows that begins with one."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    is_foreign = hasattr(first, "__dlpack_device__") and not isinstance(first, np.ndarray | DeviceArray)
    return is_foreign and gpu_of(first) is not None


def lengths_by_axis(array: DeviceArray) -> Mapping[int, Array]:
    return array._lengths


def view_held_on(device: ResultMemory, array: Array | DeviceArray) -> Any:
    """The array's buffer view if it lies on that device, and else None."""
    return array._contents if isinstance(array, DeviceArray) and array._device is device else None


def view_on(device: Device, array: Array | DeviceArray, dtype: str, borrowed: list[Array] | None) -> Any:
    """Return an array's buffer view on a device, with an upload if need be.

    An array that is used in place joins `borrowed`. Without that list, none is.
    """
    if isinstance(array, DeviceArray):
        return array._contents if array._device is device else device.upload(np.asarray(array), dtype)
    if borrowed is None or not device.can_borrow(array):
        return device.upload(array, dtype)
    borrowed.append(array)
    return device.borrow(array, dtype)
