"""A linear layer's input in the words that its dot product takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dimc.format.panels import bias_of
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.contraction import QUAD_LEVELS, group_size
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import I8, I32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.cpu.dot_products import lane_count, reinterpreted
from dimc.targets.cpu.kernels.kernel import Kernel, Memory, bfloat16_bits, shuffled
from dimc.targets.cpu.kernels.linear.right_factor import multiplies_pairs, weight_bits
from dimc.targets.cpu.kernels.words.format import WordFormat, as_integer, largest_magnitude
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering

# The words after a group's levels: its scale, and what takes the weights' bias out of its sums. For 4-bit weights, that
# is the levels' negated sum as a float, which their zero points multiply.
SCALE = 0
CORRECTION = 1
_TRAILER_WORDS = 2


@dataclass(frozen=True)
class InputFormat(WordFormat):
    """Each `group` of consecutive elements becomes bfloat16s, or bytes of levels and a trailer.

    A word of 4-bit weights is used in two parts: its even fields, and then its odd ones. The levels lie in that order.
    """

    weight_bits: int

    @classmethod
    def of(cls, machine: Machine, low: Lowering, layer: Value) -> InputFormat | None:
        """None for a layer that multiplies float32."""
        assert isinstance(layer.op, ops.FusedLinear)
        bits = weight_bits(machine, low, layer)
        if machine.takes_amx(layer.op):  # It converts either factor on its own.
            bits = 16 if multiplies_pairs(machine, layer.op) else 0
        return cls(group_size(layer.op.weight_dims), bits) if bits else None

    @property
    def is_float(self) -> bool:
        return self.weight_bits == 16

    @property
    def parts(self) -> int:
        return 2 if self.weight_bits == 4 else 1

    @property
    def level_words(self) -> int:
        return self.group // (2 if self.is_float else 4)

    @property
    def words(self) -> int:
        return self.level_words + (0 if self.is_float else _TRAILER_WORDS)

    def write_group(self, kernel: Kernel, source: Memory, target: Memory) -> None:
        values = replace(source, lanes=self.group).vector()
        if self.is_float:
            target.set_vector(reinterpreted(bfloat16_bits(rounded(values, "bfloat16")), I32))
            return
        # Twice the larger of the sum of a quad's positive features, and that of its negative ones.
        doubled = _quad_sums(values.call("math.absf")) + _quad_sums(values).call("math.absf")
        largest = largest_magnitude(kernel, doubled)
        steps = (values * (largest.like(2 * QUAD_LEVELS) / largest)).call("math.roundeven")
        levels = as_integer(steps).convert("arith.trunci", I8)
        in_parts = sorted(range(self.group), key=lambda at: (at // 8, at % self.parts))
        target.set_vector(reinterpreted(_picked(levels, in_parts), I32))
        trailer = target + self.level_words
        (trailer + SCALE).set_scalar((largest * (0.5 / QUAD_LEVELS)).convert("arith.bitcast", I32))
        negated_sum = kernel.across_lanes("add", steps).call("arith.negf")
        if self.weight_bits == 4:
            (trailer + CORRECTION).set_scalar(negated_sum.convert("arith.bitcast", I32))
        else:
            (trailer + CORRECTION).set_scalar(as_integer(negated_sum) * bias_of(8))


def _picked(values: Ssa, lanes: Sequence[int]) -> Ssa:
    return shuffled(values, values, lanes)


def _quad_sums(values: Ssa) -> Ssa:
    """Of the features 0, 1, 4 and 5 of each 8, and of 2, 3, 6 and 7."""
    count = lane_count(values)
    pairs = _picked(values, range(0, count, 2)) + _picked(values, range(1, count, 2))
    first_lines = [at for at in range(count // 2) if at % 4 < 2]
    return _picked(pairs, first_lines) + _picked(pairs, [at + 2 for at in first_lines])
