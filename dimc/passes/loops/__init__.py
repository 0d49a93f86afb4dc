"""Passes for counted loops, whose number of steps is known before the first one, as in a scan along a dim."""

from dimc.passes.loops.counted import count_loops
from dimc.passes.loops.projections import hoist_projections

__all__ = ["count_loops", "hoist_projections"]
