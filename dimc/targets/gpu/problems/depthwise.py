"""Depthwise convolution as a problem over strided operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size
from dimc.targets.common.views import View
from dimc.targets.gpu.operands import Strided, stored_view
from dimc.targets.gpu.problems.common import element_count
from dimc.targets.iree.kernels.gathered import Gathered, Indirect
from dimc.targets.iree.lowering.functions import Lowering


@dataclass(frozen=True)
class DepthwiseProblem:
    """A depthwise convolution.

    `source` is [row, tap, channel], `weight` is [tap, channel], and the others are [row, channel].
    """

    source: Strided
    weight: Strided
    out: Strided
    captured: Sequence[Strided]
    rows: Size
    taps: Size
    op: ops.Depthwise

    @classmethod
    def of(cls, low: Lowering, op: ops.Depthwise, value: Value) -> Self:
        source, weight, *captured = value.operands
        channels = [op.channels]
        gathered = Gathered.of(low, source)
        if gathered and not gathered.fill and op.channels not in gathered.indexed:
            rows = [dim for dim in gathered.dims_in_order(low) if dim not in (*op.dims, op.channels)]
            indirect = Indirect.of(low, gathered, channels, stored_view)
            windows = Strided.of_indirect(low, indirect, rows, op.dims, channels)
        else:
            rows = [dim for dim in low[source].dims if dim not in (*op.dims, op.channels)]
            windows = Strided.of(low, source, rows, op.dims, channels)
        return cls(
            source=windows,
            weight=Strided.of_view(View.whole(low.code.arrange(low[weight], [*op.dims, *channels])), op.dims, channels),
            out=Strided.output(low.code, [*rows, *channels], value.dtype, rows, channels),
            captured=[Strided.of(low, each, rows, channels) for each in captured],
            rows=element_count(low, rows),
            taps=element_count(low, op.dims),
            op=op,
        )
