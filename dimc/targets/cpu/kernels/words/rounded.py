"""The inputs of 16-bit contractions, on a CPU that multiplies them as float32."""

from __future__ import annotations

from dataclasses import dataclass

from dimc.format.dtypes import HALVES
from dimc.ir import ops
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.rounding import rounded
from dimc.targets.cpu.kernels.kernel import Memory
from dimc.targets.cpu.kernels.words.format import WordFormat
from dimc.targets.cpu.machine import Machine

_GROUP = 8


@dataclass(frozen=True)
class RoundedFormat(WordFormat):
    """Each element stays a float32, but has the value that it would have in `dtype`."""

    dtype: str

    @classmethod
    def of(cls, machine: Machine, op: ops.Contraction) -> RoundedFormat | None:
        """Return the format of an op's factors, or None unless they are rounded and then multiplied as float32."""
        has_instruction = op.operand_type == "bfloat16" and machine.multiplies_bfloat16
        return cls(_GROUP, op.operand_type) if op.operand_type in HALVES and not has_instruction else None

    @property
    def words(self) -> int:
        return self.group

    def write(self, values: Ssa, target: Memory) -> None:
        target.set_vector(rounded(values, self.dtype))
