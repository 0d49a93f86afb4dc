"""Copies a block of a factor into the words that the tiles load, with zeros up to the end of its last step.

A word holds two neighbouring features in bfloat16. A left factor becomes [row, word], and a right one [word, column].
Where the source's contiguous axis is not the target's, the copy goes by squares, which are transposed in registers:

    for each line, and each vector of it: load, pair up the features, and store
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.mlir_types import I32
from dimc.targets.cpu.dot_products import as_float, reinterpreted
from dimc.targets.cpu.kernels.amx.instructions import SIDE, STEP_WORDS
from dimc.targets.cpu.kernels.kernel import Kernel, Memory, bfloat16_bits


@dataclass(frozen=True)
class FactorBlock:
    """A block of a factor: `count` rows of a left one or columns of a right one, each with `depth` features.

    One of the strides is 1, and the memory's values fit bfloat16. Beyond `count`, the packed copy may hold anything.
    """

    kernel: Kernel
    memory: Memory
    count: Size
    stride: Size
    depth: Size
    depth_stride: Size

    def as_left(self, target: Memory, stride: int) -> None:
        """Pack the block as a left factor, with a row of words for each of its rows.

        The stride counts words, and the target is a buffer of floats.
        """
        if self.depth_stride == 1:
            self._copy(self._along_depth, self.count, self._words, target, stride)
        else:
            self._transpose(self._across, self._words, self.count, target, stride)

    def as_right(self, target: Memory, stride: int) -> None:
        """Pack the block as a right factor, with a line of words for each pair of features."""
        if self.stride == 1:
            self._copy(self._across, self._words, self.count, target, stride)
        else:
            self._transpose(self._along_depth, self.count, self._words, target, stride)

    @property
    def _words(self) -> Size:
        return (self.depth + (SIDE - 1)) // SIDE * STEP_WORDS

    def _along_depth(self, member: Ssa, word: Ssa) -> Ssa:
        """Load a vector of consecutive words of one row or column, whose features are contiguous."""
        kernel = self.kernel
        lanes = 2 * kernel.machine.lanes
        place = self.memory + member.min(kernel.index(self.count) - 1) * self.stride + word * 2
        mask = None if _divides(SIDE, self.depth) else kernel.first_lanes(kernel.index(self.depth) - word * 2, lanes)
        return reinterpreted(bfloat16_bits(replace(place, lanes=lanes).vector(mask)), I32)

    def _across(self, word: Ssa, member: Ssa) -> Ssa:
        """Load one word from each of a vector of consecutive rows or columns."""
        kernel = self.kernel
        mask = None if _divides(SIDE, self.count) else kernel.first_lanes(kernel.index(self.count) - member)

        def bits(feature: Ssa) -> Ssa:
            if _divides(SIDE, self.depth):
                return (self.memory + feature * self.depth_stride + member).vector(mask).convert("arith.bitcast", I32)
            place = self.memory + feature.min(kernel.index(self.depth) - 1) * self.depth_stride + member
            return feature.compare("lt", self.depth).select(place.vector(mask).convert("arith.bitcast", I32), 0)

        return bits(word * 2).call("arith.shrui", 16) | bits(word * 2 + 1)

    def _copy(self, load: Callable[[Ssa, Ssa], Ssa], lines: Size, width: Size, target: Memory, stride: int) -> None:
        kernel = self.kernel
        with kernel.loop(0, lines) as line, kernel.loop(0, width, kernel.machine.lanes) as at:
            (target + line * stride + at).set_vector(as_float(load(line, at)))

    def _transpose(
        self, load: Callable[[Ssa, Ssa], Ssa], lines: Size, width: Size, target: Memory, stride: int
    ) -> None:
        kernel = self.kernel
        lanes = kernel.machine.lanes
        with kernel.loop(0, lines, lanes) as line, kernel.loop(0, width, lanes) as at:
            square = [as_float(load(line + step, at)) for step in range(lanes)]
            for step, words in enumerate(kernel.transposed(square)):
                (target + (at + step) * stride + line).set_vector(words)


def _divides(divisor: int, size: Size) -> bool:
    return isinstance(size, int) and size % divisor == 0
