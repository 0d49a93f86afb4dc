"""The functions that a sharded artifact imports. Their names and arguments are a stored format.

IREE's own collectives run on neither the CPU nor Vulkan, and take no dynamic shapes.
"""

from typing import Any

import iree.runtime as rt

from dimc.format.dtypes import Array
from dimc.format.manifest import MESH_MODULE
from dimc.runtime.devices.callbacks import Callbacks
from dimc.runtime.devices.hal import Device, dtype_of, never_empty
from dimc.support.collectives import KINDS, Rank, mesh_axes


class Imports(Callbacks):
    """The collectives that an artifact imports.

    A collective gets its kind as a position in `KINDS`, and its mesh axes as the bits of a number.
    """

    def __init__(self, rank: Rank, device: Device) -> None:
        super().__init__()
        self._rank = rank
        self._device = device

    def module(self) -> Any:
        return self.create_module(
            MESH_MODULE, {"0i_i": self.coordinate, "0rii_r": self.all_reduce, "0rrii_r": self.exchange}
        )

    def coordinate(self, axis: int) -> int:
        return self._rank.coordinates[axis]

    def all_reduce(self, tensor: Any, kind: int, axes: int) -> Any:
        (array,) = self._take(tensor)
        return self._give(self._rank.all_reduce(KINDS[kind], mesh_axes(axes), array))

    def exchange(self, tensor: Any, boxes: Any, kind: int, axes: int) -> Any:
        """Exchange parts of a tensor with other ranks.

        `boxes` are the starts and sizes of the tensor, and then those of the result.
        """
        array, corners = self._take(tensor, boxes)
        held, wanted = corners.reshape(2, 2, -1).astype(int)
        return self._give(self._rank.exchange(KINDS[kind], mesh_axes(axes), array, held, wanted))

    def _take(self, *references: Any) -> list[Array]:
        views = [reference.deref(rt.HalBufferView) for reference in references]
        return self._device.download_all(views, [dtype_of(view) for view in views])

    def _give(self, array: Array) -> Any:
        return self._device.upload(never_empty(array), array.dtype.name).ref
