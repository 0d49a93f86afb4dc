"""Tells the layers and attention in a search's step which rows are still open, so that they skip the others."""

from dataclasses import replace

from dimc.ir import ops
from dimc.ir.graph import Block, Op, Value
from dimc.ir.kernels import KernelTable
from dimc.passes.fuse.fusion import Fusion, Refusal


class SkipFinishedRows(Fusion):
    """Passes a loop's flags of open rows to each fused op in its step whose kernel takes them."""

    def __init__(self, old: Block, kernels: KernelTable, refusals: list[Refusal]) -> None:
        super().__init__(old, kernels, refusals)
        self._flags: dict[Block, Value] = {}
        for loop in (each.op for each in old.walk() if isinstance(each.op, ops.While) and each.op.open_rows):
            for get in old.users[loop.body.arguments[0]]:
                if isinstance(get.op, ops.Get) and get.op.index == loop.open_rows and get.dims:
                    self._flags[loop.body] = get

    @staticmethod
    def may_change(function: Block) -> bool:
        return any(isinstance(each.op, ops.While) for each in function.walk())

    def rewrite(self, value: Value) -> Value | None:
        flags = self._flags.get(self.old.home[value])
        if not flags or not (found := _skipping(value, flags)):
            return super().rewrite(value)
        skipping, place = found
        operands = [*map(self.new, value.operands)]
        operands.insert(place, self.emit(flags.op, self.new(flags.operands[0])))
        return super().rewrite(value) if self.refusal(skipping, operands) else self.emit(skipping, *operands)


def _skipping(value: Value, flags: Value) -> tuple[Op, int] | None:
    """The op that takes the flags, and their place among its operands."""
    match op := value.op:
        case ops.FusedLinear(experts=()) if set(flags.dims) <= set(value.operands[0].type.without(op.dims)):
            return replace(op, has_open_rows=True), len(value.operands)
        case ops.DecodeAttention() if set(flags.dims) <= set(value.operands[0].dims):
            return replace(op, operand_names=(*op.operand_names, "is_open")), len(op.operand_names)
    return None
