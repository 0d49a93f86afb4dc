"""Forms the fused ops that a target has kernels for. It looks at ops alone: never at a layer or a name."""

from dimc.ir import ops
from dimc.ir.graph import Block, Value
from dimc.ir.kernels import KernelTable
from dimc.passes.fuse.attention import FuseAttention
from dimc.passes.fuse.attention_sums import FuseAttentionSums
from dimc.passes.fuse.beams import ShareBeams
from dimc.passes.fuse.caches import NarrowCaches
from dimc.passes.fuse.fusion import Fusion, Refusal
from dimc.passes.fuse.narrow_attention import narrow_attention
from dimc.passes.fuse.narrowing import NarrowResults
from dimc.passes.fuse.open_rows import SkipFinishedRows
from dimc.passes.fuse.products import FuseProducts
from dimc.passes.fuse.quantized import ExpandQuantization
from dimc.passes.fuse.rows import FuseRows
from dimc.passes.fuse.siblings import MergeSiblings


class _DropMarkers(Fusion):
    """Removes the ops that only mark a value for differentiation. Gradients have been taken by now."""

    @staticmethod
    def may_change(function: Block) -> bool:
        return any(isinstance(value.op, ops.Marker) for value in function.walk())

    def rewrite(self, value: Value) -> Value | None:
        return self.new(value.operands[0]) if isinstance(value.op, ops.Marker) else super().rewrite(value)


# Attention goes early: its contractions and its softmax would each pass for a smaller pattern.
_STEPS = (
    _DropMarkers,
    ExpandQuantization,
    FuseAttentionSums,
    FuseAttention,
    FuseRows,
    MergeSiblings,
    FuseProducts,
    NarrowResults,
    ShareBeams,
    NarrowCaches,
    SkipFinishedRows,
)


def fuse(
    function: Block, kernels: KernelTable, quantization: str | None = None, refusals: list[Refusal] | None = None
) -> Block:
    """Run the steps of the pass. Each pattern that is found but left unfused is appended to `refusals`."""
    for step in _STEPS:
        function = step.apply(function, kernels, [] if refusals is None else refusals)
        if step is FuseAttention:
            function = narrow_attention(function, kernels, quantization)
    return function
