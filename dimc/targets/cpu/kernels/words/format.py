"""The base class of the formats that pack numbers into 32-bit words, and the vector operations that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dimc.ir.ops.contraction import LEAST_RANGE
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I32
from dimc.targets.common.views import Extent, divided
from dimc.targets.cpu.dot_products import lane_count, reinterpreted
from dimc.targets.cpu.kernels.kernel import Memory, shuffled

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
    def write(self, values: Ssa, target: Memory) -> None:
        """Convert a vector of a few whole groups, and store their words. Several at once share their shuffles."""


def as_integer(x: Ssa) -> Ssa:
    """Round to the nearest int32. Unlike a conversion, this is defined for NaN too."""
    return (x + ROUNDER).convert("arith.bitcast", I32) - int(np.float32(ROUNDER).view(np.int32))


def picked(values: Ssa, lanes: Sequence[int]) -> Ssa:
    return shuffled(values, values, lanes)


def run_reductions(combine: Callable[[Ssa, Ssa], Ssa], values: Ssa, runs: int, keeping: int = 1) -> Ssa:
    """Split the lanes into `runs` equal runs, and fold each in halves until `keeping` lanes of it are left."""
    while (length := lane_count(values) // runs) > keeping:
        half = -(-length // 2)  # With an odd length, a lane counts twice, as a maximum may.
        firsts = [run * length + at for run in range(runs) for at in range(half)]
        values = combine(picked(values, firsts), picked(values, [at + length - half for at in firsts]))
    return values


def largest_magnitudes(values: Ssa, runs: int) -> Ssa:
    """The largest magnitude in each run, or NaN if there is one. It is never so small that its inverse is infinite."""
    # Numbers without a sign are ordered as their bits are, and NaN comes last.
    largest = run_reductions(Ssa.max, values.call("math.absf").convert("arith.bitcast", I32), runs)
    return largest.max(int(np.float32(LEAST_RANGE).view(np.int32))).convert("arith.bitcast", F32)


def repeated(values: Ssa, times: int) -> Ssa:
    return picked(values, [at // times for at in range(lane_count(values) * times)])


def write_runs(target: Memory, stride: int, runs: int, words: Ssa) -> None:
    """Split a vector's bits into `runs` equal runs of words, and store them `stride` words apart."""
    words = reinterpreted(words, I32)
    length = lane_count(words) // runs
    for run in range(runs):
        (target + run * stride).set_vector(picked(words, range(run * length, (run + 1) * length)))
