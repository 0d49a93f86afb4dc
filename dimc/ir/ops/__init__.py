"""The ops of the `dim` dialect."""

from dimc.ir.ops.attention import AnyAttention, Attention, PackedAttention, PrefixAttention
from dimc.ir.ops.collectives import Collective, MeshIndex
from dimc.ir.ops.contraction import Contraction, Dot
from dimc.ir.ops.control import Cond, Control, Get, While
from dimc.ir.ops.effects import Check, Print, Store
from dimc.ir.ops.elementwise import Binary, Cast, Compare, Elementwise, Select, Unary
from dimc.ir.ops.fused import Depthwise, Linear, Normalize, Product
from dimc.ir.ops.indexing import Gather, Scatter
from dimc.ir.ops.lengths import Bind, Length, Mask
from dimc.ir.ops.markers import Detach, Marker, Regrade
from dimc.ir.ops.ordering import Search, Sort
from dimc.ir.ops.reduction import Cumulate, Reduce, SegmentReduce
from dimc.ir.ops.shape import Append, Broadcast, Concat, Merge, Rename, Slice, Split
from dimc.ir.ops.sources import Constant, Iota, Parameter
from dimc.ir.ops.threefry import Threefry

__all__ = [
    "AnyAttention",
    "Append",
    "Attention",
    "Binary",
    "Bind",
    "Broadcast",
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
    "Depthwise",
    "Detach",
    "Dot",
    "Elementwise",
    "Gather",
    "Get",
    "Iota",
    "Length",
    "Linear",
    "Marker",
    "Mask",
    "Merge",
    "MeshIndex",
    "Normalize",
    "PackedAttention",
    "Parameter",
    "PrefixAttention",
    "Print",
    "Product",
    "Reduce",
    "Regrade",
    "Rename",
    "Scatter",
    "Search",
    "SegmentReduce",
    "Select",
    "Slice",
    "Sort",
    "Split",
    "Store",
    "Threefry",
    "Unary",
    "While",
]
