"""What IREE 3.14 gets wrong, and the forms that it gets right. tests/targets/workarounds shows the faults."""

from dimc.targets.workarounds.angles import bounded_wave
from dimc.targets.workarounds.common import (
    integer_difference,
    opaque_rename,
    saturating_convert,
    signed_power,
    unshared_fill,
)
from dimc.targets.workarounds.cpu import CpuCode
from dimc.targets.workarounds.cuda import CudaCode
from dimc.targets.workarounds.gathers import rereads_gather
from dimc.targets.workarounds.vulkan import VulkanCode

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
