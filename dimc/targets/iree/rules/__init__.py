"""How each op becomes StableHLO. All targets share these rules."""

from dimc.targets.iree.rules import (  # noqa: F401 (fills RULES)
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
