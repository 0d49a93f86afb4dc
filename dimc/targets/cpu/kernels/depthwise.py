"""The depthwise kernel. Channels lie across the lanes, and each tap is read where it lies, so no window is made."""

import math
from collections.abc import Sequence

from dimc.ir import ops
from dimc.ir.graph import Value
from dimc.targets.cpu.kernels.elementwise import Operand
from dimc.targets.cpu.kernels.functions import FUNCTIONS
from dimc.targets.cpu.kernels.gather import Gathered
from dimc.targets.cpu.kernels.kernel import Kernel, floats
from dimc.targets.cpu.machine import Machine
from dimc.targets.emit.code import Ssa
from dimc.targets.emit.host import product
from dimc.targets.emit.rounding import as_factor
from dimc.targets.emit.tensors import SsaTensor
from dimc.targets.kernels.regions import apply_region
from dimc.targets.kernels.views import View
from dimc.targets.lowering.functions import Lowering
from dimc.targets.lowering.work import Amount

_BLOCK_PRODUCTS = 2**17


def lower(machine: Machine, low: Lowering, op: ops.Depthwise, value: Value) -> SsaTensor:
    host = low.code
    (source, weight, *others) = value.operands
    channels = op.channels.size
    rows = value.type.without([op.channels])
    taps = math.prod(dim.size for dim in op.dims)
    gathered = Gathered.of(low, source) if op.operand_type == "float32" else None
    if not gathered or gathered.contiguous_dims()[-1:] != [op.channels]:
        gathered = Gathered(View.whole(host.arrange(as_factor(host, low[source], op), [*rows, *op.dims, op.channels])))
    count = host.index(product(map(host.width, rows)))
    block = max(_BLOCK_PRODUCTS // (taps * channels), 1)
    vectors = min(machine.registers // 2, -(-channels // machine.lanes))
    width = vectors * machine.lanes

    kernel = Kernel(low, machine, "depthwise")
    weights = kernel.input(host.arrange(as_factor(host, low[weight], op), [*op.dims, op.channels]))
    epilogue_operands = [Operand.of(kernel, low[other], rows, [op.channels]) for other in others]
    out = kernel.output([*rows, op.channels])
    sums = kernel.stack(width)
    first = kernel.workgroup(0) * block
    with kernel.loop(0, channels, width) as left, kernel.loop(first, (first + block).min(kernel.size(count))) as row:
        reader = gathered.reader(kernel, rows, row)
        offsets = range(0, width, machine.lanes)

        def mask(offset: Ssa | int) -> Ssa | None:
            return kernel.first_lanes(kernel.index(channels) - left - offset) if channels % width else None

        def add_tap(tap: Ssa, totals: Sequence[Ssa]) -> list[Ssa]:
            at = {}
            rest = tap
            for dim in reversed(op.dims):
                at[dim] = rest % dim.size
                rest = rest // dim.size
            (start, is_there) = reader.start(at)
            line = weights + tap * channels + left
            return [
                is_there.select((start + left + offset).vector(mask(offset)), gathered.fill).fma(
                    (line + offset).vector(mask(offset)), total
                )
                for offset, total in zip(offsets, totals, strict=True)
            ]

        for offset, total in zip(
            offsets, kernel.fori_loop(0, taps, 1, [kernel.splat(0)] * vectors, add_tap), strict=True
        ):
            (sums + offset).set_vector(total)
        with kernel.loop(0, (kernel.index(channels) - left).min(width), machine.lanes) as at:
            arguments = [
                (sums + at).vector(),
                *(operand.load(row, left + at, mask(at)) for operand in epilogue_operands),
            ]
            result = apply_region(kernel, op.epilogue, arguments, FUNCTIONS)
            (out + row * channels + left + at).set_vector(result, mask(at))
    return kernel.dispatch([count.ceildiv(block)], Amount(2 * taps, value.dims), [floats(value.dims)])
