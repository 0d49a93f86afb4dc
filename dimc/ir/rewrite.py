"""The one traversal that all passes share."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.builder import Builder, Scope
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Block, Value
from dimc.ir.types import TensorType


class Rewriter(Builder):
    """Builds a new function from an old one, which it leaves as it is. A pass overrides `rewrite`.

    Operands line up by dim, so a replacement may order its dims in any way; only what a block returns or a
    loop begins with is put back in its order.
    """

    def __init__(self, old: Block) -> None:
        super().__init__()
        self.old = old
        self.replacements: dict[Value, Value] = {}

    def run(self) -> Block:
        return self._block(self.old, None)

    def _block(self, block: Block, control: Value | None) -> Block:
        for argument in block.arguments:
            self.location = argument.location
            self.replacements[argument] = self.argument(self.argument_type(argument))
        for value in block.values:
            self.location = value.location
            if replacement := self._control(value) if value.op.regions else self.rewrite(value):
                self.replacements[value] = replacement
        return self.finish(self.handed_on(block.results, control))

    def _control(self, value: Value) -> Value:
        """Rewrite a loop or a branch. A pass sees the ops in its regions like any others."""
        is_loop = isinstance(value.op, ops.While)
        regions = []
        operands = self.handed_on(value.operands, value if is_loop else None)
        for region in value.op.regions:
            with self.inside(Scope(is_loop)):
                regions.append(self._block(region, value))
        self.location = value.location
        return self.emit(value.op.with_regions(regions), *operands)

    def argument_type(self, argument: Value) -> TensorType:
        return argument.type

    def handed_on(self, values: Sequence[Value], control: Value | None) -> list[Value]:
        """Return the new values for the tuple of the loop or branch `control`, or for other results if that is None."""
        return [self.broadcast(self.new(value), self.new_dims(value.dims)) for value in values]

    def rewrite(self, value: Value) -> Value | None:
        """Emit what replaces `value`. None means that its users will not ask `replacements` for it."""
        return self.emit(value.op, *map(self.new, value.operands))

    def new(self, value: Value) -> Value:
        """Return the value that stands for an old one in the new function."""
        return self.replacements[value]

    def new_dims(self, dims: Sequence[DimExpr]) -> Sequence[DimExpr]:
        return dims
