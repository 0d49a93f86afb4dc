"""Workarounds for what IREE 3.14 gets wrong."""

from dimc.targets.common.emit.saturation import saturating_convert
from dimc.targets.iree.workarounds.angles import bounded_wave
from dimc.targets.iree.workarounds.common import (
    integer_difference,
    opaque_rename,
    signed_power,
    unshared_fill,
)
from dimc.targets.iree.workarounds.cpu import CpuCode
from dimc.targets.iree.workarounds.cuda import CudaCode
from dimc.targets.iree.workarounds.gathers import rereads_gather
from dimc.targets.iree.workarounds.vulkan import VulkanCode

__all__ = [
    "CpuCode",
    "CudaCode",
    "VulkanCode",
    "bounded_wave",
    "integer_difference",
    "opaque_rename",
    "rereads_gather",
    "saturating_convert",
    "signed_power",
    "unshared_fill",
]
