"""Clamps the lengths of each dim to its `max`, so that the bound outlives the dim. A call that goes on is within it."""

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.rewrite import Rewriter


def maxima(function: Block) -> Block:
    return _ApplyMaxima(function).run()


class _ApplyMaxima(Rewriter):
    def rewrite(self, value: Value) -> Value | None:
        if isinstance(value.op, ops.Bind) and value.op.dim.max is not None:
            return self.emit(value.op, self.binary("min", self.new(value.operands[0]), value.op.dim.max))
        return super().rewrite(value)
