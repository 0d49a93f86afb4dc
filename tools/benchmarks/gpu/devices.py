"""Brings up the device that a target's artifacts run on."""

import os

from dimc.format.manifest import TargetInfo
from dimc.runtime.devices.discovery import open_device
from dimc.support.extras import require_extra


def open_by_target(target: str) -> str:
    """Returns its name."""
    if target == "cuda":
        from dimc.runtime.cuda.driver import open_context

        return open_context(TargetInfo(target, "sm_0", []), None, 0).name
    if target == "xla":
        require_extra("xla", "jax")
        # JAX would take most of the GPU's memory at once, and leave too little to PyTorch.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        from dimc.runtime.xla.buffers import XlaDevice

        return XlaDevice(None, 1).name
    return open_device(TargetInfo(target, "", []), None, None).name


def is_simulated(name: str) -> bool:
    return "simulated" in name.lower()
