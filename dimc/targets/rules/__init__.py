"""How each op becomes StableHLO. All targets share these rules."""

from dimc.targets.rules import collectives, control, elementwise, indexing, ordering, reduction, segments, shape, state  # noqa: F401 (fills RULES)
from dimc.targets.rules.common import RULES

__all__ = ["RULES"]
