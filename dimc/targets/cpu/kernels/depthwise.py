"""The kernels of depthwise convolution and of pooling.

The source is [row, tap, channel], the weight [tap, channel], and the result [row, channel]. Channels lie across the
lanes, and each tap is read where it lies, so no window is made:

    for each few vectors of channels, and each row of the workgroup's block:
        for each tap: combine the source's vectors at that tap
        apply the epilogue, and store
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Ssa
from dimc.targets.common.emit.host import product
from dimc.targets.common.emit.rounding import as_factor
from dimc.targets.common.emit.summation import COMBINERS, LONGEST_CHAIN, most_terms
from dimc.targets.common.emit.tensors import SsaTensor
from dimc.targets.common.regions import apply_region
from dimc.targets.common.views import View
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.gather import GatheredViews
from dimc.targets.cpu.kernels.kernel import Kernel, floats
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.kernels.gathered import Gathered
from dimc.targets.iree.lowering.functions import Lowering
from dimc.targets.iree.lowering.work import Amount
from dimc.targets.iree.rules import RULES
from dimc.targets.iree.rules.common import NAMES

FEWEST_CHANNELS = 8
_BLOCK_PRODUCTS = 2**17


def lower(machine: Machine, low: Lowering, op: ops.Depthwise, value: Value) -> SsaTensor:
    host = low.code
    (source, weight, *others) = value.operands
    rows = _rows(low, source, value.type.without([op.channels]))
    gathered = GatheredViews.of(low, source) if op.operand_type == "float32" else None
    if not gathered or gathered.contiguous_dims()[-1:] != [op.channels]:
        windows = host.arrange(as_factor(host, low[source], op), [*rows, *op.dims, op.channels])
        gathered = GatheredViews(View.whole(windows))

    kernel = Kernel(low, machine, "depthwise")
    weights = kernel.input(host.arrange(as_factor(host, low[weight], op), [*op.dims, op.channels]))
    operands = [Operand.of(kernel, low[other], rows, [op.channels]) for other in others]

    def add(total: Ssa, element: Ssa, tap: Ssa, channel: Ssa, mask: Ssa | None) -> Ssa:
        return element.fma((weights + tap * op.channels.size + channel).vector(mask), total)

    def finish(total: Ssa, row: Ssa, channel: Ssa, mask: Ssa | None) -> Ssa:
        arguments = [total, *(operand.load(row, channel, mask) for operand in operands)]
        return apply_region(kernel, op.epilogue, arguments, FUNCTIONS)

    return _TapLoop(kernel, gathered, rows, op.dims, op.channels).dispatch(0, add, finish)


def lower_reduce(machine: Machine, low: Lowering, op: ops.Reduce, value: Value) -> SsaTensor | None:
    """Lower a reduction, with the pooling kernel if it suits. A reduction over the taps of windows is pooling."""
    (source,) = value.operands
    gathered = GatheredViews.of(low, source) if source.dtype == "float32" else None
    channels = gathered.contiguous_dims()[-1:] if gathered else []
    is_pooling = gathered and all(dim.dimension and dim in gathered.indexed for dim in op.dims)
    if not gathered or not is_pooling or most_terms(op.dims) > LONGEST_CHAIN or most_terms(channels) < FEWEST_CHANNELS:
        return RULES[ops.Reduce](low, op, value)
    rows = _rows(low, source, value.type.without(channels))
    return _TapLoop(Kernel(low, machine, "pool"), gathered, rows, op.dims, channels[0]).dispatch(
        op.identity("float32"),
        lambda total, element, *_: COMBINERS[NAMES[op.kind]](total, element),
        lambda total, *_: total,
    )


def _rows(low: Lowering, source: Value, dims: Sequence[DimExpr]) -> Sequence[DimExpr]:
    """Sort `dims` into the order in which they lie in the source's memory."""
    gathered = Gathered.of(low, source)
    return [dim for dim in (gathered.dims_in_order(low) if gathered else low[source].dims) if dim in dims]


@dataclass(frozen=True)
class _TapLoop:
    """The loop nest that depthwise convolution and pooling share."""

    kernel: Kernel
    gathered: GatheredViews
    rows: Sequence[DimExpr]
    taps: Sequence[DimExpr]
    channels: DimExpr

    def dispatch(
        self,
        identity: float,
        add: Callable[[Ssa, Ssa, Ssa, Ssa, Ssa | None], Ssa],
        finish: Callable[[Ssa, Ssa, Ssa, Ssa | None], Ssa],
    ) -> SsaTensor:
        """Emit and dispatch the kernel.

        `add(total, element, tap, channel, mask)` takes in one tap, and `finish(total, row, channel, mask)` gives the
        result.
        """
        kernel = self.kernel
        host = kernel.low.code
        lanes = kernel.machine.lanes
        channels = self.channels.size
        taps = math.prod(dim.size for dim in self.taps)
        count = host.index(product(map(host.extent, self.rows)))
        block = max(_BLOCK_PRODUCTS // (taps * channels), 1)
        width = min(kernel.machine.registers // 2, -(-channels // lanes)) * lanes
        offsets = range(0, width, lanes)
        dims = [*self.rows, self.channels]
        out = kernel.output(dims)
        sums = kernel.stack(width)
        first = kernel.workgroup(0) * block
        end = (first + block).min(kernel.size(count))

        def mask(channel: Ssa) -> Ssa | None:
            return kernel.first_lanes(kernel.index(channels) - channel) if channels % width else None

        with kernel.loop(0, channels, width) as left, kernel.loop(first, end) as row:
            reader = self.gathered.reader(kernel, self.rows, row)

            def add_tap(tap: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
                start, is_there = reader.start(self.position_of(tap))
                updated = []
                for channel, total in zip((left + offset for offset in offsets), totals, strict=True):
                    element = is_there.select((start + channel).vector(mask(channel)), self.gathered.fill)
                    updated.append(add(total, element, tap, channel, mask(channel)))
                return updated

            totals = kernel.fori_loop(0, taps, 1, [kernel.splat(identity)] * len(offsets), add_tap)
            for offset, total in zip(offsets, totals, strict=True):
                (sums + offset).set_vector(total)
            with kernel.loop(left, (left + width).min(channels), lanes) as channel:
                result = finish((sums + (channel - left)).vector(), row, channel, mask(channel))
                (out + row * channels + channel).set_vector(result, mask(channel))
        return kernel.dispatch([count.ceildiv(block)], Amount(2 * taps, dims), [floats(dims)])

    def position_of(self, tap: Ssa) -> dict[DimExpr, Ssa]:
        at = {}
        for dim in reversed(self.taps):
            at[dim] = tap % dim.size
            tap = tap // dim.size
        return at
