"""How each op becomes IREE's input. The CPU, CUDA and Vulkan share these rules."""

from dimc.targets.iree.rules import (  # noqa: F401 (fills RULES)
    capacities,
    collectives,
    control,
    elementwise,
    indexing,
    ordering,
    reduction,
    segments,
    shape,
    state,
)
from dimc.targets.iree.rules.common import RULES

__all__ = ["RULES"]
