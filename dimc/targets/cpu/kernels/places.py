"""Computes the addresses at which a kernel reads strided views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dimc.ir import ops
from dimc.ir.dims import DimExpr
from dimc.ir.graph import Value
from dimc.targets.common.emit.code import Size, Ssa
from dimc.targets.common.emit.rounding import as_factor, needs_rounding
from dimc.targets.common.views import Extent, View, view_of
from dimc.targets.cpu.kernels.kernel import Kernel, Memory
from dimc.targets.cpu.kernels.words.rounded import RoundedFormat
from dimc.targets.cpu.machine import Machine
from dimc.targets.iree.lowering.functions import Lowering


def factor_view(machine: Machine, low: Lowering, view: View, op: ops.Contraction) -> View:
    """View a factor as the float32s that are multiplied. It is copied, unless its own kernel has rounded it."""
    if copy := low.copies.get((view.tensor.ssa, RoundedFormat.of(machine, op))):
        return replace(view, tensor=replace(view.tensor, ssa=copy.ssa))
    return replace(view, tensor=as_factor(low.code, view.tensor, op))


def contiguous_view(low: Lowering, value: Value, dim: DimExpr) -> View:
    """A view whose elements along `dim` lie next to each other. It is of a copy if need be."""
    view = view_of(low, value)
    return (
        view if view.strides[dim] == 1 else View.whole(low.code.arrange(low[value], [*value.type.without([dim]), dim]))
    )


def start_of(kernel: Kernel, view: View) -> Memory:
    return kernel.input(view.tensor) + kernel.offset(view.offsets)


def as_multiplied(memory: Memory, op: ops.Contraction) -> Memory:
    """The memory of a factor, whose vectors are rounded as they are loaded."""
    return replace(memory, rounded_to=op.operand_type) if needs_rounding(memory.dtype, op) else memory


def located(kernel: Kernel, views: Sequence[View], dims: Sequence[DimExpr], number: Ssa) -> list[Memory]:
    """The place in each view of the `number`th position of `dims`, in row-major order."""
    distances = offsets(kernel, [view.strides for view in views], dims, number)
    return [start_of(kernel, view) + far for view, far in zip(views, distances, strict=True)]


def offsets(
    kernel: Kernel, layouts: Sequence[Mapping[DimExpr, Extent]], dims: Sequence[DimExpr], number: Ssa
) -> list[Size]:
    """Return the offset of the `number`th position of `dims`, in row-major order, under each set of strides."""
    found: list[Size] = [0] * len(layouts)
    for dim in reversed(dims):
        width = kernel.size(kernel.low.code.extent(dim))
        outer = number // width
        position = number % width
        number = outer
        found = [far + position * kernel.stride(each.get(dim, 0)) for far, each in zip(found, layouts, strict=True)]
    return found
