"""Finds the patterns that the CPU target has kernels for. It looks at ops alone: never at a layer, a name or a size."""

from dimc.ir.graph import Block
from dimc.passes.fuse.attention import FuseAttention
from dimc.passes.fuse.rows import FuseRows
from dimc.passes.fuse.siblings import MergeSiblings


def fuse(function: Block) -> Block:
    # Attention goes first: its contractions and its softmax would each pass for a smaller pattern.
    for step in (FuseAttention, FuseRows, MergeSiblings):
        function = step(function).run()
    return function
