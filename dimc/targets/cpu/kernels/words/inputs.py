"""A linear layer's input in the words that its dot product takes."""

from __future__ import annotations

from dataclasses import dataclass

from dimc.format.panels import bias_of
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.contraction import QUAD_LEVELS, group_size
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I8, I32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.cpu.dot_products import lane_count, reinterpreted
from dimc.targets.cpu.kernels.kernel import Memory, bfloat16_bits, shuffled
from dimc.targets.cpu.kernels.linear.right_factor import multiplies_pairs, weight_bits
from dimc.targets.cpu.kernels.words.format import (
    WordFormat,
    as_integer,
    largest_magnitudes,
    picked,
    repeated,
    run_reductions,
    write_runs,
)
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering

# The words after a group's levels: its scale, and what takes the weights' bias out of its sums. For 4-bit weights, that
# is the levels' negated sum as a float, which their zero points multiply.
SCALE = 0
CORRECTION = 1
_TRAILER_WORDS = 2


@dataclass(frozen=True)
class InputFormat(WordFormat):
    """The format of a layer's quantized input.

    Each `group` of consecutive elements becomes bfloat16s, or bytes of levels and a trailer.

    A word of 4-bit weights is used in two parts: its even fields, and then its odd ones. The levels lie in that order.
    """

    weight_bits: int

    @classmethod
    def of(cls, machine: Machine, low: Lowering, layer: Value) -> InputFormat | None:
        """Return the format of a layer's input, or None if it multiplies float32."""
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

    def write(self, values: Ssa, target: Memory) -> None:
        """Quantize a few groups, and store their levels and trailers."""
        if self.is_float:
            target.set_vector(reinterpreted(bfloat16_bits(rounded(values, "bfloat16")), I32))
            return
        groups = lane_count(values) // self.group
        # Twice the larger of the sum of a quad's positive features, and that of its negative ones.
        doubled = _quad_sums(values.call("math.absf")) + _quad_sums(values).call("math.absf")
        largest = largest_magnitudes(doubled, groups)
        levels = as_integer(values * repeated(largest.like(2 * QUAD_LEVELS) / largest, self.group))
        in_parts = sorted(range(lane_count(values)), key=lambda at: (at // 8, at % self.parts))
        write_runs(target, self.words, groups, picked(levels.convert("arith.trunci", I8), in_parts))
        sums = run_reductions(Ssa.__add__, levels, groups)
        correction = (sums * -1).convert("arith.sitofp", F32) if self.weight_bits == 4 else sums * -bias_of(8)
        trailer = [reinterpreted(each, I32) for each in (largest * (0.5 / QUAD_LEVELS), correction)]
        in_pairs = [at // 2 + at % 2 * groups for at in range(2 * groups)]
        write_runs(
            target + self.level_words, self.words, groups, shuffled(trailer[SCALE], trailer[CORRECTION], in_pairs)
        )


def _quad_sums(values: Ssa) -> Ssa:
    """Return the sums of the features 0, 1, 4 and 5 of each 8, and of 2, 3, 6 and 7."""
    count = lane_count(values)
    pairs = picked(values, range(0, count, 2)) + picked(values, range(1, count, 2))
    first_lines = [at for at in range(count // 2) if at % 4 < 2]
    return picked(pairs, first_lines) + picked(pairs, [at + 2 for at in first_lines])
