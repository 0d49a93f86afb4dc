"""The rule by which each op becomes pure StableHLO. Importing this registers them."""

from dimc.targets.xla.rules import collectives, control, elementwise, indexing, reduction, segments, shape, state

__all__ = ["collectives", "control", "elementwise", "indexing", "reduction", "segments", "shape", "state"]
