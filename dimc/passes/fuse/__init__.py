"""Finds the patterns that the CPU target has kernels for. It looks at ops alone: never at a layer, a name or a size."""

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.rewrite import Rewriter
from dimc.passes.fuse.attention import FuseAttention
from dimc.passes.fuse.products import FuseProducts
from dimc.passes.fuse.rows import FuseRows
from dimc.passes.fuse.siblings import MergeSiblings


def fuse(function: Block) -> Block:
    # Attention goes first: its contractions and its softmax would each pass for a smaller pattern.
    for step in (_DropMarkers, FuseAttention, FuseRows, MergeSiblings, FuseProducts):
        function = step(function).run()
    return function


class _DropMarkers(Rewriter):
    """Gradients have been taken by now."""

    def rewrite(self, value: Value) -> Value | None:
        return self.new(value.operands[0]) if isinstance(value.op, ops.Marker) else super().rewrite(value)
