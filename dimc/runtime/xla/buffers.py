"""Arrays on XLA's devices. XLA compiles each shape anew, so an array lies in a buffer of one of a few shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dimc.errors import DimcError
from dimc.format.dtypes import Array
from dimc.runtime.devices.discovery import NoDeviceError
from dimc.support import xla


def bucket(size: int, most: int | None = None) -> int:
    """The capacity for a size: 1, 4, 16, and from there each power of two, but no more than a dim's max."""
    rounded = next((each for each in (1, 4, 16) if size <= each), 1 << (size - 1).bit_length())
    return rounded if most is None else max(min(rounded, most), size, 1)


@dataclass
class PaddedBuffer:
    """An array of `shape`, which lies at the start of each axis of the larger buffer `placed`."""

    placed: xla.Placed
    shape: tuple[int, ...]


class XlaDevice:
    """The devices of all ranks. Each rank has every argument and every result whole, except for pools."""

    prefetch_bytes = 0

    def __init__(self, device: str | None, ranks: int) -> None:
        """Open a device for each rank. `device` is "xla", or "xla:N" for JAX's devices from the Nth on."""
        kind, _, number = str(device or "xla").partition(":")
        if kind != "xla" or (number and not number.isdecimal()):
            raise DimcError(
                f"the artifact was built for xla and cannot run on {device!r}; "
                "name xla or xla:N, and choose JAX's platform with JAX_PLATFORMS"
            )
        first = int(number or 0)
        try:
            found = xla.find_devices(ranks)
        except RuntimeError as error:
            raise NoDeviceError(f"there is no usable xla device: {error}") from None
        if len(found) < first + ranks:
            raise NoDeviceError(f"there is no usable xla device: this needs {first + ranks}, and JAX has {len(found)}")
        self.replicas = xla.Replicas(found[first : first + ranks])
        self.name = self.replicas.name

    def place(self, array: Array) -> xla.Placed:
        return self.replicas.place([array] * len(self.replicas))

    def upload(self, array: Array, capacities: Sequence[int]) -> PaddedBuffer:
        return PaddedBuffer(self.place(padded(array, capacities)), array.shape)

    def download(self, buffer: PaddedBuffer, dtype: str) -> Array:
        return np.array(self.replicas.fetch(buffer.placed)[tuple(map(slice, buffer.shape))], order="C")

    def download_all(self, buffers: Sequence[PaddedBuffer], dtypes: Sequence[str]) -> list[Array]:
        return [*map(self.download, buffers, dtypes)]


def padded(array: Array, capacities: Sequence[int]) -> Array:
    """Pad an array to these capacities. It is always a copy, since JAX may use an array's memory as the device's."""
    buffer = np.zeros(capacities, array.dtype)
    buffer[tuple(map(slice, array.shape))] = array
    return buffer
