"""Starts the kind of session that suits a device."""

from collections.abc import Mapping
from typing import Any

from dimc.format.dtypes import Array
from dimc.runtime.artifact import Opened
from dimc.runtime.devices.gpu import GpuDevice
from dimc.runtime.devices.hal import Device
from dimc.runtime.sessions.gpu import GpuSession
from dimc.runtime.sessions.session import CpuSession, Session


def open_session(opened: Opened, device: Device, weights: Mapping[str, Array], imports: Any = None) -> Session:
    if isinstance(device, GpuDevice):
        return GpuSession(opened, device, weights, imports)
    return CpuSession(opened, device, weights, imports)
