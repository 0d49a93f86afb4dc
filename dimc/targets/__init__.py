"""Lowering to StableHLO, the CPU, CUDA, Vulkan and XLA targets, and driving IREE's compiler."""

from dimc.errors import DimcError, suggest
from dimc.targets.cpu import cpu_target
from dimc.targets.cuda import cuda_target
from dimc.targets.target import Target
from dimc.targets.vulkan import vulkan_target
from dimc.targets.xla import xla_target

_TARGETS = {"cpu": cpu_target, "cuda": cuda_target, "vulkan": vulkan_target, "xla": xla_target}


def find_target(name: str, arch: str | None) -> Target:
    if name not in _TARGETS:
        raise DimcError(
            f"there is no target {name!r}{suggest(str(name), _TARGETS)}; the targets are cpu, cuda, vulkan and xla"
        )
    return _TARGETS[name](arch)
