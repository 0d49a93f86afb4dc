"""Vulkan devices. IREE pools their memory itself, but does not check how much of it a shader may address."""

import ctypes
import functools
import struct
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from dimc.errors import DimcError
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.tuning import taming_spinners

_LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_GUARANTEED_RANGE = 2**27
_INSTANCE_CREATE_INFO = struct.pack("i60x", 1)  # Its structure type, and no layers or extensions.
# Of VkPhysicalDeviceProperties: deviceName and limits.maxStorageBufferRange.
_PROPERTIES = struct.Struct("20x256s48xI")
_PROPERTIES_BYTES = 824


def needs() -> str:
    return "dimc needs a driver for Vulkan 1.3 or later, with scalarBlockLayout"


class VulkanDevice(GpuDevice):
    def __init__(self, driver: Any, info: Mapping[str, Any]) -> None:
        with taming_spinners() if "llvmpipe" in info["name"] else nullcontext():
            handle = driver.create_device(info)
        super().__init__(handle, info["name"])

    def needs(self) -> str:
        return needs()

    def require_bindable(self, what: str, size: int) -> None:
        if size > _GUARANTEED_RANGE and size > (limit := _storage_range(self.name)):
            raise DimcError(
                f"{what} has {size} bytes, but a shader on {self.name} can address only {limit} "
                "(maxStorageBufferRange); split it, or use another target"
            )


@functools.cache
def _storage_range(iree_name: str) -> int:
    """IREE's name for a device begins with Vulkan's."""
    ranges = [limit for name, limit in _storage_ranges() if iree_name.startswith(name)]
    return min(ranges, default=_GUARANTEED_RANGE)


def _storage_ranges() -> list[tuple[str, int]]:
    try:
        loader = ctypes.CDLL(_LIBRARY)
    except OSError:
        return []
    instance = ctypes.c_void_p()
    if loader.vkCreateInstance(_INSTANCE_CREATE_INFO, None, ctypes.byref(instance)):
        return []
    try:
        count = ctypes.c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        devices = (ctypes.c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
        return [_name_and_range(loader, device) for device in devices[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _name_and_range(loader: ctypes.CDLL, device: int | None) -> tuple[str, int]:
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    loader.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
    name, limit = _PROPERTIES.unpack_from(properties)
    return name.partition(b"\0")[0].decode(errors="replace"), limit
