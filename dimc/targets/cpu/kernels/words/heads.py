"""Attention's queries, keys and values in words of two int16s."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.mlir_types import I16
from dimc.targets.cpu.dot_products import lane_count
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.cpu.kernels.words.format import WordFormat, as_integer, largest_magnitudes, repeated, write_runs

MOST_LEVELS = 4095


@dataclass(frozen=True)
class HeadFormat(WordFormat):
    """The format of attention's factors in int16.

    One token's features in one head become their levels, and then a word with their scale.
    """

    @classmethod
    def of(cls, op: ops.PackedAttention, factor: Value) -> HeadFormat | None:
        """Return the format of a factor, or None for attention that multiplies floats."""
        features = op.key_dim if op.key_dim in factor.dims else op.value_dim
        return cls(features.size) if op.operand_type == "int16" else None

    @property
    def words(self) -> int:
        return self.group // 2 + 1

    def write(self, values: Ssa, target: Memory) -> None:
        most = min(MOST_LEVELS, math.isqrt((2**31 - 1) // self.group))  # So a score fits in an int32.
        groups = lane_count(values) // self.group
        largest = largest_magnitudes(values, groups)
        levels = as_integer(values * repeated(largest.like(most) / largest, self.group))
        write_runs(target, self.words, groups, levels.convert("arith.trunci", I16))
        write_runs(target + self.group // 2, self.words, groups, largest * (1 / most))
