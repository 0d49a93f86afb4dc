"""The gather kernel, which copies runs of features. IREE would look up each element on its own."""

import math

from dimc.ir import ops
from dimc.ir.dims import Dim
from dimc.ir.graph import Value
from dimc.targets.cpu.kernels.kernel import Kernel, floats
from dimc.targets.cpu.kernels.views import View, located, view_of
from dimc.targets.cpu.machine import Machine
from dimc.targets.host import product
from dimc.targets.lowering import Lowering
from dimc.targets.rules import RULES
from dimc.targets.storage import as_stored
from dimc.targets.tensors import Tensor
from dimc.targets.work import Amount

# Below this, it gains more to let IREE fuse the gather with its neighbours.
_SHORTEST_RUN = 64
_BLOCK_ELEMENTS = 16384


def lower(machine: Machine, low: Lowering, op: ops.Gather, value: Value) -> Tensor | None:
    host, (source, *indices) = low.code, value.operands
    if value.dtype != "float32" or isinstance(as_stored(source).op, ops.Parameter):
        return RULES[ops.Gather](low, op, value)
    views = [view_of(low, operand) for operand in value.operands]
    run = _run(views[0], {*op.axes, *(dim for index in indices for dim in index.dims)})
    if (length := math.prod(dim.size for dim in run)) < _SHORTEST_RUN:
        return RULES[ops.Gather](low, op, value)
    rows, block = value.type.without(run), max(_BLOCK_ELEMENTS // length, 1)
    count = host.index(product(map(host.width, rows)))

    kernel = Kernel(low, machine, "gather")
    # An axis that is also a dim of the result moves with its index alone.
    fixed = View(views[0].tensor, views[0].offset, {dim: views[0].strides[dim] for dim in source.type.without(op.axes)})
    out, first = kernel.output([*rows, *run]), kernel.workgroup(0) * block
    is_filled = kernel.size(product(map(host.size, op.axes))).compare("gt", 0)
    with kernel.loop(first, (first + block).min(kernel.size(count))) as number:
        start, *places = located(kernel, [fixed, *views[1:]], rows, number)
        for axis, place in zip(op.axes, places, strict=True):
            index = place.scalar().max(0).to_index().min(kernel.size(host.width(axis)) - 1)
            start += index * kernel.stride(views[0].strides[axis])
        with kernel.loop(0, length, machine.lanes) as at:
            at = at.min(length - machine.lanes)  # The last vector overlaps the one before it.
            (out + number * length + at).set_vector(is_filled.select((start + at).vector(), 0))
    return kernel.dispatch([count.ceildiv(block)], Amount(0, []), [floats(value.dims)])


def _run(view: View, indexed: set[Dim]) -> list[Dim]:
    """The static dims that lie together in memory, outermost first."""
    run: list[Dim] = []
    by_stride = {step: dim for dim, step in view.strides.items() if dim.is_static() and dim.size > 1}
    while (dim := by_stride.get(product(each.size for each in run))) and dim not in indexed:
        run.insert(0, dim)
    return run
