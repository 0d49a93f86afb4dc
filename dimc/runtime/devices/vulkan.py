"""Vulkan devices. IREE pools their memory itself, but does not check how much of it a shader may address."""

import ctypes
import struct
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

from dimc.errors import DimcError
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.tuning import taming_spinners

_LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_GUARANTEED_RANGE = 2**27
# Vulkan's structures, each with its type and a pointer to the next. The first asks for Vulkan 1.2.
_APPLICATION_INFO = struct.pack("i40xI", 0, 1 << 22 | 2 << 12)
_INSTANCE_CREATE_INFO = struct.Struct("i20xP32x")
_FLOAT_CONTROLS = 1000197000
_PROPERTIES_2 = 1000059001
_PROPERTIES_BYTES = 840
# These locate shaderSignedZeroInfNanPreserveFloat32; deviceName and limits.maxStorageBufferRange.
_KEEPS_NAN = struct.Struct("28xI")
_NAME_AND_RANGE = struct.Struct("36x256s48xI")


class _Properties(NamedTuple):
    name: str
    storage_range: int = _GUARANTEED_RANGE
    keeps_nan: bool = True


def needs() -> str:
    return (
        "dimc needs a driver for Vulkan 1.3 or later, with scalarBlockLayout and shaderSignedZeroInfNanPreserveFloat32"
    )


class VulkanDevice(GpuDevice):
    def __init__(self, driver: Any, info: Mapping[str, Any]) -> None:
        self._properties = _properties_of(info["name"])
        if not self._properties.keeps_nan:
            raise DimcError(f"{info['name']} would lose NaN and infinities")
        with taming_spinners() if "llvmpipe" in info["name"] else nullcontext():
            handle = driver.create_device(info)
        super().__init__(handle, info["name"])

    def needs(self) -> str:
        return needs()

    def require_bindable(self, what: str, size: int) -> None:
        if size > (limit := self._properties.storage_range):
            raise DimcError(
                f"{what} has {size} bytes, but a shader on {self.name} can address only {limit} "
                "(maxStorageBufferRange); split it, or use another target"
            )


def _properties_of(iree_name: str) -> _Properties:
    """Return the properties of a device, by IREE's name for it, which begins with Vulkan's."""
    return next((each for each in _all_properties() if iree_name.startswith(each.name)), _Properties(iree_name))


def _all_properties() -> list[_Properties]:
    """Ask the Vulkan loader for the properties of each device."""
    try:
        loader = ctypes.CDLL(_LIBRARY)
    except OSError:
        return []
    instance = ctypes.c_void_p()
    application = ctypes.create_string_buffer(_APPLICATION_INFO)
    if loader.vkCreateInstance(
        _INSTANCE_CREATE_INFO.pack(1, ctypes.addressof(application)), None, ctypes.byref(instance)
    ):
        return []
    try:
        count = ctypes.c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        devices = (ctypes.c_void_p * count.value)()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
        return [_read_properties(loader, device) for device in devices[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _read_properties(loader: ctypes.CDLL, device: int | None) -> _Properties:
    controls = ctypes.create_string_buffer(struct.pack("iP", _FLOAT_CONTROLS, 0), _PROPERTIES_BYTES)
    general = ctypes.create_string_buffer(
        struct.pack("iP", _PROPERTIES_2, ctypes.addressof(controls)), _PROPERTIES_BYTES
    )
    loader.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), general)
    name, storage_range = _NAME_AND_RANGE.unpack_from(general)
    return _Properties(
        name.partition(b"\0")[0].decode(errors="replace"), storage_range, *map(bool, _KEEPS_NAN.unpack_from(controls))
    )
