"""The ops of the `dim` dialect."""

from dimc.ir.ops.attention import (
    AnyAttention,
    Attention,
    CachedAttention,
    DecodeAttention,
    PackedAttention,
    PagedAttention,
)
from dimc.ir.ops.attention_sums import AnyAttentionSum, AttentionSum, PackedAttentionSum
from dimc.ir.ops.capacities import Bucket, Raise, Reserve, Resize, TrueSize
from dimc.ir.ops.collectives import Collective, MeshIndex
from dimc.ir.ops.contraction import Contraction, Dot, SegmentedDot
from dimc.ir.ops.control import Cond, Control, Get, While
from dimc.ir.ops.effects import Check, Print, Store
from dimc.ir.ops.elementwise import Binary, Cast, Compare, Elementwise, Select, Unary
from dimc.ir.ops.fused import Depthwise, FusedLinear, RaggedMatmul, RowReduction
from dimc.ir.ops.indexing import Gather, Overwrite, Scatter
from dimc.ir.ops.lengths import Bind, Length, Mask
from dimc.ir.ops.markers import Detach, Marker, ScaleGradient
from dimc.ir.ops.ordering import SearchSorted, Sort
from dimc.ir.ops.reduction import Cumulate, Reduce, SegmentReduce
from dimc.ir.ops.sampling import Sample
from dimc.ir.ops.shape import Append, Broadcast, Concat, Merge, Rename, Slice, Split
from dimc.ir.ops.sources import Constant, Iota, ReadParameter
from dimc.ir.ops.threefry import Threefry

__all__ = [
    "PACKED_FORMS",
    "AnyAttention",
    "AnyAttentionSum",
    "Append",
    "Attention",
    "AttentionSum",
    "Binary",
    "Bind",
    "Broadcast",
    "Bucket",
    "CachedAttention",
    "Cast",
    "Check",
    "Collective",
    "Compare",
    "Concat",
    "Cond",
    "Constant",
    "Contraction",
    "Control",
    "Cumulate",
    "DecodeAttention",
    "Depthwise",
    "Detach",
    "Dot",
    "Elementwise",
    "FusedLinear",
    "Gather",
    "Get",
    "Iota",
    "Length",
    "Marker",
    "Mask",
    "Merge",
    "MeshIndex",
    "Overwrite",
    "PackedAttention",
    "PackedAttentionSum",
    "PagedAttention",
    "Print",
    "RaggedMatmul",
    "Raise",
    "ReadParameter",
    "Reduce",
    "Rename",
    "Reserve",
    "Resize",
    "RowReduction",
    "Sample",
    "ScaleGradient",
    "Scatter",
    "SearchSorted",
    "SegmentReduce",
    "SegmentedDot",
    "Select",
    "Slice",
    "Sort",
    "Split",
    "Store",
    "Threefry",
    "TrueSize",
    "Unary",
    "While",
]

# What the pack pass makes of each kind of attention.
PACKED_FORMS: dict[type, type[PackedAttention]] = {
    Attention: PackedAttention,
    AttentionSum: PackedAttentionSum,
    CachedAttention: PagedAttention,
}
