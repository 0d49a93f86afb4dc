"""Packs a linear layer's input into the words that its dot product takes: pairs of bfloat16s, or quantized bytes.

`k_blocks.py` shows the layout of a quantized group, and `ir/ops/contraction.py` explains the limits on its levels.
"""

from __future__ import annotations

from dataclasses import dataclass

from dimc.format.panels import bias_of
from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.ir.ops.contraction import LANE_WEIGHT, LEAST_RANGE, PAIR_LEVELS, group_size
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import F32, I8, I16, I32
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.cpu.dot_products import lane_count, reinterpreted
from dimc.targets.cpu.kernels.kernel import Memory, bfloat16_bits, shuffled
from dimc.targets.cpu.kernels.linear.right_factor import multiplies_pairs, weight_bits
from dimc.targets.cpu.kernels.words.format import (
    WordFormat,
    as_integer,
    picked,
    repeated,
    run_reductions,
    write_runs,
)
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering

# A group's trailer is the two words after its levels: its scale, and a correction for the bias of the stored weights.
SCALE = 0
CORRECTION = 1
_TRAILER_WORDS = 2


@dataclass(frozen=True)
class InputFormat(WordFormat):
    """The format of a layer's input in words.

    Each `group` of consecutive elements becomes bfloat16s, or bytes of levels and a trailer.

    A word of 4-bit weights is used in two parts: its even fields, and then its odd ones. The levels lie in that order.
    """

    weight_bits: int
    sums_in_halves: bool  # Whether the dot product sums in 16 bits.

    @classmethod
    def of(cls, machine: Machine, low: Lowering, layer: Value) -> InputFormat | None:
        """Return the format of a layer's input, or None if it multiplies float32."""
        assert isinstance(layer.op, ops.FusedLinear)
        bits = weight_bits(machine, low, layer)
        if machine.takes_amx(layer.op):  # On AMX, the input's format does not depend on the weight's.
            bits = 16 if multiplies_pairs(machine, layer.op) else 0
        dot = machine.dot_product(bits)
        return cls(group_size(layer.op.weight_dims), bits, bool(dot and dot.widen)) if bits else None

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
        largest = _largest(values, groups)
        levels = as_integer(values * repeated(largest.like(PAIR_LEVELS) / largest, self.group))
        in_parts = sorted(range(lane_count(values)), key=lambda at: (at // 8, at % self.parts))
        write_runs(target, self.words, groups, picked(levels.convert("arith.trunci", I8), in_parts))
        scale = largest * (1 / PAIR_LEVELS)
        trailer = [reinterpreted(each, I32) for each in (scale, self._correction(levels, groups))]
        in_pairs = [at // 2 + at % 2 * groups for at in range(2 * groups)]
        write_runs(
            target + self.level_words, self.words, groups, shuffled(trailer[SCALE], trailer[CORRECTION], in_pairs)
        )

    def _correction(self, levels: Ssa, groups: int) -> Ssa:
        """Return each group's term that cancels the weights' bias: the levels' sum times the negated bias.

        Sums in two 16-bit lanes get a term each. For 4-bit weights it is the negated sum alone, as a float, which the
        kernel multiplies by the zero point plus the bias.
        """
        if self.weight_bits == 4:
            return (run_reductions(Ssa.__add__, levels, groups) * -1).convert("arith.sitofp", F32)
        if self.sums_in_halves:
            sums = picked(_lane_sums(levels, groups), range(0, 4 * groups, 2))
            return (sums * -bias_of(8)).convert("arith.trunci", I16)
        return run_reductions(Ssa.__add__, levels, groups) * -bias_of(8)


def _largest(values: Ssa, groups: int) -> Ssa:
    """Return the magnitude that each group maps to the level `PAIR_LEVELS`, or NaN if the group holds a NaN.

    It is the least that keeps every level and every pair's sum within `PAIR_LEVELS`, and the norm of each 16-bit lane
    within `LANE_NORM`. The three limits are compared as squares.
    """

    def larger(first: Ssa, second: Ssa) -> Ssa:
        # Squares are ordered as their bits are, and NaN comes last.
        return reinterpreted(reinterpreted(first, I32).call("arith.maxui", reinterpreted(second, I32)), F32)

    squares = values * values
    pairs = _pair_sums(values)
    bounds = run_reductions(larger, larger(squares, pairs * pairs), groups, keeping=4)
    bound = run_reductions(larger, larger(bounds, _lane_sums(squares, groups) * LANE_WEIGHT), groups)
    return larger(bound, bound.like(LEAST_RANGE)).call("math.sqrt")


def _pair_sums(values: Ssa) -> Ssa:
    """Return each pair's sum, in both of its places."""
    return values + picked(values, [at ^ 1 for at in range(lane_count(values))])


def _lane_sums(values: Ssa, groups: int) -> Ssa:
    """Sum each group's features by the 16-bit lane that they go to, and return [first, first, second, second].

    Of every four features, the first two go to the first lane and the others to the second.
    """
    return _pair_sums(run_reductions(Ssa.__add__, values, groups, keeping=4))
