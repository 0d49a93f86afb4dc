"""The one traversal that all passes share."""

from collections.abc import Sequence

from dimc.ir.builder import Builder
from dimc.ir.dims import Dim
from dimc.ir.graph import Block, Value


class Rewriter(Builder):
    """Builds a new function from an old one, which it leaves as it is. A pass overrides `rewrite`.

    Operands line up by dim, so a replacement may order its dims in any way; only the function's results are put back
    in their order.
    """

    def __init__(self, old: Block) -> None:
        super().__init__()
        self.old = old
        self.replacements: dict[Value, Value] = {}

    def run(self) -> Block:
        for argument in self.old.arguments:
            self.location = argument.location
            self.replacements[argument] = self.argument(argument.type)
        for value in self.old.values:
            self.location = value.location
            if replacement := self.rewrite(value):
                self.replacements[value] = replacement
        return self.finish([self.broadcast(self.new(value), self.new_dims(value.dims)) for value in self.old.results])

    def rewrite(self, value: Value) -> Value | None:
        """Emit what replaces `value`. None means that its users will not ask `replacements` for it."""
        return self.emit(value.op, *map(self.new, value.operands))

    def new(self, value: Value) -> Value:
        """What stands for an old value in the new function."""
        return self.replacements[value]

    def new_dims(self, dims: Sequence[Dim]) -> Sequence[Dim]:
        return dims
