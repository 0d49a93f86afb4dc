"""The one traversal that all passes share."""

from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.builder import Builder, Scope
from dimc.ir.dims import Dim
from dimc.ir.graph import Block, Value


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
        return self._block(self.old)

    def _block(self, block: Block) -> Block:
        for argument in block.arguments:
            self.location = argument.location
            self.replacements[argument] = self.argument(argument.type)
        for value in block.values:
            self.location = value.location
            if replacement := self._control(value) if value.op.regions else self.rewrite(value):
                self.replacements[value] = replacement
        return self.finish([*map(self._in_order, block.results)])

    def _control(self, value: Value) -> Value:
        """A pass sees the ops inside a loop or a branch like any others."""
        operands, regions = [*map(self._in_order, value.operands)], []
        for region in value.op.regions:
            with self.inside(Scope(is_loop=isinstance(value.op, ops.While))):
                regions.append(self._block(region))
        self.location = value.location
        return self.emit(value.op.with_regions(regions), *operands)

    def _in_order(self, value: Value) -> Value:
        return self.broadcast(self.new(value), self.new_dims(value.dims))

    def rewrite(self, value: Value) -> Value | None:
        """Emit what replaces `value`. None means that its users will not ask `replacements` for it."""
        return self.emit(value.op, *map(self.new, value.operands))

    def new(self, value: Value) -> Value:
        """What stands for an old value in the new function."""
        return self.replacements[value]

    def new_dims(self, dims: Sequence[Dim]) -> Sequence[Dim]:
        return dims
