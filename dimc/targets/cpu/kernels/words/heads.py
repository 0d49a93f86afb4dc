"""Attention's queries, keys and values in words of two int16s."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.mlir_types import I16, I32
from dimc.targets.cpu.dot_products import reinterpreted
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.words.format import WordFormat, as_integer, largest_magnitude

MOST_LEVELS = 4095


@dataclass(frozen=True)
class HeadFormat(WordFormat):
    """One token's features in one head become their levels, and then a word with their scale."""

    @classmethod
    def of(cls, op: ops.PackedAttention, factor: Value) -> HeadFormat | None:
        """None for attention that multiplies floats."""
        features = op.key_dim if op.key_dim in factor.dims else op.value_dim
        return cls(features.size) if op.operand_type == "int16" else None

    @property
    def words(self) -> int:
        return self.group // 2 + 1

    def write_group(self, kernel: Kernel, source: Memory, target: Memory) -> None:
        most = min(MOST_LEVELS, math.isqrt((2**31 - 1) // self.group))  # So a score fits in an int32.
        values = replace(source, lanes=self.group).vector()
        largest = largest_magnitude(kernel, values)
        levels = as_integer(values * (largest.like(most) / largest)).convert("arith.trunci", I16)
        target.set_vector(reinterpreted(levels, I32))
        (target + self.group // 2).set_scalar((largest * (1 / most)).convert("arith.bitcast", I32))
