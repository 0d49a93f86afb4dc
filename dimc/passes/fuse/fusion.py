"""What the steps of the fuse pass share: asking the target's kernels, and noting what they refuse."""

from collections.abc import Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.graph import Block, Location, Op, Value
from dimc.ir.kernels import KernelTable, refusal
from dimc.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Refusal:
    location: Location | None
    pattern: str
    reason: str


def operand_types(function: Block) -> set[str]:
    return {value.op.operand_type for value in function.walk() if isinstance(value.op, ops.Contraction)}


class Fusion(Rewriter):
    """One step of the fuse pass."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old)
        self.kernels = kernels
        self._refusals = refusals

    @classmethod
    def apply(cls, function: Block, kernels: KernelTable, refusals: list[Refusal]) -> Block:
        return cls(function, kernels, refusals).run() if cls.may_change(function) else function

    @staticmethod
    def may_change(function: Block) -> bool:
        """Whether the step may have anything to do. If not, skipping it saves a copy of the function."""
        return True

    def refusal(self, op: Op, operands: Sequence[Value]) -> str | None:
        return refusal(self.kernels, op, [operand.type for operand in operands])

    def note(self, value: Value, pattern: str, reason: str) -> None:
        self._refusals.append(Refusal(value.location, pattern, reason))
