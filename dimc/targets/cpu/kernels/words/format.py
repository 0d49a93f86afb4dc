"""What all formats of words have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dimc.ir.ops.contraction import LEAST_RANGE
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32
from dimc.targets.common.views import Extent, divided
from dimc.targets.cpu.kernels.kernel import Kernel, Memory

ROUNDER = 1.5 * 2**23  # Adding it leaves a small integer in the lowest bits.


@dataclass(frozen=True)
class WordFormat(ABC):
    """Turns each `group` of consecutive elements into a run of words."""

    group: int

    @property
    @abstractmethod
    def words(self) -> int:
        """The length of a group's run."""

    def in_words(self, elements: Extent) -> Extent:
        return divided(elements, self.group) * self.words

    @abstractmethod
    def write_group(self, kernel: Kernel, source: Memory, target: Memory) -> None: ...


def as_integer(x: Ssa) -> Ssa:
    """Round to the nearest int32. Unlike a conversion, this is defined for NaN too."""
    return (x + ROUNDER).convert("arith.bitcast", I32) - int(np.float32(ROUNDER).view(np.int32))


def largest_magnitude(kernel: Kernel, values: Ssa) -> Ssa:
    """The largest magnitude of the lanes, or NaN if one is. It is never so small that its inverse is infinite."""
    # Numbers without a sign are ordered as their bits are, and NaN comes last.
    least = kernel.constant(LEAST_RANGE, F32).convert("arith.bitcast", I32)
    magnitudes = values.call("math.absf").convert("arith.bitcast", I32)
    return kernel.across_lanes("maxsi", magnitudes).max(least).convert("arith.bitcast", F32)
